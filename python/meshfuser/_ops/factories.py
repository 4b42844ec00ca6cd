"""Ops that make a tensor from scalars."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from meshfuser._base.dtypes import TORCH_DTYPE, Kind, kind
from meshfuser._core import DataType, Expr, Val
from meshfuser._ir.factors import Factor, Factors, resized
from meshfuser._ir.graph import Graph
from meshfuser._ir.op import Extent, Op, Ref, Sample, static
from meshfuser._loops.builder import NestBuilder, Point
from meshfuser._loops.nest import Node
from meshfuser._ops.pointwise import converted_operand
from meshfuser._ops.views import Broadcast


def new_axes(shape: Sequence[Extent], whole: bool = False) -> list[Factor]:
    if any(not isinstance(extent, Ref) and extent < 0 for extent in shape):
        raise RuntimeError(f"the shape {list(shape)} has a negative extent")
    return [resized(static(extent), whole) for extent in shape]


def all_scalars(operands: Sequence[Val]) -> list[list[Factor]]:
    for val in operands:
        if not val.is_scalar:
            raise RuntimeError(f"needs a scalar, but got {val}")
    return [[] for _ in operands]


@dataclass(frozen=True)
class Factory(Op):
    """Makes a tensor from scalars. No operand shows the device, so `make` is told it."""

    def on(self, device: torch.device) -> Callable[..., Any]:
        return partial(self.make, device)

    def reference(self, *operands: Any) -> torch.Tensor:
        return self.make(torch.device("cpu"), *operands)

    def make(self, device: torch.device, *operands: Any) -> torch.Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Full(Factory):
    shape: tuple[Extent, ...]
    dtype: DataType

    def factors(self, *operands: Val) -> Factors:
        return Factors(all_scalars(operands), [new_axes(self.shape)])

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        return [self.dtype]

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls((5, 19), dtype), [3]), (cls((), dtype), [2.5])]

    def localized(self, expr: Expr, shapes: Sequence[Sequence[int]], rank: int) -> Op:
        return Full(tuple(shapes[0]), self.dtype)

    def make(self, device: torch.device, *operands: Any) -> torch.Tensor:
        value = converted_operand(operands[0], self.dtype)
        return torch.full(list(map(static, self.shape)), value.item(), dtype=value.dtype, device=device)

    def element(self, builder: NestBuilder, expr: Expr, point: Point) -> Node:
        return builder.read(expr.inputs[0], (), self.dtype)


@dataclass(frozen=True)
class Iota(Factory):
    """Counts from its first operand in steps of its second.

    A shard is a slice of the whole, which a kernel never stores.
    """

    length: Extent
    dtype: DataType

    def factors(self, *operands: Val) -> Factors:
        return Factors(all_scalars(operands), [new_axes([self.length], whole=True)])

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        for val in operands:
            if kind(val.dtype) is not kind(self.dtype) or kind(self.dtype) not in (Kind.INTEGER, Kind.FLOAT):
                raise RuntimeError(
                    f"start, step and dtype must be all integer or all float, but got {val} and {self.dtype.name}"
                )
        return [self.dtype]

    @property
    def _exact(self) -> DataType:
        return DataType.Double if kind(self.dtype) is Kind.FLOAT else self.dtype

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls(37, dtype), [-3, 2]), (cls(37, dtype), [0.5, -0.25])]

    def make(self, device: torch.device, *operands: Any) -> torch.Tensor:
        start, step = operands
        numbers = torch.arange(static(self.length), dtype=TORCH_DTYPE[self._exact], device=device)
        return (start + numbers * step).to(TORCH_DTYPE[self.dtype])

    def element(self, builder: NestBuilder, expr: Expr, point: Point) -> Node:
        start, step = (builder.read(val, (), self._exact) for val in expr.inputs)
        number = builder.cast(builder.position(point[0]), self._exact)
        return builder.apply("{0} + product({1}, {2})", self.dtype, start, number, step)


def positions(graph: Graph, shape: Sequence[int], dim: int, step: int = 1, dtype: DataType = DataType.Int) -> Val:
    """Gives each element's global index along `dim`, times `step`, ready to broadcast to `shape`."""
    numbers = graph.apply(Iota(shape[dim], dtype), 0, step)
    return graph.apply(Broadcast(tuple(other != dim for other in range(len(shape)))), numbers)


def is_zeros(val: Val) -> bool:
    """Tells whether a tensor was made as all +0, and was given no layout."""
    expr = val.definition
    if expr is None or not isinstance(expr.call.op, Full) or val.layout.mesh:
        return False
    fill = expr.inputs[0].value
    return fill == 0 and not repr(fill).startswith("-")
