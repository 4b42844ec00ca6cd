"""Makes a compiled call one node of autograd's graph."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from meshfuser._base import _torch
from meshfuser._comm.failures import FailingTogether
from meshfuser._compiler.explicit import ForwardThread, Rules

if TYPE_CHECKING:
    from meshfuser._frontends.pytorch.calls import CompiledCall


def _is_observed(x: Tensor | None) -> bool:
    """Tells whether the user waits for a tensor's gradient. Torch's own wrappers hook every output."""
    if x is None:
        return False
    hooks = (getattr(hook, "func", hook) for hook in _torch.gradient_hooks(x).values())
    return x.retains_grad or any(not str(getattr(hook, "__module__", "")).startswith("torch.") for hook in hooks)


def _refuse_observers(inner: dict[int, "weakref.ref[Tensor]"], tangents: Sequence[Tensor | None]) -> None:
    for position, result in inner.items():
        if _is_observed(result()) and any(x is not None for i, x in enumerate(tangents) if i != position):
            raise RuntimeError(
                f"result {position} of a compiled function has a hook or retains its gradient, but other results are "
                "computed from it inside the function, where that gradient cannot be seen. Compile the parts before "
                "and after it apart. In a sharded model, call retain_grad() from a forward hook"
            )


class _WithoutSecondDerivative(torch.autograd.Function):
    """Passes gradients on, and raises if they are differentiated. The anchors tie them to all that they depend on."""

    @staticmethod
    def forward(ctx: Any, gradients: Sequence[Tensor], *anchors: Tensor | None) -> tuple[Tensor, ...]:
        return tuple(gradients)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise RuntimeError(
            "a compiled function has no second derivative, which a gradient penalty or a Hessian needs. "
            "Compute that part of the loss with code that is neither compiled nor sharded"
        )


class Differentiated(torch.autograd.Function):
    """Runs a compiled call and its backward.

    The forward's last result is an empty anchor: a tensor that leads back to all inputs, and keeps none of them alive.
    """

    @staticmethod
    def forward(
        ctx: Any, call: "CompiledCall", arguments: tuple[list[Tensor], Rules | None, bool], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        results, others = call.forward(*arguments)
        ctx.call, ctx.thread = call, ForwardThread()
        anchor = torch.empty(0, device="cpu")
        ctx.save_for_backward(*call.trace.to_save(inputs, others), anchor)
        ctx.written = {position: inputs[position] for position in call.trace.backward.written}
        ctx.inner = {position: weakref.ref(results[position]) for position in call.trace.inner}
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(x for x, r in zip(results, call.trace.results, strict=True) if not r.requires_grad)
        )
        return *results, anchor

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        with FailingTogether(lambda: ctx.call.group), torch.no_grad():
            _refuse_observers(ctx.inner, tangents)
            *saved, anchor = ctx.saved_tensors
            _torch.release_saved_tensors(ctx)
            gradients = ctx.call.backward(saved, ctx.written, tangents[:-1], ctx.thread)
        if torch.is_grad_enabled():  # by `create_graph=True`
            guarded = _WithoutSecondDerivative.apply(list(gradients.values()), anchor, *tangents)
            gradients = dict(zip(gradients, guarded, strict=True))
        return None, None, *map(gradients.get, range(len(ctx.call.trace.inputs)))
