"""Runs a function on stand-ins, and makes a definition of what it did."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from meshfuser._base import _torch
from meshfuser._base.collector import without_garbage_collection
from meshfuser._compiler import dtensors
from meshfuser._core import DeviceMesh, Symbols, Val
from meshfuser._frontends.pytorch.backward import Backward
from meshfuser._frontends.pytorch.geometry import Geometry
from meshfuser._frontends.pytorch.layers.checkpoints import checkpointing, noting_checkpoints
from meshfuser._frontends.pytorch.layers.repeats import Repeats
from meshfuser._frontends.pytorch.optimizers import Steps
from meshfuser._frontends.pytorch.recorder import Input, Recorder
from meshfuser._frontends.pytorch.recording import recording
from meshfuser._frontends.pytorch.results import Handover, Result, views_of_results
from meshfuser._frontends.pytorch.state.guards import Guards, is_same
from meshfuser._frontends.pytorch.state.holders import MISSING
from meshfuser._frontends.pytorch.state.reach import holds_traced
from meshfuser._frontends.pytorch.state.watch import Watch
from meshfuser._frontends.pytorch.stores import ParameterStore
from meshfuser._frontends.pytorch.structures import Structure, classes, constants, flatten, rebuild
from meshfuser._frontends.pytorch.values import Traced, Untraceable, WritesBack, refuse_values
from meshfuser._ir.definition import Definition
from meshfuser._ir.subgraphs import between, extract
from meshfuser._ops.placing import Place
from meshfuser._ops.views import viewed

KEEP_PARTIAL = "keep partial"  # in place of an output's placements: as it lies, even with a reduction pending
_STORED = "stored"  # likewise, for a tensor that the function stores in Python state: a DTensor only as in eager mode


@dataclass(frozen=True)
class Outputs:
    """Says what a frontend wants of a trace's outputs, and of the values that its backward needs."""

    placements: Callable[[int], Sequence[Any]] = lambda count: [None] * count  # those of each, or None
    wraps_plain: bool = True  # beside DTensors, one that came only from plain tensors is a DTensor too
    gathers: bool = False  # every output is a whole, plain tensor
    mesh: DeviceMesh | None = None  # that which they are whole on, if no input has one
    store: ParameterStore | None = None  # it has the function's parameters, and takes their gradients
    recomputed: frozenset[int] = frozenset()  # the ids of the modules whose activations are not saved
    shards_sequences: bool = False


def _is_free(placements: object) -> bool:
    return placements is None or placements is KEEP_PARTIAL or placements is _STORED


class IdentityMatters(Exception):
    """The function looks some arguments up, as in `state[parameter]`, so it must get those and not their stand-ins."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.ids = set(map(id, tensors))


class _NoLeaf(torch.autograd.Function):
    """Gives a tensor in the same memory that is no leaf of autograd's graph, so that it may be written in place."""

    @staticmethod
    def forward(ctx: Any, x: Traced) -> Tensor:
        return Traced.of(x.geometry, x.device, x.memory, x.val, x.mesh)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class Trace:
    """Holds what one run of a function recorded: its definition, its backward, its guards and its writes.

    The definition gives the `results`, then the saved values that are not inputs, then any checks.

    The inputs are the arguments, then the tensors that the function captured. Those at the positions in
    `overwritten` are written by the definition. Those in `copied_back` get the first results: that write has a
    gradient, so autograd must see it. `returned` picks the function's outputs from the results and then the inputs,
    and after those the tensors that go into its `writes` to Python state.

    That state is watched from the function, its arguments and the objects in `watched`. If that is None, the function
    is made by a tool that has guards of its own.
    """

    @without_garbage_collection()
    def __init__(
        self,
        function: Callable[..., Any],
        structure: Structure,
        tensors: Sequence[Tensor],
        names: dict[int, str],
        wanted: Outputs,
        watched: Sequence[object] | None = (),
        symbols: Symbols | None = None,
        geometries: Sequence[Geometry] = (),
        makes_calls: bool = True,
    ) -> None:
        """With `symbols`, `geometries` gives the arguments' sizes. `makes_calls` turns repeated layers into calls."""
        self._recorder = recorder = Recorder(names, symbols, wanted.store)
        self.shards_sequences = wanted.shards_sequences
        self.symbols, self._geometries = symbols, geometries
        self._makes_calls = makes_calls and watched is not None
        if wanted.mesh:
            recorder.meshes[wanted.mesh] = None
        arguments = [(x, "an argument") for x in (*constants(structure), *classes(structure))]
        # Module's own attributes are noted at once, since `Repeats` replaces some of them while the function runs.
        roots = [(x, "the function") for x in (torch.nn.Module, function, *(watched or ()))]
        watch = Watch(None if watched is None else roots + arguments)
        try:
            with recording(recorder):
                given: list[Any] = [self._stand_in(x, names.get(id(x), f"arg{i}")) for i, x in enumerate(tensors)]
                outputs, stored = self._call(function, structure, given, watch, wanted)
                for x in [*outputs, *stored]:
                    recorder.traced(x)
                given += [x.captured if x.gradient_of is None else x.traced for x in recorder.inputs[len(given) :]]
                chosen, places = self._choose_results(outputs, stored, given, wanted)
            checks = recorder.checks
            differentiable = tuple(x.requires_grad for x in self.results)
            stored_vals = set(map(recorder.read, stored))
            self.inner = self._inner([x for x, _ in chosen])
            self.backward = Backward(recorder, [x for x, _ in chosen], differentiable, stored_vals, watch)
        finally:
            watch.undo()
        self.inputs, self.meshes, self.attributes = list(recorder.inputs), recorder.meshes, recorder.attributes
        recorder.arguments.clear()
        if holders := [type(x).__name__ for x in constants(structure) if not callable(x) and holds_traced(x)]:
            raise Untraceable(f"the function stores tensors in the {holders[0]} that it was given. Return them instead")
        if written := [self.inputs[i].val for i in self.copied_back + self.overwritten if self.inputs[i].is_fetched]:
            raise Untraceable(f"it writes to {written[0].name}, of which a data-parallel rank holds only a part")
        if any(watch.has_listed(self.inputs[i].captured) for i in self.copied_back + self.overwritten):
            refuse_values("tolist()")
        if symbols and watch.may_tell_symbols_apart():
            raise Untraceable("the function may tell a symbolic size from an int")
        self.returned = [len(chosen) + ~place if place < 0 else place for place in places]
        self.definition = self._definition(chosen, checks)
        self.guards = watch.guards([x.captured for x in self.inputs if x.captured is not None])
        self.backward_guards = Guards()
        for slot in watch.read_by_backward_alone():
            self.backward_guards.add(slot.name, slot.get)
        watch.release()

    def holds_at(self, sizes: Sequence[int]) -> bool:
        """Tells whether the numbers that it took from constant tensors are the same at other sizes."""
        return all(number.holds_at(sizes) for number in self._recorder.known_numbers)

    def to_save(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """Picks what the backward takes from the inputs, and from the outputs that come after the results."""
        positions, remaining = self.saved_inputs, iter(outputs)
        return [inputs[positions[val]] if val in positions else next(remaining) for val in self.backward.saved]

    def is_current(self, tensors: Sequence[Tensor]) -> bool:
        """Tells whether the Python state that it read, and the attributes of the arguments, are as they were."""
        if self.guards.first_broken() is not None:
            return False
        attributes = self.attributes.items()
        return all(is_same(getattr(tensors[i], name, MISSING), value) for (i, name), value in attributes)

    def _stand_in(self, x: Tensor, name: str) -> Tensor:
        recorder = self._recorder
        geometry = self._geometries[len(recorder.arguments)] if self.symbols else None
        given: Tensor = recorder.stand_in(x, name, geometry)
        given = given.requires_grad_(x.requires_grad) if x.is_leaf else _NoLeaf.apply(given.requires_grad_())
        if isinstance(x, torch.nn.Parameter):
            _torch.mark_as_parameter(given)
        recorder.arguments[id(given)] = len(recorder.arguments), x
        return given

    def _inner(self, results: Sequence[Tensor]) -> list[int]:
        """Gives the positions of the differentiable results that others are computed from."""
        vals = {i: self._recorder.read(x) for i, x in enumerate(results) if self.results[i].requires_grad}
        exprs = between(vals.values(), lambda _: False)[1] if len(vals) > 1 else []
        operands = {val for expr in exprs for val in expr.inputs}
        return [position for position, val in vals.items() if val in operands]

    def _require_no_identities(self, watch: Watch) -> None:
        recorder = self._recorder
        found = [real for key, (_, real) in recorder.arguments.items() if key in recorder.hashed]
        found += [real for _, real in recorder.arguments.values() if watch.may_identify(real)]
        if found:
            raise IdentityMatters(found)

    def _call(
        self, function: Callable[..., Any], structure: Structure, given: list[Any], watch: Watch, wanted: Outputs
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Gives the tensors that the function returns, and those that it stores."""
        arguments = rebuild(structure, iter(given))
        had_grad = torch.is_grad_enabled()
        try:
            with (
                Repeats(self._recorder, watch).intercepting() if self._makes_calls else nullcontext(),
                noting_checkpoints(self._recorder) if self._makes_calls and wanted.gathers else nullcontext(),
                checkpointing(self._recorder, wanted.recomputed),
                Steps(self._recorder, watch).deferring(),
                watch.running(),
            ):
                returned = function(*arguments[0], **arguments[1])
        finally:  # it may have failed for that very reason
            self._require_no_identities(watch)
        if torch.is_grad_enabled() != had_grad:
            raise Untraceable("the function leaves grad mode changed. Use `with torch.no_grad():` instead")
        if self._recorder.draws and watch.has_run(torch.random.manual_seed):
            raise Untraceable("the function calls torch.manual_seed, which later calls would not do. Seed before it")
        after: list[Tensor] = []
        kept = {id(x) for x in constants(structure) if isinstance(x, Tensor)}
        is_unchanged = flatten(arguments, after, lambda x: id(x) in kept) == structure
        if not is_unchanged or any(a is not b for a, b in zip(after, given, strict=True)):
            raise Untraceable("the function changes a list, dict or dataclass that it was given. Return a new one")
        outputs: list[Tensor] = []
        stored: list[Tensor] = []
        self.structure = watch.result(returned, outputs)
        self.writes = watch.writes(stored, arguments=given, results=outputs)
        return outputs, stored

    def _choose_results(
        self, outputs: list[Tensor], stored: list[Tensor], given: list[Any], wanted: Outputs
    ) -> tuple[list[tuple[Tensor, Any]], list[int]]:
        """Chooses the definition's results, and sets the attributes that describe them.

        It gives each result with its placements, or with the input that it is copied back to. It also gives, for each
        output, the position of its result, or ~position if it is an input.
        """
        recorder, has_grad = self._recorder, torch.is_grad_enabled()
        changed = [i for i, x in enumerate(recorder.inputs) if x.traced.memory.val is not x.val]
        real = [x for _, x in recorder.arguments.values()] + given[len(recorder.arguments) :]
        self.copied_back = [i for i in changed if (has_grad and given[i].grad_fn) or isinstance(real[i], WritesBack)]
        self.overwritten = [i for i in changed if i not in self.copied_back]
        chosen: list[tuple[Tensor, Any]] = [(given[i], recorder.inputs[i]) for i in self.copied_back]
        known = {id(x): ~i for i, x in enumerate(given)}
        places = []
        asked = [*wanted.placements(len(outputs)), *[_STORED] * len(stored)]
        for x, placements in zip([*outputs, *stored], asked, strict=True):
            is_free = _is_free(placements)
            if id(x) not in known or not (is_free or tuple(placements) == getattr(x, "placements", None)):
                known[id(x)] = len(chosen)
                chosen.append((x, placements))
            places.append(known[id(x)])

        def is_dtensor(x: Traced, target: object) -> bool:
            if wanted.gathers and not isinstance(target, Input):
                is_marked = x.mesh is not None and x.val in recorder.left_sharded
                return is_marked and sum(recorder.traced(y).memory is x.memory for y in [*outputs, *stored]) == 1
            may_wrap = wanted.wraps_plain and not (x.is_local or isinstance(target, Input) or target is _STORED)
            return x.mesh is not None or (may_wrap and bool(recorder.meshes))

        def result(x: Tensor, target: object) -> Result:
            found = Result.like(x, is_dtensor(recorder.traced(x), target), has_grad and x.requires_grad)
            spec = recorder.own_specs.get(id(x)) if target is None else None
            return replace(found, is_dtensor=True, own_spec=spec) if spec else found

        self.results = [result(x, target) for x, target in chosen]
        of_inputs = {x.traced.memory for x in recorder.inputs}
        plain = {i: recorder.traced(x) for i, (x, _) in enumerate(chosen) if not self.results[i].is_dtensor}
        made = {i: x for i, x in plain.items() if x.memory not in of_inputs and not x.is_local}
        self.views, self.made = views_of_results(made), list(made)
        return chosen, places

    def _placing(self, position: int, x: Traced, target: Any) -> dict[str, Any]:
        recorder = self._recorder
        if isinstance(target, Input) or not self.results[position].is_dtensor:
            return {"layout": getattr(target, "layout", None) or recorder.replicated()}
        if spec := self.results[position].own_spec:
            return {"layout": spec.layout}
        if _is_free(target):
            return {"keeps_partial": target is KEEP_PARTIAL}
        mesh = recorder.replicated().mesh if x.mesh is None else recorder.use_mesh(x.mesh)
        return {"layout": dtensors.layout_for(f"output {position}", x.geometry.shape, mesh, target), "is_written": True}

    def _definition(self, chosen: list[tuple[Tensor, Any]], checks: list[Val]) -> Definition:
        recorder, b, saved = self._recorder, self._recorder.b, self.backward.saved
        anchors = [*(x.val for x in self.inputs if x.layout is not None), *checks] if self.meshes else None
        positions = {x.val: position for position, x in enumerate(self.inputs)}
        changed = {self.inputs[i].val for i in self.copied_back + self.overwritten}
        shareable = {x.traced.memory for x in self.inputs if x.val not in changed}
        hand_over = Handover(b, [*positions, *saved])
        outputs = []
        for position, ((tensor, target), result) in enumerate(zip(chosen, self.results, strict=True)):
            x = recorder.traced(tensor)
            placing = self._placing(position, x, target)
            outputs.append(hand_over(recorder.read(x), result, x.memory in shareable, **placing))

        unsafe = changed | self.backward.copied
        self.saved_inputs = {val: positions[val] for val in saved if val in positions and val not in unsafe}
        kept = [val for val in saved if val not in self.saved_inputs]
        outputs += [b.apply(Place(copies=True), val) if viewed(val) in unsafe else val for val in kept]
        written = []
        for target in map(self.inputs.__getitem__, self.overwritten):
            val, layout = target.traced.memory.val, target.layout or recorder.replicated()
            written.append((target.val, b.apply(Place(layout=layout, copies=viewed(val) in changed), val)))
        return extract(list(positions), [*outputs, *checks], written, anchors, self.symbols)
