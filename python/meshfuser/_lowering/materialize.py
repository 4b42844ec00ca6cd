"""Decides which values get a loop nest of their own. The others are computed where they are read."""

import math
from collections import Counter
from collections.abc import Callable, Hashable

from meshfuser._base.dtypes import itemsize
from meshfuser._base.symbols import typical
from meshfuser._core import Expr, Fusion, Val
from meshfuser._ops.assembly import Cat
from meshfuser._ops.functions import cost
from meshfuser._ops.pointwise import Cast, Cost, Pointwise
from meshfuser._ops.quantized import Dequantize
from meshfuser._ops.reductions import Reduction
from meshfuser._ops.views import Broadcast, Expand, Set, Slice, View

# These bound the nest builder's recursion and the size of a nest.
MAX_DEPTH = 48
MAX_INLINED = 64
# How often a broadcast may repeat the work for one value before that gets a nest of its own.
MAX_REPEATS = {Cost.LOW: math.inf, Cost.MODERATE: 4, Cost.HIGH: 1}


def distinct(val: Val) -> list[int]:
    """Gives a value's extents, without the repeats along expanded axes."""
    return [1 if flag else extent for extent, flag in zip(val.shape, val.broadcast, strict=True)]


def materialized(local: Fusion, fusible: Callable[[Expr], bool]) -> set[Val]:
    """Gives the values that must be in memory. Any other is inlined into the nests that read it.

    Inlining saves a store and a load, but repeats the work for each site, which is a nest and a way of indexing in it.
    So ops are visited from the last, and a value is inlined if it has one site, or if it is only a view, a cast or a
    cheap function of memory. In a softmax:

        d = sub(x, m)    has one site, in the nest of e, so it is inlined
        e = exp(d)       has two, in the nests of s and y, so it is stored
        s = sum(e)       is a reduction, which is always stored
        y = div(e, s)

    Fusion may later join those nests, and drop the stores that nothing else reads.
    """
    exprs = local.live_exprs()
    stored = {*local.inputs, *local.outputs}
    for expr in exprs:
        op = expr.call.op
        if not fusible(expr):
            stored.update(expr.inputs, expr.outputs)
        elif isinstance(op, Reduction) or (isinstance(op, Set) and (op.order is not None or op.ends_kernel)):
            stored.update(expr.outputs)

    # A site is a nest and a way of indexing within it. Two sites would compute a value twice.
    sites: dict[Val, set[tuple[Val, Hashable]]] = {}
    inlined: Counter[Val] = Counter()
    depth: Counter[Val] = Counter()
    for expr in reversed(exprs):
        if not fusible(expr):
            continue
        op, (val,) = expr.call.op, expr.outputs
        here = sites.get(val, set())
        if val not in stored and not _inlines(expr, here, inlined, depth[val]):
            stored.add(val)
        if val in stored:
            here, depth[val] = {(val, None)}, 0
        inlined.update(root for root, _ in here)
        for position, operand in enumerate(expr.inputs):
            same_index = isinstance(op, Pointwise | Cast | Reduction | Set | Broadcast | Expand)
            theirs = sites.setdefault(operand, set())
            if len(theirs) < 2:
                theirs.update(here if same_index else ((root, (val, position, way)) for root, way in here))
            depth[operand] = max(depth[operand], depth[val] + 1)
    return stored


def _inlines(expr: Expr, sites: set[tuple[Val, Hashable]], inlined: Counter[Val], depth: int) -> bool:
    op = expr.call.op
    if depth >= MAX_DEPTH:
        return False
    if isinstance(op, View | Cast | Dequantize) or _is_only_unstacked(expr):
        return True
    if len(sites) != 1 and not _is_cheap_to_repeat(expr):
        return False
    count = _points(expr.outputs[0])
    for root, _ in sites:
        # A kernel computes a single value before its loops, so that is never repeated.
        is_repeated = False
        if isinstance(op, Pointwise) and count > 1:
            is_repeated = typical(_points(root)) > MAX_REPEATS[cost(expr)] * typical(count)
        if is_repeated or inlined[root] >= MAX_INLINED:
            return False
    return True


def _is_cheap_to_repeat(expr: Expr) -> bool:
    """Tells whether computing a value at each of its readers reads no more memory than loading it would."""
    (val,) = expr.outputs
    if not isinstance(expr.call.op, Pointwise) or cost(expr) is not Cost.LOW:
        return False
    large = [x for x in expr.inputs if not x.is_scalar and distinct(x) == distinct(val)]
    return len(large) == 1 and itemsize(large[0].dtype) <= itemsize(val.dtype)


def _is_only_unstacked(expr: Expr) -> bool:
    """Tells whether an op is a `cat` from which every reader takes a single index, and so a single piece."""
    op, (val,) = expr.call.op, expr.outputs
    return isinstance(op, Cat) and all(
        isinstance(use.call.op, Slice) and use.outputs[0].shape[op.dim] == 1 for use in val.uses
    )


def _points(val: Val) -> int:
    expr = val.definition
    return math.prod((expr.inputs[0] if expr and isinstance(expr.call.op, Reduction) else val).shape)
