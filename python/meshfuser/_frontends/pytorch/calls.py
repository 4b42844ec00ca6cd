"""Runs a compiled trace: it unwraps DTensors, runs the program, wraps the results, and joins autograd."""

import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.distributed.tensor import DTensor, Replicate

from meshfuser._base import _torch
from meshfuser._base.symbols import Template
from meshfuser._comm.consistency import caller
from meshfuser._comm.world import world
from meshfuser._compiler import dtensors
from meshfuser._compiler.executable import Executable
from meshfuser._compiler.explicit import ForwardThread, Rules
from meshfuser._compiler.inputs import CallOptions
from meshfuser._compiler.pipeline import Lowered
from meshfuser._compiler.plans import Returned
from meshfuser._compiler.runnable import Runnable
from meshfuser._core import BoundProgram, Layout, Signer, Values
from meshfuser._frontends.pytorch import dtensor_methods
from meshfuser._frontends.pytorch.autograd import Differentiated
from meshfuser._frontends.pytorch.backward import Present
from meshfuser._frontends.pytorch.recorder import Input
from meshfuser._frontends.pytorch.recording import ONE_AT_A_TIME
from meshfuser._frontends.pytorch.results import Result, ViewOfResult
from meshfuser._frontends.pytorch.state.holders import Getter
from meshfuser._frontends.pytorch.stores import ParameterStore, serving
from meshfuser._frontends.pytorch.structures import at_sizes, rebuild
from meshfuser._frontends.pytorch.trace import Trace
from meshfuser._frontends.pytorch.values import OwnDTensor
from meshfuser._ir.definition import Definition
from meshfuser._lowering.fetching import Remotes
from meshfuser._ops.placing import has_local_work, is_replicated
from meshfuser._runtime import profile

# Gives the shards of tensors and all that a trace and its program assume of them, or None if one is no tensor.
_signer = Signer(Tensor, (DTensor, OwnDTensor), *_torch.DTENSOR_ATTRIBUTES)
unwrapped = _signer.unwrap


def _modes() -> list[Getter]:
    """Gives getters of what would send a call of this thread another way. A bound program needs all to be empty."""
    return [
        partial(vars(dtensor_methods.active).get, "methods"),
        partial(vars(profile.state).get, "depth", 0),
        _torch.explicit_context_getter(),
        _torch.is_any_autocast_enabled,
        _torch.is_profiling,
    ]


_SETTINGS: list[Getter] = [
    partial(getattr, caller, "thread"),
    torch.is_grad_enabled,
    torch.get_default_dtype,
    _torch.forward_ad_level,
    *_torch.FUSED_ATTENTION_SWITCHES,
]


def with_known_placements(x: Tensor, rules: Rules | None) -> Tensor:
    """Has DTensor replicate a tensor whose placement only it understands, such as the partial result of a norm."""
    if isinstance(x, DTensor):
        try:
            dtensors.layout_of("an argument", x)
        except dtensors.ForeignPlacement:
            if rules:
                raise
            return x.redistribute(placements=[Replicate()] * x.device_mesh.ndim)
    return x


def _wrappers(
    trace: Trace, runnable: Runnable, device: torch.device, results: Sequence[Result]
) -> list[Callable[[Tensor], Tensor]]:
    def wrapper(result: Result, val: Returned) -> Callable[[Tensor], Tensor]:
        if result.own_spec:
            return result.own_spec.wrap
        if result.is_dtensor:
            layout = val.layout if val.layout.mesh else Layout(next(iter(trace.meshes)))
            return _torch.dtensor_maker(
                trace.meshes[layout.mesh], dtensors.placements_of(val.shape, layout), result.geometry.meta()
            )
        return (lambda x: x) if result.device == device else (lambda x: x.to(result.device))

    return list(map(wrapper, results, runnable.returned()))


def _wrapped(
    wrappers: Sequence[Callable[[Tensor], Tensor]], views: dict[int, ViewOfResult], outputs: Sequence[Tensor]
) -> list[Tensor]:
    results = [wrap(x) for wrap, x in zip(wrappers, outputs, strict=False)]
    for position, view in views.items():
        results[position] = view.of(results[view.base])
    return results


def _bytes_spanned(x: Tensor) -> int:
    reach = sum((extent - 1) * stride for extent, stride in zip(x.shape, x.stride(), strict=True)) + 1
    return reach * x.itemsize if x.numel() else 0


def remotes_of(inputs: Sequence[Input | None], outputs: Sequence[Input | None] = ()) -> Remotes:
    """Lists a program's inputs that are fetched from the parameter store, and its outputs that are delivered to it.

    `inputs` has the trace's input behind each of the program's, and `outputs` the one whose gradient each output is.
    """
    return Remotes(
        tuple(x.entry.at(position) for position, x in enumerate(inputs) if x and x.entry and x.is_fetched),
        tuple(x.entry.at(position) for position, x in enumerate(outputs) if x and x.entry),
    )


def _with_placeholders(shards: Sequence[Tensor], inputs: Sequence[Input | None]) -> list[Tensor]:
    """Gives each input that will be fetched the shape that it then has, for the plan's sake."""
    found = list(shards)
    for position, x in enumerate(inputs):
        if x and x.is_fetched:
            shape = x.layout.local_shape(x.val.shape, world().rank) if x.layout else x.val.shape
            found[position] = found[position].new_empty(1).as_strided(shape, [0] * len(shape))
    return found


class CompiledTrace:
    """Holds a trace and its plans, which are shared by the calls of all sizes that the trace serves."""

    def __init__(
        self, trace: Trace, title: str, is_explicit: bool, is_model: bool, store: ParameterStore | None
    ) -> None:
        self.trace, self.store = trace, store
        real = [x.traced for x in trace.inputs if not x.is_literal]
        gpus = [x.device for x in real if x.device.type != "cpu"]  # inputs on the CPU are then moved
        devices = gpus + [x.device for x in real if x.ndim] + [x.device for x in trace.results]
        self.device = next(iter(devices), torch.device("cpu"))
        self._captured = [
            x.captured.to(self.device) if x.is_literal else x.captured for x in trace.inputs if x.captured is not None
        ]
        owners = enumerate(x.gradient_of for x in trace.inputs if x.captured is not None)
        self.gradient_owners = {position: x for position, x in owners if x is not None}
        _, self._captured_key = unwrapped(self.captured)
        arguments = len(trace.inputs) - len(self.captured) if is_model else None
        self.options = CallOptions(
            device=self.device,
            is_explicit=is_explicit,
            model_arguments=arguments,
            remotes=remotes_of(trace.inputs),
            shards_sequences=trace.shards_sequences,
        )
        self.forward = Executable(trace.definition, title)
        self.sized = Template(([x.layout for x in trace.inputs], trace.results, trace.views))
        self.is_in_doubt = False  # it serves only the call that it was made for
        self._backwards: dict[Present, tuple[Executable, Template[dict[int, Result]]]] = {}

    @property
    def captured(self) -> list[Any]:
        """Lists the inputs that are no arguments, with the gradients that tensors have now."""
        if not (owners := self.gradient_owners):
            return self._captured
        return [owners[position].grad if position in owners else x for position, x in enumerate(self._captured)]

    def shards_if_valid(self, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        """Gives the shards of the captured tensors, unless something that the trace read has changed."""
        if self.is_in_doubt or not self.trace.is_current(tensors):
            return None
        if not self._captured:
            return []
        shards, key = unwrapped(self.captured)
        return shards if key == self._captured_key else None

    def release_resized(self) -> None:
        """Drops autograd's node of each parameter that has been resized, which would reject its gradients."""
        for x in self.trace.inputs:
            real = x.captured
            if real is not None and x.layout is None and real.is_leaf and real.shape != x.traced.shape:
                _torch.forget_accumulator(real)

    @cached_property
    def has_local_work(self) -> bool:
        return has_local_work(self.trace.definition.fusion)

    def backward(self, present: Present) -> tuple[Executable, Template[dict[int, Result]]]:
        """Gives the backward for the results that have a gradient, and its own results."""
        if present not in self._backwards:
            definition, results = self.trace.backward.definition(present)
            executable = Executable(definition, f"the backward of {self.forward.title}")
            self._backwards[present] = executable, Template(results)
        return self._backwards[present]


def _arrivals(layouts: Sequence[Layout | None]) -> tuple[tuple[int, Layout], ...]:
    return tuple((position, layout) for position, layout in enumerate(layouts) if layout is not None and layout.mesh)


class CompiledCall:
    """Runs a trace at one set of argument sizes."""

    def __init__(self, compiled: CompiledTrace, sizes: Sequence[int], values: Values) -> None:
        self.compiled, self.trace = compiled, compiled.trace
        trace, self._device = self.trace, compiled.device
        self._layouts, self._results, self._views = compiled.sized.at(values)
        self._structure = at_sizes(trace.structure, values)
        self._writes = [replace(write, value=at_sizes(write.value, values)) for write in trace.writes]
        self.sizes = tuple(sizes) if trace.symbols else ()  # the inputs of the trace's symbols
        self._options = replace(compiled.options, arrivals=_arrivals(self._layouts), symbol_values=self.sizes)
        self._backwards: dict[Hashable, tuple[Runnable, dict[int, Callable[[Tensor], Tensor]]]] = {}
        self._written = trace.copied_back + trace.overwritten
        self._is_differentiable = any(result.requires_grad for result in trace.results)
        has_effects = self._written or self._is_differentiable or trace.writes or trace.attributes
        gives_only_results = bool(trace.returned) and max(trace.returned) < len(trace.results)
        takes_more = compiled.options.remotes.fetched or compiled.gradient_owners  # than a bound program would hold
        self._can_be_bound = gives_only_results and not has_effects and not takes_more
        self._runnable: Runnable | None = None
        self._bound: Callable[..., Any] | None = None
        self.group: Sequence[int] | None = None  # its ranks, once it is compiled

    def plan(self, shards: list[Tensor]) -> Lowered:
        return self.compiled.forward.plan(_with_placeholders(shards, self.trace.inputs), self._options)

    def definition(self) -> Definition:
        """Gives the trace's definition at these sizes."""
        return self.compiled.forward.definition_for(self._options)

    def compile(self, shards: list[Tensor]) -> None:
        runnable = self.compiled.forward.compile(_with_placeholders(shards, self.trace.inputs), self._options)
        self._wrappers = _wrappers(self.trace, runnable, self._device, self._results)
        self._spans = list(map(_bytes_spanned, shards)) if self._written else []
        self._runnable, self.group = runnable, runnable.group

    def __call__(
        self, tensors: Sequence[Tensor], shards: list[Tensor], rules: Rules | None, may_start_again: bool = False
    ) -> Any:
        """Runs the call. With `may_start_again`, it may raise PlannedApart, and the caller must then trace again."""
        if self._runnable is None:
            self.compile(shards)
        trace, inputs = self.trace, [*tensors, *self.compiled.captured]
        if _torch.forward_ad_level() >= 0 and any(unpack_dual(x).tangent is not None for x in inputs):
            raise RuntimeError("a compiled function has no forward-mode derivative. Call the function itself")
        if self._written:
            self._refuse_overlap(shards)
            overwritten = [x[i] for i in trace.overwritten for x in (inputs, shards)]
        if self._is_differentiable:
            *results, _ = Differentiated.apply(self, (shards, rules, may_start_again), *inputs)
        else:
            results, _ = self.forward(shards, rules, may_start_again)
        if self._written:
            torch.autograd.graph.increment_version(overwritten)
            for position, result in zip(trace.copied_back, results, strict=False):
                inputs[position].copy_(result)
        values = [*results, *inputs]
        returned = map(values.__getitem__, trace.returned)
        result = rebuild(self._structure, returned)
        if trace.writes:
            with ONE_AT_A_TIME:  # or a trace in another thread would take these writes for its own
                for write in self._writes:
                    write.apply(returned)
        return result

    def repeated(self, tensors: Sequence[Tensor], shards: list[Tensor], rules: Rules | None) -> Callable[[bool], Any]:
        """Gives a function that makes this call on these very tensors.

        If it is told that state may have changed, it checks the guards, and gives None if the trace is outdated.
        """
        trace = self.trace
        is_first = True
        is_plain = not (self._is_differentiable or trace.writes or trace.copied_back)
        is_plain = is_plain and all(place < len(trace.results) for place in trace.returned)

        def call(may_have_changed: bool) -> Any:
            nonlocal is_first
            if (may_have_changed or not is_plain) and not is_first and self.compiled.shards_if_valid(tensors) is None:
                return None
            if is_first or not is_plain:
                is_first = False
                return self(tensors, list(shards), rules)
            results, _ = self.forward(list(shards), rules, may_start_again=False)
            return rebuild(self._structure, map(results.__getitem__, trace.returned))

        return call

    def bound(self, args: tuple[Any, ...]) -> Callable[..., Any] | None:
        """Gives a native function that checks the guards and runs calls like this one, or None if there can be none.

        Only a call that does nothing but make new tensors can be bound.
        """
        if not self._can_be_bound or caller.thread is not threading.main_thread():
            return None
        if self._bound is None and _torch.forward_ad_level() < 0 and not any(get() for get in _modes()):
            assert self._runnable is not None
            captured = tuple(self.compiled.captured)
            program = BoundProgram(_signer, args, captured, *self._runnable.native_parts(), self._finisher())
            conditions = self.trace.guards.conditions(*_SETTINGS, *_modes(), self._runnable.is_forked())
            self._bound = partial(program.call, conditions, captured)
        return self._bound

    def _finisher(self) -> Callable[..., Any]:
        """Gives a function from the program's outputs to the result. Native code holds it, so it holds no call."""
        assert self._runnable is not None
        structure, places, wrappers, views = self._structure, self.trace.returned, self._wrappers, self._views
        if structure is None and len(self._runnable.returned()) == 1:
            return wrappers[0]
        return lambda *outputs: rebuild(structure, map(_wrapped(wrappers, views, outputs).__getitem__, places))

    def _refuse_overlap(self, shards: list[Tensor]) -> None:
        """Raises if an input that is written shares memory with another input.

        It sweeps the tensors in the order of their addresses. A written one must start after the end of all earlier
        ones, and any other after the end of the earlier written ones.
        """
        starts = list(map(Tensor.data_ptr, shards))
        written = set(self._written)
        furthest = furthest_written = 0, -1  # an end, and whose it is
        for position in sorted(filter(self._spans.__getitem__, range(len(shards))), key=starts.__getitem__):
            end, earlier = furthest if position in written else furthest_written
            if starts[position] < end:
                a, b = (position, earlier) if position in written else (earlier, position)
                raise RuntimeError(
                    f"the function writes to {self.trace.inputs[a].val}, which shares memory with "
                    f"{self.trace.inputs[b].val}. Clone one of them"
                )
            mine = starts[position] + self._spans[position], position
            furthest = max(furthest, mine)
            if position in written:
                furthest_written = mine

    def forward(
        self, shards: list[Tensor], rules: Rules | None, may_start_again: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Runs the program. It gives the results and the other outputs, which start with the saved values."""
        assert self._runnable is not None
        with serving(store) if (store := self.compiled.store) else nullcontext():
            outputs = self._runnable.run(shards, rules, may_start_again=may_start_again)
        for position in self.trace.made if self._is_differentiable else ():
            outputs[position] = outputs[position].detach()  # autograd refuses writes to a view, even of our own buffer
        return _wrapped(self._wrappers, self._views, outputs), outputs[len(self._wrappers) :]

    def _compile_backward(
        self, present: Present, shards: list[Tensor], layouts: list[Layout | None], is_explicit: bool
    ) -> tuple[Runnable, dict[int, Callable[[Tensor], Tensor]]]:
        """Compiles a backward. `layouts` are those of the inputs that come after the saved values."""
        assert self._runnable is not None
        trace, sizes = self.trace, self.sizes
        executable, template = self.compiled.backward(present)
        results = template.data
        if trace.symbols:  # recording this backward may have added conditions
            if (values := trace.symbols.evaluate(sizes)) is None or not trace.holds_at(sizes):
                raise RuntimeError(
                    "the backward of a compiled function branches on sizes when some results have no gradient. "
                    "Use every differentiable result in the loss, or detach those that are not needed"
                )
            results = template.at(values)
        kept: list[Any] = [x.layout for x in self._runnable.returned()[len(trace.results) :]]
        if self.compiled.has_local_work:  # those that pass for replicated may be each rank's own
            kept = [None if is_replicated(layout) else layout for layout in kept]
        arrivals = _arrivals([*trace.to_save(self._layouts, kept), *layouts])
        saved = trace.to_save(trace.inputs, [None] * len(kept))
        remotes = remotes_of(saved, [trace.inputs[key] if key >= 0 else None for key in results])
        options = replace(
            self._options, arrivals=arrivals, is_explicit=is_explicit, model_arguments=None, remotes=remotes
        )
        runnable = executable.compile(_with_placeholders(shards, saved), options)
        wrappers = _wrappers(trace, runnable, self._device, list(results.values()))
        return runnable, dict(zip(results, wrappers, strict=True))

    def backward(
        self, saved: list[Tensor], written: dict[int, Tensor], tangents: Sequence[Tensor | None], thread: ForwardThread
    ) -> dict[int, Tensor]:
        """Gives the inputs' gradients by position. It empties `saved`, so that each is freed at its last use."""
        if (store := self.compiled.store) is None:
            return self._backward(saved, written, tangents, thread, {})
        with store.in_backward() as left, serving(store):
            return self._backward(saved, written, tangents, thread, left)

    def _backward(
        self,
        saved: list[Tensor],
        written: dict[int, Tensor],
        tangents: Sequence[Tensor | None],
        thread: ForwardThread,
        left: dict[int, Tensor],
    ) -> dict[int, Tensor]:
        """Does the work of `backward`. The store puts the gradients that it does not take into `left`."""
        assert self._runnable is not None
        trace, rules = self.trace, thread.rules(self._device)
        if name := trace.backward_guards.first_broken():
            raise RuntimeError(
                f"the backward of a compiled function reads `{name}`, which has changed since its forward. "
                "Change it before the forward or after the backward"
            )
        present = tuple(x is not None and r.requires_grad for x, r in zip(tangents, trace.results, strict=True))
        given = list(itertools.compress(tangents, present))
        shards, key = unwrapped([*saved, *written.values(), *given])
        key = key, present, rules is None
        if not given:
            return {}
        if key not in self._backwards:
            known = [x if x is None else with_known_placements(x, rules) for x in tangents]
            if any(x is not y for x, y in zip(known, tangents, strict=True)):
                return self._backward(saved, written, known, thread, left)
            layouts = [dtensors.layout_of("a gradient", x) if dtensors.is_dtensor(x) else None for x in given]
            layouts[:0] = [self._layouts[position] for position in written]
            self._backwards[key] = self._compile_backward(present, shards, layouts, rules is not None)
        runnable, by_position = self._backwards[key]
        saved.clear()
        outputs = dict(zip(by_position, runnable.run(shards, rules), strict=False))
        for position in list(outputs) if self.compiled.store else ():
            if position >= 0 and (entry := trace.inputs[position].entry):
                del outputs[position]
                if entry.number in left:
                    outputs[position] = left.pop(entry.number)
        found = {position: by_position[position](x) for position, x in outputs.items()}
        for position, x in written.items():
            if ~position in found:
                x.copy_(found.pop(~position))
        return found | {twin: found[first] for twin, first in trace.backward.twins(present).items()}
