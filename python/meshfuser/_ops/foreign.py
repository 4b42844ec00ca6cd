"""Any op of PyTorch's that the compiler has no rule for."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from meshfuser._core import DataType, Val
from meshfuser._ops.factors import Factors, match, resized
from meshfuser._ops.op import Op

Labels = tuple[Hashable | None, ...]


@dataclass(frozen=True)
class Foreign(Op):
    """A library call. It runs on gathered operands, except along the axes that have a label, as in einsum."""

    title: str = field(repr=False)
    function: Callable[..., Sequence[torch.Tensor]] = field(repr=False)  # takes the device, then the operands
    results: tuple[tuple[DataType, tuple[int, ...]], ...] = field(repr=False)
    labels: tuple[Labels, ...] = field(repr=False)  # of each operand, then of each result
    options: str | None = None  # its arguments that are no tensors
    may_refuse = True

    @property
    def name(self) -> str:
        return self.title

    def factors(self, *operands: Val) -> Factors:
        own = [
            [("whole", port, dim) if label is None else label for dim, label in enumerate(labels)]
            for port, labels in enumerate(self.labels[: len(operands)])
        ]
        results = [
            [resized(extent) if label is None else label for extent, label in zip(shape, labels, strict=True)]
            for (_, shape), labels in zip(self.results, self.labels[len(operands) :], strict=True)
        ]
        return match(operands, own, results, whole=[x for labels in own for x in labels if isinstance(x, tuple)])

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        return [dtype for dtype, _ in self.results]

    def on(self, device: torch.device) -> Callable[..., Any]:
        call = partial(self.function, device)
        return call if len(self.results) > 1 else lambda *operands: call(*operands)[0]
