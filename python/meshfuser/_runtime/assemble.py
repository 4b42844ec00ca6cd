"""Hands a listing to the native executor, for one set of sizes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import itemgetter, methodcaller
from typing import Any

import torch
from torch import Tensor

from meshfuser._base.dtypes import TORCH_DTYPE
from meshfuser._base.strides import dense_strides, same_strides, without_repeats
from meshfuser._base.symbols import Template
from meshfuser._comm import world
from meshfuser._comm.consistency import ConsistencyCheck
from meshfuser._core import Code, KernelCall, Patch, Program, Values
from meshfuser._ir.op import Op
from meshfuser._lowering.confirms import Confirm
from meshfuser._lowering.joint import LocalJoint
from meshfuser._lowering.localize import Exchange
from meshfuser._ops.random import Seed
from meshfuser._ops.views import View
from meshfuser._runtime import instructions as ins
from meshfuser._runtime.backend import backend
from meshfuser._runtime.buffers import arena
from meshfuser._runtime.collectives import exchange, summer
from meshfuser._runtime.context import SharedAttention
from meshfuser._runtime.instructions import Action, Listing, TensorType
from meshfuser._runtime.memory import allocator, is_worth_allocating, release_holes
from meshfuser._runtime.routing import routed_matmul
from meshfuser._runtime.seeds import Seeds
from meshfuser._runtime.team import Team
from meshfuser._sharding.overlap import Phase

NativeAction = KernelCall | Callable[..., Any] | None


def resolved(x: Tensor, device: torch.device) -> Tensor:
    """Gives `x` as plain memory on a device, with no autograd and no pending negation. A single number stays put."""
    plain = x.detach().resolve_conj().resolve_neg()
    return plain.to(device) if plain.is_cpu and plain.ndim else plain


def _allocator(kind: TensorType, device: torch.device) -> Callable[[], Tensor]:
    return allocator(kind.shape, kind.strides, TORCH_DTYPE[kind.dtype], device)


def _conformer(kind: TensorType | None, device: torch.device, copies: bool) -> Callable[[Any], Any]:
    """Gives a function that lays a library's result out as the kernels which read it were generated for."""
    if kind is None:
        return Tensor.item
    shape, strides, dtype = kind.shape, kind.strides, TORCH_DTYPE[kind.dtype]
    allocate = _allocator(kind, device)

    def conform(result: Tensor) -> Tensor:
        assert result.shape == shape and result.dtype is dtype, f"{kind} came out as {result.dtype} {result.shape}"
        laid_out = result.stride() == strides or same_strides(shape, result.stride(), strides)
        if laid_out and not (copies or result.storage_offset()) and result.device == device:
            return result
        fresh = allocate()
        distinct = without_repeats(strides)
        fresh[distinct].copy_(result[distinct])
        return fresh

    return conform


def _takes_our_memory(kind: TensorType) -> bool:
    """Tells whether a library's result is dense, and large enough for us to allocate it."""
    return is_worth_allocating(kind.bytes) and kind.strides == dense_strides(kind.shape)


def _function(op: Op, device: torch.device) -> Callable[..., Any]:
    if isinstance(op, LocalJoint):
        return (SharedAttention if op.sharing else routed_matmul)(op, Team(op.group, device, op.title))
    return exchange(op, device) if isinstance(op, Exchange) else op.on(device)


def _library_call(action: ins.RunOp, device: torch.device, check: ConsistencyCheck | None) -> NativeAction:
    op = action.op
    if isinstance(op, Confirm):
        return check.confirm_values if check else None
    if isinstance(op, Seed):
        return Seeds(op, device)
    function = _function(op, device)
    if device.type == "cpu" and (into := op.into()) and (kind := action.results[0]) and _takes_our_memory(kind):
        allocate = _allocator(kind, device)

        def function(*operands: Any) -> Any:
            return into(*operands, out=allocate())

    if action.wrapper:
        function = action.wrapper(function)
    if action.moves_operands:
        on_device = function

        def function(*operands: Any) -> Any:
            return on_device(*(x.to(device, non_blocking=True) if isinstance(x, Tensor) else x for x in operands))

    if op.may_refuse and check:
        function = check.guarded(function)
    if not action.results or (isinstance(op, Exchange) and op.phase is Phase.START):
        return function
    conformers = [_conformer(kind, device, isinstance(op, View)) for kind in action.results]
    if len(conformers) == 1:
        (conform,) = conformers
        return lambda *operands: conform(function(*operands))
    return lambda *operands: [f(result) for f, result in zip(conformers, function(*operands), strict=True)]


def _write_back(destination: Tensor, source: Tensor) -> None:
    distinct = without_repeats(destination.stride())
    destination[distinct].copy_(source[distinct])


class Assembler:
    """Holds a listing whose kernels are compiled. Making one involves no other rank."""

    def __init__(self, listing: Listing, device: torch.device) -> None:
        self.listing, self.device, self._backend = listing, device, backend(device)
        self._functions = self._backend.load(listing.functions) if listing.functions else {}
        self.graphs = self._backend.graphs
        self._code = Code(listing.slots, listing.inputs, listing.outputs, listing.instructions)
        self._cells = Template(listing.cells)
        self._templates = {n: Template(x) for n, x in enumerate(listing.actions) if not isinstance(x, ins.Segment)}
        self._sums = [n for n, action in enumerate(listing.actions) if isinstance(action, ins.Sum)]
        ops = (getattr(action, "op", None) for action in listing.actions)
        self.seed_op = next((op for op in ops if isinstance(op, Seed)), None)
        self._latest: list[NativeAction] = []  # those that hold no symbol serve every size

    def _connect(self) -> None:
        """Makes the connections in the order of the collectives, which is the one order that all ranks share."""
        for action in self.listing.actions:
            op = action.exchange if isinstance(action, ins.Sum) else getattr(action, "op", None)
            if isinstance(op, Exchange | LocalJoint) and op.communicates:
                world.world().transport(op.group, self.device)
            elif isinstance(op, Seed) and len(op.group) > 1 and world.world().rank in op.group:
                world.world().transport(op.group)

    def _native(self, action: Action, check: ConsistencyCheck | None) -> NativeAction:
        match action:
            case ins.When(applies, inner) if applies:
                return self._native(inner, check)
            case ins.RunKernel():
                starter = self._backend.starter(self._functions[action.name], action)
                return KernelCall(starter, action.words, [Patch(*patch) for patch in action.patches])
            case ins.Allocate(kind):
                return _allocator(kind, self.device)
            case ins.RunOp():
                return _library_call(action, self.device, check)
            case ins.MakeView(shape, strides, 0):
                return methodcaller("as_strided", shape, strides)
            case ins.MakeView(shape, strides, offset):
                return lambda base: base.as_strided(shape, strides, base.storage_offset() + offset)
            case ins.Sum(op):
                return summer(op, self.device)
            case ins.Constant(value):
                return partial(itemgetter(0), [value])
            case ins.Resolve():
                return partial(resolved, device=self.device)
            case ins.WriteBack():
                return _write_back
            case ins.Settle() if check:
                return check.settle
        return None

    def assemble(self, values: Values, check: ConsistencyCheck | None) -> Program:
        """Makes the program for some sizes. All ranks must do so together, always with the same `check`."""
        release_holes()
        if not self._latest:
            self._connect()
        natives = self._latest.copy() or [None] * len(self.listing.actions)
        for number, template in self._templates.items():
            if template.varies or not self._latest:
                natives[number] = self._native(template.at(values), check)
        self._latest = natives
        return self._program(natives, values)

    def for_capture(self, values: Values, seed: Tensor) -> Program:
        """Makes a program that only launches work. It has no part in the ranks' checks, and is given its seed."""
        natives: list[NativeAction] = [None] * len(self.listing.actions)
        for number, template in self._templates.items():
            is_seed = isinstance(getattr(template.data, "op", None), Seed)
            natives[number] = (lambda: seed) if is_seed else self._native(template.at(values), None)
        return self._program(natives, values)

    def listing_at(self, values: Values) -> Listing:
        """Gives the listing with plain sizes in its actions."""
        actions, whole = Template((self.listing.actions, self.listing.whole)).at(values)
        return replace(self.listing, actions=actions, whole=whole)

    def _program(self, natives: list[NativeAction], values: Values) -> Program:
        has_native_sums = all(isinstance(natives[number], KernelCall) for number in self._sums)
        offsets, size = arena(self._cells.at(values), has_native_sums)
        if size and self._backend.has_own_memory:
            return Program(self._code, natives, offsets, allocator([size], [1], torch.uint8, self.device))
        return Program(self._code, natives, offsets, size)
