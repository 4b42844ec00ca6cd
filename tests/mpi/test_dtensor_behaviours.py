"""What users of DTensor rely on: grad modes, biases, pending reductions and explicit mode."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor._utils import ExplicitRedistributionContext as TorchsContext

import meshfuser
from meshfuser import ExplicitRedistributionContext as Explicit
from meshfuser import ops
from support.dtensors import check, placed, whole
from support.programs import assert_matches, define, shards, split

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2, 3), pytest.mark.usefixtures("without_compiler")]
several_ranks = pytest.mark.mpi(min_size=2)
R, SUM, AVG = Replicate(), Partial("sum"), Partial("avg")


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
def test_every_grad_mode_gives_the_same_values_and_collectives(line, sent, mode):
    def function(x, up, bias, down):
        return torch.matmul(F.linear(x, up, bias).relu(), down)

    wholes = [torch.randn(shape, requires_grad=True) for shape in [(2, 3, 4), (6, 4), (6,), (6, 4)]]
    inputs = [placed(x, line, p) for x, p in zip(wholes, [R, Shard(0), Shard(0), Shard(0)], strict=True)]
    with mode():
        out = meshfuser.compile(function)(*inputs)
    assert_matches([whole(out)], function(*wholes))
    assert sent == ["all_reduce"] * (line.size() > 1) and out.requires_grad == (mode is torch.enable_grad)


@pytest.mark.parametrize("batch", [(), (3,)], ids=["addmm", "baddbmm"])
@pytest.mark.parametrize("explicit", [False, True])
def test_a_bias_counts_once(line, sent, batch, explicit):
    rank, op = len(batch), torch.baddbmm if batch else torch.addmm
    products = [(R, R, R), (Shard(rank), R, Shard(rank)), (R, Shard(rank + 1), Shard(rank + 1))]
    products += [(Shard(rank + 1), Shard(rank), SUM), (SUM, R, SUM), (R, AVG, AVG)] + [(Shard(0),) * 3] * rank
    biases = [(), (1,), (2,), (5, 1), (1, 2), (5, 2), *[(3, 1, 2), (3, 5, 2)] * rank]
    scales = itertools.cycle([{}, {"alpha": 2, "beta": -3}, {}, {"beta": 0}, {"alpha": 0}])
    for (left, right, result), shape in itertools.product(products, biases):
        scale, dtype = next(scales), torch.float32 if AVG in (left, right) else torch.int64
        wholes = [torch.randint(-4, 5, size).to(dtype) for size in [shape, (*batch, 5, 4), (*batch, 4, 2)]]
        inputs = [placed(x, line, p) for x, p in zip(wholes, [R, left, right], strict=True)]
        sent.clear()
        with Explicit(explicit):
            out = meshfuser.compile(op)(*inputs, **scale)
        assert_matches([whole(out)], op(*wholes, **scale))
        is_reduced = result.is_partial() and not explicit
        assert line.size() == 1 or (out.placements, len(sent)) == ((R if is_reduced else result,), is_reduced)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("pending", [SUM, AVG])
def test_linear_ops_keep_partial(line, sent, pending, dtype):
    def function(a, b, whole):
        return ((-a + b * 2 - whole) * whole / 4).t().sum(0, keepdim=True).expand(2, -1)

    wholes = list(torch.randint(-2, 3, (3, 4, 2)).to(dtype))
    inputs = [placed(x, line, p) for x, p in zip(wholes, [pending, pending, R], strict=True)]
    (requested,) = check(function, wholes, inputs, meshfuser.compile(out_placements=[pending]))
    with Explicit():
        explicit = meshfuser.compile(function)(*inputs)
    assert requested.placements == explicit.placements == (pending,) and sent == []
    assert torch.equal(requested.to_local(), explicit.to_local())
    assert check(function, wholes, inputs)[0].placements == (R,)


@pytest.mark.parametrize("placements", [(Shard(0), Shard(0)), (Shard(1), Shard(0)), (SUM, Shard(0)), (SUM, SUM)])
def test_linear_ops_on_fully_sharded_tensors(grid, sent, placements):
    wholes = list(torch.randn(2, 5, 3))
    with Explicit(strict=True):
        out = meshfuser.compile(lambda a, b: a * 2 - b / 4)(*(placed(x, grid, *placements) for x in wholes))
    assert_matches([whole(out)], wholes[0] * 2 - wholes[1] / 4)
    assert out.placements == placements and sent == []


@pytest.fixture
def mismatched(line):
    """A call that needs an all-to-all, and has been planned already."""
    compiled = meshfuser.compile(lambda a, b: a + b)
    inputs = [placed(torch.ones(12, 12), line, Shard(dim)) for dim in range(2)]
    compiled(*inputs)
    return lambda: compiled(*inputs)


@several_ranks
@pytest.mark.parametrize("context", [Explicit, TorchsContext])
def test_explicit_mode_refuses_before_it_sends(line, sent, mismatched, context):
    sent.clear()
    move = rf"all_to_all of b: f32\[12, 12@x\] to f32\[12@x, 12\], {48 * -(-12 // line.size())} bytes"
    for _ in range(2):
        with (
            context(),
            pytest.raises(RuntimeError, match=rf"^Implicit .* add at test_dtensor_behaviours.py:\d+: {move}"),
        ):
            mismatched()
    assert sent == []


@several_ranks
def test_explicit_mode_nests_warns_and_is_per_thread(mismatched, caplog):
    with Explicit():
        for inner in (Explicit(enable=False), TorchsContext(enable=False), Explicit(mode="warn")):
            with inner:
                mismatched()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(mismatched).result()
        with pytest.raises(RuntimeError, match="Implicit redistribution"):
            mismatched()
    mismatched()
    assert [record.message[:23] for record in caplog.records] == ["Implicit redistribution"]


@several_ranks
def test_what_is_written_or_free_is_allowed(line):
    x = torch.randn(6, 6)
    rows, columns, everywhere = (placed(x, line, p) for p in (Shard(0), Shard(1), R))
    written = meshfuser.compile(lambda a, b: (a @ b).redistribute(placements=[Shard(0)]).triu() + b)
    with Explicit(strict=True):
        out = written(columns, rows)
        with pytest.raises(RuntimeError, match="add at .* local_slice of b"):
            meshfuser.compile(lambda a, b: a + b)(rows, everywhere)
    with Explicit():
        meshfuser.compile(lambda a, b: a + b)(rows, everywhere)
        with pytest.raises(RuntimeError, match="relu at .* all_reduce of .* the result of mm at"):
            meshfuser.compile(lambda a, b: (a @ b).relu())(columns, rows)
    assert_matches([whole(out)], (x @ x).triu() + x)


@several_ranks
def test_explicit_mode_covers_backward(line):
    x, weight = (placed(torch.randn(4, 4, requires_grad=True), line, p) for p in (R, Shard(0)))
    out, tangent = meshfuser.compile(lambda x, w: F.linear(x, w))(x, weight), placed(torch.ones(4, 4), line, Shard(1))
    with Explicit():
        with pytest.raises(RuntimeError, match="mm in the backward of test_dtensor_behaviours.py:.* all_reduce"):
            out.backward(tangent)
        meshfuser.compile(lambda x, w: F.linear(x.redistribute(placements=[R]), w))(x, weight).backward(tangent)
    assert_matches([whole(x.grad)], torch.ones(4, 4) @ whole(weight))


@several_ranks
@pytest.mark.parametrize("is_written", [False, True])
def test_explicit_mode_applies_to_definitions(mesh, device, is_written):
    def product(a, b):
        out = ops.matmul(split(a, mesh, 1), split(b, mesh, 0))
        return split(ops.set(out), mesh) if is_written else out

    x = torch.randn(4, 4)
    fd = define(product, x, x, static=True)
    refusal = pytest.raises(RuntimeError, match="matmul at test_dtensor_behaviours.py:.* all_reduce")
    assert_matches(device.execute(fd, shards(fd, x, x)), x @ x)
    with Explicit(), contextlib.nullcontext() if is_written else refusal:
        device.execute(fd, shards(fd, x, x))
