"""Implements the MPI transport. Importing this module starts MPI."""

import atexit
import ctypes
import itertools
import os
import sys
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Any, TypeVar

import mpi4py.run
import torch
from mpi4py import MPI
from torch import Tensor

from meshfuser._base.libraries import address
from meshfuser._comm.transport import (
    Counts,
    Group,
    NativeCall,
    Repeatable,
    Wait,
    all_reduce_by_exchange,
    done,
    reduce_scatter_by_exchange,
    repeatable,
)
from meshfuser._core import LibraryFunction, Mailbox

T = TypeVar("T")
# Before version 4, MPI counts in 32 bits, and some libraries count bytes that way inside. Larger messages go in pieces.
PIECE_BYTES = 1 << 30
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


def _pieces(tensor: Tensor, counts: Counts) -> list[tuple[int, MPI.buffer]]:
    """Splits each rank's part of a tensor into (rank, message) pairs. An empty part has no message."""
    ends = itertools.accumulate((count * tensor.itemsize for count in counts), initial=tensor.data_ptr())
    return [
        (rank, MPI.buffer.fromaddress(start, min(PIECE_BYTES, end - start)))
        for rank, (begin, end) in enumerate(itertools.pairwise(ends))
        for start in range(begin, end, PIECE_BYTES)
    ]


def _is_narrow(source: Tensor) -> bool:
    """Tells whether a tensor holds 16-bit floats, which MPI cannot sum."""
    return source.is_floating_point() and source.itemsize == 2


def _mailbox(communicator: MPI.Intracomm) -> Mailbox | None:
    """Makes a shared-memory mailbox for ranks that are all on one host. Its memory lasts until MPI ends.

    Some setups have no shared windows, such as Open MPI's over UCX. Then no rank gets a mailbox.
    """
    rank, size = communicator.rank, communicator.size
    mailbox = None
    with suppress(MPI.Exception, NotImplementedError):
        memory, _ = MPI.Win.Allocate_shared(0 if rank else Mailbox.bytes_for(size), comm=communicator).Shared_query(0)
        mailbox = Mailbox(memory.address, rank, size, communicator.Iprobe)
    return mailbox if communicator.allreduce(mailbox is not None, MPI.LAND) else None


class Mpi:
    def __init__(self, communicator: MPI.Intracomm | None = None, is_on_one_host: bool = False) -> None:
        # By default a duplicate, so that no message of ours can match one of the user's.
        self._communicator = communicator or MPI.COMM_WORLD.Dup()
        self.rank, self.size = self._communicator.rank, self._communicator.size
        self._mailbox = _mailbox(self._communicator) if is_on_one_host and self.size > 1 else None

    def among(self, neighbours: Collection[int], group: Group, purpose: str) -> "Mpi":
        """Makes a transport for `group`, whose ranks alone must call this. `neighbours` are the ranks on this host."""
        tag = int.from_bytes(f"{purpose} {group}".encode()) % 32749  # so that the making of another does not match
        communicator = self._communicator.Create_group(self._communicator.group.Incl(group), tag)
        return Mpi(communicator, all(rank in neighbours for rank in group))

    def on_this_host(self, value: T) -> tuple[int, list[T]]:
        """Gives this rank's number among those on its host, and the `value` of each of them."""
        host = self._communicator.Split_type(MPI.COMM_TYPE_SHARED)
        found = host.Get_rank(), host.allgather(value)
        host.Free()
        return found

    def _collective(self, name: str, later: bool, *arguments: object) -> Wait:
        if later:
            return getattr(self._communicator, f"I{name.lower()}")(*arguments).Wait
        getattr(self._communicator, name)(*arguments)
        return done

    def _trade(self, sent: Sequence[tuple[int, MPI.buffer]], received: Sequence[tuple[int, MPI.buffer]]) -> Wait:
        requests = [self._communicator.Irecv(piece, rank) for rank, piece in received]
        requests += [self._communicator.Isend(piece, rank) for rank, piece in sent]
        return partial(MPI.Request.Waitall, requests)

    def _summing_mailbox(self, count: int, dtype: torch.dtype) -> Mailbox | None:
        """Gives the mailbox if it suits this sum.

        In a mailbox each rank reads all the others' terms. For more than two ranks and many terms, MPI moves less.
        """
        is_quicker = self.size == 2 or self.size * count * dtype.itemsize <= 4 * Mailbox.letter_bytes
        return self._mailbox if is_quicker and dtype is torch.float32 else None

    def all_reduce(self, source: Tensor, result: Tensor, *, later: bool = False) -> Wait:
        if not later and (mailbox := self._summing_mailbox(len(source), source.dtype)):
            mailbox.sum(source.data_ptr(), result.data_ptr(), len(source))
            return done
        if _is_narrow(source):
            return all_reduce_by_exchange(self, source, result, self.rank, self.size)
        if source.nbytes <= PIECE_BYTES:
            return self._collective("Allreduce", later, _message(source), _message(result))
        pairs = zip(*(x.split(PIECE_BYTES // x.itemsize) for x in (source, result)), strict=True)
        waits = [self.all_reduce(*pair, later=later) for pair in pairs]
        return lambda: [wait() for wait in waits]

    def native_all_reduce(self, count: int, dtype: torch.dtype) -> NativeCall | None:
        if mailbox := self._summing_mailbox(count, dtype):
            return mailbox.native_sum(), [mailbox.address, "source", "result", count]
        if dtype not in _SUMMED or count * dtype.itemsize > PIECE_BYTES:
            return None
        handles = [ctypes.c_int64(x.handle).value for x in (_SUMMED[dtype], MPI.SUM, self._communicator)]
        function = LibraryFunction(address(MPI.__file__, "MPI_Allreduce"), "MPI_Allreduce")
        return function, ["source", "result", count, *handles]

    def reduce_scatter(self, source: Tensor, result: Tensor, counts: Counts, *, later: bool = False) -> Wait:
        if source.nbytes > PIECE_BYTES or _is_narrow(source):
            return reduce_scatter_by_exchange(self, source, result, counts)
        if self.size == 2 and source.nbytes >= Mailbox.letter_bytes:  # MPI's own would copy the terms twice more
            mine, theirs = (source.split(list(counts))[rank] for rank in (self.rank, 1 - self.rank))
            sent, received = ([(1 - self.rank, piece) for _, piece in _pieces(x, [len(x)])] for x in (theirs, result))
            wait = self._trade(sent, received)
            return lambda: (wait(), result.add_(mine))
        return self._collective("Reduce_scatter", later, _message(source), _message(result), counts)

    def all_gather(self, source: Tensor, result: Tensor, counts: Counts, *, later: bool = False) -> Wait:
        if result.nbytes > PIECE_BYTES:
            sent = [(rank, piece) for rank in range(self.size) for _, piece in _pieces(source, [len(source)])]
            return self._trade(sent, _pieces(result, counts))
        return self._collective("Allgatherv", later, _message(source), _message(result, counts))

    def gatherer(self, source: Tensor, result: Tensor) -> Repeatable:
        if mailbox := self._mailbox:
            post = partial(mailbox.post, source.data_ptr(), source.nbytes)
            return post, partial(mailbox.try_to_collect, result.data_ptr(), source.nbytes)
        messages = _message(source), _message(result)
        try:
            request = self._communicator.Allgather_init(*messages)  # it takes half the time
        except NotImplementedError:
            return repeatable(lambda: self._communicator.Iallgather(*messages).Test)
        return request.Start, request.Test

    def all_to_all(
        self, source: Tensor, result: Tensor, sent: Counts, received: Counts, *, later: bool = False
    ) -> Wait:
        # Always pair by pair, because no rank knows whether another's part is too large for MPI's own all-to-all.
        return self._trade(_pieces(source, sent), _pieces(result, received))


class Roll:
    def __init__(self) -> None:
        self._communicator = MPI.COMM_WORLD.Dup()
        self._said: list[MPI.Request] = []

    @staticmethod
    def is_possible() -> bool:
        return MPI.Query_thread() == MPI.THREAD_MULTIPLE

    def say(self, text: str) -> None:
        me, size = self._communicator.rank, self._communicator.size
        self._said = [
            self._communicator.Isend(text.encode(errors="replace"), rank) for rank in range(size) if rank != me
        ]

    def heard(self) -> dict[int, str]:
        found = {}
        status = MPI.Status()
        while message := self._communicator.Improbe(status=status):
            message.Recv(text := bytearray(status.Get_count()))
            found[status.source] = text.decode()
        return found

    def end_job(self) -> None:
        _abort()


def _abort() -> None:
    time.sleep(0.2)  # or the launcher may end the job before it has passed the last words on
    MPI.COMM_WORLD.Abort(1)


def abort_on_uncaught_exception() -> None:
    """Makes an uncaught exception end the job, or this rank would wait in MPI_Finalize for ranks that wait for it."""
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        try:
            sys.stderr = sys.__stderr__  # a hook around this one, as torch.distributed's is, may hold the text back
            report(kind, error, traceback)
            print(end="", file=sys.stderr, flush=True)
            sys.stdout.flush()
        finally:
            _abort()

    sys.excepthook = hook


def at_clean_exit(function: Callable[[], None]) -> None:
    """Registers a function to run when this process exits.

    It is skipped if MPI is over, in a forked child, and when mpi4py's runner is about to end the job for a failure.
    """
    pid = os.getpid()
    statuses: list[object] = []
    set_abort_status = mpi4py.run.set_abort_status

    def note(status: Any) -> None:
        statuses.append(getattr(status, "code", status))
        set_abort_status(status)

    def at_exit() -> None:
        if os.getpid() == pid and not any(statuses) and not MPI.Is_finalized():
            function()

    mpi4py.run.set_abort_status = note
    atexit.register(at_exit)
