"""Hands a host program to the native executor."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshfuser._codegen.kernel import Generated, Launch
from meshfuser._core import Expr, Patch, Program, Val
from meshfuser._dtypes import TORCH_DTYPE
from meshfuser._loops.tracer import ON_HOST
from meshfuser._lowering.localize import Exchange
from meshfuser._lowering.steps import Alias, Fused, HostProgram, Library, Step
from meshfuser._ops.random import Seed
from meshfuser._ops.views import View
from meshfuser._runtime.backend import backend
from meshfuser._runtime.collectives import exchange, shared_seed
from meshfuser._sharding.overlap import Phase
from meshfuser._strides import Strides, same_strides


def _allocator(val: Val, strides: Strides, device: torch.device) -> Callable[[], Tensor]:
    return partial(torch.empty_strided, tuple(val.shape), strides, dtype=TORCH_DTYPE[val.dtype], device=device)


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


def _library_call(expr: Expr, strides: Mapping[Val, Strides], device: torch.device) -> Callable[..., Any]:
    op = expr.call.op
    function = (
        exchange(op, device) if isinstance(op, Exchange) else shared_seed(op) if isinstance(op, Seed) else op.on(device)
    )
    if any(strides.get(val) == ON_HOST for val in expr.inputs):
        on_device = function

        def function(*operands: Any) -> Any:
            return on_device(*(x.to(device, non_blocking=True) if isinstance(x, Tensor) else x for x in operands))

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


def assemble(
    host: HostProgram,
    kernels: Mapping[Fused, Generated],
    device: torch.device,
    preparations: Mapping[int, Callable[[Tensor], Tensor]],
    spares: Sequence[Launch] = (),
) -> Program:
    """`preparations` are applied to the inputs at those positions first. `spares` are compiled, but not run."""
    launches = [launch for kernel in kernels.values() for launch in kernel.launches]
    starters = iter(backend(device).load([*launches, *spares]) if launches else ())
    workspaces = [val for kernel in kernels.values() for val in kernel.workspaces]
    vals = [*host.inputs, *(val for step in host.steps for val in (*step.reads, *step.writes)), *workspaces]
    slot = {val: number for number, val in enumerate(dict.fromkeys(vals))}
    program = Program(len(slot), len(host.inputs), [slot[val] for val in host.outputs])

    def call(function: Callable[..., Any], inputs: Sequence[Val], outputs: Sequence[Val]) -> None:
        program.add_call(function, [slot[val] for val in inputs], [slot[val] for val in outputs])

    def run_kernel(step: Fused) -> None:
        kernel = kernels[step]
        for val in (*step.writes, *kernel.workspaces):
            call(_allocator(val, host.strides.get(val, (1,)), device), [], [val])
        for launch in kernel.launches:
            words = [word if isinstance(word, int) else 0 for word in launch.words]
            patches = [Patch(i, slot[w[0]], w[1]) for i, w in enumerate(launch.words) if not isinstance(w, int)]
            program.add_kernel(next(starters), words, patches)
        for val in kernel.workspaces:
            program.add_free(slot[val])

    for position, prepare in preparations.items():
        call(prepare, [host.inputs[position]], [host.inputs[position]])
    last_use: dict[Val, Step | None] = {val: step for step in host.steps for val in (*step.reads, *step.writes)}
    last_use |= dict.fromkeys([*host.outputs, *(val for pair in host.write_backs for val in pair)])
    for step in host.steps:
        match step:
            case Fused():
                run_kernel(step)
            case Library(expr):
                for val in expr.inputs:
                    if val.value is not None:
                        call(partial(lambda value: value, val.value), [], [val])
                call(_library_call(expr, host.strides, device), step.reads, step.writes)
            case Alias(val, base, strides):
                call(_view(step) if base else _allocator(val, strides, device), step.reads, step.writes)
        for val in {*step.reads, *step.writes}:
            if last_use[val] is step:
                program.add_free(slot[val])
        program.add_mark()
    for pair in host.write_backs:
        call(_write_back, pair, [])
    return program
