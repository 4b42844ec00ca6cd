"""Decides where in mid-run the ranks check again that none has failed. All ranks must decide alike."""

from collections.abc import Iterator
from dataclasses import dataclass

from meshfuser._core import Expr, Fusion
from meshfuser._ir.call import PlannedCall
from meshfuser._ir.op import Op
from meshfuser._ops.placing import has_local_work
from meshfuser._ops.random import Seed
from meshfuser._ops.writing import IndexCopy
from meshfuser._sharding.overlap import Phase, communicates, overlapped


@dataclass(frozen=True)
class Confirm(Op):
    """Checks that no op has raised for its values on any rank, before more is sent or written."""


def with_confirms(sharded: Fusion) -> Iterator[tuple[Expr, Phase] | None]:
    """Yields the ops in the order in which they run, with None for each Confirm."""
    # Work on local tensors may have such ops on one rank and not on another.
    is_always_in_doubt = is_in_doubt = has_local_work(sharded)
    for expr, phase in overlapped(sharded):
        op = expr.call.op
        may_write = isinstance(op, IndexCopy) and expr.inputs[0] in sharded.aliases
        call_has_effect = isinstance(op, PlannedCall) and (op.sends or bool(op.written))
        has_effect = communicates(expr) or isinstance(op, Seed) or may_write or call_has_effect
        if is_in_doubt and phase is not Phase.FINISH and has_effect:
            is_in_doubt = is_always_in_doubt
            yield None
        is_in_doubt |= op.may_refuse
        yield expr, phase
    if is_in_doubt:
        yield None
