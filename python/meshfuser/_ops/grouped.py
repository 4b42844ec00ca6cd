"""Defines the matmuls of a mixture of experts, whose rows are sorted into one group for each expert.

The groups are a factor like any other. A rank that holds some experts computes their rows and leaves the others zero,
so the result is a partial sum. If the rows are sharded too, they travel to their experts and back.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from meshfuser._core import Cut, DataType, Expr, Replicate, Val
from meshfuser._ir.factors import Factor, Factors, einsum, match, own_factors
from meshfuser._ir.graph import Graph
from meshfuser._ir.op import Division, Op, Placement, Sample
from meshfuser._ops.matmul import Contraction, without_stretching
from meshfuser._ops.quantized import Dequantize, QuantizedLinear, divide_packed
from meshfuser._ops.views import Permute

TRANSPOSE = Permute((1, 0))
TRANSPOSE_EACH = Permute((0, 2, 1))


@dataclass(frozen=True)
class GroupBounds(Op):
    """Turns the groups' running ends into the start and the end of each, and raises unless they fit the rows."""

    rows: int
    may_refuse = True

    def factors(self, *operands: Val) -> Factors:
        (groups,) = own_factors(operands[0], whole=[0])
        return Factors([[groups]], [[groups, Factor(2, whole=True)]])

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        return [DataType.Int]

    def reference(self, *operands: Tensor) -> Tensor:
        ends = operands[0].tolist()
        bounds = list(itertools.pairwise([0, *ends]))
        if any(not start <= end <= self.rows for start, end in bounds):
            raise RuntimeError(f"grouped_mm: the offsets {ends} must rise or stay level, within 0 to {self.rows}")
        return operands[0].new_tensor(bounds, dtype=torch.int64).view(-1, 2)


def _is_block_of(placement: Placement, dim: int) -> bool:
    return isinstance(placement, Cut) and placement.dim == dim and not placement.periods


@dataclass(frozen=True)
class Grouped(Contraction):
    """Multiplies its first two operands group by group. The third holds the groups' bounds among the rows."""

    first: int = field(default=0, repr=False, kw_only=True)  # the global index of a shard's first row

    @property
    def row_dim(self) -> int:
        """Gives the axis of the first operand that the groups divide."""
        raise NotImplementedError

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        return [operands[0].dtype]

    def is_capturable(self, dtype: DataType) -> bool:
        return False  # the host reads the bounds

    def _divide(self, expr: Expr, port: int, cut: Cut) -> Division | None:
        return super().divide(expr, port, cut)

    def divide(self, expr: Expr, port: int, cut: Cut) -> Division | None:
        division, factors = self._divide(expr, port, cut), expr.call.factors
        if division is None or factors.axes(port)[cut.dim] is not factors.operands[0][self.row_dim]:
            return division
        return None if cut.periods else replace(division, is_optional=True)

    def localized(self, expr: Expr, shapes: Sequence[Sequence[int]], rank: int) -> Op:
        x = expr.inputs[0]
        if not any(_is_block_of(placement, self.row_dim) for placement in x.layout.placements):
            return self
        runs = x.layout.runs(x.shape, self.row_dim, rank)
        return replace(self, first=runs[0][0] if runs else 0)

    def own_bounds(self, bounds: Tensor, rows: int) -> list[tuple[int, int]]:
        """Gives the bounds within a shard of so many rows."""
        return list(map(tuple, (bounds - self.first).clamp(0, rows).tolist()))


@dataclass(frozen=True)
class GroupedProduct(Grouped):
    """Multiplies each group of rows [m, k] by its own matrix of [g, k, n] or, if `is_transposed`, of [g, n, k].

    With a `depth`, the matrices are packed, and that is their last extent.
    """

    is_transposed: bool = False
    depth: int | None = None

    @property
    def row_dim(self) -> int:
        return 0

    def factors(self, *operands: Val) -> Factors:
        weights: list[Hashable] = ["g", "n", "k"] if self.is_transposed else ["g", "k", "n"]
        columns: Hashable = "n"
        if self.depth is not None:
            columns = "n" if self.is_transposed else Factor(self.depth, self.depth == 1)
            weights = ["g", "groups", "words", weights[1]]
        labels: list[list[Hashable]] = [["m", "k"], weights, ["g", "ends"]]
        return match(operands, labels, [["m", columns, "k", "g"]], {"k": "sum", "g": "sum"}, whole=["words", "ends"])

    def precedence(self, count: int) -> Sequence[int]:
        return 1, 0, 2

    def _divide(self, expr: Expr, port: int, cut: Cut) -> Division | None:
        if self.depth is None:
            return super()._divide(expr, port, cut)
        return divide_packed(expr, port, cut, 1, expr.call.factors.results[0][2 if self.is_transposed else 1])

    def divide_jointly(self, placements: Sequence[Placement]) -> Division | None:
        rows, weights, *_ = placements
        if _is_block_of(rows, 0) and isinstance(weights, Cut) and weights.dim == 0:
            return Division((rows, weights, Replicate()), (rows,), is_joint=True)
        return None

    def localized(self, expr: Expr, shapes: Sequence[Sequence[int]], rank: int) -> Op:
        op = self if self.depth is None or self.is_transposed else replace(self, depth=shapes[0][1])
        return Grouped.localized(op, expr, shapes, rank)

    def columns(self, weights: Tensor) -> int:
        if self.depth is None:
            return weights.shape[1 if self.is_transposed else 2]
        return weights.shape[-1] if self.is_transposed else self.depth

    def reference(self, *operands: Tensor) -> Tensor:
        rows, weights, bounds = operands
        result = rows.new_zeros(len(rows), self.columns(weights))
        for number, (start, end) in enumerate(self.own_bounds(bounds, len(rows))):
            if start == end or not weights.numel():
                continue
            if self.depth is None:
                weight = weights[number].T if self.is_transposed else weights[number]
                torch.mm(rows[start:end], weight, out=result[start:end])
            else:
                linear = QuantizedLinear(None if self.is_transposed else self.depth)
                result[start:end] = linear.reference(rows[start:end], weights[number])
        return result


@dataclass(frozen=True)
class GroupedSum(Grouped):
    """Multiplies [m, k] by [k, n] over each group along k, which gives [g, m, n]: the gradient of experts' weights."""

    @property
    def row_dim(self) -> int:
        return 1

    def factors(self, *operands: Val) -> Factors:
        return einsum("m k, k n, g ends -> g m n k", operands, {"k": "sum"}, whole="ends")

    def divide_jointly(self, placements: Sequence[Placement]) -> Division | None:
        left, right, _, result = placements
        rows = left if _is_block_of(left, 1) else right if _is_block_of(right, 0) else None
        if isinstance(rows, Cut) and isinstance(result, Cut) and result.dim == 0:
            return Division((rows.on(1), rows.on(0), Replicate()), (result,), is_joint=True)
        return None

    def into(self) -> Callable[..., Tensor]:
        return self._multiply

    def _multiply(self, left: Tensor, right: Tensor, bounds: Tensor, out: Tensor) -> Tensor:
        for number, (start, end) in enumerate(self.own_bounds(bounds, len(right))):
            torch.mm(left[:, start:end], right[start:end], out=out[number])
        return out

    def reference(self, *operands: Tensor) -> Tensor:
        left, right, bounds = operands
        return self._multiply(left, right, bounds, left.new_empty(len(bounds), len(left), right.shape[1]))


def _product(graph: Graph, rows: Val, weights: Val, bounds: Val, is_transposed: bool) -> Val:
    """Applies a GroupedProduct to the weights as they are stored, before they were transposed or dequantized."""
    while weights.definition and weights.definition.call.op == TRANSPOSE_EACH:
        weights, is_transposed = weights.definition.inputs[0], not is_transposed
    depth = None
    if weights.definition and isinstance(op := weights.definition.call.op, Dequantize):
        weights, depth = weights.definition.inputs[0], op.depth
    return graph.apply(GroupedProduct(is_transposed, depth), rows, weights, bounds)


@dataclass(frozen=True)
class GroupedMm(Contraction):
    """Multiplies group by group. The third operand holds the groups' running ends, and what lies past the last is 0."""

    def factors(self, *operands: Val) -> Factors:
        forms = {
            (2, 3): ("m k, g k n, g -> m n k", "g m"),
            (3, 2): ("g m k, k n, g -> m n k", "g n"),
            (2, 2): ("m k, k n, g -> g m n k", "g k"),
        }
        if (ranks := (operands[0].ndim, operands[1].ndim)) not in forms:
            raise RuntimeError(f"needs two matrices, or a matrix and a stack of them, but got {list(operands[:2])}")
        equation, whole = forms[ranks]
        return without_stretching(einsum(equation, operands, {"k": "sum"}, whole), operands)

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        if operands[2].dtype not in (DataType.Int32, DataType.Int):
            raise RuntimeError(f"the offsets must be Int32, but are {operands[2]}")
        return super().dtypes(*operands[:2])

    def expand(self, graph: Graph, *operands: Val) -> Sequence[Val]:
        a, b, offsets = operands
        check = GroupBounds(b.shape[1] if a.ndim == 3 else a.shape[0] if b.ndim == 3 else b.shape[0])
        earlier = [use.outputs[0] for use in offsets.uses if use.call.op == check]
        bounds = earlier[0] if earlier else graph.apply(check, offsets)
        if b.ndim == 3:
            return [_product(graph, a, b, bounds, is_transposed=False)]
        if a.ndim == 3:
            return [graph.apply(TRANSPOSE, _product(graph, graph.apply(TRANSPOSE, b), a, bounds, is_transposed=True))]
        return [graph.apply(GroupedSum(), a, b, bounds)]

    def reference(self, *operands: Tensor) -> Tensor:
        a, b, offsets = operands
        stack = [len(offsets)] if a.ndim == b.ndim else []
        result = a.new_zeros(*stack, a.shape[-2], b.shape[-1])
        for number, (start, end) in enumerate(itertools.pairwise([0, *offsets.tolist()])):
            if b.ndim == 3:
                result[start:end] = a[start:end] @ b[number]
            elif a.ndim == 3:
                result[:, start:end] = a[number] @ b[:, start:end]
            else:
                result[number] = a[:, start:end] @ b[start:end]
        return result

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        ends = torch.tensor([2, 2, 3, 7], dtype=torch.int32)
        pairs = [((8, 19), (4, 19, 53)), ((4, 5, 4), (4, 7)), ((5, 7), (7, 4))]
        return [(cls(), [*pair, ends]) for pair in pairs]
