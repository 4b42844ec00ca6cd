"""Decides, at each call of a module, whether its Python has to run.

The first of some sibling layers is traced as usual, which leaves the work that all of them share, such as on a mask,
in the trace. The second runs under a watch of its own. If it has only computed tensors from its arguments and its own
parameters, its ops become a body. A later sibling is then a call of that body, provided that nothing which the second
one read is different for it: its arguments, its attributes and hooks, and all other Python state.
"""

import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from meshfuser._base import _torch
from meshfuser._core import Symbol, Val
from meshfuser._frontends.pytorch.geometry import Geometry
from meshfuser._frontends.pytorch.layers.body import Body, CallsDoNotSuit, Gradients, NotCallable, record_gradients
from meshfuser._frontends.pytorch.layers.substitutes import Stateless, substitution
from meshfuser._frontends.pytorch.layers.twins import Reads, Twin, noting_reads
from meshfuser._frontends.pytorch.recorder import Recorder
from meshfuser._frontends.pytorch.recording import settings
from meshfuser._frontends.pytorch.state import observer
from meshfuser._frontends.pytorch.state.guards import Guards
from meshfuser._frontends.pytorch.state.watch import Watch
from meshfuser._frontends.pytorch.structures import Structure, classes, constants, flatten, rebuild, with_torchs_sizes
from meshfuser._frontends.pytorch.values import Memory, Traced
from meshfuser._ir.subgraphs import between

MIN_SIBLINGS = 4  # with fewer, a body costs more than it saves
MAX_ATTEMPTS = 4  # at a body for one class. Some models have two or three kinds of layer

_logger = logging.getLogger("meshfuser")
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # the positional and the keyword arguments of a layer
Run = Callable[[Arguments], Any]  # runs a layer's Python


def _cut_off(x: Tensor) -> Tensor:
    """Gives a view of an argument, at whose node a layer's own backward can stop."""
    return torch.ops.aten.alias.default(x) if x.requires_grad and torch.is_grad_enabled() else x


@dataclass(frozen=True)
class _Layer:
    """Holds the body of a layer that has run, and the conditions under which a sibling may call it."""

    module: nn.Module
    reads: Reads
    watch: Watch
    guards: Guards
    arguments: object  # as `_described`
    own: Sequence[Tensor]  # its parameters and buffers that the body takes
    operands: list[object]  # the kind of each tensor among its arguments, and then of each of its own
    fixed: dict[int, Val]  # by position, the operands from which the body's shared values were computed
    memories: dict[Memory, Val]  # the other tensors that it read, with what they held
    body: Body
    result: Structure
    returned: list[int]  # for each tensor in that, its place among the body's outputs, or ~its argument's


class Repeats:
    def __init__(self, recorder: Recorder, watch: Watch) -> None:
        self._recorder, self._watch = recorder, watch
        self._siblings: dict[type, list[nn.Module]] = {}
        self._layers: dict[type, list[_Layer]] = defaultdict(list)
        self._attempts = Counter[type]()
        self._has_run: set[type] = set()
        self._is_within = False

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        thread, original = threading.get_ident(), getattr(nn.Module, _torch.MODULE_CALL)

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread or self._is_within or not self._is_candidate(module):
                return original(module, *args, **kwargs)
            return self._call(module, (args, kwargs), lambda given: original(module, *given[0], **given[1]))

        with mock.patch.object(nn.Module, _torch.MODULE_CALL, call):
            yield

    def _is_candidate(self, module: nn.Module) -> bool:
        kind = type(module)
        if kind not in self._siblings:
            with observer.paused():
                has_parts = next(module.children(), None) is not None
                self._siblings[kind] = self._watch.numbered(kind) if has_parts else []
        is_plain_forward = _torch.running_autograd_node() is self._recorder.outer_node and not _torch.saves_by_hooks()
        return len(self._siblings[kind]) >= MIN_SIBLINGS and is_plain_forward

    def _kind_of(self, x: Tensor) -> object:
        recorder, traced = self._recorder, self._recorder.traced(x)
        layout = None if isinstance(x, Traced) else recorder.layouts.get(traced.val)
        return (
            traced.geometry,
            traced.val.broadcast,
            x.requires_grad,
            traced.device,
            traced.mesh,
            traced.is_local,
            layout,
        )

    def _described(self, arguments: Arguments, tensors: list[Tensor]) -> object:
        """Appends the distinct tensors among the arguments, and describes the rest, unless that may hold state."""
        every: list[Tensor] = []
        try:
            structure = flatten(arguments, every)
        except TypeError:
            return None
        is_plain = all(isinstance(x, (*_PLAIN, Symbol, Stateless)) for x in constants(structure))
        if not is_plain or not all(kind in (tuple, dict) or issubclass(kind, Stateless) for kind in classes(structure)):
            return None
        tensors += {id(x): x for x in every}.values()
        for x in tensors:
            if x.users_attributes() if isinstance(x, Traced) else x.requires_grad:
                return None
        places = {id(x): position for position, x in enumerate(tensors)}
        return (
            structure,
            [places[id(x)] for x in every],
            settings(),
            _torch.mode_counts(),
            self._recorder.is_in_checkpoint,
        )

    def _call(self, module: nn.Module, arguments: Arguments, run: Run) -> Any:
        kind = type(module)
        tensors: list[Tensor] = []
        with observer.paused():
            given = partial(substitution.get().for_layer, module, self._siblings[kind])
            arguments = tuple(map(given, arguments[0])), {name: given(x) for name, x in arguments[1].items()}
            described = self._described(arguments, tensors)
        with observer.paused(), _torch.without_function_modes():
            for layer in self._layers[kind] if described else ():
                if (operands := self._operands_as_twin(layer, module, described, tensors)) is not None:
                    substitution.get().note_twin(module, layer.module)
                    return self._called(layer, operands)
        if not described or self._attempts[kind] >= MAX_ATTEMPTS:
            return run(arguments)
        if kind not in self._has_run:
            return self._first(kind, arguments, tensors, run)
        self._attempts[kind] += 1
        self._is_within = True
        try:
            return self._attempt(module, arguments, described, tensors, run)
        finally:
            self._is_within = False

    def _first(self, kind: type, arguments: Arguments, tensors: list[Tensor], run: Run) -> Any:
        """Runs a class's first layer. If that hooks its arguments, the others are not tried."""
        self._has_run.add(kind)
        before = [len(_torch.gradient_hooks(x)) for x in tensors]
        result = run(arguments)
        if [len(_torch.gradient_hooks(x)) for x in tensors] != before:
            self._attempts[kind] = MAX_ATTEMPTS
        return result

    def _writes_apart(self, operands: Sequence[Tensor], written: Sequence[int], others: Collection[Memory]) -> bool:
        """Tells whether each operand that is written shares its memory with nothing else that the layer reads."""
        memories = [self._recorder.traced(x).memory for x in operands] if written else []
        return all(memories.count(memories[i]) == 1 and memories[i] not in others for i in written)

    def _operands_as_twin(
        self, layer: _Layer, module: nn.Module, described: object, tensors: list[Tensor]
    ) -> list[Tensor] | None:
        if described != layer.arguments or not (twin := Twin(layer.module, module, layer.reads)).matches:
            return None
        operands = [*tensors, *(twin.parts[id(x)] for x in layer.own)]
        is_known = any(layer.watch.has_met(part) for key, part in twin.parts.items() if id(part) != key)
        if is_known or list(map(self._kind_of, operands)) != layer.operands or layer.guards.first_broken():
            return None
        if any(self._recorder.read(operands[position]) is not val for position, val in layer.fixed.items()):
            return None
        if any(memory.val is not val for memory, val in layer.memories.items()):
            return None
        if not self._writes_apart(operands, layer.body.written, layer.memories):
            return None
        self._watch.reflect_on(part for key, part in twin.parts.items() if layer.watch.is_reflected(key))
        return operands

    def _called(self, layer: _Layer, operands: Sequence[Tensor]) -> Any:
        outputs = layer.body(operands)
        return rebuild(layer.result, (outputs[place] if place >= 0 else operands[~place] for place in layer.returned))

    def _attempt(
        self, module: nn.Module, arguments: Arguments, described: object, tensors: list[Tensor], run: Run
    ) -> Any:
        """Runs a layer. If a body can be made of that, a call of it takes the place of the recorded ops."""
        recorder = self._recorder
        with observer.paused():
            own = list({id(x): x for x in (*module.parameters(), *module.buffers())}.values())
            is_first_use = not any(x.requires_grad and (recorder.has_captured(x) or x.grad_fn) for x in own)
            cut = {id(x): _cut_off(x) for x in tensors}
            every: list[Tensor] = []
            structure = flatten(arguments, every)
            given = rebuild(with_torchs_sizes(structure), (cut[id(x)] for x in every))
            operands = [*cut.values(), *own]
            kinds = list(map(self._kind_of, operands))
            held = list(map(recorder.read, operands))
            sibling = next(other for other in self._siblings[type(module)] if other is not module)
            watch = Watch([(module, "the layer")])
            checks = len(recorder.checks)
            start = Memory(recorder.b.constant(0), Geometry(torch.bool, (), ()))  # all that the layer makes is younger
        with recorder.noting_memories() as touched, noting_reads(module, sibling) as reads, watch.running():
            result = run(given)
        with observer.paused():
            views: list[Any] = [view for view, x in zip(cut.values(), tensors, strict=True) if view is not x]
            is_marked = any(_torch.gradient_hooks(view) or view.users_attributes() for view in views)
            if views and (is_marked or watch.impurity()):
                raise CallsDoNotSuit("a layer may have told the view that it got from the tensor that it was given")
            theirs = [recorder.traced(x).memory for x in operands]
            of_inputs = {x.traced.memory for x in recorder.inputs}
            written = [position for position, memory in enumerate(theirs) if memory in touched.written]
            older = {
                memory: val
                for memory, val in touched.first.items()
                if (memory.serial < start.serial or memory in of_inputs) and memory not in theirs
            }
            try:
                if not (is_first_use and flatten(given, []) == structure and self._has_twin(module, reads)):
                    raise NotCallable("it has no twin, changes its arguments or shares its parameters")
                if not touched.written.isdisjoint(older) or not self._writes_apart(operands, written, ()):
                    raise NotCallable("it writes to a tensor that is not its own")
                self._require_purity(watch, module, operands, {*held, *map(recorder.read, operands)})
                outputs, shape, returned = self._outputs(result, list(cut.values()))
                if written and any(x.requires_grad for x in [*outputs, *(operands[i] for i in written)]):
                    raise NotCallable("it both writes to a tensor and has gradients")
                gradients = self._gradients(module, start, operands, outputs)
                title, found = type(module).__name__, recorder.checks[checks:]
                body = Body(recorder, title, start.val.id, operands, held, written, outputs, found, gradients)
            except NotCallable as reason:
                _logger.debug("a %s is traced by itself: %s", type(module).__name__, reason)
                return result
            for memory in map(theirs.__getitem__, written):
                memory.val = touched.first[memory]
            del recorder.checks[checks:]
            sources = set(between(body.shared, set(held).__contains__)[0]) | recorder.causal_masks.keys()
            fixed = {position: val for position, val in enumerate(held) if val in sources}
            guards = watch.guards([x.captured for x in recorder.inputs if x.captured is not None])
            layer = _Layer(module, reads, watch, guards, described, own, kinds, fixed, older, body, shape, returned)
            self._layers[type(module)].append(layer)
            return self._called(layer, [*tensors, *own])

    def _has_twin(self, module: nn.Module, reads: Reads) -> bool:
        others = (other for other in self._siblings[type(module)] if other is not module)
        return any(Twin(module, other, reads).matches for other in others)

    def _require_purity(self, watch: Watch, module: nn.Module, operands: Sequence[Tensor], vals: set[Val]) -> None:
        """Raises unless a layer has changed no Python state, and could reach its own parts in one way only."""
        recorder = self._recorder
        if reason := watch.impurity():
            raise NotCallable(reason)
        mine = {id(x) for x in (*module.parameters(), *module.buffers())}
        for x in (x for x in watch.tensors() if id(x) not in mine):
            is_recorded = isinstance(x, Traced) or recorder.has_captured(x)
            if (x.requires_grad and torch.is_grad_enabled()) or (is_recorded and recorder.read(x) in vals):
                raise NotCallable("it can reach a tensor that is not its own")
        if any(watch.has_other_names(part) for part in (*module.modules(), *operands)):
            raise NotCallable("it can reach its own parts by another way")

    def _outputs(self, result: object, given: list[Tensor]) -> tuple[list[Traced], Structure, list[int]]:
        """Gives the new tensors that a layer returns, the structure of its result, and where each tensor comes from."""
        every: list[Tensor] = []
        try:
            structure = flatten(result, every)
        except TypeError as error:
            raise NotCallable(str(error)) from error
        places = {id(x): ~position for position, x in enumerate(given)}
        outputs = list({id(x): x for x in every if id(x) not in places}.values())
        places |= {id(x): position for position, x in enumerate(outputs)}
        if not all(isinstance(x, Traced) and not x.users_attributes() for x in outputs):
            raise NotCallable("it returns a tensor that is not its own")
        new: list[Any] = outputs
        is_plain = all(isinstance(x, _PLAIN) for x in constants(structure))
        if not (new and is_plain) or sum(x.requires_grad for x in new) > 1:
            raise NotCallable("it does not return new tensors, at most one of which has a gradient")
        return new, structure, [places[id(x)] for x in every]

    def _gradients(
        self, module: nn.Module, start: Memory, operands: list[Tensor], outputs: list[Traced]
    ) -> Gradients | None:
        recorder = self._recorder
        gradients = None
        of_inputs = {x.traced.memory for x in recorder.inputs}
        is_new = all(x.memory.serial > start.serial and x.memory not in of_inputs for x in outputs)
        is_whole = all(x.geometry.is_dense for x in outputs)
        if len({x.memory for x in outputs}) < len(outputs) or not (is_new and is_whole):
            raise NotCallable("it returns a view")
        for output in (x for x in outputs if x.requires_grad):
            held = {x.traced.memory: x.traced.memory.val for x in recorder.inputs}
            watch = Watch([(module, "the layer")])
            with observer.resumed():
                gradients = record_gradients(recorder, output, operands, watch.running())
            # A hook or a custom backward may read what differs between layers, or what changes before it really runs.
            if watch.has_run_anything():
                raise CallsDoNotSuit("a layer's backward runs Python")
            if any(memory.val is not val for memory, val in held.items()):
                raise CallsDoNotSuit("a layer's backward writes to a tensor")
        return gradients
