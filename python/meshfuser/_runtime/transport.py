"""The one interface behind which data moves between ranks."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

Group = tuple[int, ...]  # ranks, rising


class Transport(Protocol):
    """Tensors are flat and contiguous. Counts are in elements, one for each rank of the group.

    Every rank of a group makes the same calls in the same order. Only the two that sum look at the
    values, which are then 32- or 64-bit floats or integers.
    """

    def all_reduce(self, group: Group, source: Tensor, result: Tensor) -> None: ...

    def reduce_scatter(self, group: Group, source: Tensor, result: Tensor, counts: Sequence[int]) -> None: ...

    def all_gather(self, group: Group, source: Tensor, result: Tensor, counts: Sequence[int]) -> None: ...

    def all_to_all(
        self, group: Group, source: Tensor, result: Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> None: ...

    def barrier(self) -> None: ...
