"""Ops that choose elements by their position."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F

from meshfuser._base.dtypes import DATA_TYPE, Kind, kind
from meshfuser._core import Cut, DataType, Expr, Val
from meshfuser._ir.factors import DYNAMIC, Factor, Factors, match, own_factors
from meshfuser._ir.graph import Graph
from meshfuser._ir.op import ADDITIVE, Division, Extent, Integers, Op, Ref, Sample, static
from meshfuser._loops.builder import NestBuilder, Point
from meshfuser._loops.nest import Index, Node, index_of
from meshfuser._ops.factories import positions
from meshfuser._ops.functions import ge, sub, where
from meshfuser._ops.pointwise import converted_operand
from meshfuser._ops.views import Slice, Squeeze


def require_indices(index: Val) -> None:
    if kind(index.dtype) is not Kind.INTEGER:
        raise RuntimeError(f"indices must be Int or Int32, but got {index}. Cast them")


@dataclass(frozen=True)
class Lookup(Op):
    """Reads its first operand, along `dim`, at the indices in its second. One out of range gives zero.

    So when that axis is sharded, each rank looks up what it has and the results are summed.
    """

    dim: int
    first: int = field(default=0, repr=False, kw_only=True)  # the global index of a shard's first row

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        require_indices(operands[1])
        return [operands[0].dtype]

    def passes_partial(self, operator: str, partial: Sequence[bool]) -> bool:
        return operator in ADDITIVE and not partial[1]

    def divide(self, expr: Expr, port: int, cut: Cut) -> Division | None:
        division = super().divide(expr, port, cut)
        return None if division and division.reduces and cut.periods else division

    def localized(self, expr: Expr, shapes: Sequence[Sequence[int]], rank: int) -> Op:
        table = expr.inputs[0]
        runs = table.layout.runs(table.shape, self.dim, rank)
        return replace(self, first=runs[0][0] if runs else 0)

    def _in_range(self, table: torch.Tensor, index: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Gives a table with at least one row, indices that are safe in it, and which of them were so already."""
        rows, local = table.shape[self.dim], index.long() - self.first
        if not rows:
            table = table.new_zeros(*table.shape[: self.dim], 1, *table.shape[self.dim + 1 :])
        return table, local.clamp(0, max(rows - 1, 0)), (local >= 0) & (local < rows)

    def element(self, builder: NestBuilder, expr: Expr, point: Point) -> Node:
        (table, index), factors = expr.inputs, expr.call.factors
        at = dict(zip(factors.results[0], point, strict=True))
        source, chooser = ([at.get(factor, Index()) for factor in axes] for axes in factors.operands)
        source[self.dim] = index_of(builder.read(index, chooser)) + -self.first
        return builder.choose(
            builder.within(source[self.dim], table.shape[self.dim]),
            lambda: builder.read(table, source),
            lambda: builder.constant(0, table.dtype),
        )


@dataclass(frozen=True)
class IndexSelect(Lookup):
    """Picks rows of a table along `dim`. In the result, the axes of the indices take the place of `dim`."""

    def factors(self, *operands: Val) -> Factors:
        table, index = map(own_factors, operands)
        table[self.dim] = Factor(table[self.dim].extent, reduced="sum")
        return Factors([table, index], [[*table[: self.dim], *index, *table[self.dim + 1 :]]])

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls(0), [(7, 19), Integers((2, 3), 7)]), (cls(1), [(3, 7), Integers((20,), 7, DataType.Int32)])]

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        table, index, valid = self._in_range(*operands)
        before, after = table.shape[: self.dim], table.shape[self.dim + 1 :]
        rows = table.index_select(self.dim, index.flatten()).view((*before, *index.shape, *after))
        return torch.where(valid.view((*index.shape, *[1] * len(after))), rows, rows.new_zeros(()))


@dataclass(frozen=True)
class TakeAlongAxis(Lookup):
    def factors(self, *operands: Val) -> Factors:
        table, index = operands
        if table.ndim != index.ndim:
            raise RuntimeError(f"{table} and {index} must have as many axes as each other")
        axes = list(range(index.ndim))
        return match(operands, [["rows" if dim == self.dim else dim for dim in axes], axes], [axes], {"rows": "sum"})

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls(1), [(5, 7), Integers((5, 1), 7)]), (cls(0), [(7, 19), Integers((3, 19), 7)])]

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        table, index, valid = self._in_range(*operands)
        return torch.where(valid, table.take_along_dim(index, self.dim), table.new_zeros(()))


@dataclass(frozen=True)
class Gather(Op):
    """Like TakeAlongAxis, but the indices may be shorter than the table along the other axes."""

    dim: int

    def factors(self, *operands: Val) -> Factors:
        table, index = operands
        pairs = [pair for dim, pair in enumerate(zip(table.shape, index.shape, strict=False)) if dim != self.dim]
        if table.ndim != index.ndim or any(DYNAMIC != have < want for have, want in pairs):
            raise RuntimeError(f"{index} must have as many axes as {table}, and be no longer except along {self.dim}")
        return Factors([own_factors(table), own_factors(index)], [own_factors(index)])

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        return TakeAlongAxis(self.dim).dtypes(*operands)

    def expand(self, graph: Graph, *operands: Val) -> Sequence[Val]:
        table, index = operands
        ends = (*index.shape[: self.dim], table.shape[self.dim], *index.shape[self.dim + 1 :])
        return [graph.apply(TakeAlongAxis(self.dim), graph.apply(Slice((0,) * table.ndim, ends), table), index)]

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls(1), [(5, 7), Integers((4, 9), 7)])]

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        return operands[0].gather(self.dim, operands[1])


@dataclass(frozen=True)
class Select(Op):
    index: Extent
    dim: int

    def factors(self, *operands: Val) -> Factors:
        axes, extent = own_factors(operands[0]), operands[0].shape[self.dim]
        if not isinstance(self.index, Ref) and extent != DYNAMIC and not -extent <= self.index < extent:
            raise RuntimeError(f"index {self.index} is out of range for axis {self.dim} of {operands[0]}")
        return Factors([axes], [axes[: self.dim] + axes[self.dim + 1 :]])

    def expand(self, graph: Graph, *operands: Val) -> Sequence[Val]:
        (x,) = operands
        starts, ends = [0] * x.ndim, x.shape
        starts[self.dim] = static(self.index) % ends[self.dim]
        ends[self.dim] = starts[self.dim] + 1
        return [graph.apply(Squeeze((self.dim,)), graph.apply(Slice(tuple(starts), tuple(ends)), x))]

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls(-2, 1), [(4, 5, 3)])]

    def reference(self, *operands: Any) -> torch.Tensor:
        return operands[0].select(self.dim, self.index)


@dataclass(frozen=True)
class EmbeddingFwd(Op):
    """Looks up rows, and scales those longer than `max_norm` to it. Unlike torch's, it leaves the table as it is."""

    max_norm: float | Ref | None = None
    norm_type: float | Ref = 2.0

    def factors(self, *operands: Val) -> Factors:
        index, table = operands
        if table.ndim != 2:
            raise RuntimeError(f"the weight must be a matrix, but is {table}")
        (rows, columns), axes = own_factors(table, whole=(0, 1)), own_factors(index)
        return Factors([axes, [rows, columns]], [[*axes, columns]])

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        if self.max_norm is not None and kind(operands[1].dtype) is not Kind.FLOAT:
            raise RuntimeError(f"max_norm needs a floating-point weight, but got {operands[1]}")
        return IndexSelect(0).dtypes(*reversed(operands))

    def expand(self, graph: Graph, *operands: Val) -> Sequence[Val] | None:
        return [graph.apply(IndexSelect(0), *reversed(operands))] if self.max_norm is None else None

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(op, [Integers((2, 3), 7), (7, 5)]) for op in (cls(), cls(1.5, 1.0))]

    def reference(self, *operands: Any) -> torch.Tensor:
        rows = F.embedding(*operands)
        if self.max_norm is None or not rows.numel():
            return rows
        return rows.view(-1, rows.shape[-1]).renorm(self.norm_type, 0, self.max_norm).view_as(rows)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Scatter(Op):
    dim: int
    may_refuse = True

    def factors(self, *operands: Val) -> Factors:
        x, index, source = operands
        for other in [x] if source.is_scalar else [x, source]:
            pairs = [
                p
                for dim, p in enumerate(zip(other.shape, index.shape, strict=False))
                if other is source or dim != self.dim
            ]
            if other.ndim != index.ndim or any(DYNAMIC != have < want for have, want in pairs):
                raise RuntimeError(f"{index} must have as many axes as {other}, and must fit inside it")
        axes = [own_factors(val, whole=range(val.ndim)) for val in operands]
        return Factors(axes, [[replace(axis, broadcast=axis.extent == 1) for axis in axes[0]]])

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        x, index, source = operands
        require_indices(index)
        if not source.is_scalar and source.dtype is not x.dtype:
            raise RuntimeError(f"{x} and {source} must have one dtype. Cast one")
        return [x.dtype]

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls(1), [(5, 7), Integers((4, 1), 7), (5, 2)]), (cls(0), [(5, 7), Integers((4, 3), 5), 1])]

    def reference(self, *operands: Any) -> torch.Tensor:
        x, index, source = operands
        if not isinstance(source, torch.Tensor):
            source = converted_operand(source, DATA_TYPE[x.dtype]).item()
        return x.scatter(self.dim, index.long(), source)


@dataclass(frozen=True)
class Triu(Op):
    diagonal: Extent

    def factors(self, *operands: Val) -> Factors:
        axes = own_factors(operands[0])
        if len(axes) < 2:
            raise RuntimeError(f"needs at least 2 axes, but got {operands[0]}")
        return Factors([axes], [axes[:-2] + [Factor(axis.extent, axis.extent == 1) for axis in axes[-2:]]])

    def expand(self, graph: Graph, *operands: Val) -> Sequence[Val]:
        (x,) = operands
        rows, columns = (positions(graph, x.shape[-2:], dim) for dim in range(2))
        upper = graph.apply(ge, graph.apply(sub, columns, rows), static(self.diagonal))
        return [graph.apply(where, upper, x, False)]

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls(0), [(5, 19)]), (cls(-2), [(2, 6, 4)])]

    def reference(self, *operands: Any) -> torch.Tensor:
        return operands[0].triu(self.diagonal)
