"""Records autograd's backward of a trace, and chooses what the forward must save for it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from meshfuser import _torch
from meshfuser._core import Val
from meshfuser._frontends.pytorch.aten import data_type
from meshfuser._frontends.pytorch.recorder import Recorder
from meshfuser._frontends.pytorch.recording import recording
from meshfuser._frontends.pytorch.results import Handover, Result
from meshfuser._frontends.pytorch.subgraphs import between, extract
from meshfuser._frontends.pytorch.values import Memory, Traced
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


class Backward:
    def __init__(self, recorder: Recorder, outputs: Sequence[Tensor], differentiable: Present) -> None:
        self._recorder, self._outputs = recorder, outputs
        self._first = recorder.b.fusion.val_count
        self._recorded: dict[Present, tuple[list[Val], dict[int, Val], list[Val]]] = {}
        self._error: RuntimeError | None = None
        self.saved: list[Val] = []
        if not any(differentiable):
            return
        try:
            tangents, gradients, checks = self._record(differentiable)
        except RuntimeError as error:  # as in eager mode, that matters only if backward is called
            self._error = error
        else:
            needed, _ = between([*gradients.values(), *checks], self._is_worth_saving)
            self.saved = [val for val in needed if val not in tangents]

    def _is_worth_saving(self, val: Val) -> bool:
        """The forward's constants, and those of its views that move nothing, are made again."""
        assert val.definition is not None
        op = val.definition.call.op
        is_free = isinstance(op, Factory | Relabel) or (isinstance(op, View) and not isinstance(op, Place))
        return val.id < self._first and not is_free

    def _record(self, present: Present) -> tuple[list[Val], dict[int, Val], list[Val]]:
        """The tangents, the inputs' gradients by position, and the checks."""
        if present in self._recorded:
            return self._recorded[present]
        recorder, b = self._recorder, self._recorder.b
        b.applied.clear()  # sharing an op with the forward would keep its result alive
        recorder.checks = []
        inputs = [x.traced if x.captured is None else x.captured for x in recorder.inputs]
        leaves = {position: x for position, x in enumerate(inputs) if x.requires_grad}
        outputs = [x for x, is_present in zip(self._outputs, present, strict=True) if is_present]
        vals = [b.input(data_type(x.dtype), x.shape, f"grad{i}") for i, x in enumerate(outputs)]
        metas = [Result.like(x, False).meta for x in outputs]
        tangents = [
            Traced.of(meta, x.device, Memory(val, meta), val, recorder.traced(x).mesh)
            for x, val, meta in zip(outputs, vals, metas, strict=True)
        ]
        with (
            _as_leaves([x for x in leaves.values() if not isinstance(x, Traced)]),
            recording(recorder),
            torch.autograd.set_multithreading_enabled(False),
            torch.autocast(outputs[0].device.type, enabled=False),
        ):
            found = torch.autograd.grad(outputs, list(leaves.values()), tangents, retain_graph=True, allow_unused=True)
            gradients = {i: recorder.read(x) for i, x in zip(leaves, found, strict=True) if x is not None}
        self._recorded[present] = vals, gradients, recorder.checks
        return self._recorded[present]

    def definition(self, present: Present) -> tuple[Definition, dict[int, Result]]:
        """It takes the saved values and then the tangents, and gives the gradients of the inputs at these positions."""
        if self._error:
            raise self._error
        recorder, (tangents, gradients, checks) = self._recorder, self._record(present)
        hand_over, outputs, results = Handover(recorder.b, [*self.saved, *tangents]), [], {}
        for position, val in gradients.items():
            x = recorder.inputs[position]
            results[position] = replace(Result.like(x.traced, is_dtensor=x.layout is not None), own_spec=x.own_spec)
            outputs.append(hand_over(val, results[position], layout=resolved(x.layout or recorder.replicated())))
        return extract([*self.saved, *tangents], [*outputs, *checks]), results
