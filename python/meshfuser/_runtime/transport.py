"""The one interface behind which data moves between ranks."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

Group = tuple[int, ...]  # ranks, rising


class Transport(Protocol):
    """Connects one group of ranks, which all make the same calls in the same order.

    Tensors are flat and contiguous. Counts are in elements, one for each rank of the group. Only the two
    calls that sum look at the values, which are then 32- or 64-bit floats or integers.
    """

    def all_reduce(self, source: Tensor, result: Tensor) -> None: ...

    def reduce_scatter(self, source: Tensor, result: Tensor, counts: Sequence[int]) -> None: ...

    def all_gather(self, source: Tensor, result: Tensor, counts: Sequence[int]) -> None: ...

    def all_to_all(self, source: Tensor, result: Tensor, sent: Sequence[int], received: Sequence[int]) -> None: ...


Connect = Callable[[Group], Transport]


class Staged:
    """Moves GPU tensors through a CPU transport. NCCL refuses ranks that share a GPU."""

    def __init__(self, host: Transport) -> None:
        self._host = host

    def _through(self, method: str, source: Tensor, result: Tensor, *counts: Sequence[int]) -> None:
        staged = torch.empty_like(result, device="cpu")
        getattr(self._host, method)(source.cpu(), staged, *counts)
        result.copy_(staged)

    def all_reduce(self, source: Tensor, result: Tensor) -> None:
        self._through("all_reduce", source, result)

    def reduce_scatter(self, source: Tensor, result: Tensor, counts: Sequence[int]) -> None:
        self._through("reduce_scatter", source, result, counts)

    def all_gather(self, source: Tensor, result: Tensor, counts: Sequence[int]) -> None:
        self._through("all_gather", source, result, counts)

    def all_to_all(self, source: Tensor, result: Tensor, sent: Sequence[int], received: Sequence[int]) -> None:
        self._through("all_to_all", source, result, sent, received)


def gather_text(transport: Transport, size: int, text: str) -> list[str]:
    """A short text from each of the `size` ranks that a CPU transport connects."""
    mine = torch.tensor(list(text.encode().ljust(512, b"\0")), dtype=torch.uint8, device="cpu")
    everyone = mine.new_empty(size, len(mine))
    transport.all_gather(mine, everyone.view(-1), [len(mine)] * size)
    return [bytes(row).rstrip(b"\0").decode() for row in everyone.tolist()]
