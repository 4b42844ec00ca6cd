"""Lets a pending reduction pass through linear ops, where that saves a collective or makes one smaller."""

import math
from collections import defaultdict

from meshfuser._core import Expr, Layout, Partial, Replicate, Val
from meshfuser._dtypes import Kind, itemsize, kind, widened
from meshfuser._ops.op import Division
from meshfuser._ops.reductions import Reduction
from meshfuser._sharding.bind import Bound
from meshfuser._sharding.propagate import cuts
from meshfuser._sharding.work import Work, adds_bias_later


def pending(layout: Layout) -> dict[int, Partial]:
    placements = layout.placements
    return {axis: p for axis, p in enumerate(placements, -len(placements)) if isinstance(p, Partial)}


def _keeps_pieces_exact(before: Val, after: Val) -> bool:
    """Rounding, truncating or wrapping each piece is not doing so to their total."""
    if before.dtype is after.dtype:
        return kind(before.dtype) is not Kind.BOOL
    return kind(before.dtype) is kind(after.dtype) is Kind.FLOAT and itemsize(after.dtype) > itemsize(before.dtype)


def _carrying(expr: Expr, work: Work, partial: dict[Val, Layout]) -> Work | None:
    """`work`, changed so that the operands in `partial` stay as they are."""
    operands, op = expr.inputs, expr.call.op
    flags = [val in partial for val in operands]
    if not any(flags) or len(expr.outputs) != 1:
        return None
    axes = pending(partial[operands[flags.index(True)]])
    for val in operands:
        if val not in partial:
            fits = axes.keys().isdisjoint(cuts(val.layout))
        else:
            layout = partial[val]
            fits = (layout.mesh, pending(layout)) == (work.mesh, axes) and _keeps_pieces_exact(val, expr.outputs[0])
        if not fits:
            return None
    others = Work(work.mesh, {axis: d for axis, d in work.divisions.items() if axis not in axes})
    if not all(op.passes_partial(p.op, flags) for p in axes.values()) or any(
        p.op != "sum" and others.reduces for p in axes.values()
    ):
        return None
    through = {axis: Division(tuple(p if flag else Replicate() for flag in flags), (p,)) for axis, p in axes.items()}
    return Work(work.mesh, others.divisions | through)


def _gains(expr: Expr, partial: dict[Val, Layout]) -> int:
    """Positive if the op merges reductions or shrinks one, and negative if it enlarges one."""
    operands = {val for val in expr.inputs if val in partial}
    return sum(math.prod(val.shape) for val in operands) - math.prod(expr.outputs[0].shape)


def carry_partials(bound: Bound, works: dict[Expr, Work], excluded: set[Expr]) -> dict[Expr, Work]:
    """A value stays pending only if all its consumers take it so, which makes each reduction happen once."""
    consumers: dict[Val, list[Expr]] = defaultdict(list)
    for expr in works:
        for val in expr.inputs:
            consumers[val].append(expr)
    resolved = {*bound.fusion.outputs, *(val for val in bound.fixed if val.definition)}
    while True:
        partial = {val: layout for val, layout in bound.arrivals.items() if pending(layout) and val not in resolved}
        carrying: dict[Expr, Work] = {}
        for expr, work in works.items():
            if expr in excluded:
                continue
            if (changed := _carrying(expr, work, partial)) and _gains(expr, partial) >= 0:
                work = carrying[expr] = changed
            val = expr.outputs[0]
            is_widened = isinstance(expr.call.op, Reduction) and widened(val.dtype) is not val.dtype
            if work.reduces and val not in resolved and not is_widened and not adds_bias_later(expr, work):
                partial[val] = work.result(0)
        useful: set[Expr] = set()
        before = len(resolved)
        for val in reversed(partial):
            for expr in consumers[val]:
                later = expr.outputs[0]
                if expr in carrying and (_gains(expr, partial) > 0 or (later in partial and later not in resolved)):
                    useful.add(expr)
            if not useful.issuperset(consumers[val]):
                resolved.add(val)
        if len(resolved) == before:
            return works | carrying
