"""Spreads reductions over more tasks than there are rows, with no atomics, so results are repeatable."""

from collections.abc import Callable, Iterable

from meshfuser._core import DataType, Val
from meshfuser._loops.nest import Axis, Form, Index, Nest, Node, Nodes, Store, points, reachable, rewritten


def chunked(nest: Nest, chunks: int, workspace: Callable[[DataType, int], Val]) -> list[Nest]:
    """Each sweep becomes two nests: one reduces each chunk of a row, and one reduces those results."""
    nodes, chunk = Nodes(), Axis(chunks)
    row, piece = Index.over(nest.parallel), Index.over((chunk, *nest.parallel))
    pending = rewritten(nest.stores, {}, nodes)
    nests = []

    def replacing(stores: Iterable[Store], replacements: dict[Node, Node]) -> tuple[Store, ...]:
        return rewritten(stores, {}, nodes, replacements.get)

    while True:
        passes = Nest(nest.parallel, nest.reduced, pending).passes()
        first = [node for node, count in passes.items() if node.form is Form.REDUCE and count == 1]
        if not first:
            break
        per_point = [s for s in pending if set(s.index.axes) & set(nest.reduced)]
        early = [s for s in per_point if passes[s.node] == 0]
        per_row = [s for s in pending if s not in per_point and passes[s.node] <= 1]
        partials = [Store(workspace(node.dtype, chunks * points(nest.parallel)), piece, node) for node in first]
        nests.append(Nest((chunk, *nest.parallel), nest.reduced, (*partials, *early), chunk))

        totals = {s.node: nodes.make(Form.REDUCE, s.node.dtype, s.node.detail, [_load(nodes, s)]) for s in partials}
        pending = tuple(s for s in pending if s not in early and s not in per_row)
        used = reachable(s.node for s in pending)
        saved = {n: Store(workspace(n.dtype, points(nest.parallel)), row, totals[n]) for n in first if n in used}
        nests.append(Nest(nest.parallel, (chunk,), (*saved.values(), *replacing(per_row, totals))))
        pending = replacing(pending, {node: _load(nodes, store) for node, store in saved.items()})
    return [*nests, Nest(nest.axes, (), pending)] if pending else nests


def _load(nodes: Nodes, store: Store) -> Node:
    return nodes.make(Form.LOAD, store.node.dtype, store.val, index=store.index)
