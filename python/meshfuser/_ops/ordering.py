"""Ops that depend on the order of the elements along an axis. They are library calls."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from meshfuser._base.dtypes import DATA_TYPE, Kind, kind, widened
from meshfuser._core import Cut, DataType, Expr, Replicate, Val
from meshfuser._ir.factors import DYNAMIC, Factor, Factors, own_factors, resized
from meshfuser._ir.graph import Graph
from meshfuser._ir.op import Division, Extent, Op, Ref, Sample, static
from meshfuser._ops.functions import add, maximum, minimum, mul
from meshfuser._ops.pointwise import converted_operand
from meshfuser._ops.reductions import Reduction, identity
from meshfuser._ops.statistics import ArgExtreme, keeping_dims

COMBINE = {"sum": add, "prod": mul, "max": maximum, "min": minimum}


def _require_order(x: Val) -> None:
    if kind(x.dtype) is Kind.COMPLEX:
        raise RuntimeError(f"complex numbers have no order, but got {x}")


def _along(x: Val, dim: int, axis: Factor, results: int = 1) -> Factors:
    """Gives the factors of an op that needs all of axis `dim`, and whose results have `axis` in its place."""
    axes = own_factors(x, whole=[dim])
    return Factors([axes], [[*axes[:dim], axis, *axes[dim + 1 :]]] * results)


@dataclass(frozen=True)
class Scan(Op):
    """Computes an inclusive scan. Along an axis that is cut into blocks, the ranks exchange only their totals."""

    operator: str = field(repr=False)
    dim: int
    part: str | None = None  # for that exchange: only the "total", or an "exclusive" scan

    @property
    def name(self) -> str:
        return f"cum{self.operator}"

    def factors(self, *operands: Val) -> Factors:
        (x,) = operands
        if self.operator in ("max", "min"):
            _require_order(x)
        return _along(x, self.dim, resized(x.shape[self.dim]))

    def divide(self, expr: Expr, port: int, cut: Cut) -> Division | None:
        if (
            cut.dim == self.dim
            and not cut.periods
            and not any(v.broadcast[cut.dim] for v in expr.inputs + expr.outputs)
        ):
            return Division((cut,), (cut,), carries=True)
        return super().divide(expr, port, cut)

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls(operator, dim), [(5, 4)]) for operator in COMBINE for dim in (0, 1)]

    def is_capturable(self, dtype: DataType) -> bool:
        return True

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        (x,) = operands
        dtype, extent = DATA_TYPE[x.dtype], x.shape[self.dim]
        if self.part == "total":
            return Reduction(self.operator, (self.dim,), dtype).reference(x).unsqueeze(self.dim)
        if self.part == "exclusive":
            x = torch.cat([torch.full_like(x.narrow(self.dim, 0, 1), identity(self.operator, dtype)), x], self.dim)
        result = getattr(torch, self.name)(converted_operand(x, widened(dtype)), self.dim)
        return (result.values if self.operator in ("max", "min") else result).narrow(self.dim, 0, extent).to(x.dtype)


@dataclass(frozen=True)
class Topk(Op):
    """Finds the k best values and their indices. Along an axis cut into blocks, ranks exchange only `Candidates`."""

    k: Extent
    dim: int
    largest: bool
    sorted: bool

    def factors(self, *operands: Val) -> Factors:
        (x,) = operands
        _require_order(x)
        if not isinstance(self.k, Ref) and (self.k < 0 or DYNAMIC != x.shape[self.dim] < self.k):
            raise RuntimeError(f"k must be from 0 to the extent of axis {self.dim} of {x}, but is {self.k}")
        return _along(x, self.dim, resized(static(self.k)), results=2)

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        return [operands[0].dtype, DataType.Int]

    def divide(self, expr: Expr, port: int, cut: Cut) -> Division | None:
        if port == 0 and cut.dim == self.dim and cut.block and not cut.periods and 0 < 2 * static(self.k) <= cut.block:
            return Division((cut,), (Replicate(), Replicate()), carries=True)
        return super().divide(expr, port, cut)

    def expand(self, graph: Graph, *operands: Val) -> Sequence[Val] | None:
        if self.k != 1:
            return None
        (x,) = operands
        operator = "max" if self.largest else "min"
        dims = (self.dim,)
        if operator == "min" and kind(x.dtype) is Kind.FLOAT:
            return None  # NaN sorts last, so it is the max, but unlike a reduction's never the min
        results = graph.apply(Reduction(operator, dims, x.dtype), x), graph.apply(ArgExtreme(operator, self.dim), x)
        return [keeping_dims(graph, result, dims) for result in results]

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [
            (cls(3, 1, False, True), [(4, 7)]),
            (cls(1, 0, True, True), [(7, 4)]),
            (cls(2, 1, True, True), [(3, 37)]),
        ]

    def is_capturable(self, dtype: DataType) -> bool:
        return True

    def reference(self, *operands: Any) -> list[torch.Tensor]:
        # A stable sort, so that ties go to the lowest index on every device.
        (x,) = operands
        dim = self.dim
        kept = None
        if x.is_cpu and x.is_floating_point() and x.numel() and 0 < 16 * static(self.k) < x.shape[dim]:
            last = x.topk(self.k, dim, self.largest).values.narrow(dim, static(self.k) - 1, 1)
            count = int((~(x < last if self.largest else x > last)).sum(dim).max())  # only these need sorting
            kept = x.topk(count, dim, self.largest, sorted=False).indices.sort(dim).values
            x = x.gather(dim, kept)
        values, order = (y.narrow(dim, 0, self.k) for y in x.sort(dim=dim, descending=self.largest, stable=True))
        return [values.clone(), order.clone() if kept is None else kept.gather(dim, order)]


@dataclass(frozen=True)
class Candidates(Op):
    """Gives a block's best values for a Topk, and their global indices. A short block adds the worst there are."""

    of: Topk = field(repr=False)
    first: int = field(default=0, repr=False)  # the global index of the block's first element

    def factors(self, *operands: Val) -> Factors:
        return self.of.factors(*operands)

    def localized(self, expr: Expr, shapes: Sequence[Sequence[int]], rank: int) -> Op:
        (x,) = expr.inputs
        runs = x.layout.runs(x.shape, self.of.dim, rank)
        return replace(self, first=runs[0][0] if runs else 0)

    def is_capturable(self, dtype: DataType) -> bool:
        return True

    def reference(self, *operands: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        (x,), op = operands, self.of
        if (lacking := static(op.k) - x.shape[op.dim]) > 0:
            worst = identity("max" if op.largest else "min", DATA_TYPE[x.dtype])
            worst = math.nan if x.is_floating_point() and not op.largest else worst
            x = torch.cat([x, x.new_full((*x.shape[: op.dim], lacking, *x.shape[op.dim + 1 :]), worst)], op.dim)
        values, indices = op.reference(x)
        return values, indices + self.first


@dataclass(frozen=True)
class Argsort(Op):
    dim: int
    descending: bool
    stable: bool

    def factors(self, *operands: Val) -> Factors:
        _require_order(operands[0])
        return _along(operands[0], self.dim, resized(operands[0].shape[self.dim]))

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        return [DataType.Int]

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls(1, True, True), [(4, 7)])]

    def is_capturable(self, dtype: DataType) -> bool:
        return True

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        return operands[0].argsort(dim=self.dim, descending=self.descending, stable=True)
