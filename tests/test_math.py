"""Error bounds of the CPU's vectorized functions, and the small floats' conversions, at every vector width."""

import math

import mpmath
import pytest
import torch

from meshfuser import DataType, ops
from support.programs import assert_matches, define

# In units in the last place. docs/ops.md states these.
BOUNDS = {
    **dict.fromkeys(["cos", "exp", "exp2", "log", "log1p", "log2", "sin"], 1.5),
    **dict.fromkeys(["acos", "acosh", "asinh", "atanh", "cosh", "erf", "expm1", "log10"], 2.5),
    **dict.fromkeys(["sinh", "tanh"], 3),
    **dict.fromkeys(["asin", "atan", "erfc", "tan"], 3.5),
}
BINARY_BOUNDS = {"pow": 2.5, "atan2": 3.5}
SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1, -1, 0.5, -0.5, 2, -3, 1e-40, -1e-40, 1e-310, 1e30, -1e30]
SPECIAL += [88.7, 89, 89.4, -103, -105, 709.7, 710, 710.4, -745, 65536, 3e38]
pytestmark = pytest.mark.usefixtures("vector_bytes")


def computed(names, *operands):
    return define(lambda *xs: [getattr(ops, name)(*xs) for name in names], *operands).execute(operands)


def ulp(exact, dtype):
    info = torch.finfo(dtype)
    return torch.exp2(exact.abs().clamp(min=info.tiny).log2().floor()) * info.eps


def check_float32(bounds, *operands):
    errors = {}
    for name, result in zip(bounds, computed(bounds, *operands), strict=True):
        exact = getattr(torch, name)(*(x.double() for x in operands))
        finite = exact.float().isfinite()
        errors[name] = ((result - exact).abs() / ulp(exact, torch.float32))[finite].max().item()
        assert_matches([result[~finite]], exact.float()[~finite])
    assert {name: error for name, error in errors.items() if not error <= bounds[name]} == {}


def test_float32_error_bounds():
    every_8209th_float = torch.arange(-(2**31), 2**31, 8209).int().view(torch.float32)
    near_zeros_of_sines = (torch.arange(50_000, dtype=torch.float64) * (math.pi / 2)).float()
    ranges = torch.linspace(-10, 10, 300_001), torch.linspace(-104, 90, 130_001)
    check_float32(BOUNDS, torch.cat([every_8209th_float, near_zeros_of_sines, *ranges]))


def test_float32_error_bounds_of_two_operands():
    x = torch.cat([torch.rand(300_000) * 4, (torch.randn(300_000) * 20).exp(), torch.randn(100_000) * 0.01 + 1])
    whole_range = (torch.rand(x.shape) * 200 - 105) / x.log()
    check_float32(BINARY_BOUNDS, torch.cat([x, x, -x]), torch.cat([torch.randn(x.shape), whole_range, whole_range]))


@pytest.mark.slow
def test_float64_error_bounds():
    spreads = torch.tensor([1e-9, 0.1, 1, 3, 100], dtype=torch.float64)
    x = (torch.randn(100, 5, dtype=torch.float64) * spreads).flatten()
    exactly = {"exp2": lambda a: mpmath.mpf(2) ** a, "log2": lambda a: mpmath.log(a, 2), "pow": mpmath.power}
    errors = {}
    for bounds, operands in [(BOUNDS, [x]), (BINARY_BOUNDS, [x.abs(), torch.randn_like(x) * 5])]:
        for name, result in zip(bounds, computed(bounds, *operands), strict=True):
            function, real = exactly.get(name) or getattr(mpmath, name), getattr(torch, name)(*operands).isfinite()
            with mpmath.workdps(40):
                exact = map(function, *(operand[real].tolist() for operand in operands))
                pairs = zip(exact, result[real].tolist(), strict=True)
                errors[name] = float(max(abs(want - got) / math.ulp(float(want)) for want, got in pairs))
    assert {name: error for name, error in errors.items() if not error <= (BOUNDS | BINARY_BOUNDS)[name]} == {}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nan_infinity_and_signed_zero_survive(dtype):
    x = torch.tensor(SPECIAL, dtype=dtype)
    for names, operands in [(BOUNDS, [x]), (BINARY_BOUNDS, torch.cartesian_prod(x, x).T.contiguous().unbind())]:
        for name, result in zip(names, computed(names, *operands), strict=True):
            # One element at a time, torch uses the C library, which overflows only where the result does.
            elements = zip(*(operand.double() for operand in operands), strict=True)
            expected = torch.stack([getattr(torch, name)(*each) for each in elements]).to(dtype)
            torch.testing.assert_close(
                result, expected, rtol=1e-6, atol=3e-45, equal_nan=True, msg=f"{name}: {{}}".format
            )
            assert torch.equal(result[expected == 0].signbit(), expected[expected == 0].signbit()), name


def test_erf_reaches_one():
    x = torch.tensor([4, 5, 1e30, math.inf])
    assert_matches(computed(["erf"], torch.cat([x, -x])), torch.tensor([1.0] * 4 + [-1.0] * 4), tolerance=0)


def test_whole_powers_are_exact():
    x, y = torch.cartesian_prod(torch.arange(-12.0, 13), torch.arange(7.0)).T.contiguous()
    assert_matches(computed(BINARY_BOUNDS, x, y)[:1], x.long().pow(y.long()).float(), tolerance=0)


@pytest.mark.parametrize(("dtype", "ours"), [(torch.float16, DataType.Half), (torch.bfloat16, DataType.BFloat16)])
def test_small_floats_convert_exactly(dtype, ours):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    ties = (every[:-1].float() / 2 + every[1:].float() / 2).view(torch.int32)
    wide = torch.cat(
        [torch.cat([ties - 1, ties, ties + 1]).view(torch.float32), torch.tensor([*SPECIAL, 65519.9, 65520])]
    )
    fd = define(lambda a, b: (ops.cast(a, DataType.Float), ops.cast(b, ours)), every, wide)
    assert_matches(fd.execute([every, wide]), [every.float(), wide.to(dtype)], tolerance=0)
