"""Hands a host program to the native executor."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from meshfuser._base.dtypes import TORCH_DTYPE
from meshfuser._base.strides import Strides, dense_strides, same_strides
from meshfuser._codegen.expressions import Word
from meshfuser._codegen.kernel import Generated, Launch
from meshfuser._comm import world
from meshfuser._comm.consistency import ConsistencyCheck
from meshfuser._comm.transport import done
from meshfuser._core import Expr, Patch, PatchKind, Program, Val
from meshfuser._loops.builder import ON_HOST
from meshfuser._lowering.confirms import Confirm
from meshfuser._lowering.localize import Exchange, has_effect
from meshfuser._lowering.steps import Alias, HostProgram, Library, Step
from meshfuser._ops.random import Seed
from meshfuser._ops.views import View
from meshfuser._runtime.backend import Starter, backend
from meshfuser._runtime.collectives import exchange, native_sum, shared_seed
from meshfuser._runtime.memory import allocator
from meshfuser._runtime.scratch import scratch_offsets
from meshfuser._sharding.overlap import Phase


def _allocator(val: Val, strides: Strides, device: torch.device) -> Callable[[], Tensor]:
    return allocator(val.shape, strides, TORCH_DTYPE[val.dtype], device)


def _without_repeats(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(None if stride else 1) for stride in strides)]


def _conformer(val: Val, strides: Strides, device: torch.device, copies: bool) -> Callable[[Any], Any]:
    """Kernels were generated for one layout of a library's result, so it must have that one."""
    if val.is_scalar:
        return Tensor.item
    allocate, shape, dtype = _allocator(val, strides, device), tuple(val.shape), TORCH_DTYPE[val.dtype]

    def conform(result: Tensor) -> Tensor:
        assert result.shape == shape and result.dtype is dtype, f"{val} came out as {result.dtype} {result.shape}"
        laid_out = result.stride() == strides or same_strides(shape, result.stride(), strides)
        if laid_out and not (copies or result.storage_offset()) and result.device == device:
            return result
        fresh = allocate()
        _without_repeats(fresh, strides).copy_(_without_repeats(result, strides))
        return fresh

    return conform


def _library_call(
    expr: Expr, host: HostProgram, device: torch.device, check: ConsistencyCheck | None
) -> Callable[..., Any]:
    op, strides = expr.call.op, host.strides
    if isinstance(op, Confirm):
        return check.confirm_values if check else done
    function = (
        exchange(op, device) if isinstance(op, Exchange) else shared_seed(op) if isinstance(op, Seed) else op.on(device)
    )
    if host.wrapper:
        function = host.wrapper(expr, function)
    if any(strides.get(val) == ON_HOST for val in expr.inputs):
        on_device = function

        def function(*operands: Any) -> Any:
            return on_device(*(x.to(device, non_blocking=True) if isinstance(x, Tensor) else x for x in operands))

    if op.may_refuse and check:
        function = check.guarded(function)
    if isinstance(op, Exchange) and op.phase is Phase.START:
        return function
    conformers = [_conformer(val, strides[val], device, isinstance(op, View)) for val in expr.outputs]
    if len(conformers) == 1:
        (conform,) = conformers
        return lambda *operands: conform(function(*operands))
    if not conformers:
        return function
    return lambda *operands: [f(result) for f, result in zip(conformers, function(*operands), strict=True)]


def _view(step: Alias) -> Callable[[Tensor], Tensor]:
    shape, strides, offset = tuple(step.val.shape), step.strides, step.offset
    return lambda base: base.as_strided(shape, strides, base.storage_offset() + offset)


def _write_back(destination: Tensor, source: Tensor) -> None:
    strides = destination.stride()
    _without_repeats(destination, strides).copy_(_without_repeats(source, strides))


def _native_sums(host: HostProgram, device: torch.device) -> dict[Step, list[tuple[Any, Sequence[Word]]]]:
    found: dict[Step, list[tuple[Any, Sequence[Word]]]] = {}
    for step in host.steps:
        if isinstance(step, Library) and isinstance(op := step.expr.call.op, Exchange):
            vals = [val for val in (*step.reads, *step.writes) if not val.is_scalar]
            is_dense = all(same_strides(val.shape, host.strides[val], dense_strides(val.shape)) for val in vals)
            if is_dense and (call := native_sum(op, device)):
                named = {"source": (vals[0], PatchKind.address), "result": (vals[1], PatchKind.address)}
                found[step] = [(call[0], [x if isinstance(x, int) else named[x] for x in call[1]])]
    return found


def load(kernels: Mapping[Step, Generated], spares: Sequence[Launch], device: torch.device) -> list[Starter]:
    """For each launch of the kernels, in order. `spares` are compiled too, but not run."""
    launches = [launch for kernel in kernels.values() for launch in kernel.launches]
    return backend(device).load([*launches, *spares])[: len(launches)] if launches or spares else []


def _connect(host: HostProgram, device: torch.device) -> None:
    """In the order of the collectives, which is the one order that all ranks share."""
    for op in (step.expr.call.op for step in host.steps if isinstance(step, Library)):
        if isinstance(op, Exchange) and op.communicates:
            world.world().transport(op.group, device)
        elif isinstance(op, Seed) and len(op.group) > 1 and world.world().rank in op.group:
            world.world().transport(op.group)


def assemble(
    host: HostProgram,
    kernels: Mapping[Step, Generated],
    loaded: Sequence[Starter],
    device: torch.device,
    preparations: Mapping[int, Callable[[Tensor], Tensor]],
    check: ConsistencyCheck | None,
) -> Program:
    """`preparations` are applied to the inputs at those positions first.

    A check that was started is settled before the first step that sends anything, or writes to an input.
    """
    _connect(host, device)
    starters = iter(loaded)
    natives = _native_sums(host, device)
    natives |= {step: [(next(starters), x.words) for x in kernel.launches] for step, kernel in kernels.items()}
    workspaces: dict[Step, Sequence[Val]] = {step: kernel.workspaces for step, kernel in kernels.items()}
    uses = {step: [*step.reads, *step.writes, *workspaces.get(step, ())] for step in host.steps}
    slot = {val: number for number, val in enumerate(dict.fromkeys(chain(host.inputs, *uses.values())))}
    kept = [*host.outputs, *chain(*host.write_backs)]
    in_place = {step.writes[0]: step.reads[0] for step, kernel in kernels.items() if kernel.in_place}
    tensors = {*host.inputs, *kept, *in_place, *chain(*(vals for step, vals in uses.items() if step not in natives))}
    offsets, scratch_bytes = scratch_offsets(list(uses.values()) if device.type == "cpu" else [], tensors)
    program = Program(len(slot), len(host.inputs), [slot[val] for val in host.outputs], scratch_bytes)

    def call(function: Callable[..., Any], inputs: Sequence[Val], outputs: Sequence[Val]) -> None:
        program.add_call(function, [slot[val] for val in inputs], [slot[val] for val in outputs])

    def run_natively(step: Step) -> None:
        for val in uses[step][len(step.reads) :]:
            if val in in_place:
                call(lambda x: x, [in_place[val]], [val])
            elif val not in offsets:
                call(_allocator(val, host.strides.get(val, (1,)), device), [], [val])
        for target, arguments in natives[step]:
            words = [word if isinstance(word, int) else offsets.get(word[0], 0) for word in arguments]
            sources = [(position, *word) for position, word in enumerate(arguments) if not isinstance(word, int)]
            patches = [Patch(i, slot[val], PatchKind.scratch if val in offsets else how) for i, val, how in sources]
            program.add_kernel(target, words, patches)

    for position, prepare in preparations.items():
        call(prepare, [host.inputs[position]], [host.inputs[position]])
    last_use: dict[Val, Step | None] = {val: step for step, vals in uses.items() for val in vals}
    last_use |= dict.fromkeys([*kept, *offsets])
    effects = (step for step in host.steps if isinstance(step, Library) and has_effect(step.expr.call.op))
    first_effect = next(effects, None)
    for step in host.steps:
        if check and step is first_effect:
            call(check.settle, [], [])
        match step:
            case _ if step in natives:
                run_natively(step)
            case Library(expr):
                for val in expr.inputs:
                    if val.value is not None:
                        call(partial(lambda value: value, val.value), [], [val])
                call(_library_call(expr, host, device, check), step.reads, step.writes)
            case Alias(val, base, strides):
                call(_view(step) if base else _allocator(val, strides, device), step.reads, step.writes)
        for val in dict.fromkeys(uses[step]):
            if last_use[val] is step:
                program.add_free(slot[val])
        program.add_mark()
    if check and not first_effect:
        call(check.settle, [], [])
    for pair in host.write_backs:
        call(_write_back, pair, [])
    return program
