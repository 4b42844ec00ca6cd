"""Runs a function on stand-ins, and makes a definition of what it did."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshfuser import _dtensors
from meshfuser._core import DeviceMesh, Val
from meshfuser._frontends.pytorch.backward import Backward
from meshfuser._frontends.pytorch.guards import Guards, holds_traced
from meshfuser._frontends.pytorch.recorder import Input, Recorder
from meshfuser._frontends.pytorch.recording import recording
from meshfuser._frontends.pytorch.results import Handover, Result
from meshfuser._frontends.pytorch.structures import Structure, constants, flatten, rebuild
from meshfuser._frontends.pytorch.subgraphs import extract
from meshfuser._frontends.pytorch.values import Traced, Untraceable
from meshfuser._ops.placing import Place
from meshfuser._ops.views import viewed
from meshfuser._sharding.definition import Definition

KEEP_PARTIAL = "keep partial"  # in place of an output's placements: as it lies, even with a reduction pending


@dataclass(frozen=True)
class Outputs:
    """What a frontend asks of them."""

    placements: Callable[[int], Sequence[Any]] = lambda count: [None] * count  # those of each, or None
    wraps_plain: bool = True  # beside DTensors, one that came only from plain tensors is a DTensor too
    gathers: bool = False  # every output is a whole, plain tensor
    mesh: DeviceMesh | None = None  # that which they are whole on, if no input has one


class _NoLeaf(torch.autograd.Function):
    """The same memory, but no leaf of autograd's graph, so that it may be written."""

    @staticmethod
    def forward(ctx: Any, x: Traced) -> Tensor:
        return Traced.of(x.meta, x.device, x.memory, x.val, x.mesh)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class Trace:
    """Its definition gives the `results`, then the saved values that are not inputs, then any checks.

    The inputs are the arguments, then the tensors that the function captured. Those at the positions in
    `overwritten` are written by the definition. Those in `copied_back` get the first results: that write has a
    gradient, so autograd must see it. `returned` picks the function's outputs from the results and then the inputs.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        structure: Structure,
        tensors: Sequence[Tensor],
        names: dict[int, str],
        wanted: Outputs,
        watched: Sequence[Any] = (),
    ) -> None:
        self._recorder = recorder = Recorder(names)
        if wanted.mesh:
            recorder.meshes[wanted.mesh] = None
        self.guards = Guards([function, *watched, *constants(structure)])
        with recording(recorder):
            leaves = [recorder.stand_in(x, names.get(id(x), f"arg{i}")) for i, x in enumerate(tensors)]
            given = [
                leaf.requires_grad_(x.requires_grad) if x.is_leaf else _NoLeaf.apply(leaf.requires_grad_())
                for leaf, x in zip(leaves, tensors, strict=True)
            ]
            outputs = self._call(function, structure, given)
            for x in outputs:
                recorder.traced(x)
            given += [x.captured for x in recorder.inputs[len(given) :]]
            chosen, places = self._choose_results(outputs, given, wanted)
        checks = recorder.checks
        self.backward = Backward(recorder, [x for x, _ in chosen], tuple(x.requires_grad for x in self.results))
        self.inputs, self.meshes = list(recorder.inputs), recorder.meshes
        self.returned = [len(chosen) + ~place if place < 0 else place for place in places]
        self.definition = self._definition(chosen, checks)
        self.guards.watch_gradients([x.captured for x in self.inputs if x.captured is not None])

    def _call(self, function: Callable[..., Any], structure: Structure, given: list[Any]) -> list[Tensor]:
        arguments, had_grad = rebuild(structure, iter(given)), torch.is_grad_enabled()
        try:
            returned = function(*arguments[0], **arguments[1])
        finally:
            self.guards.settle()
        if torch.is_grad_enabled() != had_grad:
            raise Untraceable("the function leaves grad mode changed. Use `with torch.no_grad():` instead")
        after: list[Tensor] = []
        if flatten(arguments, after) != structure or any(a is not b for a, b in zip(after, given, strict=True)):
            raise Untraceable("the function changes a list, dict or dataclass that it was given. Return a new one")
        if holders := [type(x).__name__ for x in constants(structure) if not callable(x) and holds_traced(x)]:
            raise Untraceable(f"the function stores tensors in the {holders[0]} that it was given. Return them instead")
        outputs: list[Tensor] = []
        self.structure = flatten(returned, outputs)
        if holders := [type(x).__name__ for x in constants(self.structure) if holds_traced(x)]:
            raise Untraceable(f"the function returns tensors in a {holders[0]}. Use a tuple, list, dict or dataclass")
        return outputs

    def _choose_results(
        self, outputs: list[Tensor], given: list[Any], wanted: Outputs
    ) -> tuple[list[tuple[Tensor, Any]], list[int]]:
        """Each result with its placements, or the input that it is for; and each output's result, or ~input."""
        recorder, has_grad = self._recorder, torch.is_grad_enabled()
        changed = [i for i, x in enumerate(recorder.inputs) if x.traced.memory.val is not x.val]
        self.copied_back = [i for i in changed if has_grad and given[i].grad_fn]
        self.overwritten = [i for i in changed if i not in self.copied_back]
        chosen: list[tuple[Tensor, Any]] = [(given[i], recorder.inputs[i]) for i in self.copied_back]
        known, places = {id(x): ~i for i, x in enumerate(given)}, []
        for x, placements in zip(outputs, wanted.placements(len(outputs)), strict=True):
            is_free = placements is None or placements is KEEP_PARTIAL
            if id(x) not in known or not (is_free or tuple(placements) == getattr(x, "placements", None)):
                known[id(x)] = len(chosen)
                chosen.append((x, placements))
            places.append(known[id(x)])

        def is_dtensor(x: Traced, target: Any) -> bool:
            if wanted.gathers and not isinstance(target, Input):
                return False
            may_wrap = wanted.wraps_plain and not (x.is_local or isinstance(target, Input))
            return x.mesh is not None or (may_wrap and bool(recorder.meshes))

        self.results = [
            Result.like(x, is_dtensor(recorder.traced(x), target), has_grad and x.requires_grad) for x, target in chosen
        ]
        return chosen, places

    def _placing(self, position: int, x: Traced, target: Any) -> dict[str, Any]:
        recorder = self._recorder
        if isinstance(target, Input) or not self.results[position].is_dtensor:
            return {"layout": getattr(target, "layout", None) or recorder.replicated()}
        if target is None or target is KEEP_PARTIAL:
            return {"keeps_partial": target is KEEP_PARTIAL}
        mesh = recorder.replicated().mesh if x.mesh is None else recorder.use_mesh(x.mesh)
        return {"layout": _dtensors.layout_for(f"output {position}", x.shape, mesh, target), "is_written": True}

    def _definition(self, chosen: list[tuple[Tensor, Any]], checks: list[Val]) -> Definition:
        recorder, b, saved = self._recorder, self._recorder.b, self.backward.saved
        positions = {x.val: position for position, x in enumerate(self.inputs)}
        changed = {self.inputs[i].val for i in self.copied_back + self.overwritten}
        shareable = {x.traced.memory for x in self.inputs if x.val not in changed}
        hand_over, outputs = Handover(b, [*positions, *saved]), []
        for position, ((tensor, target), result) in enumerate(zip(chosen, self.results, strict=True)):
            x = recorder.traced(tensor)
            placing = self._placing(position, x, target)
            outputs.append(hand_over(recorder.read(x), result, x.memory in shareable, **placing))

        self.saved_inputs = {val: positions[val] for val in saved if val in positions and val not in changed}
        kept = [val for val in saved if val not in self.saved_inputs]
        outputs += [b.apply(Place(copies=True), val) if viewed(val) in changed else val for val in kept]
        written = []
        for target in map(self.inputs.__getitem__, self.overwritten):
            val, layout = target.traced.memory.val, target.layout or recorder.replicated()
            written.append((target.val, b.apply(Place(layout=layout, copies=viewed(val) in changed), val)))
        return extract(list(positions), [*outputs, *checks], written)
