"""Defines the one interface behind which data moves between ranks."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from meshfuser._core import LibraryFunction

Group = tuple[int, ...]  # ranks, rising
Counts = Sequence[int]
# A function, and its arguments. The two names stand for the addresses of those tensors.
NativeCall = tuple[LibraryFunction, Sequence[int | Literal["source", "result"]]]


# Returns once the result is there. On a GPU it may instead order the current stream after it.
Wait = Callable[[], object]


def done() -> None:
    """Serves as the Wait of a collective that has already finished."""


# The first function starts a collective, any number of times. The second waits for it, or gives False until it ends.
Repeatable = tuple[Callable[[], object], Callable[[], object]]


def repeatable(begin: Callable[[], Callable[[], object]]) -> Repeatable:
    latest: dict[None, Callable[[], object]] = {}
    return lambda: latest.update({None: begin()}), lambda: latest[None]()


class Transport(Protocol):
    """Connects one group of ranks, which all make the same calls in the same order.

    Tensors are flat and contiguous, and the caller keeps them alive until it has waited. Counts are in elements,
    one for each rank of the group. Only the two calls that sum look at the values, which are then integers or
    floats of at least 16 bits. Those of 16 are added in float32 and rounded once. A call should not block if the
    caller will wait `later`.
    """

    def all_reduce(self, source: Tensor, result: Tensor, *, later: bool = False) -> Wait: ...

    def native_all_reduce(self, count: int, dtype: torch.dtype) -> NativeCall | None:
        """Gives the all-reduce as a C function call, if there is one. It must match another rank's `all_reduce`."""

    def reduce_scatter(self, source: Tensor, result: Tensor, counts: Counts, *, later: bool = False) -> Wait: ...

    def all_gather(self, source: Tensor, result: Tensor, counts: Counts, *, later: bool = False) -> Wait: ...

    def gatherer(self, source: Tensor, result: Tensor) -> Repeatable:
        """Prepares a small all-gather of equal parts, which can be started any number of times."""

    def all_to_all(
        self, source: Tensor, result: Tensor, sent: Counts, received: Counts, *, later: bool = False
    ) -> Wait: ...


class Staged:
    """Moves GPU tensors through a CPU transport. NCCL refuses ranks that share a GPU."""

    def __init__(self, host: Transport) -> None:
        self._host = host

    def _through(self, method: str, source: Tensor, result: Tensor, *counts: Counts, later: bool = False) -> Wait:
        buffers = source.cpu(), torch.empty_like(result, device="cpu")
        wait = getattr(self._host, method)(*buffers, *counts, later=later)
        return lambda: (wait(), result.copy_(buffers[1]))

    def __getattr__(self, method: str) -> Any:
        return partial(self._through, method)


def reduce_scatter_by_exchange(transport: Transport, source: Tensor, result: Tensor, counts: Counts) -> Wait:
    parts = result.new_empty(len(counts), len(result))
    wait = transport.all_to_all(source, parts.view(-1), counts, [len(result)] * len(counts), later=True)
    return lambda: (wait(), torch.sum(parts, 0, dtype=result.dtype, out=result))


def all_reduce_by_exchange(transport: Transport, source: Tensor, result: Tensor, position: int, size: int) -> Wait:
    """Has each rank add up all the terms of one part, so that no partial sum travels. It sends what a ring would."""
    if size == 2:
        terms = result.new_empty(size, len(result))
        gathered = transport.all_gather(source, terms.view(-1), [len(source)] * size, later=True)
        return lambda: (gathered(), torch.add(*terms, out=result))
    counts = [len(part) for part in source.tensor_split(size)]
    mine = result.new_empty(counts[position])
    summed = reduce_scatter_by_exchange(transport, source, mine, counts)
    return lambda: (summed(), transport.all_gather(mine, result, counts)())


def gather_text(transport: Transport, size: int, text: str) -> list[str]:
    """Gathers a text from each of the `size` ranks that a CPU transport connects."""
    mine = torch.frombuffer(bytearray(text.encode(errors="replace") + b"\0"), dtype=torch.uint8)
    lengths = torch.empty(size, dtype=torch.int64, device="cpu")
    transport.all_gather(lengths.new_tensor([len(mine)]), lengths, [1] * size)()
    counts = lengths.tolist()
    everyone = bytearray(sum(counts))
    transport.all_gather(mine, torch.frombuffer(everyone, dtype=torch.uint8), counts)()
    ends = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [everyone[begin : end - 1].decode() for begin, end in ends]
