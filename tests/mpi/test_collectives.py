"""Every collective over the launcher's real transport, with even, uneven and empty shards."""

import pytest
import torch

from meshfuser import DeviceMesh, ops
from support.programs import assert_matches, define, shards, split
from support.ranks import local_part

pytestmark = pytest.mark.mpi
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int32, torch.bool, torch.complex64]


@pytest.fixture
def check(device, sent, multidevice_test):
    def check(function, x, expected, calls=None):
        fd = define(function, x, static=True)
        sent.clear()
        results = device.execute(fd, shards(fd, x))
        assert_matches(results, local_part(expected, fd, 0, multidevice_test.rank))
        assert calls is None or sent == (calls if multidevice_test.size > 1 else [])
        return results[0]

    return check


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(12, 12), (7, 5), (1, 2), (0, 3)])
def test_each_collective(check, mesh, shape, dtype):
    x = torch.randint(-2, 3, shape).to(dtype)
    several = ["all_gather"] if x.shape[0] else None  # shards of nothing are all alike, so they may stay
    check(lambda x: split(ops.set(split(x, mesh, 0)), mesh), x, x, several)
    check(lambda x: split(ops.set(split(x, mesh, 1, inner=True)), mesh), x, x, ["all_gather"])
    check(lambda x: split(ops.set(split(x, mesh, 0)), mesh, 1), x, x, ["all_to_all"])
    if shape[0] > 1:
        check(lambda x: ops.sum(split(x, mesh, 0), [0]), x, x.sum(0), ["all_reduce"])
        check(lambda x: split(ops.sum(split(x, mesh, 0), [0]), mesh, 1), x, x.sum(0), ["reduce_scatter"])


def test_scatter_to_and_gather_from_one_rank(check, mesh):
    x, last = torch.randn(7, 3), DeviceMesh([mesh.size - 1])
    check(lambda x: split(ops.set(split(x, last)), mesh, 0), x, x, ["all_to_all"])
    check(lambda x: split(ops.set(split(x, mesh, 0)), last), x, x, ["all_to_all"])


def test_a_mesh_of_some_ranks_in_another_order(check, mesh):
    x, some = torch.randn(7, 3), DeviceMesh(range(mesh.size - 1, -1, -2))
    check(lambda x: split(ops.set(split(x, some, 0)), some), x, x)
    check(lambda x: ops.sum(split(x, some, 0)), x, x.sum())


def test_max_keeps_nan_on_every_rank(check, mesh):
    x = torch.randn(8, 8).fill_diagonal_(torch.nan)[:, :6].contiguous()
    x[:, 5] = 1
    check(lambda x: ops.max(split(x, mesh, 0), [0]), x, x.amax(0))


def test_a_sum_is_bit_identical_on_every_rank(check, mesh):
    x = torch.randn(8, 20_000)
    total = check(lambda x: ops.sum(split(x, mesh, 0), [0]), x, x.sum(0))
    fd = define(lambda x: split(ops.set(split(x, mesh, 0)), mesh), torch.empty(mesh.size, 20_000), static=True)
    (everyone,) = fd.execute([total[None]])
    assert torch.equal(everyone, total.expand_as(everyone))


def test_the_ranks_of_a_host_are_numbered(multidevice_test):
    assert 0 <= multidevice_test.local_rank < multidevice_test.local_size <= multidevice_test.size
