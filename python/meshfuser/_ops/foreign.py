"""Any op of PyTorch's that the compiler has no rule for."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from meshfuser._base import _torch
from meshfuser._base.dtypes import TORCH_DTYPE
from meshfuser._core import DataType, Expr, Val
from meshfuser._ir.factors import Factors, match, resized
from meshfuser._ir.op import Op
from meshfuser._ops.placing import has_replicas

Labels = tuple[Hashable | None, ...]
Shapes = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Foreign(Op):
    """A library call. It runs on gathered operands, except along the axes that have a label, as in einsum."""

    title: str = field(repr=False)
    # It takes the device, the shapes that its results must have, and then the operands.
    function: Callable[..., Sequence[torch.Tensor]] = field(repr=False)
    results: tuple[tuple[DataType, tuple[int, ...]], ...] = field(repr=False)
    labels: tuple[Labels, ...] = field(repr=False)  # of each operand, then of each result
    options: str | None = None  # its arguments that are no tensors
    summed: tuple[Hashable, ...] = field(default=(), repr=False)  # the labels that the results are sums over
    has_replicas: bool = field(default=False, repr=False)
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
        whole = [x for labels in own for x in labels if isinstance(x, tuple)]
        domains = [[*axes, *self.summed] for axes in results]
        return match(operands, own, domains, dict.fromkeys(self.summed, "sum"), whole)

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        return [dtype for dtype, _ in self.results]

    def localized(self, expr: Expr, shapes: Shapes, rank: int) -> Op:
        """Gives a rank's call, or zeros if it has nothing to compute, since many library ops refuse an empty batch."""
        results = tuple((dtype, tuple(shape)) for (dtype, _), shape in zip(self.results, shapes, strict=True))
        local = replace(self, results=results, has_replicas=has_replicas(expr.outputs[0].layout))
        empty = {
            label
            for val, labels in zip(expr.inputs, self.labels, strict=False)
            for label, extent in zip(labels, val.layout.local_shape(val.shape, rank), strict=True)
            if label is not None and not extent
        }
        if empty.intersection(self.summed) or (empty and all(0 in shape for shape in shapes)):
            return replace(local, function=self._zeros)
        return local

    def _zeros(self, device: torch.device, shapes: Shapes, *operands: torch.Tensor) -> list[torch.Tensor]:
        dtypes = [TORCH_DTYPE[dtype] for dtype, _ in self.results]
        return [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in zip(shapes, dtypes, strict=True)]

    def on(self, device: torch.device) -> Callable[..., Any]:
        call: Callable[..., Any] = partial(self.function, device, [shape for _, shape in self.results])
        if self.has_replicas and device.type == "cuda":
            call = _torch.deterministic(call, only_warns=True)
        return call if len(self.results) > 1 else lambda *operands: call(*operands)[0]
