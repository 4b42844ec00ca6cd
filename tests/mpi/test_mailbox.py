"""What ranks on one host exchange through shared memory."""

import sys
import time

import pytest
import torch

from meshfuser import FusionDefinition, ops
from meshfuser._comm.world import world
from meshfuser._core import Mailbox
from support.programs import kinds, split

pytestmark = pytest.mark.mpi(min_size=2)
LETTER = Mailbox.letter_bytes // 4


def summing(mesh):
    with FusionDefinition() as fd:
        fd.add_output(ops.sum(split(fd.define_tensor([mesh.size, -1]), mesh, 0), [0]))
    return fd


@pytest.mark.parametrize("count", [1, LETTER - 1, LETTER, LETTER + 1, 3 * LETTER + 5])
def test_sums_in_quick_succession(mesh, multidevice_test, count):
    fd, rank = summing(mesh), multidevice_test.rank
    terms = torch.randn(20, mesh.size, count, generator=torch.Generator().manual_seed(0))
    inputs = [x[rank : rank + 1].clone() for x in terms]
    totals = [fd.execute([x])[0] for x in inputs]
    torch.testing.assert_close(torch.stack(totals), terms.sum(1))
    assert kinds(fd.plan(inputs[:1])) == ["all_reduce"]


def test_a_waiting_rank_keeps_the_users_messages_moving(mesh, multidevice_test):
    if "mpi4py.MPI" not in sys.modules:
        pytest.skip("needs MPI")
    everyone, fd, rank = sys.modules["mpi4py.MPI"].COMM_WORLD, summing(mesh), multidevice_test.rank
    fd.execute([torch.ones(1, 2)])
    # A synchronous send ends only once its receiver's library has answered.
    letter = bytearray(b"?" if rank else b"!")
    request = everyone.Irecv(letter, 0) if rank == 1 else None
    everyone.Barrier()
    if rank == 0:
        time.sleep(0.1)
        everyone.Ssend(letter, 1)
    assert fd.execute([torch.ones(1, 2)])[0].tolist() == [mesh.size] * 2
    if request:
        request.Wait()
        assert letter == b"!"


def test_no_rank_has_a_mailbox_if_one_cannot(multidevice_test, monkeypatch):
    if "mpi4py.MPI" not in sys.modules:
        pytest.skip("needs MPI")
    mpi = sys.modules["meshfuser._comm.mpi"]
    make = mpi.Mailbox

    def refuse(*arguments):
        if multidevice_test.rank == 1:
            raise mpi.MPI.Exception(mpi.MPI.ERR_WIN)
        return make(*arguments)

    refuse.bytes_for, refuse.letter_bytes = make.bytes_for, make.letter_bytes
    monkeypatch.setattr(mpi, "Mailbox", refuse)
    transport, total = world().connect(world().everyone, "a test"), torch.empty(3)
    transport.all_reduce(torch.ones(3), total)()
    assert transport._mailbox is None and total.tolist() == [multidevice_test.size] * 3
