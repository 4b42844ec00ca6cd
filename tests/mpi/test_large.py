"""Tensors past 2^31 elements and messages past 2 GiB. The real sizes need --full, two ranks and 16 GB of memory."""

import sys

import pytest
import torch

from meshfuser import DataType, FusionDefinition, ops
from meshfuser._comm.world import world
from support.programs import kinds, split
from test_transports import check_each_collective

pytestmark = pytest.mark.mpi(min_size=2)
COUNT = 2**31 + 2**10


def test_messages_that_go_in_pieces(multidevice_test, monkeypatch):
    if mpi := sys.modules.get("meshfuser._comm.mpi"):
        monkeypatch.setattr(mpi, "PIECE_BYTES", 8)
    check_each_collective(world().transport(world().everyone), multidevice_test.rank, multidevice_test.size, "cpu")


@pytest.fixture
def pair(request, mesh):
    if not request.config.getoption("--full") or mesh.size != 2:
        pytest.skip("needs --full and 2 ranks")
    return mesh


def marked(shape, dtype, value):
    """Zeros, but for the two ends."""
    x = torch.zeros(shape, dtype=dtype)
    x.view(-1)[0], x.view(-1)[-1] = value, 2 * value
    return x


def marks(x):
    pieces = enumerate(x.reshape(-1).split(2**28))
    return {number * 2**28 + i: piece[i].item() for number, piece in pieces for i in piece.nonzero().view(-1).tolist()}


def test_kernels_and_an_all_gather(pair):
    with FusionDefinition() as fd:
        whole = split(ops.set(split(fd.define_tensor([COUNT], dtype=DataType.Bool), pair, 0)), pair)
        fd.add_output(ops.logical_and(whole, ops.gt(ops.iota(COUNT), 0)))
        fd.add_output(ops.sum(whole, [0]))
    inputs = [marked([COUNT // 2], torch.bool, 1)]
    later, total = fd.execute(inputs)
    assert list(marks(later)) == [COUNT // 2 - 1, COUNT // 2, COUNT - 1] and total == 4
    assert kinds(fd.plan(inputs)) == ["all_gather"] and fd.plan(inputs).kernels


@pytest.mark.parametrize("kind", ["all_reduce", "reduce_scatter"])
def test_a_sum(pair, multidevice_test, kind):
    count, rank = COUNT // 4, multidevice_test.rank
    with FusionDefinition() as fd:
        total = ops.sum(split(fd.define_tensor([2, count]), pair, 0), [0])
        fd.add_output(split(ops.set(total), pair, 0 if kind == "reduce_scatter" else None))
    inputs = [marked([1, count], torch.float32, 1 + 10 * rank)]
    expected = {0: 12, count - 1: 24} if kind == "all_reduce" else [{0: 12}, {count // 2 - 1: 24}][rank]
    assert marks(fd.execute(inputs)[0]) == expected and kinds(fd.plan(inputs)) == [kind]


def test_a_move_to_another_rank(pair, multidevice_test):
    with FusionDefinition() as fd:
        x = split(fd.define_tensor([COUNT], dtype=DataType.Char), type(pair)([0]))
        fd.add_output(split(ops.set(x), type(pair)([1])))
    rank = multidevice_test.rank
    (moved,) = fd.execute([torch.empty(0, dtype=torch.int8) if rank else marked([COUNT], torch.int8, 3)])
    assert marks(moved) == ({0: 3, COUNT - 1: 6} if rank else {})
