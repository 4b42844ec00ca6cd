"""Estimates the time that a sharded program takes."""

import math

from meshfuser._core import Fusion, Val
from meshfuser._search.costs import Machine, size
from meshfuser._sharding.joint import Joint, messages
from meshfuser._sharding.overlap import sends, written_out
from meshfuser._sharding.reshard import Reshard


def _share(val: Val) -> float:
    rank = next(iter(val.layout.mesh.ranks), 0)
    return math.prod(val.layout.local_shape(val.shape, rank)) / max(math.prod(val.shape), 1)


def seconds(sharded: Fusion, machine: Machine) -> tuple[float, float]:
    """Estimates the seconds of computing and those of communicating, with no overlap."""
    computing = communicating = 0.0
    for expr in written_out(sharded):
        if sends(expr):
            step, (before,), (after,) = expr.call.op, expr.inputs, expr.outputs
            mesh = before.layout.mesh
            group = mesh.peers(mesh.ranks[0], step.axes) if step.axes else [mesh.ranks[0], after.layout.mesh.ranks[-1]]
            moved = size(before) * max(_share(before), _share(after))
            communicating += machine.collective(step.kind, moved, group)
        elif not isinstance(expr.call.op, Reshard):
            if isinstance(expr.call.op, Joint):
                mesh = expr.outputs[0].layout.mesh
                group = mesh.peers(mesh.ranks[0], expr.call.op.axes)
                communicating += sum(machine.collective(x.kind, x.bytes, group) for x in messages(expr))
            computing += machine.compute(expr, _share)
    return computing, communicating
