"""Ops that are built from reductions, and so exchange only those along a sharded axis."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from meshfuser._core import DataType, Val
from meshfuser._dtypes import Kind, kind, widened
from meshfuser._ops.factories import positions
from meshfuser._ops.factors import Factors
from meshfuser._ops.functions import FUNCTIONS, eq, logical_or, mul, ne, sub, truediv, where
from meshfuser._ops.graph import Graph
from meshfuser._ops.op import Op, Sample
from meshfuser._ops.reductions import Reduction, reducing
from meshfuser._ops.views import Broadcast


def keeping_dims(graph: Graph, reduced: Val, dims: Sequence[int]) -> Val:
    return graph.apply(Broadcast(tuple(dim in dims for dim in range(reduced.ndim + len(dims)))), reduced)


def mean_and_deviation(graph: Graph, x: Val, dims: tuple[int, ...]) -> tuple[Val, Val, int]:
    """The mean, the sum of squared deviations from it, and the count. Two passes keep this exact enough."""
    count = math.prod(x.shape[dim] for dim in dims)
    mean = graph.apply(truediv, graph.apply(Reduction("sum", dims, widened(x.dtype)), x), count)
    deviation = graph.apply(sub, x, keeping_dims(graph, mean, dims))
    if kind(x.dtype) is Kind.COMPLEX:
        deviation = graph.apply(FUNCTIONS["abs"], deviation)
    squares = graph.apply(mul, deviation, deviation)
    return mean, graph.apply(Reduction("sum", dims, squares.dtype), squares), count


@dataclass(frozen=True)
class VarMean(Op):
    dims: tuple[int, ...]
    correction: float

    def factors(self, *operands: Val) -> Factors:
        return reducing(operands[0], self.dims, "sum", results=2)

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        (x,) = operands
        if kind(x.dtype) < Kind.FLOAT or widened(x.dtype) is not x.dtype:
            raise RuntimeError(f"needs Float, Double or complex values, but got {x}. Cast it to Float first")
        return [FUNCTIONS["abs"].dtypes(x)[0], x.dtype]

    def expand(self, graph: Graph, *operands: Val) -> Sequence[Val]:
        mean, squares, count = mean_and_deviation(graph, operands[0], self.dims)
        return graph.apply(truediv, squares, max(0, count - self.correction)), mean

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls((1,), 1), [(4, 7)]), (cls((0, 2), 0), [(3, 4, 5)])]

    def reference(self, *operands: Any) -> Any:
        return torch.var_mean(operands[0], self.dims, correction=self.correction)


@dataclass(frozen=True)
class Welford(Op):
    """The mean, the sum of squared deviations from it, and the count."""

    dims: tuple[int, ...]

    def factors(self, *operands: Val) -> Factors:
        return reducing(operands[0], self.dims, "sum", results=3)

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        return [*reversed(VarMean(self.dims, 0).dtypes(*operands)), DataType.Int]

    def expand(self, graph: Graph, *operands: Val) -> Sequence[Val]:
        mean, squares, count = mean_and_deviation(graph, operands[0], self.dims)
        # Made from the mean, so that it is sharded like it.
        return mean, squares, graph.apply(where, graph.apply(eq, mean, 0), count, count)

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls((1,)), [(4, 7)])]

    def reference(self, *operands: Any) -> Any:
        variance, mean = torch.var_mean(operands[0], self.dims, correction=0)
        count = math.prod(operands[0].shape[dim] for dim in self.dims)
        return mean, variance * count, torch.full_like(mean, count, dtype=torch.int64)


@dataclass(frozen=True)
class ArgExtreme(Op):
    """The first index at which an axis has its "max" or its "min". NaN counts as both."""

    operator: str = field(repr=False)
    dim: int

    @property
    def name(self) -> str:
        return f"arg{self.operator}"

    def factors(self, *operands: Val) -> Factors:
        return Reduction(self.operator, (self.dim,), operands[0].dtype).factors(*operands)

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        return [DataType.Int]

    def expand(self, graph: Graph, *operands: Val) -> Sequence[Val]:
        (x,), dims = operands, (self.dim,)
        extreme = keeping_dims(graph, graph.apply(Reduction(self.operator, dims, x.dtype), x), dims)
        found = graph.apply(logical_or, graph.apply(eq, x, extreme), graph.apply(ne, x, x))
        indices = graph.apply(where, found, positions(graph, x.shape, self.dim), x.shape[self.dim])
        return [graph.apply(Reduction("min", dims, DataType.Int), indices)]

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls("max", 1), [(4, 21)]), (cls("min", 0), [(7, 3)])]

    def reference(self, *operands: Any) -> Any:
        return getattr(torch, self.name)(operands[0] * 1, self.dim)
