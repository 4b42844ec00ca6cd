"""Ops that say how a tensor lies."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from meshfuser._core import DataType, Expr, Fusion, Layout, Replicate, Val
from meshfuser._ir.factors import Factors, own_factors
from meshfuser._ir.op import Sample
from meshfuser._loops.builder import NestBuilder, Point
from meshfuser._loops.nest import Index
from meshfuser._ops.factories import new_axes
from meshfuser._ops.views import Set


@dataclass(frozen=True, kw_only=True)
class Place(Set):
    """Gives the same values in `layout` or, if that is None, in the nearest layout that a DTensor can have."""

    copies: bool = field(default=False, repr=False)
    layout: Layout | None = field(default=None, repr=False)
    is_written: bool = field(default=False, repr=False)  # the user asked for the move
    keeps_partial: bool = field(default=False, repr=False)  # without a layout, it leaves a reduction pending

    is_constraint = True

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return ()

    @property
    def result_layout(self) -> Layout | None:
        return self.layout


@dataclass(frozen=True, kw_only=True)
class Relabel(Place):
    """Takes each rank's shard as its shard of another tensor, as DTensor's `to_local` and `from_local` do.

    A local tensor passes for a replicated one, although the ranks' values differ.
    """

    shape: tuple[int, ...] = field(repr=False)
    becomes: Layout = field(repr=False)

    @property
    def result_layout(self) -> Layout:
        return self.becomes

    def factors(self, *operands: Val) -> Factors:
        return Factors([own_factors(operands[0], whole=range(len(self.shape)))], [new_axes(self.shape, whole=True)])

    def source(self, builder: NestBuilder, expr: Expr, point: Point) -> Sequence[Index]:
        return point


def has_local_work(fusion: Fusion) -> bool:
    """Tells whether a graph has tensors whose values, and perhaps shapes and ops, are each rank's own."""
    relabels = (op for expr in fusion.live_exprs() if isinstance(op := expr.call.op, Relabel))
    return not all(is_replicated(layout) for op in relabels for layout in (op.layout, op.becomes))


def is_replicated(layout: Layout | None) -> bool:
    return layout is None or all(isinstance(placement, Replicate) for placement in layout.placements)


def has_replicas(layout: Layout) -> bool:
    """Tells whether several ranks hold the same elements. A GPU's atomic sums would let those drift apart."""
    return any(isinstance(x, Replicate) and n > 1 for x, n in zip(layout.placements, layout.mesh.shape, strict=False))
