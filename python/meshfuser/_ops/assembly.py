"""Ops that put a tensor together from pieces."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F

from meshfuser._base.dtypes import DATA_TYPE
from meshfuser._core import Cut, DataType, Expr, Val
from meshfuser._ir.factors import DYNAMIC, Factor, Factors, match, own_factors, resized
from meshfuser._ir.op import Division, Extent, Op, Ref, Sample, static
from meshfuser._loops.builder import NestBuilder, Point
from meshfuser._loops.nest import Node
from meshfuser._ops.pointwise import converted_operand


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

        def labels(own: Hashable) -> list[Hashable]:
            return [own if dim == self.dim else dim for dim in range(first.ndim)]

        pieces = [("piece", i) for i in range(len(operands))]
        return match(operands, [labels(piece) for piece in pieces], [labels(joined)], whole=pieces)

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        return [one_dtype(operands)]

    def passes_partial(self, operator: str, partial: Sequence[bool]) -> bool:
        return all(partial)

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

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls(1), [(5, 4), (5, 1), (5, 18)]), (cls(0), [(4, 3), (4, 3)]), (cls(0), [(2, 3)] * 9)]

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        return torch.cat(operands, self.dim)

    @property
    def fusible(self) -> bool:
        return self.count <= 8  # a kernel tests every piece at every element

    def element(self, builder: NestBuilder, expr: Expr, point: Point) -> Node:
        def among(pieces: Sequence[Val], start: int) -> Node:
            if not pieces:
                return builder.constant(0, expr.outputs[0].dtype)
            index, extent = point[self.dim] + -start, pieces[0].shape[self.dim]
            return builder.choose(
                builder.within(index, extent),
                lambda: builder.read(pieces[0], (*point[: self.dim], index, *point[self.dim + 1 :])),
                lambda: among(pieces[1:], start + extent),
            )

        return among(expr.inputs, 0)


@dataclass(frozen=True)
class Pad(Op):
    """Pads with its second operand. The widths go in pairs, last axis first, and a negative one crops."""

    pad_widths: tuple[Extent, ...]

    def _widths(self, ndim: int) -> list[tuple[Extent, Extent]]:
        pairs = list(zip(self.pad_widths[::2], self.pad_widths[1::2], strict=True))
        return [(0, 0)] * (ndim - len(pairs)) + pairs[::-1]

    def factors(self, *operands: Val) -> Factors:
        x = operands[0]
        if len(self.pad_widths) % 2 or len(self.pad_widths) > 2 * x.ndim:
            raise RuntimeError(f"needs two widths for each of up to {x.ndim} axes, but got {len(self.pad_widths)}")
        axes, result = own_factors(x), own_factors(x)
        for dim, (before, after) in enumerate(self._widths(x.ndim)):
            if before == after == 0:
                result[dim] = axes[dim]
                continue
            axes[dim] = replace(axes[dim], whole=True)
            if isinstance(before, Ref) or isinstance(after, Ref) or x.shape[dim] == DYNAMIC:
                result[dim] = resized(DYNAMIC)
            elif x.shape[dim] + min(before, 0) + min(after, 0) < 0:
                raise RuntimeError(f"the widths {before} and {after} crop more than all of axis {dim} of {x}")
            else:
                result[dim] = resized(x.shape[dim] + before + after)
        return Factors([axes, []], [result])

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls((3, 20)), [(5, 19), 1]), (cls((0, 0, -1, 2)), [(3, 5, 4), 0])]

    def reference(self, *operands: Any) -> torch.Tensor:
        x, value = operands
        widths, fill = list(map(static, self.pad_widths)), converted_operand(value, DATA_TYPE[x.dtype], x.device)
        return torch.where(F.pad(torch.ones_like(x, dtype=torch.bool), widths), F.pad(x, widths), fill)

    def element(self, builder: NestBuilder, expr: Expr, point: Point) -> Node:
        x, value = expr.inputs
        source = [index + -static(before) for index, (before, _) in zip(point, self._widths(x.ndim), strict=True)]
        padded = [dim for dim, widths in enumerate(self._widths(x.ndim)) if widths != (0, 0)]

        def inside(dims: Sequence[int]) -> Node:
            if not dims:
                return builder.read(x, source)
            condition = builder.within(source[dims[0]], x.shape[dims[0]])
            return builder.choose(condition, lambda: inside(dims[1:]), lambda: builder.read(value, (), x.dtype))

        return inside(padded)
