"""Records autograd's backward of a trace, and chooses what the forward must save for it."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from meshfuser import _torch
from meshfuser._core import Val
from meshfuser._frontends.pytorch.aten import data_type
from meshfuser._frontends.pytorch.recorder import Recorder
from meshfuser._frontends.pytorch.recording import recording
from meshfuser._frontends.pytorch.results import Handover, Result
from meshfuser._frontends.pytorch.state.watch import Watch
from meshfuser._frontends.pytorch.subgraphs import between, extract, in_shared_order
from meshfuser._frontends.pytorch.values import Memory, Traced, Untraceable
from meshfuser._ops.factories import Factory
from meshfuser._ops.placing import Place, Relabel
from meshfuser._ops.views import View
from meshfuser._sharding.definition import Definition
from meshfuser._sharding.reshard import resolved

Present = tuple[bool, ...]  # which outputs have a gradient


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


class _Recorded(NamedTuple):
    tangents: list[Val]
    gradients: dict[int, Val]  # by the input's position
    writes: dict[int, Val]  # likewise, the new values of the inputs that a hook or a custom backward writes into
    checks: list[Val]

    @property
    def ends(self) -> list[Val]:
        return [*self.gradients.values(), *self.writes.values(), *self.checks]


class Backward:
    """Its program takes the `saved` values, the `written` inputs as they are by then, and the tangents."""

    def __init__(
        self,
        recorder: Recorder,
        outputs: Sequence[Tensor],
        differentiable: Present,
        stored: Collection[Val],
        watch: Watch,
    ) -> None:
        """The forward keeps the values in `stored` in Python state."""
        self._recorder, self._outputs, self._stored = recorder, outputs, stored
        self._first = recorder.b.fusion.val_count
        self._recorded: dict[Present, _Recorded] = {}
        self._after_forward = [x.traced.memory.val for x in recorder.inputs]
        self.error: RuntimeError | None = None  # as in eager mode, it matters only if backward is called
        self.saved: list[Val] = []
        self.written: dict[int, Val] = {}  # by position, with what the forward leaves in each
        if not any(differentiable):
            return
        inputs = [x.traced if x.captured is None else x.captured for x in recorder.inputs]
        self._leaves = {position: x for position, x in enumerate(inputs) if x.requires_grad}
        with recording(recorder):  # a parameter gets another node when it is cast, and this graph keeps the old one
            self._edges = list(map(get_gradient_edge, self._leaves.values()))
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
            self.saved = self._needed(recorded)

    def _left_in(self, position: int) -> Val:
        """Gives what an input holds after the forward, which may not have met it."""
        is_known = position < len(self._after_forward)
        return self._after_forward[position] if is_known else self._recorder.inputs[position].val

    def _needed(self, recorded: _Recorded) -> list[Val]:
        """Lists the values to save in the order of their uses, since ranks may have made them in another."""
        given = {*recorded.tangents, *self.written.values()}
        starts = set(between(recorded.ends, lambda val: val in given or self._is_worth_saving(val))[0])
        used = [val for expr in in_shared_order(recorded.ends, starts, recorded.tangents) for val in expr.inputs]
        return [val for val in dict.fromkeys([*used, *recorded.ends]) if val in starts and val not in given]

    def _is_worth_saving(self, val: Val) -> bool:
        """The forward's constants, and those of its views that move nothing, are made again.

        A table that it stores is saved, as the next trace will save it: a checkpoint compares the two.
        """
        assert val.definition is not None
        op = val.definition.call.op
        is_free = isinstance(op, Factory | Relabel) or (isinstance(op, View) and not isinstance(op, Place))
        return val.id < self._first and (val in self._stored or not is_free)

    def _record(self, present: Present, watching: AbstractContextManager[None]) -> _Recorded:
        if present in self._recorded:
            return self._recorded[present]
        recorder, b = self._recorder, self._recorder.b
        b.applied.clear()  # sharing an op with the forward would keep its result alive
        recorder.checks = []
        outputs = [x for x, is_present in zip(self._outputs, present, strict=True) if is_present]
        vals = [b.input(data_type(x.dtype), x.shape, f"grad{i}") for i, x in enumerate(outputs)]
        metas = [Result.like(x, False).meta for x in outputs]
        try:
            with (
                _as_leaves([x for x in self._leaves.values() if not isinstance(x, Traced)]),
                recording(recorder),
                torch.autograd.set_multithreading_enabled(False),
                torch.autocast(outputs[0].device.type, enabled=False),
            ):
                tangents = [
                    Traced.of(meta, x.device, Memory(val, meta), val, recorder.traced(x).mesh)
                    for x, val, meta in zip(outputs, vals, metas, strict=True)
                ]
                with watching:
                    found = torch.autograd.grad(outputs, self._edges, tangents, retain_graph=True, allow_unused=True)
                gradients = {i: recorder.read(x) for i, x in zip(self._leaves, found, strict=True) if x is not None}
        finally:
            writes = self._take_back_writes()
        self._recorded[present] = _Recorded(vals, gradients, writes, recorder.checks)
        return self._recorded[present]

    def _take_back_writes(self) -> dict[int, Val]:
        writes = {}
        for position, x in enumerate(self._recorder.inputs):
            if x.traced.memory.val is not self._left_in(position):
                writes[position], x.traced.memory.val = x.traced.memory.val, self._left_in(position)
        return writes

    def definition(self, present: Present) -> tuple[Definition, dict[int, Result]]:
        """Also gives its results: by an input's position its gradient, and by ~position its new value."""
        if self.error:
            raise self.error
        recorder, recorded = self._recorder, self._record(present, nullcontext())
        inputs = [*self.saved, *self.written.values(), *recorded.tangents]
        hand_over, outputs, results = Handover(recorder.b, inputs), [], {}
        for key, val in [*recorded.gradients.items(), *((~position, x) for position, x in recorded.writes.items())]:
            x = recorder.inputs[max(key, ~key)]
            results[key] = replace(Result.like(x.traced, is_dtensor=x.layout is not None), own_spec=x.own_spec)
            outputs.append(hand_over(val, results[key], layout=resolved(x.layout or recorder.replicated())))
        anchors = [*recorded.tangents, *recorded.checks] if recorder.meshes else None
        return extract(inputs, [*outputs, *recorded.checks], anchors=anchors), results
