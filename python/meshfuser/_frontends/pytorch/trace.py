"""Runs a function on stand-ins, and cuts what it did into a forward and a backward definition."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from meshfuser import _dtensors, _torch
from meshfuser._core import Layout, Val
from meshfuser._frontends.pytorch import dtensor_methods
from meshfuser._frontends.pytorch.aten import data_type
from meshfuser._frontends.pytorch.guards import Guards, holds_traced
from meshfuser._frontends.pytorch.recorder import Input, Recorder
from meshfuser._frontends.pytorch.structures import Structure, constants, flatten, rebuild
from meshfuser._frontends.pytorch.subgraphs import between, extract
from meshfuser._frontends.pytorch.values import Memory, Traced, Untraceable
from meshfuser._ops.factories import Factory
from meshfuser._ops.placing import Place, Relabel
from meshfuser._ops.views import Reshape, View
from meshfuser._sharding.definition import Definition
from meshfuser._sharding.reshard import resolved
from meshfuser._strides import dense_strides, memory_order

_TRACING = threading.RLock()  # a trace changes settings that are not per thread
KEEP_PARTIAL = "keep partial"  # in place of an output's placements: as it lies, even with a reduction pending


@dataclass(frozen=True)
class Outputs:
    """What a frontend asks of them."""

    placements: Callable[[int], Sequence[Any]]  # from their number, those of each, or None
    wraps_plain: bool = True  # beside DTensors, one that came only from plain tensors is a DTensor too


@dataclass(frozen=True)
class Result:
    """How a value of a definition is handed to the caller."""

    meta: Tensor
    device: torch.device
    is_dtensor: bool
    requires_grad: bool = False


@dataclass(frozen=True)
class Backward:
    """Its inputs are the saved values and then the tangents. It has a result for each input that gets a gradient."""

    definition: Definition
    results: dict[int, Result]
    checks: int


@contextmanager
def _recording(recorder: Recorder) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_TRACING)
        for get, put in [
            (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),  # it would keep our tensors
            (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
        ]:
            stack.callback(put, get())
            put(False)
        grad = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        stack.enter_context(torch.inference_mode(False))  # so that every mode gives the same ops
        stack.enter_context(torch.set_grad_enabled(grad))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]))
        stack.enter_context(_torch.compiling())
        stack.enter_context(dtensor_methods.diverted_to(recorder))
        stack.enter_context(recorder)
        yield


@contextmanager
def _as_leaves(captured: Sequence[Tensor]) -> Iterator[None]:
    """Their hooks, and the ops that made them, belong to the real backward."""
    with ExitStack() as stack:
        for x in captured:
            hooks = _torch.gradient_hooks(x)
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
            if x.grad_fn:
                stack.callback(x.grad_fn.register_prehook(lambda gradients: (None,) * len(gradients)).remove)
        yield


def _viewed(val: Val) -> Val:
    while val.definition and isinstance(val.definition.call.op, View):
        val = val.definition.inputs[0]
    return val


class Trace:
    """The forward definition gives the `results`, then the saved values that are not inputs, then any checks."""

    def __init__(
        self,
        function: Callable[..., Any],
        structure: Structure,
        tensors: Sequence[Tensor],
        names: dict[int, str],
        wanted: Outputs,
    ) -> None:
        self._recorder = recorder = Recorder()
        recorder.names, self._wraps_plain = names, wanted.wraps_plain
        self.guards = Guards([function, *constants(structure)])
        stand_ins = [recorder.stand_in(x, names.get(id(x), f"arg{i}")) for i, x in enumerate(tensors)]
        with _recording(recorder):
            for leaf, x in zip(stand_ins, tensors, strict=True):
                leaf.requires_grad_(x.requires_grad)
            given = [leaf if x.is_leaf else _Inner.apply(leaf) for leaf, x in zip(stand_ins, tensors, strict=True)]
            arguments, had_grad = rebuild(structure, iter(given)), torch.is_grad_enabled()
            try:
                returned = function(*arguments[0], **arguments[1])
            finally:
                self.guards.settle()
            if torch.is_grad_enabled() != had_grad:
                raise Untraceable("the function leaves grad mode changed. Use `with torch.no_grad():` instead")
            outputs: list[Tensor] = []
            self.structure = flatten(returned, outputs)
            self._check_effects(structure, given, arguments)
            self._choose_outputs(outputs, given, wanted.placements(len(outputs)))

        self._forward_checks, self._first_of_backward = list(recorder.checks), recorder.b.fusion.val_count
        self.saved: list[Val] = []
        self._backward_error: Exception | None = None
        self._gradients: dict[tuple[bool, ...], tuple[list[Val], dict[int, Val], list[Val]]] = {}
        if self.is_differentiable:
            try:
                _, gradients, checks = self._differentiate(tuple(x.requires_grad for x in self.results))
                self.saved = between([*gradients.values(), *checks], self._is_worth_saving)[0]
            except RuntimeError as error:  # as in eager mode, that matters only if backward is called
                self._backward_error = error
        inputs = {x.val for x in self.inputs}
        self.saved = [val for val in self.saved if val.definition or val in inputs]  # without the tangents
        self.definition = self._forward()

    @property
    def inputs(self) -> list[Input]:
        return self._recorder.inputs

    @property
    def meshes(self) -> dict[Any, Any]:
        return self._recorder.meshes

    @property
    def is_differentiable(self) -> bool:
        return any(result.requires_grad for result in self.results)

    # Forward

    def _check_effects(self, structure: Structure, given: list[Tensor], arguments: Any) -> None:
        after: list[Tensor] = []
        if flatten(arguments, after) != structure or any(a is not b for a, b in zip(after, given, strict=True)):
            raise Untraceable(
                "the function changes a list, dict or dataclass that it was given. Return a new one instead"
            )
        if holds_traced(leftovers := constants(self.structure)):
            raise Untraceable(
                f"the function returns tensors inside one of {[type(x).__name__ for x in leftovers]}. "
                "Return them in a tuple, list, dict or dataclass"
            )

    def _choose_outputs(self, outputs: list[Tensor], given: list[Any], wanted: Sequence[Any]) -> None:
        """`returned` has, for each output, its position among the results and then the inputs."""
        recorder = self._recorder
        for x in outputs:
            recorder.traced(x)
        given = given + [x.captured for x in recorder.inputs[len(given) :]]
        changed = [i for i, x in enumerate(self.inputs) if x.traced.memory.val is not x.val]
        # Autograd must see a write that has a gradient, so the caller makes it.
        self.copied_back = [i for i in changed if given[i].grad_fn and torch.is_grad_enabled()]
        self.overwritten = [i for i in changed if i not in self.copied_back]
        self._outputs: list[tuple[Tensor, Any]] = [(given[i], self.inputs[i]) for i in self.copied_back]
        places = {id(x): i - len(given) for i, x in enumerate(given)}
        self.returned: list[int] = []
        for x, placements in zip(outputs, wanted, strict=True):
            is_as_wanted = placements in (None, KEEP_PARTIAL) or (
                id(x) in places and tuple(placements) == getattr(x, "placements", None)
            )
            if id(x) not in places or not is_as_wanted:
                places[id(x)] = len(self._outputs)
                self._outputs.append((x, placements))
            self.returned.append(places[id(x)])
        self.results = [
            Result(
                self._dense(x),
                x.device,
                target.layout is not None if isinstance(target, Input) else self._is_dtensor(x),
                x.requires_grad and torch.is_grad_enabled(),
            )
            for x, target in self._outputs
        ]

    def _is_dtensor(self, x: Tensor) -> bool:
        traced = self._recorder.traced(x)
        return traced.mesh is not None or (bool(self.meshes) and not traced.is_local and self._wraps_plain)

    @staticmethod
    def _dense(x: Tensor) -> Tensor:
        with _torch.without_modes():
            order = memory_order(x.stride()) if not x.is_contiguous() else None
            return torch.empty_strided(x.shape, dense_strides(x.shape, order), dtype=x.dtype, device="meta")

    def _replicated(self) -> Layout:
        return Layout(next(iter(self.meshes))) if self.meshes else Layout()

    def _placed(self, val: Val, meta: Tensor, shared: set[Val], may_share: bool, **how: Any) -> Val:
        """`val`, with memory of its own unless it `may_share` that of the values in `shared`."""
        b = self._recorder.b
        b.origin = ""
        if any(flag and extent > 1 for flag, extent in zip(val.broadcast, val.shape, strict=True)):
            val = b.apply(Reshape(tuple(val.shape)), val)
        copies = not may_share and _viewed(val) in shared
        shared.add(_viewed(val))
        b.applied.clear()
        return b.apply(Place(order=tuple(memory_order(meta.stride())), copies=copies, **how), val)

    def _forward(self) -> Definition:
        recorder, inputs = self._recorder, [x.val for x in self.inputs]
        shared, outputs = {*inputs, *map(_viewed, self.saved)}, []
        own = {x.traced.memory for i, x in enumerate(self.inputs) if i not in self.copied_back + self.overwritten}
        for position, ((x, target), result) in enumerate(zip(self._outputs, self.results, strict=True)):
            how: dict[str, Any] = {"keeps_partial": target is KEEP_PARTIAL}
            if isinstance(target, Input) or not result.is_dtensor:
                how["layout"] = getattr(target, "layout", None) or self._replicated()
            elif target not in (None, KEEP_PARTIAL):
                mesh = recorder.traced(x).mesh
                mesh = self._replicated().mesh if mesh is None else recorder.use_mesh(mesh)
                how = {"layout": _dtensors.layout_for(f"output {position}", x.shape, mesh, target), "is_written": True}
            outputs.append(self._placed(recorder.read(x), result.meta, shared, recorder.traced(x).memory in own, **how))
        changed = {self.inputs[i].val for i in self.copied_back + self.overwritten}
        self.saved_inputs = {
            val: inputs.index(val) for val in self.saved if val.definition is None and val not in changed
        }
        for val in self.saved:
            if val not in self.saved_inputs:
                outputs.append(recorder.b.apply(Place(copies=True), val) if val in changed else val)
        written = [
            (
                x.val,
                recorder.b.apply(
                    Place(layout=x.layout or self._replicated(), copies=_viewed(x.traced.memory.val) in changed),
                    x.traced.memory.val,
                ),
            )
            for x in map(self.inputs.__getitem__, self.overwritten)
        ]
        return extract(inputs, [*outputs, *self._forward_checks], written)

    # Backward

    def _is_worth_saving(self, val: Val) -> bool:
        """Views and constants of the forward are made again."""
        assert val.definition is not None
        op = val.definition.call.op
        is_free = isinstance(op, Factory) or (
            isinstance(op, View) and (isinstance(op, Relabel) or not isinstance(op, Place))
        )
        return val.id < self._first_of_backward and not is_free

    def _differentiate(self, present: tuple[bool, ...]) -> tuple[list[Val], dict[int, Val], list[Val]]:
        """The tangents of the results that are `present`, the inputs' gradients by position, and the checks."""
        if present in self._gradients:
            return self._gradients[present]
        recorder, b = self._recorder, self._recorder.b
        b.applied.clear()  # sharing an op with the forward would keep its result alive
        recorder.checks.clear()
        leaves = {i: x.traced if x.captured is None else x.captured for i, x in enumerate(self.inputs)}
        leaves = {i: x for i, x in leaves.items() if x.requires_grad}
        outputs, tangents = [x for (x, _), has in zip(self._outputs, present, strict=True) if has], []
        for x in outputs:
            val, meta = b.input(data_type(x.dtype), x.shape, f"grad{len(tangents)}"), self._dense(x)
            tangents.append(Traced.of(meta, x.device, Memory(val, meta), val, recorder.traced(x).mesh))
        vals = [x.val for x in tangents]
        with _as_leaves([x for x in leaves.values() if not isinstance(x, Traced)]), _recording(recorder):
            with (
                torch.autograd.set_multithreading_enabled(False),
                torch.autocast("cpu", enabled=False),
                torch.autocast(outputs[0].device.type, enabled=False),
            ):
                found = torch.autograd.grad(
                    outputs, list(leaves.values()), tangents, retain_graph=True, allow_unused=True
                )
            gradients = {i: recorder.read(x) for i, x in zip(leaves, found, strict=True) if x is not None}
        self._gradients[present] = vals, gradients, list(recorder.checks)
        return self._gradients[present]

    def backward(self, present: tuple[bool, ...]) -> Backward:
        if self._backward_error:
            raise self._backward_error
        tangents, gradients, checks = self._differentiate(present)
        shared, outputs, results = {*self.saved, *tangents}, [], {}
        for position, val in gradients.items():
            x = self.inputs[position]
            results[position] = Result(self._dense(x.traced), x.traced.device, x.layout is not None)
            layout = resolved(x.layout or self._replicated())
            outputs.append(self._placed(val, results[position].meta, shared, False, layout=layout))
        return Backward(extract([*self.saved, *tangents], [*outputs, *checks]), results, len(checks))


class _Inner(torch.autograd.Function):
    """The same memory, but no leaf of autograd's graph, so that it may be written."""

    @staticmethod
    def forward(ctx: Any, x: Traced) -> Tensor:
        return Traced.of(x.meta, x.device, x.memory, x.val, x.mesh)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient
