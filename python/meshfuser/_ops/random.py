"""Random values. Each is a function of a seed, a stream and its global index, so no sharding changes it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Self

import torch

from meshfuser._base.dtypes import TORCH_DTYPE, Kind, kind, widened
from meshfuser._base.strides import dense_strides
from meshfuser._core import DataType, Val
from meshfuser._ir.factors import Factors
from meshfuser._ir.graph import Graph
from meshfuser._ir.op import Extent, Op, Sample, static
from meshfuser._ops import promotion as rules
from meshfuser._ops.factories import Full, all_scalars, new_axes, positions
from meshfuser._ops.functions import FUNCTIONS, add, eq, mul, sub, where
from meshfuser._ops.pointwise import Cast, Cost, declare

_LOW = 0xFFFFFFFF
SEED_LIMIT = 2**63 - 1


def _philox(index: torch.Tensor, seed: torch.Tensor, stream: torch.Tensor) -> torch.Tensor:
    a, b, c, d = index & _LOW, index >> 32, stream & _LOW, stream >> 32
    for turn in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a = ((second >> 32) ^ b ^ (seed + turn * 0x9E3779B9)) & _LOW
        c = ((first >> 32) ^ d ^ ((seed >> 32) + turn * 0xBB67AE85)) & _LOW
        b, d = second & _LOW, first & _LOW
    return a | (b << 32)


philox = declare(
    "philox",
    3,
    rules.wide_integer,
    "philox({0}, {1}, {2})",
    _philox,
    kinds=[Kind.INTEGER],
    public=False,
    cost=Cost.HIGH,
)


@dataclass(frozen=True)
class Seed(Op):
    """Draws once from torch's generator for each call. Every rank draws, and all use the first rank's number."""

    group: tuple[int, ...]

    def factors(self, *operands: Val) -> Factors:
        return Factors([], [[]])

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        return [DataType.Int]

    def gives_scalar(self, *operands: Val) -> bool:
        return True

    def reference(self, *operands: Any) -> torch.Tensor:
        return torch.randint(SEED_LIMIT, (), device="cpu")


@dataclass(frozen=True)
class Drawing(Op):
    """An op that may need a seed. Binding gives it the call's, and a stream of its own, as two more operands."""

    seeded: bool = field(default=False, repr=False, kw_only=True)

    @property
    def needs_seed(self) -> bool:
        return not self.seeded

    def with_seed(self) -> Self:
        return replace(self, seeded=True)


def random_bits(graph: Graph, shape: Sequence[int], seed: Val, stream: Val) -> Val:
    parts = [positions(graph, shape, dim, step) for dim, step in enumerate(dense_strides(shape))]
    index = reduce(lambda a, b: graph.apply(add, a, b), parts or [graph.apply(Full((), DataType.Int), 0)])
    return graph.apply(philox, index, seed, stream)


def fraction(graph: Graph, bits: Val, first: int, count: int, dtype: DataType) -> Val:
    """Turns `count` of the bits, from bit `first` up, into a number in [0, 1)."""
    chosen = graph.apply(
        FUNCTIONS["bitwise_and"], graph.apply(FUNCTIONS["bitwise_right_shift"], bits, first), 2**count - 1
    )
    return graph.apply(mul, graph.apply(Cast(dtype), chosen), 2.0**-count)


def _reference_fraction(shape: Sequence[Extent], seed: int, stream: int, first: int, count: int) -> torch.Tensor:
    extents = list(map(static, shape))
    bits = _philox(torch.arange(math.prod(extents)).view(extents), torch.tensor(seed), torch.tensor(stream))
    return ((bits >> first) & (2**count - 1)).double() / 2**count


@dataclass(frozen=True)
class Distribution(Drawing):
    """Draws a random tensor. Its operands are two parameters, then the seed and the stream."""

    shape: tuple[Extent, ...]
    dtype: DataType

    def factors(self, *operands: Val) -> Factors:
        return Factors(all_scalars(operands), [new_axes(self.shape)])

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        if kind(self.dtype) is not Kind.FLOAT:
            raise RuntimeError(f"makes only floating-point values, but was asked for {self.dtype.name}")
        return [self.dtype]

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls((5, 19), dtype, seeded=True), [-1.0, 2.0, 2**40 + 1, 7])]


@dataclass(frozen=True)
class Uniform(Distribution):
    @property
    def _bits(self) -> int:
        return 53 if self.dtype is DataType.Double else 24

    def expand(self, graph: Graph, *operands: Val) -> Sequence[Val]:
        low, high, seed, stream = operands
        bits = random_bits(graph, list(map(static, self.shape)), seed, stream)
        unit = fraction(graph, bits, 0, self._bits, widened(self.dtype))
        values = graph.apply(
            Cast(self.dtype), graph.apply(add, graph.apply(mul, unit, graph.apply(sub, high, low)), low)
        )
        # Rounding may reach the upper bound, which is excluded.
        return [graph.apply(where, graph.apply(eq, values, graph.apply(Cast(self.dtype), high)), low, values)]

    def reference(self, *operands: Any) -> torch.Tensor:
        low, high, seed, stream = operands
        values = low + (high - low) * _reference_fraction(self.shape, seed, stream, 0, self._bits)
        values = values.to(TORCH_DTYPE[self.dtype])
        return torch.where(values == high, low, values)


@dataclass(frozen=True)
class Normal(Distribution):
    """Draws normal values by the Box-Muller transform."""

    @property
    def _bits(self) -> int:
        return 32 if self.dtype is DataType.Double else 24

    def expand(self, graph: Graph, *operands: Val) -> Sequence[Val]:
        mean, deviation, seed, stream = operands
        bits = random_bits(graph, list(map(static, self.shape)), seed, stream)
        u, v = (fraction(graph, bits, first, self._bits, widened(self.dtype)) for first in (0, 32))
        radius = graph.apply(
            FUNCTIONS["sqrt"], graph.apply(mul, graph.apply(FUNCTIONS["log"], graph.apply(sub, 1, u)), -2)
        )
        unit = graph.apply(mul, radius, graph.apply(FUNCTIONS["cos"], graph.apply(mul, v, math.tau)))
        return [graph.apply(Cast(self.dtype), graph.apply(add, graph.apply(mul, unit, deviation), mean))]

    def reference(self, *operands: Any) -> torch.Tensor:
        mean, deviation, seed, stream = operands
        u, v = (_reference_fraction(self.shape, seed, stream, first, self._bits) for first in (0, 32))
        return (mean + deviation * (-2 * (1 - u).log()).sqrt() * (math.tau * v).cos()).to(TORCH_DTYPE[self.dtype])
