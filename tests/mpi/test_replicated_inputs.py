"""Ranks that are given different values for one replicated input all raise, and say which input and which rank."""

import os

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import meshfuser
from meshfuser import DataType, FusionDefinition
from meshfuser._comm import checksums
from meshfuser._comm.consistency import Checks
from meshfuser._comm.world import world
from support.dtensors import placed, whole
from support.programs import split

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.ranks(2, 3)]
LARGE = checksums.SMALL_BYTES // 4 + 1


@pytest.fixture
def odd(multidevice_test):
    return int(multidevice_test.rank == 1)


@pytest.fixture
def on_cpu(line):
    if line.device_type != "cpu":
        pytest.skip("on a GPU the error comes a call late")
    return line


@pytest.fixture
def checks(monkeypatch):
    return lambda level: monkeypatch.setattr(world().check(world().everyone), "checks", level)


def differing(name):
    return pytest.raises(RuntimeError, match=f"{name} is replicated, but its values on rank 1 are not those on rank")


def test_a_small_tensor_at_any_call(on_cpu, odd):
    weight = placed(torch.ones(3, 2 * on_cpu.size()), on_cpu, Shard(1))
    function = meshfuser.compile(lambda weight, batch: batch @ weight)
    batch = torch.arange(6.0).view(2, 3)
    transposed = batch.t().contiguous().t()
    for usual in batch, transposed, transposed if odd else batch:
        for _ in range(2):  # a first run, and a later one
            with differing("batch"):
                function(weight, usual * (1 + odd))
            assert [whole(function(weight, usual))[:, 0].tolist() for _ in range(2)] == [[3, 12]] * 2


def test_tensors_and_scalars_of_a_fusion_definition(mesh, odd):
    with FusionDefinition() as fd:
        x, shift = split(fd.define_tensor([-1, 2]), mesh, 0), fd.define_tensor([2])
        scale = fd.define_scalar(dtype=DataType.Double)
        fd.add_output(x * scale + shift, x)
    state = torch.ones(3, 2)
    fd.execute([state, torch.zeros(2), 2.0])
    with differing("tv1"):
        fd.execute([state, torch.tensor([0.0, odd]), 2.0])
    with differing(r"s\d"):
        fd.execute([state, torch.zeros(2), 2.0 + odd])
    assert state.eq(2).all()


def test_a_models_arguments_of_any_size_and_parameters_that_come_later(on_cpu, odd):
    model = meshfuser.parallelize(nn.Sequential(nn.Linear(LARGE, 4)), on_cpu, {"0.weight": [Shard(0)]})
    x = torch.ones(2, LARGE)
    expected = model(x)
    spoiled = x.clone()
    spoiled[1, 77] += odd
    with differing("input"):
        model(spoiled)
    assert torch.equal(model(x), expected)
    torch.manual_seed(odd)
    model.append(nn.Linear(4, LARGE, bias=False))
    with differing("1.weight"):
        model(x)


def test_a_gradient_that_differs(on_cpu, odd):
    model = meshfuser.parallelize(nn.Linear(2, 4), on_cpu, {"weight": [Shard(0)]})
    with differing("grad0"):
        (model(torch.ones(2)) * (1 + odd)).sum().backward()
    assert model.weight.grad is None


def test_the_settings(on_cpu, odd, checks):
    x, plain = placed(torch.ones(LARGE, on_cpu.size()), on_cpu, Shard(1)), torch.ones(LARGE, 1)
    spoiled = placed(torch.tensor(1.0 + odd), on_cpu, Replicate())
    checks(Checks.ALL_VALUES)
    function = meshfuser.compile(lambda x, other: x * other)
    function(x, plain)
    for other in plain + odd, spoiled:
        with differing("other"):
            function(x, other)
    checks(Checks.PLANS)
    assert meshfuser.compile(torch.mul)(x, torch.tensor(1.0 + odd)).to_local().eq(1 + odd).all()


def test_rank_local_tensors_are_left_alone(line, multidevice_test):
    rank, size = multidevice_test.rank, line.size()
    mine = torch.full((2,), float(rank), device=line.device_type)

    @meshfuser.compile
    def function(x, everywhere, mine):
        total = DTensor.from_local(mine * 2, line, [Partial()]).full_tensor()
        return x.to_local() + mine, x.sum().full_tensor() * mine, (everywhere * mine).to_local(), total

    x, everywhere = placed(torch.ones(2 * size), line, Shard(0)), placed(torch.ones(2), line, Replicate())
    for _ in range(2):
        found = [y[0].item() for y in function(x, everywhere, mine)]
        assert found == [1 + rank, 2 * size * rank, rank, size * (size - 1)]


def test_only_the_ranks_that_share_a_tensor_are_compared(grid):
    weight, row = placed(torch.ones(2, 4), grid, Replicate(), Shard(0)), grid.get_local_rank(0)
    function, x = meshfuser.compile(lambda x, weight: x @ weight), torch.ones(2, device=grid.device_type)
    for _ in range(2):
        assert function(x * row, weight).to_local().eq(2 * row).all()
    with pytest.raises(RuntimeError, match="x.* is replicated, but its values on rank 3 are not those on rank 2"):
        for _ in range(2):
            function(x * (grid.get_rank() == 3), weight)


@pytest.mark.parametrize("length", [5, 3 * LARGE])
def test_inputs_on_a_gpu_are_compared_a_call_late(line, odd, monkeypatch, length):
    """On a CPU, its tensors take the same path."""
    make = checksums.Checksums.__init__
    monkeypatch.setattr(checksums.Checksums, "__init__", lambda s, r, n, _, *rest: make(s, r, n, [0], *rest))
    model = meshfuser.parallelize(nn.Linear(length, 4), line, {"weight": [Shard(0)]})
    x = torch.arange(float(length), device=line.device_type)
    with torch.no_grad():
        expected, _ = model(x), model(x)
        model(x.roll(odd))
        with differing("input in the call before"):
            model(x)
        assert all(torch.equal(model(x), expected) for _ in range(2))


def test_a_forked_child_is_refused(on_cpu):
    x, total = placed(torch.ones(6), on_cpu, Shard(0)), meshfuser.compile(lambda x: x.sum())
    assert [whole(total(x)) for _ in range(2)] == [6, 6]
    if not (child := os.fork()):
        try:
            total(x)
        except RuntimeError as error:
            os._exit(0 if "is a fork of a rank" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0 and whole(total(x)) == 6
