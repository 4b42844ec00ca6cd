"""The MPI transport. Importing this module starts MPI."""

import ctypes
import itertools
import sys
import time
from collections.abc import Sequence
from types import TracebackType
from typing import Any, TypeVar

import torch
from mpi4py import MPI
from torch import Tensor

from meshfuser._codegen.cxx import address
from meshfuser._core import LibraryFunction
from meshfuser._runtime.transport import Counts, Group, NativeCall, Wait, done

T = TypeVar("T")
_SUMMED = {
    torch.float32: MPI.FLOAT,
    torch.float64: MPI.DOUBLE,
    torch.int8: MPI.INT8_T,
    torch.int16: MPI.INT16_T,
    torch.int32: MPI.INT32_T,
    torch.int64: MPI.INT64_T,
}
_OPAQUE = {1: MPI.UINT8_T, 2: MPI.UINT16_T, 4: MPI.UINT32_T, 8: MPI.UINT64_T, 16: MPI.C_DOUBLE_COMPLEX}


def _message(tensor: Tensor, counts: Sequence[int] | None = None) -> Any:
    memory = MPI.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes)
    datatype = _SUMMED.get(tensor.dtype) or _OPAQUE[tensor.itemsize]
    if counts is None:
        return memory, datatype
    return memory, (counts, [0, *itertools.accumulate(counts[:-1])]), datatype


class Mpi:
    def __init__(self, communicator: MPI.Intracomm | None = None) -> None:
        # By default a duplicate, so that no message of ours can match one of the user's.
        self._communicator = communicator or MPI.COMM_WORLD.Dup()
        self.rank, self.size = self._communicator.rank, self._communicator.size

    def among(self, group: Group) -> "Mpi":
        """Only the ranks of `group` take part in making it."""
        return Mpi(self._communicator.Create_group(self._communicator.group.Incl(group)))

    def on_this_host(self, value: T) -> tuple[int, list[T]]:
        """This rank's number among those on its host, and each one's `value`."""
        host = self._communicator.Split_type(MPI.COMM_TYPE_SHARED)
        found = host.Get_rank(), host.allgather(value)
        host.Free()
        return found

    def _collective(self, name: str, later: bool, *arguments: Any) -> Wait:
        if later:
            return getattr(self._communicator, f"I{name.lower()}")(*arguments).Wait
        getattr(self._communicator, name)(*arguments)
        return done

    def all_reduce(self, source: Tensor, result: Tensor, *, later: bool = False) -> Wait:
        return self._collective("Allreduce", later, _message(source), _message(result))

    def native_all_reduce(self, count: int, dtype: torch.dtype) -> NativeCall | None:
        if dtype not in _SUMMED:
            return None
        handles = (ctypes.c_int64(x.handle).value for x in (_SUMMED[dtype], MPI.SUM, self._communicator))
        return LibraryFunction(address(MPI.__file__, "MPI_Allreduce"), "MPI_Allreduce"), [count, *handles]

    def reduce_scatter(self, source: Tensor, result: Tensor, counts: Counts, *, later: bool = False) -> Wait:
        return self._collective("Reduce_scatter", later, _message(source), _message(result), counts)

    def all_gather(self, source: Tensor, result: Tensor, counts: Counts, *, later: bool = False) -> Wait:
        return self._collective("Allgatherv", later, _message(source), _message(result, counts))

    def all_to_all(
        self, source: Tensor, result: Tensor, sent: Counts, received: Counts, *, later: bool = False
    ) -> Wait:
        return self._collective("Alltoallv", later, _message(source, sent), _message(result, received))


def abort_on_uncaught_exception() -> None:
    """Otherwise this rank would wait in MPI_Finalize for ranks that are waiting for it."""
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        sys.stderr = sys.__stderr__  # a hook around this one, as torch.distributed's is, may be holding the text back
        report(kind, error, traceback)
        sys.stdout.flush()
        print(end="", file=sys.stderr, flush=True)
        time.sleep(0.2)  # or the launcher may end the job before it has passed the traceback on
        MPI.COMM_WORLD.Abort(1)

    sys.excepthook = hook
