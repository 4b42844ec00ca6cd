"""The MPI transport. Importing this module starts MPI."""

import itertools
import sys
from collections.abc import Sequence
from types import TracebackType
from typing import Any

import torch
from mpi4py import MPI
from torch import Tensor

from meshfuser._runtime.transport import Group

_SUMMED = {torch.float32: MPI.FLOAT, torch.float64: MPI.DOUBLE, torch.int32: MPI.INT32_T, torch.int64: MPI.INT64_T}
_OPAQUE = {1: MPI.UINT8_T, 2: MPI.UINT16_T, 4: MPI.UINT32_T, 8: MPI.UINT64_T, 16: MPI.C_DOUBLE_COMPLEX}


def _message(tensor: Tensor, counts: Sequence[int] | None = None) -> Any:
    memory = MPI.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes)
    datatype = _SUMMED.get(tensor.dtype) or _OPAQUE[tensor.itemsize]
    if counts is None:
        return memory, datatype
    return memory, (counts, [0, *itertools.accumulate(counts[:-1])]), datatype


class Mpi:
    def __init__(self) -> None:
        # Our own communicator, so that no message of ours can match one of the user's.
        self.world = MPI.COMM_WORLD.Dup()
        self._groups: dict[Group, MPI.Intracomm] = {tuple(range(self.world.size)): self.world}

    def host_position(self) -> tuple[int, int]:
        """This rank's number among those on its host, and their count."""
        host = self.world.Split_type(MPI.COMM_TYPE_SHARED)
        position = host.rank, host.size
        host.Free()
        return position

    def abort_on_uncaught_exception(self) -> None:
        """Otherwise this rank would wait in MPI_Finalize for ranks that are waiting for it."""
        report = sys.excepthook

        def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
            report(kind, error, traceback)
            sys.stdout.flush()
            sys.stderr.flush()
            MPI.COMM_WORLD.Abort(1)

        sys.excepthook = hook

    def _among(self, group: Group) -> MPI.Intracomm:
        if group not in self._groups:
            self._groups[group] = self.world.Create_group(self.world.group.Incl(group))
        return self._groups[group]

    def all_reduce(self, group: Group, source: Tensor, result: Tensor) -> None:
        self._among(group).Allreduce(_message(source), _message(result))

    def reduce_scatter(self, group: Group, source: Tensor, result: Tensor, counts: Sequence[int]) -> None:
        self._among(group).Reduce_scatter(_message(source), _message(result), counts)

    def all_gather(self, group: Group, source: Tensor, result: Tensor, counts: Sequence[int]) -> None:
        self._among(group).Allgatherv(_message(source), _message(result, counts))

    def all_to_all(
        self, group: Group, source: Tensor, result: Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> None:
        self._among(group).Alltoallv(_message(source, sent), _message(result, received))

    def barrier(self) -> None:
        self.world.Barrier()
