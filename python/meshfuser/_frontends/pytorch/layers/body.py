"""Takes what one run of a layer recorded out of the trace, as the bodies of a forward and a backward call."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh

from meshfuser._core import Val
from meshfuser._frontends.pytorch.aten import data_type
from meshfuser._frontends.pytorch.backward import as_leaves, gradient_edges
from meshfuser._frontends.pytorch.geometry import Geometry
from meshfuser._frontends.pytorch.recorder import Recorder
from meshfuser._frontends.pytorch.saving import is_free, never_saved, worth_saving
from meshfuser._frontends.pytorch.state import observer
from meshfuser._frontends.pytorch.values import Memory, Traced
from meshfuser._ir.call import Call
from meshfuser._ir.subgraphs import between, extract, in_order_of_use
from meshfuser._ops.placing import Place
from meshfuser._ops.random import Drawing
from meshfuser._ops.views import Set, viewed
from meshfuser._sharding.reshard import resolved


class NotCallable(Exception):
    """A layer has done something that a call could not repeat."""


@dataclass(frozen=True)
class Made:
    """Describes a tensor that a call gives."""

    geometry: Geometry
    device: torch.device
    mesh: DeviceMesh | None
    is_local: bool = False

    @staticmethod
    def like(x: Traced) -> "Made":
        return Made(x.geometry, x.device, x.mesh, x.is_local)

    def tensor(self, val: Val) -> Traced:
        return Traced.of(self.geometry, self.device, Memory(val, self.geometry), val, self.mesh, self.is_local)


@dataclass(frozen=True)
class Gradients:
    """Holds what autograd recorded for one run of a layer."""

    tangent: Val
    vals: dict[int, Val]  # by the position of the operand
    made: list[Made]
    checks: list[Val]
    operands_read: list[int]


def record_gradients(
    recorder: Recorder, output: Traced, operands: Sequence[Tensor], watching: AbstractContextManager[None]
) -> Gradients:
    """Records the backward from `output` to those `operands` that require one, and goes no further."""
    b = recorder.b
    wanted = {position: x for position, x in enumerate(operands) if x.requires_grad}
    with recorder.aside(), as_leaves([x for x in wanted.values() if not isinstance(x, Traced)]):
        tangent = b.tensor_like(data_type(output.dtype), output.geometry.shape)
        given = Made(output.geometry.dense(), output.device, output.mesh).tensor(tangent)
        edges = gradient_edges(list(wanted.values()))
        with torch.autograd.set_multithreading_enabled(False), torch.autocast(output.device.type, enabled=False):
            try:
                with watching:
                    found = torch.autograd.grad([output], edges, [given], retain_graph=True, allow_unused=True)
            except RuntimeError as error:  # it matters only if the whole trace's backward meets it too
                raise CallsDoNotSuit(str(error)) from error
        tensors = {position: recorder.traced(x) for position, x in zip(wanted, found, strict=True) if x is not None}
        read = [i for i, x in enumerate(operands) if recorder.traced(x).memory in recorder.memories_read]
        vals = {position: recorder.read(x) for position, x in tensors.items()}
        made = [Made(x.geometry.dense(), x.device, x.mesh) for x in tensors.values()]
        return Gradients(tangent, vals, made, recorder.checks, read)


class Body:
    """Holds the ops of one layer as a forward and a backward `Call`, and records those calls for each twin.

    The forward takes the layer's operands, and then the `shared` values: older ones that the layer also read.

    The forward gives the layer's outputs, then what the backward needs, then any checks. The backward takes what it
    needs of the forward's operands and results, and then the gradient of the one output that has one. A layer with no
    gradients may write to its operands, whose new values then come last.
    """

    def __init__(
        self,
        recorder: Recorder,
        title: str,
        first: int,
        operands: Sequence[Tensor],
        given: Sequence[Val],
        written: Sequence[int],
        outputs: Sequence[Traced],
        checks: Sequence[Val],
        gradients: Gradients | None,
    ) -> None:
        """`first` is the id of the first value that the layer made. `given` is what the operands held before it."""
        self._recorder, self._first, self.gradients = recorder, first, gradients
        self.made = list(map(Made.like, outputs))
        self.differentiable = [x.requires_grad for x in outputs]
        self.written = written  # by position
        results = list(map(recorder.read, outputs))
        changed = [recorder.read(operands[i]) for i in written]
        if len(set(given)) < len(given):
            raise NotCallable("two of its operands hold one value")
        saved = self._saved(gradients) if gradients else []
        ends = [*results, *saved, *checks, *changed]
        starts, exprs = between(ends, self._is_old)
        if any(expr.call.op.is_constraint for expr in exprs):
            raise NotCallable("it places a DTensor")
        streams = sum(isinstance(expr.call.op, Drawing) for expr in exprs)
        anchors = [val for val, x in zip(given, operands, strict=True) if not isinstance(x, Traced)]
        self.shared = [val for val in in_order_of_use(ends, set(starts), anchors) if val not in given]
        # Attention reads a causal mask's keys, which are among the shared values, and not the mask.
        masks = [i for i, val in enumerate(given) if val in recorder.causal_masks]
        self._unread = {i for i in masks if given[i] not in starts and i not in written}
        inputs = [*self._taken(given), *self.shared]
        kept = [val for val in saved if val not in starts]
        returned = [*self._with_own_memory(results, [*inputs, *kept, *changed]), *kept, *checks]
        writes = [(given[i], val) for i, val in zip(written, self._with_own_memory(changed, []), strict=True)]
        self.forward = Call(extract(inputs, returned, writes, anchors, recorder.symbols), title, streams)
        self._checks = slice(len(returned) - len(checks), len(returned))
        if gradients:
            self.needs = list(map([*inputs, *returned].index, saved))
            self.backward = self._backward(gradients, saved, operands, f"the backward of {title}")

    def _taken(self, vals: Iterable[Val]) -> list[Val]:
        return [val for position, val in enumerate(vals) if position not in self._unread]

    def _is_old(self, val: Val) -> bool:
        return val.id < self._first

    def _with_own_memory(self, vals: Sequence[Val], others: Sequence[Val]) -> list[Val]:
        """Copies each value that would be a view of another, since the caller takes every result for a new tensor."""
        taken, owned = set(map(viewed, others)), []
        for val in vals:
            is_shared = viewed(val) in taken or self._is_old(viewed(val))
            taken.add(viewed(val))
            self._recorder.b.applied.pop((Set().name, val.id), None)
            owned.append(self._recorder.b.apply(Set(copies=is_shared), val))
        return owned

    def _saved(self, gradients: Gradients) -> list[Val]:
        tangent, ends = gradients.tangent, [*gradients.vals.values(), *gradients.checks]
        unsaved = never_saved(self._recorder, ends, self._is_old, tangent.id)

        def is_forward_value(val: Val) -> bool:
            is_kept = val.id < tangent.id and not is_free(val) and val not in unsaved
            return self._is_old(val) or val is tangent or is_kept

        starts, exprs = between(ends, is_forward_value)
        if any(expr.call.op.is_constraint or isinstance(expr.call.op, Drawing) for expr in exprs):
            raise NotCallable("its backward places a DTensor or draws random values")
        read = set(starts) - {tangent}
        chosen = worth_saving(read, exprs, fixed=set(between(read, self._is_old)[0]), unstable=())
        return [val for val in in_order_of_use(ends, {*chosen, tangent}, [tangent]) if val in chosen]

    def _backward(self, gradients: Gradients, saved: list[Val], operands: Sequence[Tensor], title: str) -> Call:
        """Makes the backward call. It places each parameter's gradient, so a partial sum can be reduce-scattered."""
        recorder, inputs = self._recorder, [*saved, gradients.tangent]
        outputs = self._with_own_memory(list(gradients.vals.values()), inputs)
        for at, position in enumerate(gradients.vals):
            layout = recorder.layouts.get(recorder.read(operands[position]))
            if layout and not isinstance(operands[position], Traced):
                outputs[at] = recorder.b.apply(Place(layout=resolved(layout)), outputs[at])
        anchors = [gradients.tangent, *gradients.checks]
        return Call(extract(inputs, [*outputs, *gradients.checks], anchors=anchors, symbols=recorder.symbols), title)

    def __call__(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.gradients:
            return _Differentiated.apply(self, *operands)
        return self.record(operands)[0]

    def record(self, operands: Sequence[Tensor]) -> tuple[list[Traced], list[Val]]:
        """Gives the layer's outputs, and the operands and results of its call."""
        recorder = self._recorder
        recorder.note_origin(self.forward.title)
        inputs = [*self._taken(map(recorder.read, operands)), *self.shared]
        results = recorder.b.apply_many(self.forward, *inputs)
        recorder.checks += results[self._checks]
        for position, val in zip(self.written, results[self._checks.stop :], strict=True):
            recorder.write(operands[position], val, ())
        if self.forward.streams:
            recorder.draws[object()] = results
        return [made.tensor(val) for made, val in zip(self.made, results, strict=False)], [*inputs, *results]

    def record_backward(self, vals: Sequence[Val], operands: Sequence[Tensor], tangent: Tensor) -> dict[int, Traced]:
        recorder, gradients = self._recorder, self.gradients
        assert gradients is not None
        recorder.note_origin(self.forward.title)
        recorder.memories_read.update(recorder.traced(operands[i]).memory for i in gradients.operands_read)
        results = recorder.b.apply_many(self.backward, *(vals[i] for i in self.needs), recorder.read(tangent))
        recorder.checks += results[len(gradients.vals) :]
        return {i: made.tensor(val) for i, made, val in zip(gradients.vals, gradients.made, results, strict=False)}


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, body: Body, *operands: Tensor) -> tuple[Tensor, ...]:
        outputs, vals = body.record(operands)
        ctx.body, ctx.vals, ctx.operands = body, vals, operands
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x, has in zip(outputs, body.differentiable, strict=True) if not has))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise CallsDoNotSuit
        tangent = tangents[ctx.body.differentiable.index(True)]
        found = {}
        if tangent is not None:
            with observer.paused():
                found = ctx.body.record_backward(ctx.vals, ctx.operands, tangent)
        return None, *map(found.get, range(len(ctx.operands)))


class CallsDoNotSuit(BaseException):  # so that no handler in the traced code takes it
    """The function turns out to need the ops of its layers, so it must be traced again without calls."""
