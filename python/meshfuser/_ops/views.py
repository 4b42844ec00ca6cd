"""Ops that only re-index their operand. They cost no copy wherever strides can express them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from meshfuser._base.strides import Strides, dense_strides
from meshfuser._base.symbols import minimum
from meshfuser._core import Cut, DataType, Expr, Val
from meshfuser._ir.factors import DYNAMIC, Factor, Factors, einsum, own_factors, resized
from meshfuser._ir.op import Division, Extent, Op, Ref, Sample, static
from meshfuser._loops.builder import NestBuilder, Point
from meshfuser._loops.nest import Index, Node, address


@dataclass(frozen=True)
class View(Op):
    def source(self, builder: NestBuilder, expr: Expr, point: Point) -> Sequence[Index]:
        """Gives the index of the operand's element that the result has at `point`."""
        factors: Factors = expr.call.factors
        indices = dict(zip(factors.results[0], point, strict=True))
        return [indices.get(factor, Index()) for factor in factors.operands[0]]

    def passes_partial(self, operator: str, partial: Sequence[bool]) -> bool:
        return True

    def element(self, builder: NestBuilder, expr: Expr, point: Point) -> Node:
        return builder.read(expr.inputs[0], self.source(builder, expr, point))


def viewed(val: Val) -> Val:
    """Gives the value that `val` is a view of, or `val` itself if it is no view."""
    while val.definition and isinstance(val.definition.call.op, View):
        val = val.definition.inputs[0]
    return val


@dataclass(frozen=True)
class Set(View):
    """Gives the same values. `order`, outermost axis first, fixes their layout in memory."""

    order: tuple[int, ...] | None = None
    copies: bool = field(default=True, repr=False)  # as an output, it shares memory with nothing else
    ends_kernel: bool = field(default=False, repr=False)

    def factors(self, *operands: Val) -> Factors:
        return einsum("... -> ...", operands)

    def reference(self, *operands: Any) -> Any:
        return operands[0]

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls(), [(5, 7)]), (cls(order=(1, 2, 0)), [(3, 4, 5)])]

    def memory_orders(self, expr: Expr, strides: Mapping[Val, Strides]) -> Sequence[Sequence[int] | None]:
        return [self.order]


@dataclass(frozen=True)
class Permute(View):
    dims: tuple[int, ...]

    def factors(self, *operands: Val) -> Factors:
        axes = own_factors(operands[0])
        if sorted(self.dims) != list(range(len(axes))):
            raise RuntimeError(f"{list(self.dims)} must name each of the {len(axes)} axes of {operands[0]} once")
        return Factors([axes], [[axes[dim] for dim in self.dims]])

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls((2, 0, 1)), [(3, 4, 5)])]

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        return operands[0].permute(self.dims)


@dataclass(frozen=True)
class Broadcast(View):
    is_broadcast_dim: tuple[bool, ...]

    def factors(self, *operands: Val) -> Factors:
        axes = own_factors(operands[0])
        if self.is_broadcast_dim.count(False) != len(axes):
            raise RuntimeError(f"{list(self.is_broadcast_dim)} needs one False for each axis of {operands[0]}")
        kept = iter(axes)
        return Factors([axes], [[resized(1) if new else next(kept) for new in self.is_broadcast_dim]])

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls((True, False, True, False)), [(4, 5)])]

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        return operands[0][tuple(None if new else slice(None) for new in self.is_broadcast_dim)]


@dataclass(frozen=True)
class Squeeze(View):
    dims: tuple[int, ...]
    squeeze_expanded: bool | None = None

    def factors(self, *operands: Val) -> Factors:
        axes = own_factors(operands[0], whole=self.dims)
        for dim in self.dims:
            if axes[dim].extent == DYNAMIC:
                continue
            if not axes[dim].broadcast:
                raise RuntimeError(f"axis {dim} of {operands[0]} is not a broadcast axis. Declare it 1, or reshape")
            if axes[dim].extent != 1 and not self.squeeze_expanded:
                raise RuntimeError(f"axis {dim} of {operands[0]} is expanded. Pass squeeze_expanded=True")
        return Factors([axes], [[axis for dim, axis in enumerate(axes) if dim not in self.dims]])

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls((0, 2)), [(1, 5, 1, 4)])]

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        return operands[0][tuple(0 if dim in self.dims else slice(None) for dim in range(operands[0].ndim))]


@dataclass(frozen=True)
class Expand(View):
    shape: tuple[Extent, ...]

    def factors(self, *operands: Val) -> Factors:
        axes, result = own_factors(operands[0]), []
        if len(self.shape) != len(axes):
            raise RuntimeError(f"{len(self.shape)} extents were given for the {len(axes)} axes of {operands[0]}")
        for dim, (axis, extent) in enumerate(zip(axes, self.shape, strict=True)):
            if static(extent) < -1:
                raise RuntimeError(f"the extent {extent} is negative")
            if extent in (-1, axis.extent):
                result.append(axis)
            elif axis.broadcast:
                axes[dim] = replace(axis, whole=True)
                result.append(Factor(static(extent), broadcast=True))
            elif DYNAMIC in (axis.extent, static(extent)):
                result.append(axis)
            else:
                raise RuntimeError(
                    f"axis {dim} of {operands[0]} has extent {axis.extent} and cannot become {extent}. "
                    "Only an axis that is declared 1 or made by a broadcast expands"
                )
        return Factors([axes], [result])

    def localized(self, expr: Expr, shapes: Sequence[Sequence[int]], rank: int) -> Op:
        return Expand(tuple(shapes[0]))

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls((5, 7, 3)), [(5, 1, 3)])]

    def reference(self, *operands: Any) -> torch.Tensor:
        pairs = zip(operands[0].shape, self.shape, strict=True)
        return operands[0][tuple(slice(None if old == new else 1) for old, new in pairs)].expand(self.shape)


@dataclass(frozen=True)
class Reshape(View):
    new_shape: tuple[Extent, ...]

    def factors(self, *operands: Val) -> Factors:
        (x,) = operands
        shape = [static(extent) for extent in self.new_shape]
        if self.new_shape.count(-1) > 1 or any(extent < -1 for extent in shape):
            raise RuntimeError(f"the shape {shape} may have one -1 and no other negative extent")
        if DYNAMIC not in x.shape and not any(isinstance(extent, Ref) for extent in self.new_shape):
            count, given = math.prod(x.shape), abs(math.prod(shape))
            if -1 in shape and given and count % given == 0:
                shape[shape.index(-1)] = count // given
            elif -1 in shape or given != count:
                raise RuntimeError(f"{x} has {count} elements, which do not fill the shape {shape}")
        return Factors([own_factors(x)], [[resized(extent) for extent in shape]])

    def divide(self, expr: Expr, port: int, cut: Cut) -> Division | None:
        shapes = expr.inputs[0].shape, expr.outputs[0].shape
        other = cut.reshaped(shapes[port], shapes[1 - port])
        if other is None:
            return None
        return Division((other,), (cut,)) if port else Division((cut,), (other,))

    def localized(self, expr: Expr, shapes: Sequence[Sequence[int]], rank: int) -> Op:
        return Reshape(tuple(shapes[0]))

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls((4, 6, 2)), [(4, 12)]), (cls((-1, 5)), [(4, 3, 5)]), (cls((6, 10)), [(4, 15)])]

    def reference(self, *operands: Any) -> torch.Tensor:
        return operands[0].reshape(self.new_shape)

    def source(self, builder: NestBuilder, expr: Expr, point: Point) -> Sequence[Index]:
        before, after = expr.inputs[0].shape, expr.outputs[0].shape
        source = [Index()] * len(before)
        # Axes are regrouped within the shortest stretches of equal size, which keeps the others affine.
        old_end, new_end = len(before), len(after)
        while old_end and new_end:
            old, new = old_end - 1, new_end - 1
            while (had := math.prod(before[old:old_end])) != (has := math.prod(after[new:new_end])):
                old, new = (old - 1, new) if had < has else (old, new - 1)
            flat = address(point[new:new_end], dense_strides(after[new:new_end]))
            for dim in range(old_end - 1, old, -1):
                flat, source[dim] = builder.divmod(flat, before[dim])
            source[old] = flat
            old_end, new_end = old, new
        return source


@dataclass(frozen=True)
class Slice(View):
    start_indices: tuple[Extent, ...]
    end_indices: tuple[Extent, ...]

    def factors(self, *operands: Val) -> Factors:
        axes, result = own_factors(operands[0]), []
        if not len(axes) == len(self.start_indices) == len(self.end_indices):
            raise RuntimeError(f"needs a start and an end for each of the {len(axes)} axes of {operands[0]}")
        for dim, (axis, start, end) in enumerate(zip(axes, self.start_indices, self.end_indices, strict=True)):
            if isinstance(start, Ref) or isinstance(end, Ref):
                result.append(resized(DYNAMIC))
            elif not 0 <= start <= end:
                raise RuntimeError(f"axis {dim} needs 0 <= start <= end, but got start {start} and end {end}")
            elif axis.extent == DYNAMIC:
                result.append(resized(DYNAMIC))
            elif start == 0 and end >= axis.extent and (axis.extent != 1 or axis.broadcast):
                result.append(axis)
            else:
                extent = minimum(end, axis.extent) - minimum(start, axis.extent)
                axes[dim] = replace(axis, whole=True)
                result.append(Factor(extent, broadcast=extent == 1 or axis.broadcast, whole=True))
        return Factors([axes], [result])

    def divide(self, expr: Expr, port: int, cut: Cut) -> Division | None:
        if division := super().divide(expr, port, cut):
            return division
        extent = expr.inputs[0].shape[cut.dim]
        start, end = static(self.start_indices[cut.dim]), static(self.end_indices[cut.dim])
        if start == 0 and end >= extent:
            return Division((cut,), (cut,))
        # Whole periods of a repeating cut are cut in the same way.
        if port == 0 and cut.periods and start % cut.periods[0] == 0 and (end % cut.periods[0] == 0 or end >= extent):
            return Division((cut,), (cut.normalized(expr.outputs[0].shape[cut.dim]),))
        return None

    def localized(self, expr: Expr, shapes: Sequence[Sequence[int]], rank: int) -> Op:
        (x,) = expr.inputs
        starts = x.layout.local_shape(list(map(minimum, x.shape, map(static, self.start_indices))), rank)
        return Slice(tuple(starts), tuple(start + extent for start, extent in zip(starts, shapes[0], strict=True)))

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls((0, 2), (5, 9)), [(5, 12)]), (cls((4, 1), (99, 2)), [(7, 3)])]

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        return operands[0][tuple(map(slice, self.start_indices, self.end_indices))]

    def source(self, builder: NestBuilder, expr: Expr, point: Point) -> Sequence[Index]:
        return [index + static(start) for index, start in zip(point, self.start_indices, strict=True)]
