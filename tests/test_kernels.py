"""Chains of ops fuse into the expected number of kernels, on every target, for awkward inputs."""

import pytest
import torch
import torch.nn.functional as F

import common
from meshfuser import DataType, FusionDefinition, ops
from support.programs import assert_matches, define


def softmax(x, dim=-1):
    e = ops.exp(x - ops.max(x, [dim], keepdim=True))
    return e / ops.sum(e, [dim], keepdim=True)


def misaligned(*shape, dtype=torch.float32):
    return torch.randn(torch.Size(shape).numel() + 1, dtype=dtype)[1:].view(shape)


LAYOUTS = {
    "contiguous": lambda: torch.randn(6, 64),
    "ragged": lambda: torch.randn(7, 131),
    "misaligned": lambda: misaligned(5, 64),
    "transposed": lambda: torch.randn(70, 37).t(),
    "strided": lambda: torch.randn(9, 150)[::2, 1::3],
    "no rows": lambda: torch.randn(0, 64),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_norm_chain_is_one_kernel(target, layout):
    x = LAYOUTS[layout]()
    rest = torch.randn(x.shape), *torch.randn(3, x.shape[1])
    target.check(
        lambda x, residual, bias, gain, shift: common.layer_norm(common.gelu(x + bias) + residual, gain, shift),
        lambda x, r, b, gain, shift: F.layer_norm(F.gelu(x + b, approximate="tanh") + r, gain.shape, gain, shift),
        x,
        *rest,
        kernels=int(x.numel() > 0),
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pointwise_chain_with_several_outputs_is_one_kernel(target, layout):
    def chain(relu, x, y):
        h = x * y + 1
        return relu(h), h * h - x, h < 0.5

    x = LAYOUTS[layout]()
    y = torch.randn(x.shape[1])
    target.check(lambda *xs: chain(ops.relu, *xs), lambda *xs: chain(F.relu, *xs), x, y, kernels=int(x.numel() > 0))


@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((5, 1000), [1]),
        ((300, 37), [0]),
        ((4, 9, 33), [0, 2]),
        ((3, 50, 20), [1]),
        ((700, 3), [1]),
        ((7, 11), [0, 1]),
        ((2, 70001), [1]),  # few long rows are cut into chunks
        ((3000, 100), [0]),
    ],
)
def test_reductions(target, shape, dims):
    target.check(
        lambda x: (ops.sum(x * x, dims), ops.max(x, dims), ops.min(x + 1, dims)),
        lambda x: ((x * x).sum(dims), x.amax(dims), (x + 1).amin(dims)),
        torch.randn(shape),
        kernels=1,
    )


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((3, 5), 1), ((9, 768), 1), ((2, 4100), 1), ((2, 70001), 1), ((40, 70), 0), ((3000, 100), 0)],
)
def test_softmax_is_one_kernel(target, shape, dim):
    target.check(lambda x: softmax(x, dim), lambda x: x.softmax(dim), torch.randn(shape), kernels=1, tolerance=1e-6)


@pytest.mark.parametrize("shape", [(8, 6, 35), (2, 3, 40000)])
def test_normalization_also_returns_its_statistics(target, shape):
    def ours(x):
        variance, mean = ops.var_mean(x, [0, 2], correction=0, keepdim=True)
        return x * 2, (x - mean) * ops.rsqrt(variance), mean, variance

    def oracle(x):
        variance, mean = torch.var_mean(x, [0, 2], correction=0, keepdim=True)
        return x * 2, (x - mean) * variance.rsqrt(), mean, variance

    target.check(ours, oracle, torch.randn(shape) + 3, kernels=1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("shape", [(4, 256), (3, 77)])
def test_other_float_types(target, dtype, shape):
    target.check(
        lambda x: ops.cast(softmax(x * 2), x.dtype()),
        lambda x: (x.double() * 2).softmax(-1).to(dtype),
        torch.randn(shape, dtype=dtype),
        kernels=1,
    )


def test_integer_and_bool_reductions(target):
    target.check(
        lambda x, b: (
            ops.sum(x, [1]),
            ops.max(x, [1]),
            ops.prod(x % 3 + 4, [1]),
            ops.sum(b, [1]),
            ops.min(b, [1]),
        ),
        lambda x, b: (x.sum(1), x.amax(1), (x.fmod(3) + 4).prod(1), b.sum(1), b.amin(1)),
        torch.randint(-(2**30), 2**30, (5, 21), dtype=torch.int32),
        torch.rand(5, 21) > 0.05,
    )


def test_reducing_nothing_gives_the_identity(target):
    target.check(lambda x: (ops.sum(x, [1]), ops.prod(x, [1])), lambda x: (x.sum(1), x.prod(1)), torch.randn(3, 0))


def test_max_and_min_keep_nan(target):
    x = torch.randn(40, 40)
    x[range(0, 40, 3), range(0, 40, 3)] = torch.nan
    target.check(lambda x: (ops.max(x, [1]), ops.min(x, [0])), lambda x: (x.amax(1), x.amin(0)), x)


def test_a_long_sum_stays_accurate(target):
    x = torch.full((1 << 21,), 0.1)
    target.check(ops.sum, lambda x: x.double().sum().float(), x, tolerance=2e-6)


def test_scaled_softmax_of_huge_scores(target):
    """With a fused multiply-subtract, the largest score minus the maximum would not be zero."""
    target.check(lambda x: softmax(x * 0.3), lambda x: (x * 0.3).softmax(-1), torch.randn(4, 40) * 1e30)


def test_group_norm_fuses_through_reshapes(target):
    def ours(x, gain):
        groups = ops.reshape(x, [2, 3, -1])
        variance, mean = ops.var_mean(groups, [2], correction=0, keepdim=True)
        return ops.reshape((groups - mean) * ops.rsqrt(variance + 1e-5), [2, 6, 20]) * ops.broadcast(
            gain, [False, True]
        )

    target.check(ours, lambda x, gain: F.group_norm(x, 3, gain), torch.randn(2, 6, 20), torch.randn(6), kernels=1)


def test_a_reshape_that_strides_cannot_express(target):
    target.check(
        lambda x: ops.reshape(ops.permute(x, [1, 0]), [15, 14]) + 1,
        lambda x: x.t().reshape(15, 14) + 1,
        torch.randn(21, 10),
        kernels=1,
    )


def test_slices_and_cat_fuse(target):
    def rotate(x, cos):
        halves = ops.slice(x, [0, 0], [6, 20]), ops.slice(x, [0, 20], [6, 40])
        return x * cos + ops.cat([-halves[1], halves[0]], -1)

    oracle = lambda x, cos: x * cos + torch.cat([-x[:, 20:], x[:, :20]], -1)  # noqa: E731
    target.check(rotate, oracle, torch.randn(6, 40), torch.randn(40), kernels=1)


def test_a_value_read_at_two_places_is_not_fused_wrongly(target):
    def ours(x):
        y = ops.exp(x)
        return y + ops.permute(y, [1, 0]), y - ops.sum(y, [1])

    target.check(ours, lambda x: (x.exp() + x.exp().t(), x.exp() - x.exp().sum(1)), torch.randn(18, 18))


def test_a_kernel_does_not_swallow_the_library_call_that_it_feeds(target):
    def ours(x, w):
        h = ops.tanh(x)
        return h + ops.matmul(h, w)

    target.check(ours, lambda x, w: x.tanh() + x.tanh() @ w, torch.randn(5, 8), torch.randn(8, 8), kernels=2)


def test_expanded_axes(target):
    def ours(x):
        wide = ops.broadcast_in_dim(x, [5, 9], [1])
        return wide + 1, ops.sum(wide, [0])

    wide, _ = target.check(ours, lambda x: (x.expand(5, 9) + 1, x * 5), torch.randn(9))
    assert wide.stride() == (0, 1)


def test_run_time_scalars(target):
    with FusionDefinition() as fd:
        x, scale, shift = fd.define_tensor([-1]), fd.define_scalar(), fd.define_scalar(DataType.Int)
        fd.add_output(x * (scale * 2) + shift + ops.size(x, 0))
    for n, scale, shift in [(5, 0.25, 3), (40, -1.5, -7)]:
        x = torch.randn(n)
        assert_matches(target.execute(fd, [x, scale, shift]), x * (scale * 2) + shift + n)


def test_views_cost_no_copy_but_set_copies(device):
    (x,) = inputs = device.inputs([torch.randn(4, 6)])
    fd = define(
        lambda x: (
            ops.slice(ops.reshape(ops.permute(x, [1, 0]), [2, 3, 4]), [1, 0, 0], [2, 3, 4]),
            ops.set(x),
        ),
        x,
    )
    view, copy = fd.execute(inputs)
    assert_matches([view, copy], [x.t().reshape(2, 3, 4)[1:], x])
    assert view.data_ptr() == x[:, 3:].data_ptr()
    assert copy.data_ptr() != x.data_ptr()


def test_segment_set_ends_a_kernel(device):
    device.check(lambda x: ops.segment_set(x + 1) * 2, lambda x: (x + 1) * 2, torch.randn(9), kernels=2)


def test_the_thread_count_never_changes_a_result():
    x = torch.randn(3, 200_000)
    fd, results, before = (
        define(lambda x: (ops.sum(x), softmax(x), ops.sum(x, [0])), x),
        [],
        torch.get_num_threads(),
    )
    for threads in (1, 3, before):
        torch.set_num_threads(threads)
        results.append(fd.execute([x]))
    assert_matches(results[0], results[1], tolerance=0)
