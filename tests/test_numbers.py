"""Compiled functions give eager PyTorch's numbers, also at the edges of their types, and refuse what it refuses."""

import copy

import pytest
import torch
import torch.nn.functional as F

import meshfuser
from meshfuser import DeviceMesh, ops
from support import numerics
from support.programs import define, kinds, shards, split
from support.ranks import run_ranks


def assert_as_eager(function, *args, **tolerances):
    """Compares the results, and the arguments after the call."""
    ours = copy.deepcopy(args)
    found, expected = meshfuser.compile(function)(*ours), function(*args)
    torch.testing.assert_close([found, ours], [expected, args], equal_nan=True, **tolerances)


def with_a_scalar(x, scalar):
    """Eager rounds the scalar to 16 bits for some of these, and not for others."""
    written = [x.clone() for _ in range(3)]
    written[0].div_(scalar)
    torch._foreach_mul_(written[1:2], scalar)
    torch._foreach_div_(written[2:], scalar)
    return [
        *written,
        *(function(x, scalar) for function in (torch.mul, torch.add, torch.rsub, torch.remainder, torch.eq)),
        *(function(scalar, x) for function in (torch.mul, torch.div, torch.sub)),
        *torch._foreach_mul([x], scalar),
        torch.lerp(x * 0, x, scalar),
    ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_scalars_beside_16_bit_floats(dtype):
    def function(x, scalar):
        return with_a_scalar(x, scalar), with_a_scalar(x, 70001.0), torch.addcmul(x, x, scalar), x ** (1 + 2**-12)

    x = torch.tensor([0, 0.001, -0.3, 7, 2047, -60000] * 8, dtype=dtype)
    for scalar in (70001.0, 1e-9, 0.1):
        assert_as_eager(function, x, torch.tensor(scalar), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_integer_division_near_the_limits(dtype):
    assert_as_eager(numerics.divisions, *numerics.near_the_limits(dtype))


def test_a_definition_still_divides_by_zero():
    a, b = torch.tensor([[5, -5], [0, 0]])
    assert not torch.stack(define(lambda a, b: (a / b, a % b), a, b).execute([a, b])).any()


@pytest.mark.parametrize("name", numerics.REFUSALS)
def test_values_that_eager_refuses(name):
    function, good, value, words = numerics.REFUSALS[name]
    compiled, bad = meshfuser.compile(function), numerics.with_last(good, value)
    with pytest.raises((RuntimeError, IndexError)) as eager:
        function(bad)
    for _ in range(2):  # a repeated call takes a shorter way
        torch.testing.assert_close(compiled(good), function(good))
        with pytest.raises(eager.type, match=f"at numerics.py:.*{words}|bernoulli.*{words}"):
            compiled(bad)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.long() // 0, "ZeroDivisionError"),
        (lambda x: x.char() % 256, "ZeroDivisionError"),
        (lambda x: x.long() ** -1, "negative integer powers"),
        (lambda x: x.half().masked_fill(x > 0, -1e9), "without overflow"),
        (lambda x: x.half().clamp(max=1e5), "without overflow"),
        (lambda x: torch.full_like(x.half(), 1e5), "without overflow"),
        (lambda x: (x * 1).bernoulli_(1.5), "between 0 and 1"),
    ],
)
def test_numbers_that_eager_refuses(function, words):
    with pytest.raises(RuntimeError):
        function(torch.ones(3))
    with pytest.raises(RuntimeError, match=f"at test_numbers.py:.*{words}"):
        meshfuser.compile(function)(torch.ones(3))


def test_a_bound_beyond_an_integer_type_has_no_effect():
    """As in the newest torch. Older ones refuse it."""
    x = torch.tensor([-128, 0, 127], dtype=torch.int8)
    assert meshfuser.compile(lambda x: x.clamp(-300, 5))(x).tolist() == [-128, 0, 5]
    assert meshfuser.compile(lambda x: x.clamp(max=300))(x).tolist() == [-128, 0, 127]
    with pytest.raises(RuntimeError, match=r"300 .*torch\.int8"):
        meshfuser.compile(lambda x: x.clamp(min=300))(x)


@pytest.mark.parametrize("length", [37, 70001])
def test_variance_over_the_whole_range(target, length):
    if target.name == "cuda-shim" and length > 100:
        pytest.skip("too slow to emulate")
    x = numerics.rows_of_every_size(length)
    found = meshfuser.compile(numerics.statistics)(x.to(target.device))
    numerics.assert_statistics([result.cpu() for result in found], x)


def test_constant_rows_normalize_to_zero(device):
    compiled, weight = meshfuser.compile(numerics.normalizations), torch.rand(6, device=device.device)
    for value in (1000.1, -3.3e7, 7e18):
        assert not any(out.any() for out in compiled(torch.full((3, 6, 257), value, device=device.device), weight))
    x = torch.randn(3, 6, 257, device=device.device)
    torch.testing.assert_close(compiled(x, weight), numerics.normalizations(x, weight))


def test_a_normalization_is_one_kernel_of_three_passes():
    plan = meshfuser.compile(lambda x: F.layer_norm(F.gelu(x), [768])).plan(torch.empty(64, 768))
    assert [kernel.source.count("team.template steps") for kernel in plan.kernels] == [3]


def test_a_sharded_variance_is_exact_with_two_collectives():
    x, mesh = numerics.rows_of_every_size(37), DeviceMesh(range(2))
    variance, mean = (y.float() for y in torch.var_mean(x.double(), 1))

    def on_rank(rank):
        fd = define(lambda x: ops.var_mean(split(x, mesh, 1), [1]), x, static=True)
        found = fd.execute(shards(fd, x))
        torch.testing.assert_close(found[0], variance, rtol=1e-5, atol=0)
        assert ((found[1] - mean).abs() <= 1e-6 * x.abs().amax(1) + 3e-45).all()
        assert kinds(fd.plan(shards(fd, x))) == ["all_reduce"] * 2
        fd = define(lambda x: ops.welford(split(x, mesh, 1), [1]), x, static=True)
        torch.testing.assert_close(fd.execute(shards(fd, x))[1], variance * 36, rtol=1e-5, atol=1e-42)

    run_ranks(2, on_rank)


def test_optimizer_ops_write_every_argument():
    assert_as_eager(numerics.optimizer_steps, *numerics.optimizer_state())


def test_other_ops_that_write_several_arguments():
    def function(x, values, indices, scale, tracker, total):
        torch.sort(x, 0, out=(values, indices))
        torch.aminmax(x, dim=0, out=(values[0], values[1]))
        torch._amp_update_scale_(scale, tracker, torch.zeros(1), 2.0, 0.5, 4)
        torch._foreach_addcmul_([x], [x], [x], torch.tensor([2.0]))
        torch.sum(torch.full([9], 6e4).half(), 0, out=total)
        torch.kron(x[:2, :1], x[2:], out=values.neg_())
        torch.linalg.matrix_rank(x, out=indices[0, 0])
        return torch.add(indices, 1, out=torch.empty(0))

    x, tracker = torch.randn(4, 3), torch.tensor([3], dtype=torch.int32)
    assert_as_eager(function, x, x * 0, x.long(), torch.ones(1), tracker, torch.zeros(()))


def test_resizing_splitting_and_complex_halves():
    def function(x):
        whole = x * 2
        whole.view(-1).resize_(2, 2).neg_()
        pieces = x.tensor_split(torch.tensor([1, 3]), dim=1)
        return whole, (x + 1).resize_(4, 3), torch.empty(0).resize_as_(x).copy_(x), pieces, x.chalf().cfloat()

    assert_as_eager(function, torch.randn(3, 4))


def test_the_parts_and_the_magnitude_of_a_complex_half_are_halves():
    assert_as_eager(
        lambda z: (z.chalf().abs(), z.chalf().real * 2, z.chalf().imag * 2), torch.randn(5, dtype=torch.cfloat)
    )
    with pytest.raises(RuntimeError, match="depends on the values"):
        meshfuser.compile(torch.tensor_split)(torch.ones(4), torch.tensor([1, 3]))
