"""Error bounds of the CPU's vectorized functions, and the small floats' conversions, at every vector width."""

import math

import mpmath
import pytest
import torch

from meshfuser import DataType, ops
from support.programs import assert_matches, define

# In units in the last place. docs/ops.md states these.
BOUNDS = {"exp": 1.5, "log": 1.5, "tanh": 3, "erf": 2.5}
SPECIAL = [
    0.0,
    -0.0,
    math.inf,
    -math.inf,
    math.nan,
    1e-40,
    -1e-40,
    1e-310,
    88.7,
    89,
    -103,
    -105,
    709.7,
    710,
    -745,
    1e30,
]
pytestmark = pytest.mark.usefixtures("vector_bytes")


def all_functions(x):
    return define(lambda x: [getattr(ops, name)(x) for name in BOUNDS], x).execute([x])


def ulp(exact, dtype):
    info = torch.finfo(dtype)
    return torch.exp2(exact.abs().clamp(min=info.tiny).log2().floor()) * info.eps


def test_float32_error_bounds():
    every_4099th_float = torch.arange(-(2**31), 2**31, 4099).int().view(torch.float32)
    x = torch.cat([every_4099th_float, torch.linspace(-10, 10, 1_000_001), torch.linspace(-104, 89, 200_001)])
    for (name, bound), result in zip(BOUNDS.items(), all_functions(x), strict=True):
        exact = getattr(torch, name)(x.double())
        finite = exact.float().isfinite()
        assert ((result - exact).abs() / ulp(exact, torch.float32))[finite].max() <= bound, name
        assert_matches([result[~finite]], exact.float()[~finite])


def test_float64_error_bounds():
    spreads = torch.tensor([1e-9, 0.1, 1, 3, 100], dtype=torch.float64)
    x = (torch.randn(400, 5, dtype=torch.float64) * spreads).flatten()
    for (name, bound), result in zip(BOUNDS.items(), all_functions(x), strict=True):
        with mpmath.workdps(40):
            pairs = [
                (getattr(mpmath, name)(a), b)
                for a, b in zip(x.tolist(), result.tolist(), strict=True)
                if name != "log" or a > 0
            ]
            assert max(abs(exact - got) / math.ulp(float(exact)) for exact, got in pairs) <= bound, name


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nan_infinity_and_signed_zero_survive(dtype):
    x = torch.tensor(SPECIAL, dtype=dtype)
    for name, result in zip(BOUNDS, all_functions(x), strict=True):
        expected = getattr(torch, name)(x.double()).to(dtype)
        torch.testing.assert_close(result, expected, rtol=1e-6, atol=2e-45, equal_nan=True, msg=name)
        assert torch.equal(result[:2].signbit(), expected[:2].signbit()), name


@pytest.mark.parametrize(("dtype", "ours"), [(torch.float16, DataType.Half), (torch.bfloat16, DataType.BFloat16)])
def test_small_floats_convert_exactly(dtype, ours):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    ties = (every[:-1].float() / 2 + every[1:].float() / 2).view(torch.int32)
    wide = torch.cat(
        [torch.cat([ties - 1, ties, ties + 1]).view(torch.float32), torch.tensor([*SPECIAL, 65519.9, 65520])]
    )
    fd = define(lambda a, b: (ops.cast(a, DataType.Float), ops.cast(b, ours)), every, wide)
    assert_matches(fd.execute([every, wide]), [every.float(), wide.to(dtype)], tolerance=0)
