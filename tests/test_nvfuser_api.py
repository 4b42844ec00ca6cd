"""The details of nvFuser's two APIs, against expectations that are written out here."""

import sys

import pytest
import torch
import torch.nn.functional as F

import meshfuser
from meshfuser import DataType, DeviceMesh, FusionDefinition, PythonProfiler, ops
from meshfuser._ops.functions import FUNCTIONS
from meshfuser.multidevice import MultiDeviceExecutor, MultiDeviceExecutorParams
from support.programs import assert_matches, define, shards, split
from support.ranks import run_ranks

f16, bf16, f32, f64, i32, i64 = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64


@pytest.fixture
def nvfuser():
    """The class API's module."""
    meshfuser.compat.install()
    yield sys.modules["nvfuser"]
    for name in [name for name in sys.modules if name.startswith("nvfuser")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("function", "dtypes", "expected"),
    [
        (ops.add, [f16, f16], f32),
        (ops.mul, [bf16, f64], f64),
        (ops.add, [i32, i64], i64),
        (ops.add, [torch.bool, i32], i32),
        (ops.div, [i32, i32], i32),
        (ops.truediv, [i64, i64], f32),
        (ops.exp, [i64], f32),
        (ops.neg, [bf16], f32),
        (ops.lt, [f16, i64], torch.bool),
        (ops.where, [torch.bool, f16, f16], f16),
        (lambda c: ops.where(c, 1.0, 2.0), [torch.bool], f64),
        (lambda x: x + 1, [i32], i32),
        (lambda x: x * 0.5, [i32], f32),
        (lambda x, y: x + ops.sum(y), [f32, f64], f32),
        (lambda x, y: x + ops.sum(y), [i32, f64], f64),
        (ops.abs, [torch.complex64], f32),
        (ops.relu, [bf16], bf16),
        (lambda x: ops.clamp(x, 0.5, None), [f16], f16),
        (ops.sum, [f16], f16),
        (ops.sum, [torch.bool], i64),
        (lambda x: ops.prod(x, dtype=DataType.Double), [i32], f64),
        (lambda x: ops.cumsum(x, 0), [i32], i32),
    ],
)
def test_type_promotion(op_by_op, function, dtypes, expected):
    inputs = [torch.ones(3, dtype=dtype) for dtype in dtypes]
    assert define(function, *inputs).execute(inputs)[0].dtype is expected


def test_division_and_rounding(target):
    def ours(a, b, x):
        return a / b, ops.truediv(a, b), a % b, ops.remainder(a, b), ops.logical_right_shift(a, 28), ops.round(x)

    inputs = torch.tensor([7, -7, 7], dtype=i32), torch.tensor([2, 2, -2], dtype=i32), torch.tensor([0.5, 1.5, -2.5])
    results = [result.tolist() for result in target.execute(define(ours, *inputs), inputs)]
    assert results == [[3, -3, -3], [3.5, -3.5, -3.5], [1, -1, 1], [1, 1, -1], [0, 15, 0], [0, 2, -2]]


def test_an_expanded_axis_takes_a_full_ones_extent_even_if_its_own_differs(target):
    target.check(lambda x, m: x * ops.expand(m, [4, 3]), torch.mul, torch.randn(4, 6), torch.randn(4, 1))


def test_shapes_from_scalars_and_vectors(device):
    with FusionDefinition() as fd:
        x, shape, start = fd.define_tensor([-1, -1]), fd.define_vector(2), fd.define_scalar(DataType.Int)
        fd.add_output(ops.reshape(x, shape))
        fd.add_output(ops.slice(x, [start, 0], [99, ops.size(x, 1) - 1]))
        fd.add_output(ops.pad(x, [start, 0], 7.0))
        fd.add_output(ops.full([ops.at(shape, -1) * 2], start, DataType.Float) + ops.iota(shape[1] + shape[1]))
        # Whether it is a broadcast axis is decided for each set of sizes.
        fd.add_output(ops.slice(x, [0, 0], [1, 99]) + x)
    for rows, shape, start in [(4, [2, 6], 1), (6, [18, 1], 3), (6, [9, 2], 0)]:
        x = torch.randn(rows, 3)
        expected = (
            x.view(shape),
            x[start:, :2],
            F.pad(x, [start, 0], value=7),
            torch.arange(2.0 * shape[1]) + start,
            x[:1] + x,
        )
        assert_matches(device.execute(fd, [x, shape, start]), expected)


def test_tensor_descriptors():
    assert meshfuser.compute_tensor_descriptor([2, 3, 4], [1, 8, 2]) == ([True, True, True], [0, 2, 1])
    assert meshfuser.compute_tensor_descriptor([2, 3, 1, 4], [16, 0, 4, 2]) == (
        [False, None, None, False],
        [3, 2, 1, 0],
    )
    assert meshfuser.compute_contiguity([4, 2], [3, 1]) == [False, True]
    with pytest.raises(RuntimeError):
        meshfuser.compute_tensor_descriptor([2], [-1])


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"shape": [-2]}, RuntimeError),
        ({"shape": [2.0]}, TypeError),
        ({"shape": [2**64]}, TypeError),
        ({"shape": [2], "contiguity": [1]}, TypeError),
        ({"shape": [2], "contiguity": [True, True]}, RuntimeError),
        ({"shape": [2, 2], "stride_order": [0, 0]}, RuntimeError),
        ({"shape": [2], "is_cpu": True}, RuntimeError),
    ],
)
def test_a_wrong_define_tensor(options, error):
    with FusionDefinition() as fd, pytest.raises(error):
        fd.define_tensor(**options)


def test_output_strides(target):
    with FusionDefinition() as fd:
        x = fd.define_tensor([2, 3, 4])
        fd.add_output(ops.stride_order(x, [0, 2, 1]))
        fd.add_output(x + 1, [1, -1, 0])
        scheduled = ops.matmul(x, ops.permute(x, [0, 2, 1])).reorder({0: 2})
        scheduled.set_allocation_domain(scheduled.get_loop_domain(), True)
        fd.add_output(scheduled)
    x = torch.randn(2, 3, 4)
    results = target.execute(fd, [x])
    assert_matches(results, [x, x + 1, x @ x.mT])
    assert [result.stride() for result in results] == [(1, 8, 2), (4, 8, 1), (1, 6, 2)]


def test_aliased_outputs(device):
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([3, 3]), fd.define_tensor([3, 3])
        flipped = ops.permute(b, [1, 0])
        fd.add_output(flipped, a)
        fd.add_output(a, b)
        for output in (flipped, a, ops.reshape(b, [9])):
            fd.add_output(output)
    a, b = inputs = device.inputs(list(torch.randn(2, 3, 3)))
    old_a, old_b = a.clone(), b.clone()
    results = fd.execute(inputs)
    assert_matches([a, b, *results], [old_b.t(), old_a, old_b.t(), old_a, old_b.flatten()])
    assert [result.data_ptr() for result in results[:2]] == [a.data_ptr(), b.data_ptr()]


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm(training):
    inputs = [torch.randn(4, 3, 5), torch.randn(3), torch.randn(3), torch.randn(3), torch.rand(3)]
    x, weight, bias, mean, variance = (tensor.clone() for tensor in inputs)
    expected = F.batch_norm(x, mean, variance, weight, bias, training, 0.1, 1e-5)
    out, _, _ = define(lambda *xs: ops.batch_norm(*xs, 0.1, 1e-5, training), *inputs).execute(inputs)
    assert_matches([out, *inputs[3:]], [expected, mean, variance])


def scaled_sum():
    with FusionDefinition() as fd:
        a, b = (fd.define_tensor([-1, 1, 4], contiguity=True) for _ in range(2))
        fd.add_output(ops.sum(ops.mul(ops.add(a, b), 3.0) * 0.1234567, [1, -1]))
    return fd


SCALED_SUM = """def nvfuser_fusion(fd : FusionDefinition) -> None :
    tv0 = fd.define_tensor(shape=[-1, 1, 4], contiguity=[True, None, True], dtype=DataType.Float, is_cpu=False)
    tv1 = fd.define_tensor(shape=[-1, 1, 4], contiguity=[True, None, True], dtype=DataType.Float, is_cpu=False)
    tv2 = fd.ops.add(tv0, tv1)
    tv3 = fd.ops.mul(tv2, 3.00000)
    tv4 = fd.ops.mul(tv3, 0.1234567)
    tv5 = fd.ops.squeeze(tv4, dims=[1])
    tv6 = fd.ops.sum(tv5, dims=[1], dtype=DataType.Float)
    fd.add_output(tv6)
"""


def test_repr_and_repro_scripts(nvfuser):
    fd, inputs = scaled_sum(), [torch.ones(2, 1, 4), torch.ones(2, 1, 8)[..., ::2]]
    assert repr(fd) == meshfuser.translate_fusion(fd.fusion) == SCALED_SUM
    with pytest.raises(AssertionError):
        fd.last_repro_script()
    fd.execute(inputs, save_repro_inputs=True)
    assert fd.last_repro_script() == fd.repro_script_for(inputs)
    assert fd.last_repro_script().endswith(
        "import torch\nfrom nvfuser_direct import FusionDefinition, DataType\n"
        + SCALED_SUM
        + """with FusionDefinition() as fd:
    nvfuser_fusion(fd)

inputs = [
    torch.testing.make_tensor((2, 1, 4), dtype=torch.float32, device='cpu'),
    torch.testing.make_tensor((15,), dtype=torch.float32, device='cpu').as_strided((2, 1, 4), (8, 8, 2)),
]
fd.execute(inputs)
"""
    )
    exec(fd.last_repro_script(), {})


def test_a_clone_draws_the_same_values_with_the_same_strides():
    with FusionDefinition() as fd:
        x, n = fd.define_tensor([-1, 4], stride_order=[0, 1]), fd.define_scalar(DataType.Int)
        unused, second, first = (ops.rand_like(x) for _ in range(3))
        fd.add_output(first - second, [0, 1])
        fd.add_output(ops.where(ops.iota(n + 1) > 1, fd.define_scalar(float("-inf"), DataType.Half), 1))
    copy, inputs, runs = FusionDefinition(), [torch.ones(4, 3).t(), 3], []
    meshfuser.clone(fd, copy)
    for each in (fd, copy):
        torch.manual_seed(1)
        runs.append(each.execute(inputs))
    torch.testing.assert_close(*runs, rtol=0, atol=0, check_stride=True)
    assert unused.uses() == []


def test_validate():
    fd, inputs = scaled_sum(), list(torch.randn(2, 5, 1, 4))
    (out,) = fd.validate(inputs)
    assert_matches(fd.validate(inputs, [out.double()]), out)
    with pytest.raises(RuntimeError, match="output 0"):
        fd.validate(inputs, [out + 1e-3])
    define(lambda x: ops.rand_like(x) + x, inputs[0]).validate(inputs[:1])


def test_validate_passes_rounding_and_nothing_more():
    x, (first, second) = torch.randn(3, 1600).to(bf16), torch.randn(2, 1600, 1600).to(bf16)
    fd, inputs = define(lambda x, a, b: ops.linear(ops.linear(x, a), b), x, first, second), [x, first, second]
    hidden = F.linear(x.double(), first.double())
    exact = F.linear(hidden, second.double())
    for right in (None, [exact], [F.linear(F.linear(x, first), second)]):
        fd.validate(inputs, right)
    one_off = exact.clone()
    one_off[1, 7] += 0.1 * exact.std()
    for wrong in (exact * 1.05, one_off, F.linear(hidden[:, 2:], second[:, 2:].double()), exact[:, 1:]):
        with pytest.raises(RuntimeError, match="output 0 .* does not match"):
            fd.validate(inputs, [wrong])


def test_validate_finds_a_faulty_kernel_however_small_its_values(monkeypatch):
    def softmax(x):
        return (e := ops.exp(x)) / ops.sum(e, [1], keepdim=True), ops.exp(x * 1e-3) - 1

    x = torch.randn(2, 40000)
    define(softmax, x).validate([x])
    define(softmax, x).validate([x], [x.double().softmax(1), (x.double() * 1e-3).expm1()])
    monkeypatch.setitem(vars(FUNCTIONS["div"].function), "expression", "{0} / {1} * 1.01f")
    with pytest.raises(RuntimeError, match="output 0 .* of 80,000 elements"):
        define(softmax, x).validate([x])


def test_validate_on_several_ranks_with_an_input_that_is_written(op_by_op):
    x, weight, mesh = torch.randn(4, 300).to(bf16), torch.randn(6, 300).to(bf16), DeviceMesh(range(2))

    def on_rank(rank):
        inputs = [mesh.shard_tensor(x, 1), mesh.shard_tensor(weight, 1), torch.ones(4, 6, dtype=bf16)]
        with FusionDefinition() as fd:
            a, b, total = (fd.from_pytorch(tensor) for tensor in inputs)
            out = ops.cast(ops.linear(split(a, mesh, 1), split(b, mesh, 1)) + total, DataType.BFloat16)
            fd.add_output(out, total)
            fd.add_output(out)
        fd.validate(inputs, [F.linear(x.double(), weight.double()) + 1])

    run_ranks(2, on_rank)


def test_whole_numbers_in_floats_are_extents():
    with FusionDefinition() as fd:
        x, n = fd.define_tensor([-1]), fd.define_scalar(DataType.Int)
        one, two = 49 * ops.reciprocal(n), fd.define_scalar(2.0)
        rows = ops.reshape(x, [two, one * 3])
        for output in [
            ops.slice(rows, [0, one], [two, one + two]),
            ops.select(rows, one - 1, 0),
            ops.pad(x, [one, two]),
            ops.topk(x, one * 2)[0],
            ops.triu(rows, one),
            ops.iota(ops.cast(one, DataType.Float) * 7) + ops.full([one], 1, DataType.Int),
        ]:
            fd.add_output(output)
        with pytest.raises(RuntimeError, match="whole number .* but is 2.5"):
            ops.reshape(x, [fd.define_scalar(2.5), -1])
    x = torch.arange(6.0)
    rows = x.view(2, 3)
    expected = rows[:, 1:], rows[0], F.pad(x, [1, 2]), x.topk(2)[0], rows.triu(1), torch.arange(7) + 1
    assert 49 * (1 / 49) != 1
    assert_matches(fd.execute([x, 49]), expected)
    for n, value in [(98, "1.5"), (0, "inf")]:
        with pytest.raises(RuntimeError, match=f"reshape at test_nvfuser_api.py:.* whole number .* but is {value}"):
            fd.execute([x, n])


def test_tensors_with_no_axes():
    def ours(x, row, value, i):
        return (
            *(ops.index_select(x, i + 1, 1), ops.index_select(value, i, 0), ops.select(x, i - 1, 0)),
            *(ops.gather(row, i, 0), ops.take_along_axis(value, i, -1), ops.embedding_fwd(i, x, max_norm=99.0)),
            *(ops.scatter(row, i, value, 0), ops.scatter(value, i, 7, 0)),
            *(ops.argsort(value, -1), *ops.topk(value, 1), ops.argmax(value, 0), ops.cumprod(value, 0)),
            *(ops.sum(value, [0], keepdim=True), ops.max(value, -1), *ops.var_mean(value, [], correction=0)),
        )

    def eager(x, row, value, i):
        return (
            *(x.index_select(1, i + 1), value.index_select(0, i), x[-1]),
            *(row.gather(0, i), value, x[0]),
            *(row.scatter(0, i, value), value.scatter(0, i, 7)),
            *(value.argsort(-1), *value.topk(1), value.argmax(0), value.cumprod(0)),
            *(value.sum(0, keepdim=True), value.amax(-1), *torch.var_mean(value, correction=0)),
        )

    inputs = torch.randn(3, 4), torch.randn(4), torch.tensor(2.5), torch.tensor(0)
    assert_matches(define(ours, *inputs).execute(inputs), eager(*inputs))
    with pytest.raises(RuntimeError, match="axis 1 is out of range"):
        define(lambda value: ops.cumsum(value, 1), inputs[2])


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_what_is_written_into_a_sharded_input_is_returned_as_it(axis):
    x, other, mesh = torch.randn(5, 4), torch.randn(5, 4), DeviceMesh(range(2))

    def on_rank(rank):
        with FusionDefinition() as fd:
            a, b = split(fd.define_tensor([5, 4]), mesh, axis), split(fd.define_tensor([5, 4]), mesh, 0)
            result = b + a
            fd.add_output(a)
            fd.add_output(result, a)
            fd.add_output(result)
        inputs = shards(fd, x.clone(), other)
        results = fd.execute(inputs)
        assert [out.data_ptr() for out in results] == [inputs[0].data_ptr()] * 2
        assert_matches(results, [shards(fd, x + other, other)[0]] * 2)

    run_ranks(2, on_rank)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [(ops.linear, [(2, 4), (1, 4), (5,)]), (ops.linear, [(2, 1), (3, 4)]), (ops.matmul, [(2, 4), (1, 3)])],
)
def test_a_product_stretches_neither_its_weight_nor_its_contracted_axis(function, shapes, static):
    inputs = list(map(torch.ones, shapes))
    with pytest.raises(RuntimeError, match="has extent 1, but goes with an axis of extent [45]"):
        define(function, *inputs, static=static).execute(inputs)


def test_manual_execute_and_execute_exclude_each_other():
    inputs, manual, automatic = list(torch.randn(2, 5, 1, 4)), scaled_sum(), scaled_sum()
    with PythonProfiler(auto_scheduled=False) as profiler:
        assert_matches(
            manual.manual_execute(inputs),
            MultiDeviceExecutor(automatic.fusion, MultiDeviceExecutorParams()).run(inputs),
        )
    assert manual.ke.is_compiled() and profiler.profile.kernel_profiles[0].scheduler == "user"
    automatic.execute(inputs)
    for call in (manual.execute, automatic.manual_execute):
        with pytest.raises(AssertionError):
            call(inputs)


def test_equal_fusions_share_an_executor_cache():
    cache, fds = meshfuser.LRUCache(2), [scaled_sum() for _ in range(3)]
    split(fds[2].fusion.inputs()[0], DeviceMesh([0]), 0)
    assert fds[0].fusion == fds[1].fusion != fds[2].fusion
    for fd in fds:
        fd.fec = cache.cache_compile(fd.fusion)
        del fd._fusion
    inputs = list(torch.randn(2, 5, 1, 4))
    fds[0].execute(inputs)
    assert [fd.fec.is_compiled(inputs) for fd in fds] == [True, True, False]
    assert cache.num_fusions() == 2 and "Cache Hits: 1" in cache.stats()
    cached = meshfuser.LruFusionCache(max_fusions=4)(scaled_sum)
    assert cached().fec is cached().fec and cached.num_fusions() == 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_profiler_counts_one_collective_for_a_reduce_scattered_linear(ranks):
    mesh, whole = DeviceMesh(range(ranks)), (torch.randn(4, 6), torch.randn(5, 6), torch.randn(5))

    def on_rank(rank):
        fd = define(lambda x, w, b: split(ops.linear(split(x, mesh, 1), split(w, mesh, 1), b), mesh, 0), *whole)
        with PythonProfiler() as profiler:
            assert_matches(fd.execute(shards(fd, *whole)), mesh.shard_tensor(F.linear(*whole), 0))
        return profiler.profile

    for profile in run_ranks(ranks, on_rank):
        schedulers = [kernel.scheduler for kernel in profile.kernel_profiles]
        assert schedulers == (["matmul", "communication", "pointwise"] if ranks > 1 else ["matmul"])
        assert profile.fusion_id >= 0 and profile.segments == len(schedulers) and profile.output_bytes == 80 // ranks
        assert all(kernel.name and kernel.time_ms > 0 for kernel in profile.kernel_profiles)


def test_reduction_axes_count_in_domains_only():
    with FusionDefinition() as fd:
        x, w = fd.define_tensor([2, 3, 4]), fd.define_tensor([5, 4])
        out, kept = ops.linear(x, w), ops.sum(x, [1], keepdim=True)
    assert (out.ndim, [axis.is_reduction() for axis in out.get_logical_domain()]) == (3, [False] * 3 + [True])
    assert repr(out.outer_split(-2, 5).domain()) == "[2, 3, 5, 1, r{4}]" and repr(kept.domain()) == "[2, b{1}, 4]"
    assert out.definition().input(1) == w and x.uses()[0].output(0) == out and w in fd.fusion.inputs()


def test_the_class_api(nvfuser):
    nvfuser.FusionCache.reset()
    for _ in range(2):
        with nvfuser.FusionDefinition() as fd:
            q = fd.define_tensor([-1, -1, -1, -1])
            for output in ops.sdpfa_fwd(q, q, q, None, fd.define_scalar(True), None):
                fd.add_output(output)
            fd.add_output((q == q) & (1 - abs(q) ** 2 < 2))
    q = torch.randn(2, 2, 3, 8)
    out, _, seed, offset, everywhere = fd.execute([q], profile=True)
    assert_matches([out], F.scaled_dot_product_attention(q, q, q, is_causal=True))
    assert (seed.dtype, seed.shape, offset.shape, everywhere.all()) == (i64, (), (), True)
    assert fd.profile().segments > 0 and repr(fd).startswith("def nvfuser_fusion_id0(")
    assert nvfuser.FusionCache.get().num_fusions() == 1
    assert "0.2.9" < nvfuser.version() == "0.2.24+git1" and meshfuser.version() >= nvfuser.nvfuser_version.Version(
        "0.2.34"
    )
