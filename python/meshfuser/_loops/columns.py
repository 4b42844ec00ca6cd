"""Lets one pass over the rows of a matrix also reduce its columns, as the backward of a normalization needs.

Each task takes a band of rows, and keeps a running total for every column. A second nest reduces the bands' totals.
"""

from collections.abc import Callable

from meshfuser._core import DataType, Val
from meshfuser._loops.nest import Axis, Form, Index, Nest, Node, Nodes, Store, fastest, points, reachable, rewritten

MAX_COLUMNS = 1 << 14  # the running totals stay in a CPU's nearest caches, or in the registers of a GPU's block

# Gives a new temporary tensor of this type and length.
Workspace = Callable[[DataType, int], Val]


def has_columns(nest: Nest) -> bool:
    return any(node.form is Form.COLUMN for node in nest.nodes)


def is_outer(nest: Nest) -> bool:
    """Tells whether a nest reduces down the columns of its tensors, and not along their rows."""
    return bool(nest.reduced and nest.parallel) and not has_columns(nest) and fastest(nest) in nest.parallel


def turned(nest: Nest) -> Nest:
    """Restates a nest with its rows as the columns. The result cannot run if it uses its totals at each point."""
    nodes = Nodes()

    def as_column(node: Node) -> Node | None:
        return nodes.make(Form.COLUMN, node.dtype, node.detail, node.operands) if node.form is Form.REDUCE else None

    return Nest(nest.reduced, nest.parallel, rewritten(nest.stores, {}, nodes, as_column))


def can_run(nest: Nest) -> bool:
    """Tells whether each store covers the right axes, and whether the totals of columns are needed only at the end."""
    if has_columns(nest) and points(nest.reduced) > MAX_COLUMNS:
        return False
    late: set[Node] = set()
    for node in nest.nodes:
        needs_total = not late.isdisjoint(node.sources)
        if needs_total and node.form in (Form.REDUCE, Form.COLUMN):
            return False
        if needs_total or node.form is Form.COLUMN:
            late.add(node)
    dependence = nest.dependence() if late else {}
    for store in nest.stores:
        covered = set(store.index.axes)
        if store.node in late:
            if covered != set(nest.reduced) or not dependence[store.node] <= covered:
                return False
        elif covered not in (set(nest.parallel), set(nest.axes)):
            return False
    return True


def banded(nest: Nest, bands: int, workspace: Workspace) -> list[Nest]:
    """Gives the nest that leaves each band's totals in a workspace, and the one that finishes them."""
    band = Axis(bands)
    late = [store for store in nest.stores if set(store.index.axes) == set(nest.reduced)]
    columns = [node for node in reachable(store.node for store in late) if node.form is Form.COLUMN]
    partials = partial_stores(columns, (band, *nest.reduced), workspace)
    early = [store for store in nest.stores if store not in late]
    nodes = Nodes()
    totals = {store.node: total_of(store, nodes) for store in partials}
    return [
        Nest(nest.parallel, nest.reduced, (*early, *partials), band=band),
        Nest(nest.reduced, (band,), rewritten(late, {}, nodes, known=totals)),
    ]


def partial_stores(values: list[Node], axes: tuple[Axis, ...], workspace: Workspace) -> list[Store]:
    """Stores each of the values in a workspace of its own."""
    return [Store(workspace(node.dtype, points(axes)), Index.over(axes), node) for node in values]


def total_of(partial: Store, nodes: Nodes) -> Node:
    """Gives the node that goes on with a reduction, from the partial results that were stored."""
    return nodes.make(Form.REDUCE, partial.node.dtype, partial.node.detail, [nodes.load(partial)])
