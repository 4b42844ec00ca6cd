"""Turns a rank's graph into steps: kernels that are as large as they can be, library calls and views."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from functools import partial

from meshfuser._base.dtypes import itemsize
from meshfuser._base.strides import Strides, dense_strides, same_strides
from meshfuser._base.symbols import always_divides
from meshfuser._core import DataType, Expr, Fusion, Val
from meshfuser._ir.call import PlannedCall
from meshfuser._loops.builder import NestBuilder, Point, Stored, build_nest
from meshfuser._loops.fuse import fuse
from meshfuser._loops.nest import Axis, Form, Index, Nest, Node, Store, address, coalesced
from meshfuser._lowering.in_place import with_stores_in_place
from meshfuser._lowering.localize import has_effect
from meshfuser._lowering.materialize import distinct, materialized
from meshfuser._lowering.matmuls import Chooser, matmul_step
from meshfuser._lowering.steps import Alias, Fused, HostProgram, Invocation, Library, Step
from meshfuser._ops.matmul import Contraction
from meshfuser._ops.reductions import Reduction, identity
from meshfuser._ops.views import Set, View

MAX_SIBLINGS = 3  # keeps planning linear where many kernels read one tensor


class _Schedule:
    """Steps in an order that respects their dependences. A new kernel joins its neighbours if it can."""

    def __init__(self, outputs: set[Val]) -> None:
        self._outputs = outputs
        self._clock = itertools.count()
        self.time: dict[Step, int] = {}
        self.writer: dict[Val, Step] = {}
        self.readers: dict[Val, set[Step]] = defaultdict(set)
        self.sealed: set[Val] = set()  # the user asked for a kernel to end at these
        self._last: Step | None = None
        self._last_call = -1  # the time of the latest library call

    def _place(self, step: Step, time: int) -> None:
        self.time[step] = time
        self.writer.update(dict.fromkeys(step.writes, step))
        for val in step.reads:
            self.readers[val].add(step)

    def _remove(self, step: Step) -> None:
        del self.time[step]
        for val in step.reads:
            self.readers[val].discard(step)

    def _producers(self, step: Step) -> set[Step]:
        return {self.writer[val] for val in step.reads if val in self.writer}

    def _meeting_time(self, first: Fused, second: Fused) -> int | None:
        """Gives the time at which one kernel could do the work of both, or None if a step must come between them."""
        consumers = {step for val in first.writes for step in self.readers[val]} - {second}
        if all(self.time[step] > self.time[second] for step in consumers):
            return self.time[second]
        if all(self.time[step] < self.time[first] for step in self._producers(second) - {first}):
            return self.time[first]
        return None

    def _siblings(self, step: Step) -> list[Step]:
        """Lists the latest steps that read the same tensors.

        Moving a step before a library call would hold its result for longer, so only outputs go that far.
        """
        others = {other for val in step.reads for other in self.readers[val]} - {step}
        earliest = -1 if self._outputs.issuperset(step.writes) else self._last_call
        recent = (other for other in others if isinstance(other, Fused) and self.time[other] > earliest)
        return heapq.nlargest(MAX_SIBLINGS, recent, key=self.time.__getitem__)

    def add(self, step: Step) -> None:
        self._place(step, next(self._clock))
        if isinstance(step, Library):
            self._last_call = self.time[step]
        near = {*self._producers(step), *self._siblings(step), self._last} if isinstance(step, Fused) else ()
        neighbours = [other for other in near if isinstance(other, Fused)]
        for other in sorted(neighbours, key=lambda other: -self.time[other]):
            if not isinstance(step, Fused) or self.sealed.intersection(other.writes):
                continue
            time = self._meeting_time(other, step)
            if time is not None and (nest := fuse(other.nest, step.nest)):
                self._remove(other)
                self._remove(step)
                step = Fused(nest)
                self._place(step, time)
        self._last = step

    def steps(self) -> list[Step]:
        """Lists the steps in order, without the stores that fusion made needless."""
        needed, steps = set(self._outputs), []
        for step in sorted(self.time, key=lambda step: -self.time[step]):
            if isinstance(step, Fused):
                step = Fused(replace(step.nest, stores=tuple(s for s in step.nest.stores if s.val in needed)))
            if (isinstance(step, Library) and has_effect(step.expr.call.op)) or needed.intersection(step.writes):
                needed.update(step.reads)
                steps.append(step)
        return steps[::-1]


def _flat(dims: Sequence[Sequence[Axis]]) -> tuple[Axis, ...]:
    return tuple(itertools.chain.from_iterable(dims))


def _reduction_nest(expr: Expr, memory: Stored, strides: Strides) -> Nest:
    op, (x,), (val,) = expr.call.op, expr.inputs, expr.outputs
    kept = [dim for dim in range(x.ndim) if dim not in op.dims]
    is_empty = 0 in x.shape
    extents = [distinct(x)[dim] if dim in kept else 1 if is_empty else n for dim, n in enumerate(x.shape)]

    def element(builder: NestBuilder, point: Point) -> Node:
        if is_empty:
            return builder.constant(identity(op.operator, op.dtype), op.dtype)
        node = builder.cast(builder.read(x, point, op.dtype), op.accumulator)
        if any(extents[dim] > 1 for dim in op.dims):
            node = builder.reduce(op.operator, node)
        return builder.cast(node, op.dtype)

    dims, node = build_nest(extents, memory, element)
    store = Store(val, address([Index.over(dims[dim]) for dim in kept], strides), node)
    return Nest(_flat([dims[dim] for dim in kept]), _flat([dims[dim] for dim in sorted(op.dims)]), (store,))


def _as_alias(val: Val, dims: Sequence[Sequence[Axis]], node: Node) -> Alias | None:
    """Gives `val` as a view, if `node` only loads and each axis of `val` steps evenly through memory."""
    if node.form is not Form.LOAD or node.sources:
        return None
    strides = [node.index.step(axes[-1]) if axes else 0 for axes in dims]
    if address([Index.over(axes) for axes in dims], strides) + node.index.offset != node.index:
        return None
    dense = dense_strides(val.shape)
    strides = [dense[dim] if extent == 1 else strides[dim] for dim, extent in enumerate(val.shape)]
    if not all(stride >= 0 for stride in strides):
        return None
    return Alias(val, node.detail, tuple(strides), node.index.offset)


def _may_alias(alias: Alias, local: Fusion, outputs: Collection[Val], strides: Strides) -> bool:
    val, base = alias.val, alias.base
    assert base is not None and val.definition is not None
    op = val.definition.call.op
    if isinstance(op, Set) and op.order is not None and not same_strides(val.shape, alias.strides, strides):
        return False
    if val not in outputs:
        return True
    if base in local.aliases:
        return False
    # An output that was copied on its way must not turn out to be an input, or another output.
    copied, shared = False, base.definition is None
    while val is not base and (expr := val.definition):
        copied |= isinstance(expr.call.op, Set) and expr.call.op.copies
        val = expr.inputs[0]
        shared |= val in outputs or len(val.uses) > 1
    return not (copied and shared)


def segment(
    local: Fusion,
    input_strides: Sequence[Strides],
    misaligned: Collection[int],
    kernel_dtypes: Collection[DataType],
    is_ours: Chooser,
    are_apart: bool,
) -> HostProgram:
    """Builds the host program of a rank's graph. Each stored value gets a step, which is then fused with earlier ones.

    An op on any type outside `kernel_dtypes` becomes a library call, as does arithmetic on scalars. So does a matmul,
    unless it `is_ours`. The `misaligned` inputs start at no multiple of 16 bytes. Inputs `are_apart` if none that is
    written shares its memory with another.
    """

    def fusible(expr: Expr) -> bool:
        vals = expr.call.op.computed(expr)
        return expr.call.op.fusible and all(v.dtype in kernel_dtypes for v in vals) and not vals[-1].is_scalar

    stored, outputs = materialized(local, fusible), set(local.outputs)
    memory = Stored(dict(zip(local.inputs, input_strides, strict=True)))
    schedule = _Schedule(outputs)
    off_line = {local.inputs[position] for position in misaligned}
    programs: dict[Hashable, HostProgram] = {}

    def is_misaligned(val: Val) -> bool:
        base, offset = memory.views.get(val, (val, 0))
        return base in off_line or not always_divides(16, offset * itemsize(val.dtype))

    def invocation(expr: Expr) -> Invocation:
        op, given = expr.call.op, dict(enumerate(expr.inputs))
        for position, val in op.updates(expr):  # it stands for the memory that the body writes to
            memory.strides[val] = dense_strides(val.shape)
            if position in op.in_place and is_misaligned(given[position]):
                off_line.add(val)
            given[position] = val
        strides = tuple(memory.strides.get(val, ()) for val in given.values())
        positions = tuple(position for position, val in given.items() if is_misaligned(val))
        if (key := (op.body, strides, positions)) not in programs:
            programs[key] = segment(op.body, strides, positions, kernel_dtypes, is_ours, are_apart)
        program = programs[key]
        for val, inner in zip(expr.outputs, program.outputs, strict=False):
            memory.strides[val] = program.strides[inner]
            if inner in program.misaligned:
                off_line.add(val)
        return Invocation(expr, program=program)

    for expr in local.live_exprs():
        op = expr.call.op
        if isinstance(op, PlannedCall):
            schedule.add(invocation(expr))
            continue
        if expr.outputs and stored.isdisjoint(expr.outputs):
            continue
        layouts = {
            val: dense_strides(val.shape, order, val.broadcast)
            for val, order in zip(expr.outputs, op.memory_orders(expr, memory.strides), strict=True)
        }
        step: Step = Library(expr)
        if len(layouts) == 1 and not has_effect(op):
            ((val, strides),) = layouts.items()
            if 0 in val.shape:
                step = Alias(val, None, strides)
            elif isinstance(op, Contraction):
                step = matmul_step(expr, memory, strides, is_ours) if val.dtype in kernel_dtypes else step
            elif fusible(expr) and isinstance(op, Reduction):
                step = Fused(coalesced(_reduction_nest(expr, memory, strides)))
            elif fusible(expr) or isinstance(op, View):
                dims, node = build_nest(distinct(val), memory, partial(NestBuilder.compute, val=val))
                alias = _as_alias(val, dims, node) if isinstance(op, View) else None
                if isinstance(op, Set) and op.ends_kernel:
                    schedule.sealed.update([val, node.detail] if alias else [val])
                if alias and _may_alias(alias, local, outputs, strides):
                    memory.strides[val], memory.views[val] = alias.strides, (node.detail, alias.offset)
                    schedule.add(alias)
                    continue
                if fusible(expr):
                    store = Store(val, address([Index.over(axes) for axes in dims], strides), node)
                    step = Fused(coalesced(Nest(_flat(dims), (), (store,))))
        memory.strides.update(layouts)
        schedule.add(step)

    pairs = list(zip(local.aliases, local.outputs, strict=True))
    returned = [val for alias, val in pairs if not alias]
    write_backs = [(alias, val) for alias, val in pairs if alias]
    off_lines = set(filter(is_misaligned, memory.strides))
    host = HostProgram(local.inputs, returned, write_backs, memory.strides, schedule.steps(), off_lines)
    return with_stores_in_place(host, {val: base for val, (base, _) in memory.views.items()}) if are_apart else host
