"""Joins two loop nests into one.

Each nest has axes of its own, and a reshape between them may group the same points differently. So both are restated
over common pieces of their axes, and a load of what the first nest stores becomes the stored node:

    before                              after
    for i in 6:                         for a in 2, b in 3:
        t[i] = exp(x[i])                    v = exp(x[3a + b])
    for a in 2, b in 3:                     t[3a + b] = v
        y[3a + b] = t[3a + b] + c[b]        y[3a + b] = v + c[b]

The correspondence of the axes is a guess. If any load of `t` is then at another index than its store, nothing is fused,
so a wrong guess never gives a wrong result.
"""

from collections.abc import Iterable, Sequence

from meshfuser._base.symbols import always_divides, always_equal, typical
from meshfuser._loops.columns import can_run, has_columns, is_outer, turned
from meshfuser._loops.matmuls import matmul_axes, matmul_of
from meshfuser._loops.nest import Axis, Form, Index, Nest, Node, Nodes, coalesced, points, rewritten

# Bounds compile time, registers and the size of a kernel's arguments.
MAX_NODES = 200

Pieces = dict[Axis, list[Axis]]


def _paired(ours: Sequence[Axis], theirs: Sequence[Axis]) -> Pieces | None:
    """Cuts two sequences of axes into common pieces, so that both count through the same points.

    For the extents [6, 4] and [2, 12], the pieces are [2, 3, 4]. For [2, 3] and [3, 2] there are none.
    """
    if not always_equal(points(ours), points(theirs)):
        return None
    pieces: Pieces = {axis: [] for axis in (*ours, *theirs)}
    stacks = list(ours), list(theirs)
    while stacks[0]:
        left = [stack[-1].extent // points(pieces[stack[-1]]) for stack in stacks]
        smaller, larger = sorted(left, key=typical)
        if not always_divides(smaller, larger):
            return None
        piece = Axis(smaller)
        for stack, extent in zip(stacks, left, strict=True):
            pieces[stack[-1]].insert(0, piece)
            if always_equal(extent, piece.extent):
                stack.pop()
    return pieces


def _alignment(first: Nest, second: Nest) -> Pieces | None:
    """Guesses how the axes correspond, from the largest tensor that both nests touch."""
    touched = dict(reversed(list(first.accesses())))
    stored = {store.val for store in first.stores}
    shared = [(load.detail, load.index) for load in second.loads() if load.detail in touched]
    if not shared:
        return None
    val, index = max(shared, key=lambda access: (typical(points(access[1].axes)), access[0] in stored))
    ours, theirs = touched[val].axes, index.axes
    pieces = _paired(ours, theirs)
    if pieces is None:
        return None
    our_rest = [a for a in first.axes if a not in ours]
    their_rest = [a for a in second.axes if a not in theirs]
    if not (our_rest and their_rest):
        return pieces | {axis: [axis] for axis in our_rest + their_rest}
    rest = _paired(our_rest, their_rest)
    return rest and pieces | rest


def _joined(first: Nest, second: Nest) -> Nest | None:
    if (pieces := _alignment(first, second)) is None:
        return None

    def common(axes: Iterable[Axis]) -> tuple[Axis, ...]:
        return tuple(dict.fromkeys(piece for axis in axes for piece in pieces[axis]))

    axes, reduced = common(first.axes + second.axes), common(first.reduced + second.reduced)
    parallel = tuple(axis for axis in axes if axis not in reduced)
    for nest in (first, second):
        if nest.reduced and set(common(nest.parallel)) != set(parallel):
            return None
        if nest.reduced and set(common(nest.reduced)) != set(reduced):
            return None

    meanings = {axis: Index.over(parts) for axis, parts in pieces.items()}
    nodes = Nodes()
    earlier = {store.val: store for store in rewritten(first.stores, meanings, nodes)}

    def forward(node: Node) -> Node | None:
        store = earlier.get(node.detail) if node.form is Form.LOAD else None
        return store.node if store and store.index == node.index else None

    fused = Nest(parallel, reduced, (*earlier.values(), *rewritten(second.stores, meanings, nodes, forward)))
    if not earlier.keys().isdisjoint(fused.reads()) or not can_run(fused):
        return None
    fused = coalesced(fused)
    return None if (matmul := matmul_of(fused)) and not matmul_axes(fused, matmul) else fused


def _crossed(first: Nest, second: Nest) -> Nest | None:
    """Joins a nest that reduces rows with one that reduces columns."""
    if not all(nest.reduced and nest.parallel for nest in (first, second)) or is_outer(first) == is_outer(second):
        return None
    fused = _joined(*(turned(nest) if is_outer(nest) else nest for nest in (first, second)))
    return fused if fused and has_columns(fused) else None


def fuse(first: Nest, second: Nest) -> Nest | None:
    """Gives one nest for both, if `second` reads what `first` stores only at the point that stores it."""
    if len(first.nodes) + len(second.nodes) > MAX_NODES:
        return None
    return _joined(first, second) or _crossed(first, second)
