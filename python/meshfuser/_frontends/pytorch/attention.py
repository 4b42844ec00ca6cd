"""Sends `scaled_dot_product_attention` to an op that forms no matrix of scores, whatever torch would have chosen.

Torch's choice depends on the card, the dtype and the mask. Ours is made when the op runs. Only a user's
`sdpa_kernel(SDPBackend.MATH)` is heeded.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfuser._base import _torch
from meshfuser._frontends.pytorch.recorder import Recorder
from meshfuser._frontends.pytorch.values import Traced

aten = torch.ops.aten
EFFICIENT_DEVICES = ("cuda",)  # elsewhere, attention with dropout is quickest as the kernels of its parts


def causal_mask(keys: Traced) -> Tensor:
    """Makes the mask [batch, 1, length, length] that lets each token see those of `keys` that are not after it.

    Attention that is given this mask reads only `keys`, so the matrix is never made unless something else needs it.
    """
    recorder: Recorder = keys.owner  # type: ignore[assignment]
    allowed, positions = keys.ne(0)[:, None, None, :], torch.arange(keys.shape[1], device=keys.device)
    mask = allowed & (positions <= positions[:, None])
    recorder.causal_masks[recorder.read(mask)] = allowed
    return mask


def _is_special(mask: Tensor | None) -> bool:
    """Tells whether a mask is of a class that may mean something other than its values, as a CausalBias does."""
    return not (mask is None or type(mask) is Tensor or isinstance(mask, Traced | DTensor | torch.nn.Parameter))


def _autocast(x: Tensor) -> Tensor:
    is_cast = torch.is_autocast_enabled(x.device.type) and x.is_floating_point() and x.dtype is not torch.float64
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_cast else x


def _are_usual(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool) -> bool:
    """Tells whether the fused ops take these. Torch itself deals with the others, or says what is wrong with them."""
    for x in (query, key, value):
        if x.ndim != 4 or x.dtype is not query.dtype or 0 in x.shape or x.stride(-1) != 1:
            return False
    if key.shape[:3] != value.shape[:3] or (query.shape[0], query.shape[3]) != (key.shape[0], key.shape[3]):
        return False
    if mask is not None:
        has_gradient = mask.requires_grad and torch.is_grad_enabled()
        ndims = (2, 3, 4) if query.device.type in EFFICIENT_DEVICES else (2, 4)  # as for eager's fused kernels
        if has_gradient or mask.dtype not in (torch.bool, query.dtype) or mask.ndim not in ndims:
            return False
        scores = *query.shape[:3], key.shape[2]
        if any(have != 1 and have != want for have, want in zip(mask.shape[::-1], scores[::-1], strict=False)):
            return False
    has_groups = enable_gqa and query.shape[1] % key.shape[1] == 0
    return query.is_floating_point() and (has_groups or query.shape[1] == key.shape[1])


def fused(
    recorder: Recorder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Gives the result of `scaled_dot_product_attention`, or None to leave the call to torch."""
    if not any(is_enabled() for is_enabled in _torch.FUSED_ATTENTION_SWITCHES) or _is_special(attn_mask):
        return None
    if isinstance(scale, Tensor) or isinstance(dropout_p, Tensor) or not 0 <= dropout_p <= 1:
        return None
    query, key, value = map(_autocast, (query, key, value))
    mask = None if attn_mask is None else _autocast(attn_mask)
    if not _are_usual(query, key, value, mask, enable_gqa) or (is_causal and mask is not None):
        return None
    size, value_size = query.shape[3], value.shape[3]
    if size != value_size and not dropout_p and query.device.type not in EFFICIENT_DEVICES and query.shape[2] != 1:
        # The CPU's kernel takes one head size. Zeros change no score, and cost less than writing all scores out.
        widest = max(size, value_size)
        if scale is None:
            scale = size**-0.5
        query, key, value = (
            x if x.shape[3] == widest else F.pad(x, (0, widest - x.shape[3])) for x in (query, key, value)
        )
        output = fused(recorder, query, key, value, mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)
        return None if output is None else output[..., :value_size].contiguous()
    is_plain = not dropout_p and size == value_size
    if not is_plain and (query.device.type not in EFFICIENT_DEVICES or query.dtype is torch.float64):
        return None
    is_whole = isinstance(mask, Traced) and mask.shape[2:] == (query.shape[2], key.shape[2])  # and not stretched
    if mask is not None and is_whole and (keys := recorder.causal_masks.get(recorder.read(mask))) is not None:
        mask, is_causal = keys, True
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0.0, torch.scalar_tensor(-math.inf, dtype=query.dtype, device=mask.device))
    if is_plain:
        flash = aten._scaled_dot_product_flash_attention_for_cpu  # it is only recorded, so any device will do
        return flash(query, key, value, 0.0, is_causal, attn_mask=mask, scale=scale)[0]
    efficient = aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, mask, True, dropout_p, is_causal, scale=scale)[0]
