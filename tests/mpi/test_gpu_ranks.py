"""Ranks on GPUs, or with --stand-ins on those for NCCL and for CUDA graphs."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard

import meshfuser
from meshfuser._comm.nccl import Nccl
from meshfuser._comm.world import world
from meshfuser._runtime import replay
from meshfuser._sharding.reshard import LARGE_SUM
from support.dtensors import placed, whole
from support.programs import assert_matches, kinds

pytestmark = pytest.mark.mpi
CALLS = 8


@pytest.fixture(autouse=True)
def replays(multidevice_test, device, pytestconfig, monkeypatch):
    """Gives a list with an entry for each replay."""
    if multidevice_test.size == 1 or (device.device == "cpu" and not pytestconfig.getoption("--stand-ins")):
        pytest.skip("needs several ranks, and GPUs or --stand-ins")
    made, run = [], replay._Graph.replay
    monkeypatch.setattr(replay._Graph, "replay", lambda graph, inputs: made.append(graph) or run(graph, inputs))
    monkeypatch.setattr(replay, "RUNS_BEFORE_CAPTURE", 1)
    return made


def test_the_transport_is_nccl(line):
    assert type(world().transport(world().everyone, torch.empty(0, device=line.device_type).device)) is Nccl


def mlp(x, up, down):
    return F.linear(F.gelu(F.linear(x, up)), down) + x


def weights_on(mesh):
    weights = torch.randn(24, 16) / 4, torch.randn(16, 24) / 4
    others = [Replicate()] * (mesh.ndim - 1)
    return weights, [placed(x, mesh, *others, Shard(dim)) for dim, x in enumerate(weights)]


def test_a_graph_holds_the_collective(line, replays):
    compiled, (weights, shards) = meshfuser.compile(mlp), weights_on(line)
    xs = [torch.randn(5, 16) for _ in range(CALLS)]
    inputs = [placed(x, line, Replicate()) for x in xs]
    assert_matches([whole(compiled(x, *shards)) for x in inputs], [mlp(x, *weights) for x in xs])
    assert kinds(compiled.plan(inputs[0], *shards)) == ["all_reduce"] and len(replays) >= CALLS // 2


def test_no_rank_replays_when_one_cannot(line, replays):
    compiled, (weights, shards), x = meshfuser.compile(mlp), weights_on(line), torch.randn(5, 16)
    mine, others, counts = placed(x, line, Replicate()), [placed(w, line, Shard(d)) for d, w in enumerate(weights)], []
    for call in range(14):
        given = others if call > 3 and line.get_rank() == 1 else shards
        assert_matches([whole(compiled(mine, *given))], mlp(x, *weights))
        counts.append(len(replays))
    assert counts[3] == counts[5] < counts[-1]  # until all have captured again


def test_two_communicators_in_one_graph(grid, replays):
    def step(x, up, down):
        y = mlp(x, up, down)
        return y.sum(0), (y * x).amax(0), y.T @ y

    compiled, (weights, shards) = meshfuser.compile(step), weights_on(grid)
    xs = [torch.randn(6, 16) for _ in range(CALLS)]
    for x, mine in [(x, placed(x, grid, Shard(0), Replicate())) for x in xs]:
        assert_matches(list(map(whole, compiled(mine, *shards))), step(x, *weights))
    assert replays


def test_ranks_that_were_seeded_apart_replay_the_same_fresh_values(line, replays):
    compiled = meshfuser.compile(lambda x: torch.rand_like(total := x.sum(0)) + total)
    x = placed(torch.zeros(8, 20), line, Shard(0))
    torch.manual_seed(line.get_rank())
    draws = torch.stack([compiled(x).to_local().cpu() for _ in range(CALLS)])
    everyone = [None] * line.size()
    torch.distributed.all_gather_object(everyone, draws.tolist())
    assert everyone == everyone[:1] * line.size() and len(draws.unique(dim=0)) == CALLS and replays


def test_replicated_inputs_that_differ_are_refused_between_replays(line, replays):
    compiled, (_, shards) = meshfuser.compile(mlp), weights_on(line)
    x = torch.randn(5, 16).to(line.device_type)
    for _ in range(CALLS):
        compiled(x, *shards)
    x.add_(line.get_rank())
    with pytest.raises(RuntimeError, match="is replicated, but its values"):
        for _ in range(2):
            compiled(x, *shards)
    assert replays


@pytest.mark.parametrize("placement", [Replicate(), Shard(1)])
def test_a_large_sum_of_small_floats(line, placement):
    terms = torch.randn(line.size(), LARGE_SUM + 1).bfloat16()
    inputs = placed(torch.ones(1, line.size()).bfloat16(), line, Shard(1)), placed(terms, line, Shard(0))
    compiled = meshfuser.compile(lambda a, b: (a @ b).redistribute(placements=[placement]))
    assert [x.bytes for x in compiled.plan(*inputs).collectives] == [terms[0].nbytes]
    assert_matches([whole(compiled(*inputs))], terms.float().sum(0, keepdim=True).bfloat16(), tolerance=0)
