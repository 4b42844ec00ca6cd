"""Lets a pointwise kernel store an input's new value straight into that input, as an optimizer's step should."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from meshfuser._base.strides import dense_strides, memory_order, same_strides
from meshfuser._core import Val
from meshfuser._ir.call import PlannedCall
from meshfuser._loops.matmuls import matmul_of
from meshfuser._loops.nest import Nest
from meshfuser._lowering.confirms import Confirm
from meshfuser._lowering.steps import Alias, Fused, HostProgram, Invocation, Library, Step
from meshfuser._ops.matmul import Contraction


def _overwrites_safely(nest: Nest, new: Val, target: Val) -> bool:
    """Tells whether each point of a nest reads only the element of `target` that it would write, and does so first."""
    stores = [store for store in nest.stores if store.val is new]
    if nest.reduced or matmul_of(nest) or len(stores) != 1 or set(stores[0].index.axes) != set(nest.axes):
        return False
    # A kernel that turns tiles makes some of its stores before its last loads.
    contiguous = {axis for _, index in nest.accesses() for axis in index.axes if index.step(axis) == 1}
    return len(contiguous) <= 1 and all(load.index == stores[0].index for load in nest.loads() if load.detail is target)


def _may_raise(step: Step) -> bool:
    if isinstance(step, Invocation):
        return any(map(_may_raise, step.program.steps))
    return isinstance(step, Library) and (step.expr.call.op.may_refuse or isinstance(step.expr.call.op, Confirm))


def _may_keep_operands(step: Step) -> bool:
    """Tells whether a step may use its operands later, as a started collective or a call that returns one does."""
    return isinstance(step, Library) and not isinstance(step.expr.call.op, Contraction | PlannedCall)


def with_stores_in_place(host: HostProgram, bases: Mapping[Val, Val]) -> HostProgram:
    """Drops each write-back whose value a kernel can store where it belongs. `bases` has the base of each view."""
    if not host.write_backs:
        return host
    steps = list(host.steps)
    writers: dict[Val, int] = {}
    last_read: dict[Val, int] = {}
    for at, step in enumerate(steps):
        writers.update(dict.fromkeys(step.writes, at))
        for val in (bases.get(val, val) for val in step.reads):
            last_read[val] = max(last_read.get(val, 0), len(steps) if _may_keep_operands(step) else at)
    # A call that fails should have written nothing.
    earliest = max((at for at, step in enumerate(steps) if _may_raise(step)), default=-1)
    taken = Counter(bases.get(val, val) for val in (*host.outputs, *(val for _, val in host.write_backs)))
    views: dict[int, list[Step]] = {}
    remaining = []
    for target, val in host.write_backs:
        new, strides = bases.get(val, val), host.strides[target]
        at = writers.get(new, -1)
        is_free = at > earliest and last_read.get(target, 0) <= at and target not in taken and taken[new] == 1
        layouts = host.strides[new], host.strides[val], dense_strides(target.shape, memory_order(strides))
        is_alike = new.shape == target.shape and new.dtype is target.dtype and target not in host.misaligned
        is_alike = is_alike and all(same_strides(target.shape, strides, x) for x in layouts)
        writer = steps[at] if is_free and is_alike else None
        if isinstance(writer, Fused) and _overwrites_safely(writer.nest, new, target):
            stores = tuple(replace(store, val=target) if store.val is new else store for store in writer.nest.stores)
            steps[at] = Fused(replace(writer.nest, stores=stores))
            views.setdefault(at, []).append(Alias(new, target, strides))
        else:
            remaining.append((target, val))
    steps = [part for at, step in enumerate(steps) for part in (step, *views.get(at, ()))]
    needed = {*host.outputs, *(val for _, val in remaining)}
    return replace(host, steps=_without_unread_views(steps, needed), write_backs=remaining)


def _without_unread_views(steps: list[Step], needed: set[Val]) -> list[Step]:
    kept = []
    for step in reversed(steps):
        if not isinstance(step, Alias) or step.val in needed:
            needed.update(step.reads)
            kept.append(step)
    return kept[::-1]
