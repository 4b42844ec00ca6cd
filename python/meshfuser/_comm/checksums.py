"""Lets ranks find out, inside the check that starts a call, that their replicated inputs differ.

Each rank sends one number, the sum of its inputs' checksums times a weight. Among the n ranks that hold one input, the
first has the weight 1 - n and the others have 1. So all ranks' numbers add up to zero if the values agree, whichever
ranks share which input. Only otherwise are the single checksums exchanged, to name the input and the rank.

For example, if ranks 0 to 2 share an input with the checksum a, and ranks 1 and 2 also share one with the checksum b,
they send -2a, a - b and a + b.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshfuser._base.dtypes import TORCH_DTYPE, itemsize
from meshfuser._comm.transport import Group
from meshfuser._core import Checksum, DataType, checksum

SMALL_BYTES = 64 << 10  # an input up to this size is compared at every call, which takes a few microseconds
_COLUMNS = 4096
# What identifies some values on every rank, what to call them, and their checksum.
Entry = tuple[str, str, int]


@dataclass(frozen=True)
class Replica:
    """Describes an input that must have the same values on all the ranks in `peers`."""

    position: int
    number: int  # the same on every rank, which the position need not be
    name: str
    dtype: DataType
    shape: tuple[int, ...]
    peers: Group
    is_compared_if_large: bool

    @property
    def is_always_compared(self) -> bool:
        """Tells whether it is compared at every call, and not only at a program's first."""
        return self.is_compared_if_large or math.prod(self.shape) * itemsize(self.dtype) <= SMALL_BYTES

    @property
    def salt(self) -> int:
        return self.number << 20 | self.peers[0]

    def weight(self, rank: int) -> int:
        return 1 - len(self.peers) if rank == self.peers[0] else 1

    def dense(self, inputs: Sequence[object]) -> Tensor:
        x = inputs[self.position]
        if isinstance(x, Tensor):
            return x.detach().contiguous()
        return torch.tensor(x, dtype=TORCH_DTYPE[self.dtype], device="cpu")


def checksum_of(x: Tensor, salt: int = 0) -> int:
    """Hashes a tensor's values. For one on a GPU, it waits."""
    x = x.detach().contiguous().cpu()
    return checksum(x.data_ptr(), x.nbytes, salt)


def _summary(x: Tensor) -> Tensor:
    """Gives a small tensor's bytes, and for a large one those of the row and column sums of its bits."""
    flat = x.as_strided([x.numel()], [1]).view(torch.uint8)
    if len(flat) <= SMALL_BYTES:
        return flat
    rows = len(flat) // _COLUMNS
    words = flat[: rows * _COLUMNS].view({1: torch.uint8, 2: torch.int16}.get(x.itemsize, torch.int32)).view(rows, -1)
    return torch.cat([words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8), flat[rows * _COLUMNS :]])


class _InFlight:
    """Holds summaries of a call's inputs as they are copied from a GPU, ahead of that call's kernels."""

    def __init__(self, replicas: Sequence[Replica], inputs: Sequence[object], check_round: int) -> None:
        summaries = [_summary(replica.dense(inputs)) for replica in replicas]
        joined = torch.cat(summaries)
        self.check_round, self._lengths = check_round, list(map(len, summaries))
        self._bytes = joined.to("cpu", non_blocking=True)
        self._arrival = torch.cuda.current_stream(joined.device).record_event() if joined.is_cuda else None

    def checksums(self, replicas: Sequence[Replica]) -> list[int]:
        if self._arrival is not None:
            self._arrival.synchronize()  # it is over unless the host is a whole call ahead of the GPU
        parts = zip(replicas, self._bytes.split(self._lengths), strict=True)
        return [checksum_of(part, replica.salt) for replica, part in parts]


class Checksums:
    """Hashes one program's replicated inputs. Inputs on a GPU are compared at the program's next call."""

    def __init__(
        self,
        replicas: Sequence[Replica],
        rank: int,
        on_gpu: Collection[int],
        contiguous: Collection[int],
        check_round: Callable[[], int],
    ) -> None:
        """Takes the positions of the inputs that are `on_gpu` and `contiguous`, and a count of the checks so far."""
        self.replicas, self._rank, self._rounds = replicas, rank, check_round
        always = [replica for replica in replicas if replica.is_always_compared]
        self._now = [replica for replica in always if replica.position not in on_gpu]
        self._late = [replica for replica in always if replica.position in on_gpu]
        self._in_flight: _InFlight | None = None
        self._arrived: list[Entry] = []
        is_native = not self._late and all(replica.position in contiguous for replica in self._now)
        self._native = Checksum()
        for index, replica in enumerate(self._now):
            size = math.prod(replica.shape) * itemsize(replica.dtype)
            self._native.add_term(replica.position if is_native else index, size, replica.salt, replica.weight(rank))
        self.checksum: Callable[[list[Any]], int] | None = self._native if is_native else self._checksum
        if not always:
            self.checksum = None

    def _checksum(self, inputs: list[Any]) -> int:
        total = self._native([replica.dense(inputs) for replica in self._now])
        if not self._late or (torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()):
            return total
        earlier = self._in_flight
        self._in_flight = _InFlight(self._late, inputs, self._rounds())
        self._arrived = []
        if earlier is not None:
            for replica, value in zip(self._late, earlier.checksums(self._late), strict=True):
                total += replica.weight(self._rank) * value
                self._arrived.append(
                    (f"{replica.salt} {earlier.check_round}", f"{replica.name} in the call before", value)
                )
        return total % 2**64

    def entries(self, inputs: Sequence[object]) -> list[Entry]:
        """Gives the checksum of every replica, however large, and of those that have arrived late."""
        now = [(str(replica.salt), replica.name, checksum_of(replica.dense(inputs))) for replica in self.replicas]
        return [*now, *self._arrived]

    def forget(self) -> None:
        """Drops what is on its way, once a call has been judged in full."""
        self._in_flight, self._arrived = None, []
