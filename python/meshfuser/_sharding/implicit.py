"""Finds the reshardings that the user did not write, and says whose they are."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from meshfuser._core import Expr, Fusion, Val
from meshfuser._ir.call import PlannedCall
from meshfuser._ops.placing import Place
from meshfuser._ops.views import Set, View
from meshfuser._sharding.joint import Joint, messages
from meshfuser._sharding.reshard import Reshard, size_in_bytes


@dataclass(frozen=True)
class ImplicitMove:
    description: str
    sends: bool


def _moves_behind(val: Val) -> Iterator[Expr]:
    expr = val.definition
    while expr and isinstance(expr.call.op, Reshard | Set):
        yield expr
        expr = expr.inputs[0].definition
        if expr and isinstance(expr.call.op, Place):
            return


def _made_by(val: Val) -> str:
    """Gives the origin of the op that computed `val`, looking through views and reshardings."""
    while (expr := val.definition) and isinstance(expr.call.op, Reshard | View):
        val = expr.inputs[0]
    return expr.call.origin if expr else ""


def _needed_by(val: Val, live: set[Expr]) -> str:
    while expr := next((use for use in val.uses if use in live), None):
        if not isinstance(expr.call.op, Reshard):
            return expr.call.origin
        val = expr.outputs[0]
    return ""


def implicit_moves(sharded: Fusion, annotated: Iterable[Val]) -> list[ImplicitMove]:
    """Lists the reshardings that the user did not write. Those that end in an `annotated` value are the user's."""
    exprs = sharded.live_exprs()
    live, written = set(exprs), {expr for val in annotated for expr in _moves_behind(val)}
    # Each rank makes its own part of a tensor that no input went into, so slicing one moves nothing.
    from_inputs = {val for val in sharded.inputs if not val.is_scalar}
    found: list[ImplicitMove] = []
    for expr in exprs:
        if from_inputs.intersection(expr.inputs):
            from_inputs.update(expr.outputs)
        step = expr.call.op
        if isinstance(step, PlannedCall):
            found += implicit_moves(step.body, step.annotated)
        if isinstance(step, Joint):
            moves = (f"{x.kind} of {x.val}, {x.bytes:,} bytes" for x in messages(expr))
            found += [ImplicitMove(f"{expr.call.origin}: {move}", True) for move in moves]
        if not isinstance(step, Reshard) or expr in written:
            continue
        (before,), (after,) = expr.inputs, expr.outputs
        if step.sends or (before in from_inputs and before.layout.window == after.layout.window):
            maker, user = _made_by(before), _needed_by(after, live)
            source = f", the result of {maker}," if maker and user not in ("", maker) else ""
            move = f"{step.name} of {before}{source} to {after.type}, {size_in_bytes(expr):,} bytes"
            found.append(ImplicitMove(f"{user or maker or before.name}: {move}", step.sends))
    return found
