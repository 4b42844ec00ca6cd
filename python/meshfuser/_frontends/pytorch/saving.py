"""Chooses which values a forward saves, when its backward can compute the cheap ones again.

The backward of `silu(x) * y` reads `x`, `y` and `silu(x)`. Saving the last costs a write and a read, and computing it
from `x` costs less. In general, every path from a value that cannot be recomputed to one that the backward reads must
pass a saved value. The cheapest such set is a minimum cut of the graph.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence

from meshfuser._base.dtypes import itemsize
from meshfuser._base.symbols import typical
from meshfuser._core import DataType, Expr, Val
from meshfuser._frontends.pytorch.recorder import Recorder
from meshfuser._ir.call import Call
from meshfuser._ir.subgraphs import between
from meshfuser._ops.factories import Factory
from meshfuser._ops.functions import cost, eq, ne
from meshfuser._ops.placing import Place, Relabel
from meshfuser._ops.pointwise import Cast, Cost, Pointwise
from meshfuser._ops.quantized import Dequantize
from meshfuser._ops.views import View, viewed


def is_free(val: Val) -> bool:
    """Tells whether a value is a constant, or a view that moves nothing."""
    op = val.definition and val.definition.call.op
    return isinstance(op, Factory | Relabel) or (isinstance(op, View) and not isinstance(op, Place))


def _is_packed(val: Val) -> bool:
    return val.dtype is DataType.Short and any(isinstance(use.call.op, Dequantize) for use in val.uses)


def never_saved(recorder: Recorder, ends: Iterable[Val], is_old: Callable[[Val], bool], limit: int) -> set[Val]:
    """Gives the forward's values, those with ids below `limit`, that the backward computes again at any price.

    They are those within a checkpoint, and those made from fetched or quantized parameters alone, such as autocast's
    copies, which would keep every layer's weights in memory. Random values are always saved, and a call decides for
    itself.
    """
    fetched = {x.val for x in recorder.inputs if x.is_fetched or _is_packed(x.val)}
    if not fetched and not recorder.checkpoints:
        return set()
    drawn = set(itertools.chain(*recorder.draws.values()))
    checkpoints = recorder.checkpoints

    def checkpoint_of(val: Val) -> range | None:
        number = bisect.bisect(checkpoints, val.id, key=lambda ids: ids.start) - 1
        return checkpoints[number] if number >= 0 and val.id in checkpoints[number] else None

    derived, within, handed_on = set(fetched), set[Val](), set[Val]()
    for expr in between(ends, is_old)[1]:
        first, tensors = expr.outputs[0], [val for val in expr.inputs if not val.is_scalar]
        if first.id >= limit:
            break
        here = checkpoint_of(first)
        for val in (val for val in tensors if checkpoint_of(val) != here):
            handed_on.update((val, viewed(val)))
        is_mask = first.dtype is DataType.Bool and not drawn.isdisjoint(tensors)
        if isinstance(expr.call.op, Call) or first in drawn or is_mask:
            continue
        if tensors and derived.issuperset(tensors):
            derived.update(expr.outputs)
        if here:
            within.update(expr.outputs)
    return (derived - fetched) | (within - handed_on)


def _is_cheap(val: Val) -> bool:
    expr = val.definition
    if expr is not None and isinstance(expr.call.op, Pointwise):
        return expr.call.op.fusible and cost(expr) is not Cost.HIGH
    return is_free(val) or (expr is not None and isinstance(expr.call.op, Cast))


def _bytes(val: Val) -> int:
    return int(typical(math.prod(val.shape))) * itemsize(val.dtype)


def _needed_as_they_were(backward: Sequence[Expr]) -> set[Val]:
    """Gives the values that must be saved if the backward reads them at all.

    A library call needs its operands in memory anyway, and perhaps gathered. A test for equality, as in the gradient
    of a maximum, needs the very bits that the forward saw, which another kernel may round differently.
    """
    found: set[Val] = set()
    for expr in reversed(backward):
        op = expr.call.op
        passes_on = isinstance(op, View | Cast) and expr.outputs[0] in found
        if not op.fusible or passes_on or op in (eq, ne):
            found.update(expr.inputs)
    return found


def _minimum_cut(
    read: Iterable[Val], sources: Iterable[Val], exprs: Iterable[Expr], price: Callable[[Val], float]
) -> set[Val]:
    """Gives the cheapest set of values that every path from the `sources` to one in `read` passes through.

    Each value becomes an edge from "made" to "used" whose capacity is its price, and ops join those by edges with no
    limit. Of the cheapest cuts it gives the one nearest to `read`, which is unique, and recomputes least.
    """
    import networkx  # it takes a tenth of a second, which most programs never need

    graph = networkx.DiGraph()
    vals = {val.id: val for val in sources}
    graph.add_edges_from(("forward", (number, "made")) for number in vals)
    for expr in exprs:
        (val,) = expr.outputs
        operands = [operand for operand in expr.inputs if operand.id in vals]
        if operands:  # otherwise it is a constant
            vals[val.id] = val
            graph.add_edges_from(((operand.id, "used"), (val.id, "made")) for operand in operands)
    graph.add_edges_from(((val.id, "used"), "backward") for val in read if val.id in vals)
    for number, val in vals.items():
        graph.add_edge((number, "made"), (number, "used"), capacity=price(val))
    if "backward" not in graph:
        return set()
    _, (_, after) = networkx.minimum_cut(graph, "forward", "backward", flow_func=networkx.flow.boykov_kolmogorov)
    return {val for number, val in vals.items() if (number, "used") in after and (number, "made") not in after}


def worth_saving(
    read: Collection[Val], backward: Sequence[Expr], fixed: Collection[Val], unstable: Collection[Val]
) -> set[Val]:
    """Gives the forward's values from which the ops of the `backward` can get those that they `read`.

    The `fixed` values are treated as inputs are. The `unstable` ones may have changed by the time of the backward.
    """
    pinned = _needed_as_they_were(backward).intersection(read)

    def is_source(val: Val) -> bool:
        assert val.definition is not None
        if val in pinned or val in fixed or not _is_cheap(val):
            return True
        return any(operand in unstable for operand in val.definition.inputs)

    def price(val: Val) -> float:
        """Counts the bytes to write and read. Nothing is free, so that nothing is saved for no reason."""
        is_input = val.definition is None or val in fixed
        if val in pinned:
            return 1
        if is_free(val) and not is_source(val):
            return math.inf  # a view holds all the memory of its base
        return 1 + _bytes(val) * (1 if is_input and val in read else 2)

    sources, exprs = between(read, is_source)
    if all(is_free(expr.outputs[0]) for expr in exprs):
        return set(sources)
    # A source that feeds no cheap op is saved in any case, and a deep model's calls make thousands of those.
    feeding = {val for expr in exprs for val in expr.inputs}
    return (set(sources) - feeding) | _minimum_cut(read, (val for val in sources if val in feeding), exprs, price)
