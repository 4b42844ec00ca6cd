"""Spreads reductions over more tasks than there are rows, with no atomics, so results are repeatable."""

from dataclasses import replace

from meshfuser._loops.columns import Workspace, partial_stores, total_of, turned
from meshfuser._loops.nest import Axis, Form, Nest, Node, Nodes, Store, reachable, rewritten


def _in_chunks(nest: Nest, stores: tuple[Store, ...], chunk: Axis, turns: bool) -> Nest:
    if not turns:
        return Nest((chunk, *nest.parallel), nest.reduced, stores, chunk)
    return replace(turned(replace(nest, stores=stores)), band=chunk)


def _known_values(nest: Nest) -> list[Node]:
    """Lists what is worked out once for each row from the first sweep's totals, and used by later work."""
    passes, dependence = nest.passes(), nest.dependence()

    def is_known(node: Node) -> bool:
        return passes[node] == 1 and dependence[node].isdisjoint(nest.reduced)

    return [node for node in reachable((store.node for store in nest.stores), is_known) if is_known(node)]


def chunked(nest: Nest, chunks: int, workspace: Workspace, turns: bool) -> list[Nest]:
    """Makes two nests of each sweep: one reduces each chunk of a row, and one reduces those results.

    A last nest makes the remaining stores. So `y = x / sum(x)` over one long row becomes three:

        partial[c] = sum(x[i] for i in chunk c)    a task for each chunk
        total = sum(partial)
        y[i] = x[i] / total                        pointwise

    If it `turns`, the first of them takes all rows side by side, so that it reads an outer reduction in memory order.
    """
    chunk = Axis(chunks)
    nests: list[Nest] = []
    while True:
        passes = nest.passes()
        first = [node for node, count in passes.items() if node.form is Form.REDUCE and count == 1]
        if not first:
            break
        per_point = [s for s in nest.stores if set(s.index.axes) & set(nest.reduced)]
        early = [s for s in per_point if passes[s.node] == 0]
        per_row = [s for s in nest.stores if s not in per_point and passes[s.node] <= 1]
        partials = partial_stores(first, (chunk, *nest.parallel), workspace)
        nests.append(_in_chunks(nest, (*partials, *early), chunk, turns))

        nest = replace(nest, stores=tuple(s for s in nest.stores if s not in early and s not in per_row))
        saved = partial_stores(_known_values(nest), nest.parallel, workspace)
        nodes = Nodes()
        totals = {store.node: total_of(store, nodes) for store in partials}
        nests.append(Nest(nest.parallel, (chunk,), rewritten([*saved, *per_row], {}, nodes, known=totals)))
        loads = {store.node: nodes.load(store) for store in saved}
        nest = replace(nest, stores=rewritten(nest.stores, {}, nodes, known=loads))
    return [*nests, Nest(nest.axes, (), nest.stores)] if nest.stores else nests
