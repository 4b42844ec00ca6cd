"""Defines the ops that write or add rows at given indices."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from meshfuser._base.dtypes import DATA_TYPE, TORCH_DTYPE, widened
from meshfuser._core import Cut, DataType, Expr, Val
from meshfuser._ir.factors import Factor, Factors, match, resized
from meshfuser._ir.graph import Graph
from meshfuser._ir.op import ADDITIVE, Division, Integers, Op, Sample
from meshfuser._ops.assembly import one_dtype
from meshfuser._ops.factories import is_zeros
from meshfuser._ops.functions import add
from meshfuser._ops.indexing import require_indices
from meshfuser._ops.pointwise import Cast


def _around(dim: int, count: int, middle: Sequence[Hashable]) -> list[Hashable]:
    return [*range(dim), *middle, *range(dim + 1, count)]


def _row_sums(rows: torch.Tensor, index: torch.Tensor, count: int) -> torch.Tensor:
    """Adds up the rows of a matrix that have each index below `count`. Those with the index `count` are dropped.

    On a GPU, `index_add_` adds in whichever order its threads come, so replicas of a float would drift apart.
    """
    if rows.is_complex():
        return torch.complex(_row_sums(rows.real, index, count), _row_sums(rows.imag, index, count))
    if rows.is_floating_point() and rows.numel():
        return torch.ops.aten.embedding_dense_backward(rows, index, count + 1, count, False)[:count]
    return rows.new_zeros(count + 1, rows.shape[1]).index_add_(0, index, rows)[:count]


@dataclass(frozen=True)
class IndexCopy(Op):
    """Gives the first operand, with the rows that the second names along `dim` replaced by those of the third."""

    dim: int
    in_place: bool = field(default=False, repr=False)

    def factors(self, *operands: Val) -> Factors:
        x, index, _ = operands
        chosen = [("index", dim) for dim in range(index.ndim)]
        rows = resized(x.shape[self.dim])
        labels: list[Sequence[Hashable]] = [
            _around(self.dim, x.ndim, ["rows"]),
            chosen,
            _around(self.dim, x.ndim, chosen),
        ]
        return match(operands, labels, [_around(self.dim, x.ndim, [rows])], whole=["rows", *chosen])

    def is_capturable(self, dtype: DataType) -> bool:
        return True

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls(1), [(3, 7, 4), torch.tensor([[5, 0], [2, 6]]), (3, 2, 2, 4)])]

    def reference(self, *operands: Any) -> torch.Tensor:
        x, index, source = operands
        result = x if self.in_place else x.clone(memory_format=torch.contiguous_format)
        if index.ndim == 1:
            return result.index_copy_(self.dim, index.long(), source)
        leading = [slice(None)] * self.dim
        result[(*leading, index)] = source
        return result


@dataclass(frozen=True)
class IndexAdd(Op):
    """Reverses IndexSelect: row i along `dim` is the sum of the first operand's rows whose index is i."""

    dim: int
    rows: int
    first: int = field(default=0, repr=False)  # the global index of a shard's first row

    def factors(self, *operands: Val) -> Factors:
        source, index = operands
        chosen = [("index", dim) for dim in range(index.ndim)]
        count = source.ndim - index.ndim + 1
        result = _around(self.dim, count, [Factor(self.rows, self.rows == 1), *chosen])
        return match(operands, [_around(self.dim, count, chosen), chosen], [result], dict.fromkeys(chosen, "sum"))

    def passes_partial(self, operator: str, partial: Sequence[bool]) -> bool:
        return operator in ADDITIVE and not partial[1]

    def is_capturable(self, dtype: DataType) -> bool:
        return True

    def divide(self, expr: Expr, port: int, cut: Cut) -> Division | None:
        return None if port == 2 and cut.dim == self.dim and cut.periods else super().divide(expr, port, cut)

    def localized(self, expr: Expr, shapes: Sequence[Sequence[int]], rank: int) -> Op:
        (result,) = expr.outputs
        runs = result.layout.region(result.shape, rank)[self.dim]
        return replace(self, rows=shapes[0][self.dim], first=runs[0][0] if runs else 0)

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls(1, 5), [(3, 2, 4, 2), Integers((2, 4), 5)])]

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        source, index = operands
        before, after = source.shape[: self.dim], source.shape[self.dim + index.ndim :]
        local = index.flatten().long() - self.first
        is_mine = (local >= 0) & (local < self.rows)
        rows = source.reshape((*before, len(local), *after))
        rows = rows.to(TORCH_DTYPE[widened(DATA_TYPE[source.dtype])])
        flat = rows.movedim(self.dim, 0).reshape(len(local), math.prod(before) * math.prod(after))
        sums = _row_sums(flat, torch.where(is_mine, local, self.rows), self.rows)
        return sums.reshape(self.rows, *before, *after).movedim(0, self.dim).to(source.dtype)


@dataclass(frozen=True)
class IndexPutAccumulate(Op):
    """Gives the first operand, with each row of the third added to the row that the second names along `dim`."""

    dim: int

    def factors(self, *operands: Val) -> Factors:
        x, index, rows = operands
        require_indices(index)
        if rows.ndim != x.ndim - 1 + index.ndim:
            raise RuntimeError(f"{rows} must have a row of {x} for each element of {index}")
        chosen = [("index", dim) for dim in range(index.ndim)]
        whole = _around(self.dim, x.ndim, ["rows"])
        return match(operands, [whole, chosen, _around(self.dim, x.ndim, chosen)], [whole], whole=chosen)

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        return [one_dtype([operands[0], operands[2]])]

    def expand(self, graph: Graph, *operands: Val) -> Sequence[Val]:
        x, index, rows = operands
        scattering = IndexAdd(self.dim, x.shape[self.dim])
        if is_zeros(x):
            return [graph.apply(scattering, rows, index)]
        if widened(x.dtype) is not x.dtype:
            rows = graph.apply(Cast(widened(x.dtype)), rows)
        return [graph.apply(Cast(x.dtype), graph.apply(add, x, graph.apply(scattering, rows, index)))]

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls(1), [(3, 5, 2), Integers((2, 4), 5), (3, 2, 4, 2)])]

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        x, index, rows = operands
        wide = TORCH_DTYPE[widened(DATA_TYPE[x.dtype])]
        return (x + IndexAdd(self.dim, x.shape[self.dim]).reference(rows.to(wide), index)).to(x.dtype)
