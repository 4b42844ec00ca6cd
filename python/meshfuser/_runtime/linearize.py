"""Writes a host program out as instructions."""

import math
from collections.abc import Collection, Iterable, Sequence
from functools import partial

from meshfuser._base.dtypes import itemsize
from meshfuser._base.strides import dense_strides, same_strides, span
from meshfuser._base.symbols import always_equal
from meshfuser._codegen.kernel import Function, Generated, Kernels, Launch
from meshfuser._core import Expr, Val
from meshfuser._loops.builder import ON_HOST
from meshfuser._lowering.fetching import StoreOp
from meshfuser._lowering.joint import LocalJoint
from meshfuser._lowering.localize import Exchange, has_effect
from meshfuser._lowering.steps import Alias, CallWrapper, HostProgram, Invocation, Library, Step
from meshfuser._ops.random import Seed
from meshfuser._runtime import instructions as ins
from meshfuser._runtime.buffers import tensor_slots, with_buffers
from meshfuser._runtime.instructions import Action, Instruction, Listing
from meshfuser._sharding.overlap import Phase


def _bytes(vals: Iterable[Val]) -> int:
    return sum(math.prod(val.shape) * itemsize(val.dtype) for val in vals if not val.is_scalar)


def _label(step: Step, kernel: Generated | None) -> tuple[str, str] | None:
    """Gives a step's name and scheduler in a profile. Views, scalars and the start of a collective have none."""
    if kernel:
        return kernel.launches[0].name, kernel.kind
    if not isinstance(step, Library):
        return None
    op = step.expr.call.op
    if isinstance(op, Exchange) and op.communicates:
        return None if op.phase is Phase.START else (op.kind, "communication")
    if isinstance(op, LocalJoint | StoreOp):
        return op.name, "communication"
    return None if isinstance(op, Seed) or all(val.is_scalar for val in step.writes[:1]) else (op.name, "expr_eval")


def _origin(step: Step) -> str:
    """Gives the user's line for a step. For a kernel, that is the line of the last value which it stores."""
    exprs = [step.expr] if isinstance(step, Library) else [val.definition for val in reversed(step.writes)]
    return next((expr.call.origin for expr in exprs if expr and expr.call.origin), "")


class _Tables:
    """Holds the actions, functions and bodies that all parts of a listing share."""

    def __init__(self, kernels: Kernels, wrapper: CallWrapper | None) -> None:
        self.kernels, self.wrapper = kernels, wrapper
        self.actions: dict[Action, int] = {}
        self.effects: set[int] = set()  # the actions that send something, or write to an input
        self.functions: dict[str, Function] = {}
        self.bodies: dict[HostProgram, _Writer] = {}

    def number(self, action: Action) -> int:
        return self.actions.setdefault(action, len(self.actions))


class _Writer:
    """Holds the instructions of one host program."""

    def __init__(self, host: HostProgram, tables: _Tables) -> None:
        self._host, self._tables = host, tables
        self.instructions: list[Instruction] = []
        self._slots = {val: number for number, val in enumerate(host.inputs)}
        self.slot_count = len(host.inputs)
        self._views: dict[Val, Alias] = {}  # those that start where their base does, and so serve a kernel unmade
        for step in host.steps:
            self._add(step)
        for pair in host.write_backs:
            self._emit(ins.WriteBack(), pair, [], is_effect=True)
        self.outputs = tuple(map(self._operand, host.outputs))

    def _emit(
        self, action: Action, operands: Sequence[Val], results: Sequence[Val], is_effect: bool = False, applies: int = 1
    ) -> None:
        if not always_equal(applies, 1):
            assert isinstance(action, ins.Allocate | ins.RunKernel | ins.RunOp)
            action = ins.When(applies, action)
        number, read = self._tables.number(action), tuple(map(self._operand, operands))
        for val in results:
            if val not in self._slots:
                self._slots[val] = self.slot_count
                self.slot_count += 1
        written = tuple(self._slots[val] for val in results)
        self.instructions.append(Instruction(number, read, written))
        if is_effect:
            self._tables.effects.add(number)

    def _operand(self, val: Val) -> int:
        if val not in self._slots and val.value is not None:
            self._emit(ins.Constant(val.value), [], [val])
        elif val not in self._slots:
            self._add_view(self._views[val])
        return self._slots[val]

    def _add_view(self, step: Alias) -> None:
        self._emit(ins.MakeView(tuple(step.val.shape), step.strides, step.offset), step.reads, step.writes)

    def _at_address_of(self, val: Val) -> Val:
        return self._at_address_of(self._views[val].reads[0]) if val in self._views else val

    def _write_out(self, step: Invocation) -> None:
        """Adds the instructions of a call's body, over slots of their own."""
        if step.program not in self._tables.bodies:
            self._tables.bodies[step.program] = _Writer(step.program, self._tables)
        body, slots = self._tables.bodies[step.program], list(map(self._operand, step.reads))
        op = step.expr.call.op
        for position, val in op.updates(step.expr):
            if position not in op.in_place:
                self._emit(ins.Allocate(self._type(val)), [], [val])
                self._emit(ins.WriteBack(), [val, step.reads[position]], [])
            slots[position] = self._slots.setdefault(val, slots[position])
        own = body.slot_count - len(slots)
        slots += range(self.slot_count, self.slot_count + own)
        self.slot_count += own
        slot = slots.__getitem__
        for action, operands, results, _, _ in body.instructions:
            self.instructions.append(Instruction(action, tuple(map(slot, operands)), tuple(map(slot, results))))
        self._slots.update(zip(step.writes, map(slot, body.outputs), strict=False))

    def _type(self, val: Val) -> ins.TensorType:
        return ins.TensorType(val.dtype, tuple(val.shape), self._host.strides.get(val, (1,)))

    def _add(self, step: Step) -> None:
        kernel = self._tables.kernels.get(step)
        if isinstance(step, Invocation):
            self._write_out(step)
            return
        if kernel and isinstance(step, Library) and step.nest:
            by_kernel = sum(launch.applies for launch in kernel.launches)
            self._add_kernel(step, kernel, by_kernel)
            self._add_op(step.expr, 1 - by_kernel)
        elif kernel:
            self._add_kernel(step, kernel)
        elif isinstance(step, Library):
            self._add_op(step.expr)
        elif isinstance(step, Alias) and step.base and always_equal(step.offset, 0):
            self._views[step.val] = step
        elif isinstance(step, Alias) and step.base:
            self._add_view(step)
        else:
            self._emit(ins.Allocate(self._type(step.writes[0])), [], step.writes)
        if label := _label(step, kernel):
            self._emit(ins.Segment(*label, _bytes(step.reads), _bytes(step.writes), _origin(step)), [], [])

    def _add_kernel(self, step: Step, kernel: Generated, applies: int = 1) -> None:
        written = [*step.writes, *kernel.workspaces]
        if kernel.in_place:
            self._slots[written.pop(0)] = self._operand(step.reads[0])
        for val in written:
            if val not in self._slots:
                self._emit(ins.Allocate(self._type(val)), [], [val], applies=applies)
        is_effect = kernel.in_place or any(val in self._host.inputs for val in written)
        reads = [val for val in step.reads if val.value is None and val not in written]
        operands = [*map(self._at_address_of, reads), *written]
        for launch in kernel.launches:
            self._tables.functions[launch.name] = Function(launch.name, launch.definition, launch.word_count)
            self._emit(self._launch(launch, reads, written), operands, [], is_effect, launch.applies)

    def _launch(self, launch: Launch, reads: Sequence[Val], writes: Sequence[Val]) -> ins.RunKernel:
        operands, tiling = [*reads, *writes], launch.tiling
        patches = [(i, operands.index(word[0]), word[1]) for i, word in enumerate(launch.words) if type(word) is tuple]
        words = tuple(0 if isinstance(word, tuple) else word for word in launch.words)
        types = [self._type(val) for val in operands]
        spans = tuple((span(x.shape, x.strides) + 1) * itemsize(x.dtype) for x in types)
        sizes = launch.tasks, launch.points, tiling.threads, tiling.teams
        return ins.RunKernel(launch.name, words, tuple(patches), *sizes, spans, len(reads))

    def _is_dense(self, val: Val) -> bool:
        return same_strides(val.shape, self._host.strides[val], dense_strides(val.shape))

    def _add_op(self, expr: Expr, applies: int = 1) -> None:
        op, operands, results = expr.call.op, expr.inputs, expr.outputs
        if isinstance(op, Exchange) and op.is_plain_sum and all(map(self._is_dense, [*operands, *results])):
            self._emit(ins.Allocate(self._type(results[0])), [], results)
            self._emit(ins.Sum(op), [*operands, *results], [], is_effect=True)
            return
        action = ins.RunOp(
            op,
            tuple(None if val.is_scalar else self._type(val) for val in results),
            expr.call.origin if op.may_refuse else "",
            any(self._host.strides.get(val) == ON_HOST for val in operands),
            self._tables.wrapper and partial(self._tables.wrapper, expr),
        )
        self._emit(action, operands, results, has_effect(op), applies)


def linearize(
    host: HostProgram,
    kernels: Kernels,
    unresolved: Collection[int] = (),
    copied: Collection[int] = (),
    wrapper: CallWrapper | None = None,
) -> Listing:
    """Makes a listing that first resolves the inputs at the `unresolved` positions.

    A kernel takes just an address, so one that only kernels read is left as it is, unless it must be `copied`.
    """
    tables = _Tables(kernels, wrapper)
    writer = _Writer(host, tables)
    body = writer.instructions
    first_effect = next((at for at, x in enumerate(body) if x.action in tables.effects), len(body))
    body.insert(first_effect, Instruction(tables.number(ins.Settle()), (), ()))
    needed = tensor_slots(body, tuple(tables.actions)).union(writer.outputs, copied)
    body[:0] = [Instruction(tables.number(ins.Resolve()), (slot,), (slot,)) for slot in unresolved if slot in needed]
    actions = tuple(tables.actions)
    instructions, cells = with_buffers(body, actions, writer.outputs)
    whole = ins.Segment("views", "expr_eval", _bytes(host.inputs), _bytes(host.outputs))
    functions = tuple(tables.functions.values())
    return Listing(actions, instructions, writer.slot_count, len(host.inputs), writer.outputs, cells, functions, whole)
