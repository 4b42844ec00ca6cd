"""Records autograd's backward of a trace, and chooses what the forward must save for it."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from meshfuser._base import _torch
from meshfuser._base.collector import without_garbage_collection
from meshfuser._core import Val
from meshfuser._frontends.pytorch.aten import data_type
from meshfuser._frontends.pytorch.geometry import Geometry
from meshfuser._frontends.pytorch.recorder import Recorder
from meshfuser._frontends.pytorch.recording import recording
from meshfuser._frontends.pytorch.results import Handover, Result
from meshfuser._frontends.pytorch.saving import is_free, never_saved, worth_saving
from meshfuser._frontends.pytorch.state.watch import Watch
from meshfuser._frontends.pytorch.symints import ours
from meshfuser._frontends.pytorch.values import Memory, Traced, Untraceable
from meshfuser._ir.definition import Definition
from meshfuser._ir.subgraphs import between, extract, in_order_of_use
from meshfuser._sharding.reshard import resolved

Present = tuple[bool, ...]  # which outputs have a gradient


@contextmanager
def as_leaves(captured: Sequence[Tensor]) -> Iterator[None]:
    """Hides the hooks of captured tensors, and the ops that made them, since those belong to the real backward."""
    with ExitStack() as stack:
        for x in captured:
            hooks = _torch.gradient_hooks(x)
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
            if x.grad_fn:
                stack.callback(x.grad_fn.register_prehook(lambda gradients: (None,) * len(gradients)).remove)
        yield


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        return tensors[0].new_empty(())


def gradient_edges(tensors: Sequence[Tensor]) -> list[GradientEdge]:
    """Gives the places in autograd's graph where their gradients arrive, with one op for them all."""
    if not tensors:
        return []
    with torch.enable_grad():
        joined = _Joined.apply(*tensors)
        owner = joined.view_as(joined).grad_fn  # a node that is written in Python does not keep the others alive
    return [GradientEdge(node, port, owner) for node, port in joined.grad_fn.next_functions]


class _Recorded(NamedTuple):
    tangents: list[Val]
    gradients: dict[int, Val]  # by the input's position
    twins: dict[int, int]  # for an input whose gradient is the very tensor of an earlier input's, that one's position
    writes: dict[int, Val]  # likewise, the new values of the inputs that a hook or a custom backward writes into
    checks: list[Val]

    @property
    def ends(self) -> list[Val]:
        return [*self.gradients.values(), *self.writes.values(), *self.checks]


class Backward:
    """Records the backward of a trace.

    Its program takes the `saved` values, the `written` inputs as they are by then, and the tangents.
    """

    def __init__(
        self,
        recorder: Recorder,
        outputs: Sequence[Tensor],
        differentiable: Present,
        stored: Collection[Val],
        watch: Watch,
    ) -> None:
        """`stored` has the values that the forward keeps in Python state."""
        self._recorder, self._outputs, self._stored = recorder, outputs, stored
        self._first = recorder.b.fusion.val_count
        self._recorded: dict[Present, _Recorded] = {}
        self._after_forward = [x.traced.memory.val for x in recorder.inputs]
        self.error: RuntimeError | None = None  # as in eager mode, it matters only if backward is called
        self.saved: list[Val] = []
        # The saved inputs that eager mode would not save, and that the caller may therefore overwrite.
        self.copied: set[Val] = set()
        self.written: dict[int, Val] = {}  # by position, with what the forward leaves in each
        if not any(differentiable):
            return
        inputs = [x.traced if x.captured is None else x.captured for x in recorder.inputs]
        self._leaves = {position: x for position, x in enumerate(inputs) if x.requires_grad}
        with recording(recorder):  # a parameter gets another node when it is cast, and this graph keeps the old one
            self._edges = gradient_edges(list(self._leaves.values()))
        try:
            recorded = self._record(differentiable, watch.running())
            names = watch.written_since()
            names += [x.name for x in map(self._left_in, recorded.writes) if self._after_forward.count(x) > 1]
            if names:
                raise Untraceable(
                    f"the backward of a compiled function writes to `{names[0]}`, which later calls would not do. "
                    "Write into a tensor that is made beforehand, with .copy_()"
                )
        except RuntimeError as error:
            self.error = error
        else:
            self.written = {position: self._left_in(position) for position in recorded.writes}
            self._choose_saved(recorded)

    def _left_in(self, position: int) -> Val:
        """Gives what an input holds after the forward, which may not have met it."""
        is_known = position < len(self._after_forward)
        return self._after_forward[position] if is_known else self._recorder.inputs[position].val

    def _choose_saved(self, recorded: _Recorded) -> None:
        """Sets `saved` and `copied`.

        A value that the forward stores in Python state counts as an input, which it will be in the next trace. A
        checkpoint compares what the two traces save.
        """
        given = {*recorded.tangents, *self.written.values()}
        unsaved = never_saved(self._recorder, recorded.ends, lambda _: False, self._first)

        def is_forward_value(val: Val) -> bool:
            return val.id < self._first and (val in self._stored or not (is_free(val) or val in unsaved))

        starts, exprs = between(recorded.ends, lambda val: val in given or is_forward_value(val))
        read = set(starts) - given
        chosen = worth_saving(read, exprs, fixed=self._stored, unstable=given)
        # The graph cannot tell an input from its clone, but the memory that autograd read can.
        unread = {x.val for x in self._recorder.inputs if x.traced.memory not in self._recorder.memories_read}
        # A copy of every weight would undo what checkpoints and data parallelism save.
        is_frugal = bool(self._recorder.checkpoints)
        unread -= {x.val for x in self._recorder.inputs if x.is_fetched or (is_frugal and x.captured is not None)}
        self.copied = (chosen & unread) | (chosen - read).intersection(self._stored)
        self.saved = [val for val in in_order_of_use(recorded.ends, chosen | given, recorded.tangents) if val in chosen]

    def _record(self, present: Present, watching: AbstractContextManager[None]) -> _Recorded:
        if present in self._recorded:
            return self._recorded[present]
        recorder, b = self._recorder, self._recorder.b
        b.applied.clear()  # sharing an op with the forward would keep its result alive
        recorder.checks, recorder.memories_read = [], set()
        outputs = [x for x, is_present in zip(self._outputs, present, strict=True) if is_present]
        vals = [b.input(data_type(x.dtype), ours(x.shape), f"grad{i}") for i, x in enumerate(outputs)]
        geometries = [Geometry.of(x).dense() for x in outputs]
        try:
            with (
                as_leaves([x for x in self._leaves.values() if not isinstance(x, Traced)]),
                recording(recorder),
                torch.autograd.set_multithreading_enabled(False),
                torch.autocast(outputs[0].device.type, enabled=False),
            ):
                tangents = [
                    Traced.of(geometry, x.device, Memory(val, geometry), val, recorder.traced(x).mesh)
                    for x, val, geometry in zip(outputs, vals, geometries, strict=True)
                ]
                with watching:
                    found = torch.autograd.grad(outputs, self._edges, tangents, retain_graph=True, allow_unused=True)
                tensors = {i: x for i, x in zip(self._leaves, found, strict=True) if x is not None}
                twins = self._twins(tensors)
                gradients = {i: recorder.read(x) for i, x in tensors.items() if i not in twins}
        finally:
            writes = self._take_back_writes()
        self._recorded[present] = _Recorded(vals, gradients, twins, writes, recorder.checks)
        return self._recorded[present]

    def _twins(self, gradients: dict[int, Tensor]) -> dict[int, int]:
        """Maps the position of each input whose gradient is the very tensor of an earlier input's to that position.

        Eager gives both terms of a sum one gradient, and autograd copies that only where it must.
        """
        first: dict[Hashable, int] = {}
        twins = {}
        for position, gradient in gradients.items():
            x = self._recorder.inputs[position]
            key = id(gradient), x.layout, x.traced.geometry.strides, x.traced.device
            if x.own_spec is None and x.entry is None and first.setdefault(key, position) != position:
                twins[position] = first[key]
        return twins

    def twins(self, present: Present) -> dict[int, int]:
        """For each input that gets another's gradient, gives that one's position. Call `definition` first."""
        return self._recorded[present].twins

    def _take_back_writes(self) -> dict[int, Val]:
        writes = {}
        for position, x in enumerate(self._recorder.inputs):
            if x.traced.memory.val is not self._left_in(position):
                writes[position], x.traced.memory.val = x.traced.memory.val, self._left_in(position)
        return writes

    @without_garbage_collection()
    def definition(self, present: Present) -> tuple[Definition, dict[int, Result]]:
        """Gives the backward's definition for the outputs that have a gradient, and describes its results.

        The key of an input's gradient is the input's position, and the key of its new value is ~position.
        """
        if self.error:
            raise self.error
        recorder, recorded = self._recorder, self._record(present, nullcontext())
        inputs = [*self.saved, *self.written.values(), *recorded.tangents]
        hand_over = Handover(recorder.b, inputs)
        outputs, results = [], {}
        for key, val in [*recorded.gradients.items(), *((~position, x) for position, x in recorded.writes.items())]:
            x = recorder.inputs[key if key >= 0 else ~key]
            results[key] = replace(Result.like(x.traced, is_dtensor=x.layout is not None), own_spec=x.own_spec)
            outputs.append(hand_over(val, results[key], layout=resolved(x.layout or recorder.replicated())))
        anchors = [*recorded.tangents, *recorded.checks]  # this order also recomputes each value only when it is due
        return extract(inputs, [*outputs, *recorded.checks], anchors=anchors, symbols=recorder.symbols), results
