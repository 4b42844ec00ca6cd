"""Finds the experts of a data-parallel model that need not be fetched, since their rows can go to them instead.

That is so for a weight that only grouped matmuls read, and for a gradient that comes straight from one. In a rank's
graph, one integer then stands for each: the weight's number in the store, and a ticket for the gradient's operands.

    w = fetch()                      w = 7
    h = grouped_product(x, w)        h = route(x, w)
    dw = grouped_sum(x, dh)          ticket = defer(x, dh)
    deliver(dw)                      deliver(ticket)
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from meshfuser._core import Expr, Fusion, Val
from meshfuser._ir.call import PlannedCall
from meshfuser._ir.op import Op
from meshfuser._ops.grouped import TRANSPOSE_EACH, GroupedProduct, GroupedSum
from meshfuser._ops.views import Set


def is_only_multiplied(val: Val, fusion: Fusion) -> bool:
    def multiplies(expr: Expr, port: int) -> bool:
        op = expr.call.op
        if isinstance(op, PlannedCall):
            return is_only_multiplied(op.body.inputs[port], op.body)
        return is_only_multiplied(expr.outputs[0], fusion) if isinstance(op, Set) else _is_weight_port(op, port)

    ports = [(expr, port) for expr in val.uses for port, x in enumerate(expr.inputs) if x is val]
    return val not in fusion.outputs and all(multiplies(expr, port) for expr, port in ports)


def _is_weight_port(op: Op, port: int) -> bool:
    return isinstance(op, GroupedProduct) and port == 1


def is_grouped_sum(val: Val, fusion: Fusion) -> bool:
    """Tells whether a value has one reader, and comes from a grouped sum with no other."""
    if (expr := val.definition) is None or len(val.uses) + fusion.outputs.count(val) > 1:
        return False
    op = expr.call.op
    if isinstance(op, PlannedCall):
        return is_grouped_sum(op.body.outputs[expr.outputs.index(val)], op.body)
    if isinstance(op, Set) or op == TRANSPOSE_EACH:
        return is_grouped_sum(expr.inputs[0], fusion)
    return isinstance(op, GroupedSum)


@dataclass(frozen=True)
class Routes:
    """Holds the values of one graph that an integer stands for."""

    weights: frozenset[Val] = frozenset()
    gradients: Mapping[Val, bool] = field(default_factory=dict)  # with whether each is transposed on its way out

    @staticmethod
    def of(weights: list[Val], gradients: Mapping[Val, bool]) -> "Routes":
        """Makes the routes from a graph's routed inputs and outputs, by adding their copies and views."""
        for val in weights:
            weights += [expr.outputs[0] for expr in val.uses if isinstance(expr.call.op, Set)]
        found = {}
        for val, is_transposed in gradients.items():
            found[val] = is_transposed
            while val.definition and not isinstance(op := val.definition.call.op, PlannedCall | GroupedSum):
                val, is_transposed = val.definition.inputs[0], is_transposed != (op == TRANSPOSE_EACH)
                found[val] = is_transposed
        return Routes(frozenset(weights), found)

    def __contains__(self, val: Val) -> bool:
        return val in self.weights or val in self.gradients

    def __hash__(self) -> int:
        return hash((self.weights, frozenset(self.gradients.items())))

    def within(self, call: Expr) -> "Routes":
        body = call.call.op.body
        weights = [inner for val, inner in zip(call.inputs, body.inputs, strict=True) if val in self.weights]
        outputs = zip(call.outputs, body.outputs, strict=True)
        return Routes.of(weights, {inner: self.gradients[val] for val, inner in outputs if val in self.gradients})

    def takes(self, expr: Expr) -> bool:
        """Tells whether an op is a grouped matmul that the store runs."""
        op = expr.call.op
        if isinstance(op, GroupedProduct):
            return expr.inputs[1] in self.weights
        return isinstance(op, GroupedSum) and expr.outputs[0] in self.gradients
