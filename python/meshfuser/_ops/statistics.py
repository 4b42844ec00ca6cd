"""Ops that are built from reductions, and so exchange only those along a sharded axis."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch

from meshfuser._base.dtypes import TORCH_DTYPE, Kind, kind, widened
from meshfuser._base.symbols import maximum
from meshfuser._core import DataType, Val
from meshfuser._ir.factors import Factors
from meshfuser._ir.graph import Graph
from meshfuser._ir.op import Op, Sample
from meshfuser._ops.assembly import Cat
from meshfuser._ops.factories import positions
from meshfuser._ops.functions import FUNCTIONS, add, binade, eq, logical_or, lt, mul, ne, sqrt, sub, truediv, where
from meshfuser._ops.indexing import Select
from meshfuser._ops.reductions import Reduction, reducing
from meshfuser._ops.views import Broadcast


def keeping_dims(graph: Graph, reduced: Val, dims: Sequence[int]) -> Val:
    return graph.apply(Broadcast(tuple(dim in dims for dim in range(reduced.ndim + len(dims)))), reduced)


def _count(x: Val, dims: Sequence[int]) -> int:
    return math.prod(x.shape[dim] for dim in dims)


def _sums(graph: Graph, dims: tuple[int, ...], *terms: Val) -> list[Val]:
    """Sums each of `terms`. The sums are stacked and taken apart again, so that one collective serves them all."""
    sums = [graph.apply(Reduction("sum", dims, x.dtype), x) for x in terms]
    stacked = graph.apply(Cat(0), *(keeping_dims(graph, total, [0]) for total in sums))
    return [graph.apply(Select(index, 0), stacked) for index in range(len(terms))]


def _corrected(graph: Graph, x: Val, dims: tuple[int, ...], total: Val) -> tuple[Val, Val]:
    """Gives the mean of real values and the sum of their squared deviations, from a `total` that may be a little off.

    The deviations from the rough mean are summed in the same pass as their squares. That sum says how far off the
    mean was, and correcting both results for it makes a constant row come out exact.
    """
    apply, count = graph.apply, _count(x, dims)
    share = 1 / count if count else math.nan
    rough = apply(mul, total, share)
    deviation = apply(sub, x, keeping_dims(graph, rough, dims))
    excess, rough_squares = _sums(graph, dims, deviation, apply(mul, deviation, deviation))
    error = apply(mul, excess, share if count else 0.0)
    squares = apply(sub, rough_squares, apply(mul, excess, error))
    # What is left within the rounding of the sums is noise, and may be negative.
    noise = apply(mul, rough_squares, 32 * torch.finfo(TORCH_DTYPE[x.dtype]).eps)
    return apply(add, rough, error), apply(where, apply(lt, squares, noise), 0, squares)


def _rescaled(graph: Graph, x: Val, dims: tuple[int, ...]) -> tuple[Val, Val, Val]:
    """Gives a power of two near the size of each row's values; and the values and their sum, in that unit.

    In it, no square overflows or vanishes. A wider type would do as well, but halves the speed of the whole kernel.
    """
    apply = graph.apply
    headroom = 2.0 ** _count(x, dims).bit_length()  # so that no sum overflows
    shrunk = apply(mul, x, 1 / headroom)
    total, size = _sums(graph, dims, shrunk, apply(FUNCTIONS["abs"], shrunk))
    unit = apply(binade, size)
    scale = apply(truediv, 1, unit)
    return unit, apply(mul, x, keeping_dims(graph, scale, dims)), apply(mul, apply(mul, total, scale), headroom)


@dataclass(frozen=True)
class VarMean(Op):
    """Computes the variance and the mean, in two passes and so two collectives."""

    dims: tuple[int, ...]
    correction: float
    # It gives the standard deviation, which is in range for more values than its square is.
    takes_root: bool = field(default=False, repr=False)
    # Without this it is a little faster, but overflows as soon as the sum of squares does.
    rescales: bool = field(default=True, repr=False)

    def factors(self, *operands: Val) -> Factors:
        return reducing(operands[0], self.dims, "sum", results=2)

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        (x,) = operands
        if kind(x.dtype) < Kind.FLOAT or widened(x.dtype) is not x.dtype:
            raise RuntimeError(f"needs Float, Double or complex values, but got {x}. Cast it to Float first")
        return [FUNCTIONS["abs"].dtypes(x)[0], x.dtype]

    def expand(self, graph: Graph, *operands: Val) -> Sequence[Val]:
        (x,) = operands
        apply, dims = graph.apply, self.dims
        if kind(x.dtype) is Kind.COMPLEX:
            return self._of_complex(graph, x)
        if self.rescales:
            unit, x, total = _rescaled(graph, x, dims)
        else:
            total = apply(Reduction("sum", dims, x.dtype), x)
        mean, squares = _corrected(graph, x, dims, total)
        variance = apply(truediv, squares, maximum(0, _count(x, dims) - self.correction))
        spread = apply(sqrt, variance) if self.takes_root else variance
        if not self.rescales:
            return spread, mean
        spread = apply(mul, spread, unit)
        return spread if self.takes_root else apply(mul, spread, unit), apply(mul, mean, unit)

    def _of_complex(self, graph: Graph, x: Val) -> Sequence[Val]:
        parts = (graph.apply(FUNCTIONS[name], x) for name in ("real", "imag"))
        variances, means = zip(*(graph.apply_many(replace(self, takes_root=False), p) for p in parts), strict=True)
        variance = graph.apply(add, *variances)
        return graph.apply(sqrt, variance) if self.takes_root else variance, graph.apply(FUNCTIONS["complex"], *means)

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls((1,), 1), [(4, 7)]), (cls((0, 2), 0), [(3, 4, 5)])]

    def reference(self, *operands: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        function = torch.std_mean if self.takes_root else torch.var_mean
        return function(operands[0], self.dims, correction=self.correction)


@dataclass(frozen=True)
class Welford(Op):
    """Computes the mean, the sum of squared deviations from it, and the count."""

    dims: tuple[int, ...]

    def factors(self, *operands: Val) -> Factors:
        return reducing(operands[0], self.dims, "sum", results=3)

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        return [*reversed(VarMean(self.dims, 0).dtypes(*operands)), DataType.Int]

    def expand(self, graph: Graph, *operands: Val) -> Sequence[Val]:
        count = _count(operands[0], self.dims)
        squares, mean = graph.apply_many(VarMean(self.dims, count - 1), *operands)
        # Made from the mean, so that it is sharded like it.
        return mean, squares, graph.apply(where, graph.apply(eq, mean, 0), count, count)

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls((1,)), [(4, 7)])]

    def reference(self, *operands: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        variance, mean = torch.var_mean(operands[0], self.dims, correction=0)
        count = math.prod(operands[0].shape[dim] for dim in self.dims)
        return mean, variance * count, torch.full_like(mean, count, dtype=torch.int64)


@dataclass(frozen=True)
class ArgExtreme(Op):
    """Finds the first index at which an axis has its "max" or its "min". NaN counts as both."""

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

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        return getattr(torch, self.name)(operands[0] * 1, self.dim)
