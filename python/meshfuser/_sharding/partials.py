"""Lets a partial value pass through linear ops, where that saves a collective or makes one smaller."""

import math
from collections import defaultdict

from meshfuser._base.dtypes import Kind, itemsize, kind, widened
from meshfuser._core import Expr, Layout, Replicate, Val
from meshfuser._ir.op import ADDITIVE, Division
from meshfuser._ops.placing import Place
from meshfuser._ops.pointwise import Cast
from meshfuser._ops.reductions import Reduction
from meshfuser._sharding.bind import Bound, wants_partial
from meshfuser._sharding.propagate import cuts
from meshfuser._sharding.reshard import partial_axes
from meshfuser._sharding.work import Work, adds_bias_later


def _keeps_pieces_exact(before: Val, after: Val) -> bool:
    """Tells whether the pieces of a partial value can go from one dtype to the other and keep their total.

    Rounding, truncating or wrapping each piece is not the same as doing so to their total.
    """
    if before.dtype is after.dtype:
        return kind(before.dtype) is not Kind.BOOL
    return kind(before.dtype) is kind(after.dtype) is Kind.FLOAT and itemsize(after.dtype) > itemsize(before.dtype)


def _carrying(expr: Expr, work: Work, partial: dict[Val, Layout], insists: bool) -> Work | None:
    """Changes `work` so that the operands in `partial` stay partial, or gives None if the op does not allow that.

    If it `insists`, the pieces are rounded as the op's result is, and a replicated addend goes to one of them.
    """
    operands = expr.inputs
    op = expr.call.op
    carried = [val for val in operands if val in partial]
    if not carried or len(expr.outputs) != 1 or isinstance(op, Place):
        return None
    exact = (insists and isinstance(op, Cast) and op.only_rounds) or all(
        _keeps_pieces_exact(val, expr.outputs[0]) for val in carried
    )
    if not exact or any(partial[val].mesh != work.mesh for val in carried):
        return None
    axes = {axis: p for val in carried for axis, p in partial_axes(partial[val]).items()}
    others = Work(work.mesh, {axis: d for axis, d in work.divisions.items() if axis not in axes})
    operators = {p.op for p in axes.values()}
    if (len(operators) > 1 and not operators.issubset(ADDITIVE)) or (others.reduces and operators != {"sum"}):
        return None
    through = {}
    for axis, p in axes.items():
        held = [partial.get(val, val.layout) for val in operands]
        if any(axis in cuts(layout) or partial_axes(layout).get(axis, p) != p for layout in held):
            return None
        flags = [axis in partial_axes(layout) for layout in held]
        if insists and not op.passes_partial(p.op, flags):
            flags = [not val.is_scalar for val in operands]
        if not op.passes_partial(p.op, flags):
            return None
        through[axis] = Division(tuple(p if flag else Replicate() for flag in flags), (p,))
    return Work(work.mesh, others.divisions | through)


def _gains(expr: Expr, partial: dict[Val, Layout]) -> int:
    """Scores reducing after an op: positive if that merges reductions or shrinks one, negative if it enlarges one."""
    operands = {val for val in expr.inputs if val in partial}
    saved = sum(math.prod(val.shape) for val in operands) - math.prod(expr.outputs[0].shape)
    return saved or len(operands) - 1  # a `cat` sends as much, in fewer collectives


def carry_partials(bound: Bound, works: dict[Expr, Work], excluded: set[Expr]) -> tuple[dict[Expr, Work], set[Val]]:
    """Decides which values stay partial. It gives the works, changed to suit, and the set of those values.

    A matmul that is sharded along its contraction leaves each rank with one term of a sum. Reducing that at once is
    always right, but a linear op can work on the terms, and reducing after it may take fewer or smaller collectives:

        reduced at once                      carried
        a = all_reduce(linear(x1, w1))       a = linear(x1, w1)
        b = all_reduce(linear(x2, w2))       b = linear(x2, w2)
        y = add(a, b)                        y = all_reduce(add(a, b))

    A value stays partial only if all its consumers take it so, and lead to one reduction that gains by it. If `relu(a)`
    were needed too, `a` would be reduced at once, and then so would `b`. Hence the loop: a forward pass carries all
    that it can, a backward pass marks the values that must be reduced after all, and both repeat until none is added.

    With `bound.keeps_partials`, an op carries a value even if that enlarges the reduction, and the consumers may lead
    to several. In explicit mode there is no backward pass, so every value that can stay partial does.
    """
    consumers: dict[Val, list[Expr]] = defaultdict(list)
    for expr in works:
        for val in expr.inputs:
            consumers[val].append(expr)
    resolved = {*bound.fusion.outputs, *(val for val in bound.fixed if val.definition and val not in bound.arrivals)}
    insists = bound.keeps_partials
    while True:
        partial = {
            val: layout for val, layout in bound.arrivals.items() if partial_axes(layout) and val not in resolved
        }
        carrying: dict[Expr, Work] = {}
        for expr, work in works.items():
            if expr in excluded:
                continue
            if (changed := _carrying(expr, work, partial, insists)) and (insists or _gains(expr, partial) >= 0):
                work = carrying[expr] = changed
            val = expr.outputs[0]
            is_widened = isinstance(expr.call.op, Reduction) and widened(val.dtype) is not val.dtype
            if work.reduces and val not in resolved and not is_widened and not adds_bias_later(expr, work):
                partial[val] = work.result(0)
        if bound.is_explicit:
            return works | carrying, set(partial)
        useful: set[Expr] = set()
        ends: dict[Val, set[Val]] = {}  # the values at which each one's reduction would be made
        before = len(resolved)
        for val in reversed(partial):
            for expr in consumers[val]:
                later = expr.outputs[0]
                goes_on = later in partial and later not in resolved
                if wants_partial(expr) or (expr in carrying and (goes_on or _gains(expr, partial) > 0)):
                    useful.add(expr)
            ends[val] = set().union(*(ends.get(expr.outputs[0], expr.outputs[:1]) for expr in consumers[val]))
            if not useful.issuperset(consumers[val]) or (len(ends[val]) > 1 and not insists):
                resolved.add(val)
                del ends[val]
        if len(resolved) == before:
            return works | carrying, set(partial)
