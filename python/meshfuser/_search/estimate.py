"""What a sharded program is expected to take."""

import math

from meshfuser._core import Fusion, Val
from meshfuser._lowering.steps import Alias, HostProgram
from meshfuser._search.costs import Machine, size
from meshfuser._sharding.overlap import sends
from meshfuser._sharding.reshard import Reshard


def _share(val: Val) -> float:
    rank = next(iter(val.layout.mesh.ranks), 0)
    return math.prod(val.layout.local_shape(val.shape, rank)) / max(math.prod(val.shape), 1)


def peak_bytes(host: HostProgram) -> int:
    """The most that a rank's steps hold at once, besides its inputs."""
    bases = {step.val: step.base for step in host.steps if isinstance(step, Alias) and step.base}
    last = {bases.get(val, val): step for step in host.steps for val in (*step.reads, *step.writes)}
    kept, held, peak = {*host.inputs, *(bases.get(val, val) for val in host.outputs)}, 0, 0
    for step in host.steps:
        held += sum(size(val) for val in step.writes if val not in bases)
        peak = max(peak, held)
        touched = {bases.get(val, val) for val in (*step.reads, *step.writes)}
        held -= sum(size(val) for val in touched - kept if last[val] is step and val.value is None)
    return peak


def seconds(sharded: Fusion, machine: Machine) -> tuple[float, float]:
    """Those of computing and of communicating, with no overlap."""
    computing = communicating = 0.0
    for expr in sharded.live_exprs():
        if sends(expr):
            step, (before,), (after,) = expr.call.op, expr.inputs, expr.outputs
            shape = before.layout.mesh.shape
            ranks = math.prod(shape[axis] for axis in step.axes) if step.axes else 2
            moved = size(before) * max(_share(before), _share(after))
            communicating += machine.collective(step.kind, moved, ranks, math.prod(shape[min(step.axes, default=0) :]))
        elif not isinstance(expr.call.op, Reshard):
            computing += machine.compute(expr, _share)
    return computing, communicating
