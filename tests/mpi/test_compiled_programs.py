"""Torch functions of DTensors give the unsharded answer, through each frontend."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import meshfuser
from support.dtensors import check, placed, through_dynamo, whole
from support.programs import assert_matches, kinds
from support.torch_programs import PROGRAMS

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(3), pytest.mark.usefixtures("without_compiler")]
R = Replicate()


def check_placed_at_random(name, mesh, rounds):
    (function, *makers), rng = PROGRAMS[name], random.Random(name)
    for _ in range(rounds):
        wholes, operator = [make() for make in makers], rng.choice(["sum", "avg", "max"])
        choices = [
            [R, *map(Shard, range(x.ndim)), *map(Shard, range(x.ndim))] + [Partial(operator)] * x.is_floating_point()
            for x in wholes
        ]
        inputs = [placed(x, mesh, *rng.choices(p, k=mesh.ndim)) for x, p in zip(wholes, choices, strict=True)]
        assert all(isinstance(x, DTensor) for x in check(function, wholes, inputs, tolerance=2e-4))


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sampled
def test_programs_on_a_line(line, name):
    check_placed_at_random(name, line, rounds=2)


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sampled
def test_programs_on_a_grid(grid, name):
    check_placed_at_random(name, grid, rounds=1)


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_on_a_cube(cube, name):
    check_placed_at_random(name, cube, rounds=1)


def test_strided_shards_stay_where_they_are(line, sent):
    size = line.size()
    x, weight = torch.randn(3, 4), torch.randn(4 * size, 4)
    inputs = [placed(x, line, R), placed(weight, line, _StridedShard(0, split_factor=2))]

    def swiglu(x, weight):
        gate, up = (hidden := F.linear(x, weight)).chunk(2, -1)
        return hidden, F.silu(gate) * up

    hidden, out = check(swiglu, [x, weight], inputs)
    assert sent == [] and (
        size == 1 or (hidden.placements, out.placements) == ((_StridedShard(1, split_factor=2),), (Shard(1),))
    )


@pytest.mark.parametrize("rows", [8, 9, 7])
def test_nested_shards_in_either_order(grid, sent, rows):
    x = torch.randn(rows, 3)
    for placements in [(Shard(0), Shard(0)), (_StridedShard(0, split_factor=2), Shard(0))]:
        out = meshfuser.compile(torch.neg)(given := placed(x, grid, *placements))
        assert out.placements == placements and torch.equal(out.to_local(), -given.to_local()) and sent == []
        assert meshfuser.compile(lambda x: x.argmax(0))(given).to_local().tolist() == x.argmax(0).tolist()
        sent.clear()


def test_random_values_are_those_of_one_process(line):
    def function(x):
        return F.dropout(x, 0.5), torch.randn_like(x), torch.multinomial(x.abs(), 2)

    x = torch.randn(9, 5)
    torch.manual_seed(3)
    expected = meshfuser.compile(function)(x.to(line.device_type))
    torch.manual_seed(3 + line.get_rank())  # the first rank's seed counts
    assert_matches(list(map(whole, meshfuser.compile(function)(placed(x, line, Shard(0))))), list(map(whole, expected)))


def test_an_op_with_no_rule_shows_in_the_plan(line):
    plan = meshfuser.compile(lambda x: x.renorm(2, 0, 1)).plan(placed(torch.randn(4, 3), line, Shard(1)))
    assert "aten.renorm" in str(plan) and kinds(plan) == ["all_gather"] * (line.size() > 1)


def test_each_placement_gets_its_own_plan_and_plain_tensors_are_replicated(line):
    compiled, (x, y) = meshfuser.compile(lambda x, y: (x @ y).tanh()), torch.randn(2, 4, 4, requires_grad=True)
    for p in [Shard(0), Shard(1), R, Partial(), Partial("avg"), Partial("max"), Shard(0)]:
        plain = y.detach().to(line.device_type).requires_grad_()
        check(lambda x, y: (x @ y).tanh(), [x, y], [placed(x, line, p), plain], lambda _: compiled)


def test_a_pending_norm_of_dtensors_own_is_resolved(line):
    x = torch.randn(5, 3)
    norm = torch.linalg.vector_norm(placed(x, line, Shard(0)))
    assert_matches([whole(meshfuser.compile(lambda n: n + 1)(norm))], x.norm() + 1)


def mlp(x, up, down):
    out = F.linear(F.gelu(F.linear(F.layer_norm(x, [3]), up)), down)
    return x + (out.redistribute(placements=x.placements) if isinstance(out, DTensor) else out)


@pytest.mark.parametrize(
    ("placements", "forward", "backward"),
    [
        ((R, Shard(0), Shard(1)), ["all_reduce"], ["all_reduce"]),
        ((Shard(1), Shard(0), Shard(1)), ["all_gather", "reduce_scatter"], ["all_gather", "reduce_scatter"]),
        ((Shard(0), R, R), [], ["all_reduce"] * 2),
    ],
    ids=["tensor", "sequence", "data"],
)
def test_the_collectives_of_a_parallel_mlp(line, sent, placements, forward, backward):
    wholes = [torch.randn(shape, requires_grad=True) for shape in [(4, 12, 3), (8, 3), (3, 8)]]
    inputs = [placed(x, line, p) for x, p in zip(wholes, placements, strict=True)]
    (out,) = check(mlp, wholes, inputs, tolerance=1e-3)
    expected = (forward, backward) if line.size() > 1 else ([], [])
    assert (sent[: len(forward)], sorted(sent[len(forward) :])) == expected and out.placements == placements[:1]


def test_output_placements(line, sent):
    a, b = torch.randn(4, 5), torch.randn(5, 4)
    inputs, wanted = [placed(a, line, Shard(1)), placed(b, line, Shard(0))], [(Shard(-1),), None, (Partial(),)]
    outputs = check(lambda a, b: (a @ b, -a, b), [a, b], inputs, meshfuser.compile(out_placements=wanted))
    assert [x.placements for x in outputs] == [(Shard(1),), (Shard(1),), (Partial(),)]
    assert sorted(sent) == ["all_gather", "reduce_scatter"] * (line.size() > 1)
    for bad, message in [
        ([[R]] * 2, "has 2 entries"),
        ([R, R], "each of 1 mesh axes"),
        ([Shard(2)], r"shape \[4, 4\]"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            meshfuser.compile(torch.mm, out_placements=bad)(*inputs)


@pytest.mark.filterwarnings("error:meshfuser runs")
@pytest.mark.parametrize("frontend", [meshfuser.compile, through_dynamo])
def test_code_on_local_shards_keeps_its_meaning(line, frontend):
    def function(x):
        local = (x * 2).to_local()
        return DTensor.from_local(local.view(2, 3).softmax(-1), line, [Shard(1)]).sum(0), local.sum()

    x = torch.randn(2, 3 * line.size(), requires_grad=True)
    expected = (x * 2).view(2, -1, 3).softmax(-1).flatten(1).sum(0)
    given = placed(x, line, Shard(1))
    out, mine = frontend(function)(given)
    out.to_local().square().sum().backward()
    assert type(mine) is torch.Tensor
    assert_matches(
        [whole(out), whole(mine), whole(given.grad)],
        [expected, 2 * x.view(2, -1, 3)[:, line.get_rank()].sum(), *torch.autograd.grad(expected.square().sum(), x)],
    )


@pytest.mark.filterwarnings("error:meshfuser runs")
@pytest.mark.parametrize("frontend", [meshfuser.compile, through_dynamo])
@pytest.mark.parametrize("by_sequence", [0, 1])
def test_modules_from_parallelize_module(line, sent, frontend, by_sequence):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 24), nn.GELU(), nn.Linear(24, 4))

    plain, x, layout = make(), torch.randn(2, 24, 4), Shard(1) if by_sequence else R
    styles = {"1": ColwiseParallel(input_layouts=layout), "3": RowwiseParallel(output_layouts=layout)}
    styles |= {"0": SequenceParallel()} if by_sequence else {}
    model = parallelize_module(make().to(line.device_type), line, styles, src_data_rank=None)
    out = frontend(model)(placed(x, line, layout).to_local())
    assert sent == (["all_gather", "reduce_scatter"] if by_sequence else ["all_reduce"]) * (line.size() > 1)
    out.square().sum().backward()
    plain(x).square().sum().backward()
    assert_matches([out], placed(plain(x), line, layout).to_local())
    assert_matches([whole(p.grad) for p in model.parameters()], [p.grad for p in plain.parameters()])


def test_a_mesh_that_does_not_fit_the_job(multidevice_test):
    size = multidevice_test.size
    with pytest.raises(RuntimeError, match=f"does not fit this job's {size} rank.*meshfuser run -n {size + 1}"):
        meshfuser.init_device_mesh((size + 1,))
