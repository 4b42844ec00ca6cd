"""Plans the steps that take a tensor from one layout to another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

from meshfuser._base.dtypes import itemsize, widened
from meshfuser._core import Cut, DataType, Expr, Layout, Partial, Replicate, Val, mesh_axis_name
from meshfuser._ir.factors import Factors, einsum
from meshfuser._ir.op import Op, Placement

# In the order in which they run: what shrinks the data goes first, and what grows it last.
_KINDS = {
    (Replicate, Cut): "slice",
    (Partial, Cut): "reduce_scatter",
    (Partial, Replicate): "all_reduce",
    (Cut, Cut): "all_to_all",
    (Cut, Replicate): "all_gather",
}

LARGE_SUM = 1 << 16  # elements
_NARROW_SUMS = (DataType.BFloat16, "sum"), (DataType.BFloat16, "avg"), (DataType.Half, "sum")


@dataclass(frozen=True)
class Reshard(Op):
    """One step from its operand's layout to its result's, among the ranks along `axes`.

    A "slice" sends nothing, and nor does "to_partial", which for a sum leaves the value on the first rank alone.
    A "send_recv" goes between two meshes, and has no axes.
    """

    kind: str = field(repr=False)
    axes: tuple[int, ...] = field(repr=False)
    cause: str = field(default="", repr=False)

    @property
    def name(self) -> str:
        return self.kind if self.kind != "slice" else "local_slice"

    @property
    def sends(self) -> bool:
        return self.kind not in ("slice", "to_partial")

    @property
    def reduces(self) -> bool:
        return self.kind in ("all_reduce", "reduce_scatter")

    @property
    def axis_names(self) -> tuple[str, ...]:
        return tuple(map(mesh_axis_name, self.axes))

    def factors(self, *operands: Val) -> Factors:
        return einsum("... -> ...", operands)


@dataclass(frozen=True)
class Join(Op):
    """Puts together the chunks of a stream loop."""

    def factors(self, *operands: Val) -> Factors:
        return einsum(", ".join(["..."] * len(operands)) + " -> ...", operands)


def sent_dtype(expr: Expr) -> DataType:
    """Gives the type in which a Reshard's values travel.

    Small floats are reduced as float32, which takes one message. A large sum travels in 16 bits instead, and is added
    up in float32 where it arrives. An average of float16 does not, since its sum may overflow.
    """
    op, (x,) = expr.call.op, expr.inputs
    if not op.reduces or widened(x.dtype) is x.dtype:
        return x.dtype
    pending = x.layout.at(op.axes[0])
    assert isinstance(pending, Partial)
    may_stay = (x.dtype, pending.op) in _NARROW_SUMS
    # The first rank's shard decides, so that all ranks agree.
    if may_stay and math.prod(x.layout.local_shape(x.shape, x.layout.mesh.ranks[0])) >= LARGE_SUM:
        return x.dtype
    return widened(x.dtype)


def largest_shard(val: Val) -> int:
    """Gives the most elements of a tensor that any rank holds."""
    return max(math.prod(val.layout.local_shape(val.shape, rank)) for rank in val.layout.mesh.ranks or [0])


def size_in_bytes(expr: Expr) -> int:
    """Gives the size of the largest buffer that a rank sends or receives in a Reshard."""
    return max(map(largest_shard, expr.inputs + expr.outputs)) * itemsize(sent_dtype(expr))


def partial_axes(layout: Layout) -> dict[int, Partial]:
    """Gives a layout's Partial placements by mesh axis, counted from the end."""
    placements = layout.placements
    return {axis: p for axis, p in enumerate(placements, -len(placements)) if isinstance(p, Partial)}


def _cause(*placements: Placement) -> str:
    return next((p.cause for p in placements if not isinstance(p, Replicate) and p.cause), "")


def _within_mesh(shape: Sequence[int], source: Layout, target: Layout) -> list[tuple[Reshard, Layout]]:
    groups: dict[tuple[str, str], list[int]] = {}
    for axis in range(-source.mesh.ndim, 0):
        if not source.equivalent(shape, axis, target.at(axis)):
            have, want = source.at(axis), target.at(axis)
            operator = have.op if isinstance(have, Partial) else ""
            groups.setdefault((_KINDS[type(have), type(want)], operator), []).append(axis)
    steps, layout = [], source
    for (kind, _), axes in sorted(groups.items(), key=lambda group: list(_KINDS.values()).index(group[0][0])):
        for axis in axes:
            layout = layout.placing(axis, target.at(axis))
        steps.append((Reshard(kind, tuple(axes), _cause(source.at(axes[0]), target.at(axes[0]))), layout))
    return steps


def resolved(layout: Layout) -> Layout:
    """Gives `layout` with each Partial placement replicated, as it is after an all-reduce."""
    placements = [Replicate() if isinstance(p, Partial) else p for p in layout.placements]
    return Layout(layout.mesh, placements).within(layout.window)


def _holds(source: Layout, target: Layout, shape: Sequence[int], rank: int) -> bool:
    """Tells whether `rank`'s shard under `source` contains its shard under `target`."""
    wanted = target.local_shape(shape, rank)
    shared = [sum(end - begin for begin, end in runs) for runs in source.overlap(shape, rank, target, rank)]
    return rank in source.mesh and shared == wanted


def plan_reshard(shape: Sequence[int], source: Layout, target: Layout) -> list[tuple[Reshard, Layout]]:
    """Lists the steps from `source` to `target`, each with the layout after it.

    Within a mesh, the mesh axes that change in the same way share a step, and what shrinks the data goes first. So
    `[8@y, 4] sum(x)` becomes `[8, 4@x]` by a reduce-scatter along x, and then an all-gather along y.

    The last layout may differ from `target` in name, but not in data. `source` has either `target`'s window or none.
    """
    held = partial_axes(source) if source.mesh == target.mesh else {}
    new = tuple(axis for axis, p in partial_axes(target).items() if held.get(axis) != p and target.mesh.shape[axis] > 1)
    if new:
        whole = reduce(lambda layout, axis: layout.placing(axis, Replicate()), new, target)
        return [*plan_reshard(shape, source, whole), (Reshard("to_partial", new), target)]
    window = target.window
    is_ring = window is not None and window.ring is not None
    if window != source.window and not is_ring:
        chunk = source.within(window)
        return [(Reshard("slice", ()), chunk), *plan_reshard(shape, chunk, target)]
    if source.mesh == target.mesh and not is_ring:
        return _within_mesh(shape, source, target)
    whole = resolved(source)
    local = all(_holds(whole, target, shape, rank) for rank in target.mesh.ranks)
    move = Reshard("slice" if local else "send_recv", (), _cause(*source.placements, *target.placements))
    return [*_within_mesh(shape, source, whole), (move, target)]
