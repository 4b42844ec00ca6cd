"""Lists the ops that are decomposed into simpler ATen ops, which then shard and fuse."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshfuser._base import _torch
from meshfuser._base.dtypes import DATA_TYPE, converted
from meshfuser._frontends.pytorch.aten.batching import solves_for_vectors
from meshfuser._frontends.pytorch.aten.lists import LIST_DECOMPOSITIONS
from meshfuser._frontends.pytorch.aten.losses import LOSS_DECOMPOSITIONS
from meshfuser._frontends.pytorch.structures import mapped

aten = torch.ops.aten

_NAMES = """
    _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data logsumexp
    native_layer_norm native_layer_norm_backward native_group_norm_backward
    _fused_rms_norm _fused_rms_norm_backward native_batch_norm native_batch_norm_backward _native_batch_norm_legit
    _native_batch_norm_legit_no_training cudnn_batch_norm cudnn_batch_norm_backward
    tanh_backward sigmoid_backward threshold_backward elu elu_backward
    leaky_relu leaky_relu_backward softplus softplus_backward hardtanh hardtanh_backward hardswish hardswish_backward
    hardsigmoid hardsigmoid_backward mish mish_backward glu glu_backward log_sigmoid_forward log_sigmoid_backward
    native_dropout_backward nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward
    mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward huber_loss huber_loss_backward
    binary_cross_entropy_backward binary_cross_entropy_with_logits
    linalg_vector_norm aminmax nansum count_nonzero
    addcmul addcdiv nan_to_num logical_xor xlogy logaddexp sgn
    stack roll tril triu slice_backward select_backward
"""

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    op: _torch.decomposition_table[op]
    for packet in (getattr(aten, name) for name in _NAMES.split())
    for op in (getattr(packet, overload) for overload in packet.overloads())
    if op in _torch.decomposition_table and not _torch.schema(op).is_mutable
}
# These two views only set a flag, which no kernel would see.
DECOMPOSITIONS |= {aten._conj.default: aten._conj_physical.default, aten._neg_view.default: aten.neg.default}
DECOMPOSITIONS |= LIST_DECOMPOSITIONS | LOSS_DECOMPOSITIONS


def _group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: Any) -> list[Tensor]:
    """Normalizes before the weight and bias are applied.

    Torch's decomposition folds the mean into the bias, where it no longer cancels a constant group exactly.
    """
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    out, *statistics = _torch.decomposition_table[aten.native_group_norm.default](wide, None, None, *settings)
    by_channel = x.shape[1], *[1] * (x.ndim - 2)
    if weight is not None:
        out = out * weight.view(by_channel)
    if bias is not None:
        out = out + bias.view(by_channel)
    return [result.to(x.dtype) for result in (out, *statistics)]


DECOMPOSITIONS[aten.native_group_norm.default] = _group_norm


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """Multiplies by the sum's reciprocal. Torch divides each element, which takes longer than its exponential."""
    wide = x.contiguous().to(torch.promote_types(x.dtype, torch.float32))
    powers = (wide - wide.amax(dim, keepdim=True)).exp() if x.numel() else wide
    result = powers * powers.sum(dim, keepdim=True).reciprocal()
    return result if half_to_float else result.to(x.dtype)


def _convolution_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, bias_sizes: list[int] | None, *settings: Any
) -> Any:
    """Computes each gradient by itself, since those of the weight and the bias are sums over a sharded batch."""
    *geometry, (for_x, for_weight, for_bias) = settings
    if not for_bias and not (for_x and for_weight):
        return NotImplemented
    backward = partial(aten.convolution_backward.default, gradient, x, weight, None, *geometry)
    return (
        backward([True, False, False])[0] if for_x else None,
        backward([False, True, False])[1] if for_weight else None,
        gradient.sum([0, *range(2, gradient.ndim)]) if for_bias else None,
    )


def _solve(matrices: Tensor, sides: Tensor, **options: Any) -> Any:
    """Gives right-hand matrices the rank of the others. With one axis fewer, a shard could look like vectors."""
    if sides.ndim != matrices.ndim - 1 or solves_for_vectors(matrices, sides):
        return NotImplemented
    return aten._linalg_solve_ex.default(matrices, sides.unsqueeze(0), **options)


def _rrelu(
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Turns `rrelu` into `leaky_relu` outside training, where it draws nothing although torch tags it as random."""
    return NotImplemented if training else aten.leaky_relu.default(x, (lower + upper) / 2)


DECOMPOSITIONS |= {
    aten._softmax.default: _softmax,
    aten.convolution_backward.default: _convolution_backward,
    aten._linalg_solve_ex.default: _solve,
    aten.rrelu_with_noise.default: _rrelu,
}

_COPIED_VIEWS = """
    alias detach view expand permute t transpose squeeze unsqueeze narrow slice select split split_with_sizes unbind
    diagonal unfold view_as_real view_as_complex
"""


def _copy_of_view(view: _torch.OpOverload, *args: Any, **kwargs: Any) -> Any:
    return mapped(lambda x: x.clone(memory_format=torch.contiguous_format), view(*args, **kwargs))


for _name in _COPIED_VIEWS.split():
    _views, _copies = getattr(aten, _name), getattr(aten, f"{_name}_copy")
    for _overload in _copies.overloads():
        if _overload in _views.overloads():
            DECOMPOSITIONS[getattr(_copies, _overload)] = partial(_copy_of_view, getattr(_views, _overload))
# Unlike a view, a copy can take any shape whatever the strides.
DECOMPOSITIONS[aten.view_copy.default] = partial(_copy_of_view, aten.reshape.default)


def _with_rounded_operands(decomposition: Callable[..., Any], count: int, *args: Any, **kwargs: Any) -> Any:
    """Rounds the first `count` arguments to their common type, as eager does, before a decomposition widens them."""
    operands = args[:count]
    with _torch.without_modes():
        likes = [torch.zeros([1] * x.ndim, dtype=x.dtype, device="cpu") if torch.is_tensor(x) else x for x in operands]
        common = sum(likes[1:], likes[0]).dtype
    if common in (torch.float16, torch.bfloat16):
        operands = tuple(x.to(common) if torch.is_tensor(x) else converted(x, DATA_TYPE[common]) for x in operands)
    return decomposition(*operands, *args[count:], **kwargs)


_OPERAND_COUNTS = dict.fromkeys(["logical_xor", "xlogy", "logaddexp", "mse_loss", "smooth_l1_loss", "huber_loss"], 2)
_OPERAND_COUNTS |= {"addcmul": 3, "addcdiv": 3}
for _op, _decomposition in DECOMPOSITIONS.items():
    if _count := _OPERAND_COUNTS.get(_op.overloadpacket.__name__):
        DECOMPOSITIONS[_op] = partial(_with_rounded_operands, _decomposition, _count)
