"""Ops that put a tensor together from pieces."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from meshfuser._core import Cut, DataType, Expr, Val
from meshfuser._loops.nest import Node
from meshfuser._loops.tracer import Point, Tracer
from meshfuser._ops.factors import DYNAMIC, Factor, Factors, match
from meshfuser._ops.op import Division, Op


def one_dtype(operands: Sequence[Val]) -> DataType:
    for val in operands:
        if val.dtype is not operands[0].dtype:
            raise RuntimeError(f"the operands must have one dtype, but got {operands[0]} and {val}. Cast one")
    return operands[0].dtype


@dataclass(frozen=True)
class Cat(Op):
    dim: int
    count: int = field(default=0, repr=False)

    def factors(self, *operands: Val) -> Factors:
        first = operands[0]
        for val in operands:
            sizes = [(a, b) for dim, (a, b) in enumerate(zip(first.shape, val.shape, strict=False)) if dim != self.dim]
            if val.ndim != first.ndim or any(a != b and DYNAMIC not in (a, b) for a, b in sizes):
                raise RuntimeError(f"{first} and {val} may differ only along axis {self.dim}")
        extents = [val.shape[self.dim] for val in operands]
        joined = Factor(DYNAMIC if DYNAMIC in extents else sum(extents), broadcast=extents == [1], whole=True)

        def labels(own: Any) -> list[Any]:
            return [own if dim == self.dim else dim for dim in range(first.ndim)]

        pieces = [("piece", i) for i in range(len(operands))]
        return match(operands, [labels(piece) for piece in pieces], [labels(joined)], whole=pieces)

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        return [one_dtype(operands)]

    def bound(self, *operands: Val) -> Op:
        return replace(self, count=len(operands))

    def divide(self, expr: Expr, port: int, cut: Cut) -> Division | None:
        if cut.dim != self.dim:
            return super().divide(expr, port, cut)
        # The result's cut repeats, and every operand is whole periods of it.
        extents = [val.shape[self.dim] for val in expr.inputs]
        if port < len(extents):
            cut = cut.repeated(extents[port]).normalized(sum(extents))
        if len(extents) > 1 and (not cut.periods or any(extent % cut.periods[0] for extent in extents)):
            return None
        return Division(tuple(cut.normalized(extent) for extent in extents), (cut,))

    def reference(self, *operands: Any) -> Any:
        return torch.cat(operands, self.dim)

    @property
    def fusible(self) -> bool:
        return self.count <= 8  # a kernel tests every piece at every element

    def element(self, tracer: Tracer, expr: Expr, point: Point) -> Node:
        def among(pieces: Sequence[Val], start: int) -> Node:
            if not pieces:
                return tracer.constant(0, expr.outputs[0].dtype)
            index, extent = point[self.dim] + -start, pieces[0].shape[self.dim]
            return tracer.choose(
                tracer.within(index, extent),
                lambda: tracer.read(pieces[0], (*point[: self.dim], index, *point[self.dim + 1 :])),
                lambda: among(pieces[1:], start + extent),
            )

        return among(expr.inputs, 0)
