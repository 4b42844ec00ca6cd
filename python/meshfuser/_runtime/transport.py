"""The one interface behind which data moves between ranks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from meshfuser._core import LibraryFunction

Group = tuple[int, ...]  # ranks, rising
Counts = Sequence[int]
# A function, and its arguments after the addresses of the source and the result.
NativeCall = tuple[LibraryFunction, list[int]]


# Returns once the result is there. On a GPU it may instead order the current stream after it.
Wait = Callable[[], object]


def done() -> None:
    """The Wait of a collective that has already finished."""


class Transport(Protocol):
    """Connects one group of ranks, which all make the same calls in the same order.

    Tensors are flat and contiguous, and the caller keeps them alive until it has waited. Counts are in elements,
    one for each rank of the group. Only the two calls that sum look at the values, which are then 32- or 64-bit
    floats or integers. A call should not block if the caller will wait `later`.
    """

    def all_reduce(self, source: Tensor, result: Tensor, *, later: bool = False) -> Wait: ...

    def native_all_reduce(self, count: int, dtype: torch.dtype) -> NativeCall | None:
        """The same as a C function, if there is one."""

    def reduce_scatter(self, source: Tensor, result: Tensor, counts: Counts, *, later: bool = False) -> Wait: ...

    def all_gather(self, source: Tensor, result: Tensor, counts: Counts, *, later: bool = False) -> Wait: ...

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


def gather_text(transport: Transport, size: int, text: str) -> list[str]:
    """A short text from each of the `size` ranks that a CPU transport connects."""
    mine = torch.tensor(list(text.encode().ljust(512, b"\0")), dtype=torch.uint8, device="cpu")
    everyone = mine.new_empty(size, len(mine))
    transport.all_gather(mine, everyone.view(-1), [len(mine)] * size)()
    return [bytes(row).rstrip(b"\0").decode() for row in everyone.tolist()]
