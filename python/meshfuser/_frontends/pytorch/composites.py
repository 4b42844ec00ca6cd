"""Catches the functions that the recorder never sees, or that torch decomposes wrongly for a tensor with no data."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from meshfuser._base import _torch
from meshfuser._frontends.pytorch import attention
from meshfuser._frontends.pytorch.recorder import Recorder
from meshfuser._frontends.pytorch.state import observer
from meshfuser._frontends.pytorch.structures import mapped, tensors_in
from meshfuser._frontends.pytorch.values import Traced, TracedDTensor, assign_data, current
from meshfuser._ops.checks import Require

_MATMULS = {"linear", "matmul", "linalg_matmul", "__matmul__", "__rmatmul__"}
_TORCHS_ATTENTION = F.scaled_dot_product_attention
_torch.allow_foreach(Traced)  # as for the gradients that they stand for
_torch.allow_foreach(TracedDTensor)


class Composites(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._gradients: dict[int, Traced] = {}  # by the id of the tensor whose `grad` each stands for

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "").partition(".")[0]
        kwargs = kwargs or {}
        if name == "one_hot":
            return self._one_hot(function, *mapped(self._recorder.traced, [args, kwargs]))
        if name == "scaled_dot_product_attention":
            return self._attention(*args, **kwargs)
        if name == "multi_head_attention_forward":  # no mode sees the calls within it
            with mock.patch.object(F, "scaled_dot_product_attention", self._attention):
                return function(*args, **kwargs)
        if name == "grouped_mm_fallback":  # transformers' own op, which no sharding would pass through
            return torch.ops.aten._grouped_mm(*args, **kwargs)
        if name in _MATMULS and self._recorder.symbols is not None:
            with _torch.matmuls_of_symbols():
                return function(*args, **kwargs)
        if name == "tensor_split":
            return _tensor_split(function, args, kwargs)
        attribute = getattr(function.__self__, "__name__", "") if name in ("__get__", "__set__") else ""  # type: ignore[attr-defined]
        if (name, attribute) == ("__set__", "data") and isinstance(args[1], Traced):
            return assign_data(*args)
        if name in ("numpy", "__array__") and not isinstance(args[0], Traced):
            with _torch.without_modes():
                array = function(*args, **kwargs)
            observer.note_values(args[0], array)
            return array
        if name == "tolist":
            observer.note_values(args[0])
        elif name in ("tensor", "as_tensor", "asarray", "new_tensor"):
            for x in tensors_in([x for x in [*args, *kwargs.values()] if isinstance(x, list | tuple)]):
                observer.note_values(x)  # it takes their numbers with no op
        elif attribute in ("grad", "_version"):
            observer.note_attribute(args[0], attribute)
            if (name, attribute) == ("__get__", "grad") and (gradient := self._gradient(args[0])) is not None:
                return gradient
        if name in ("linalg_matrix_rank", "svd") and kwargs.get("out") is not None:
            return _copied_out(function, args, **kwargs)
        return function(*args, **kwargs)

    def _gradient(self, x: Tensor) -> Traced | None:
        """Gives a stand-in for whichever gradient a tensor has at each call, since every backward makes a new one."""
        recorder = self._recorder
        is_forward = _torch.running_autograd_node() is recorder.outer_node
        if isinstance(x, Traced) or not is_forward or not observer.may_replace_gradient(x):
            return None
        if id(x) not in self._gradients:
            self._gradients[id(x)] = recorder.gradient_of(x)
        return self._gradients[id(x)]

    def _attention(self, *args: Any, **kwargs: Any) -> Tensor:
        if getattr(current, "recorder", None) is not self._recorder:  # a call in another thread
            return _TORCHS_ATTENTION(*args, **kwargs)
        if (result := attention.fused(self._recorder, *args, **kwargs)) is not None:
            return result
        flash = [SDPBackend.FLASH_ATTENTION] if torch.backends.cuda.flash_sdp_enabled() else []
        with sdpa_kernel([*flash, SDPBackend.MATH]):  # the others would need rules for the gradient of a bias
            return _TORCHS_ATTENTION(*args, **kwargs)

    def _one_hot(self, function: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Adds the range check that torch skips in a trace, where a class out of range would give a row of zeros."""
        recorder, b = self._recorder, self._recorder.b
        result = function(*args, **kwargs)
        classes, count = recorder.read(args[0] if args else kwargs["input"]), int(result.shape[-1])
        recorder.note_origin("one_hot")
        message = (
            f"{b.origin}: Class values must be non-negative and smaller than num_classes, {count}, but got {{value}}. "
            "Clamp them, or give more classes"
        )
        recorder.checks.append(
            b.apply(Require(message), classes, b.logical_and(b.ge(classes, 0), b.lt(classes, count)))
        )
        return result


def _copied_out(function: Callable[..., Any], args: Any, out: Any, **options: Any) -> Any:
    """Calls a function without `out`, and copies the results there. Torch would skip it, or transpose it in place."""
    results = function(*args, **options)
    for target, result in zip(tensors_in(out), tensors_in(results), strict=True):
        target.resize_as_(result).copy_(result)
    return out if isinstance(out, Tensor) else type(results)(out)


def _tensor_split(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls `tensor_split` with a list for a tensor of indices, which torch would read straight from memory."""
    options = dict(kwargs)
    if "tensor_indices_or_sections" in options:
        args = (*args, options.pop("tensor_indices_or_sections"))
    if len(args) > 1 and isinstance(where := args[1], Traced) and where.ndim == 1:
        return args[0].tensor_split([int(index) for index in where.unbind()], *args[2:], **options)
    return function(*args, **options)
