"""Keeps transformers from building a matrix for the attention mask of a causal model.

While it is traced, transformers never looks at a mask's values, and so builds a matrix of them. Here a mask of ones and
plain positions enter the trace as constants, and transformers is told that it may look at those. A mask with
padding becomes one that attention knows to be causal.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from meshfuser._frontends.pytorch.attention import causal_mask
from meshfuser._frontends.pytorch.state import observer
from meshfuser._frontends.pytorch.values import Traced

_MASKS = ("attention_mask", "decoder_attention_mask")


class _Regular(NamedTuple):
    """Stands for a tensor whose rows count up from zero, or hold only ones."""

    counts: bool
    like: Tensor  # has no elements, and carries the sizes so that they may be symbolic

    def tensor(self) -> Tensor:
        shape, dtype, device = self.like.shape[:2], self.like.dtype, self.like.device
        if self.counts:
            return torch.arange(shape[1], dtype=dtype, device=device).repeat(shape[0], 1)
        return torch.ones(shape, dtype=dtype, device=device)


def with_constants(named: dict[str, Any]) -> dict[str, Any]:
    """Replaces a mask of ones, and positions that count up from zero, by constants among a model's arguments."""
    found = dict(named)
    for name in (*_MASKS, "position_ids"):
        x = named.get(name)
        if type(x) is Tensor and x.ndim == 2 and not x.requires_grad and not x.is_meta:
            regular = _Regular(name not in _MASKS, x.new_empty(*x.shape, 0))
            if torch.equal(x, regular.tensor()):
                found[name] = regular
    return found


def with_tensors(named: dict[str, Any]) -> dict[str, Any]:
    return {name: x.tensor() if isinstance(x, _Regular) else x for name, x in named.items()}


def _padded_mask(original: Callable[..., Tensor | None], named: dict[str, Any]) -> Tensor | None:
    """Gives the mask of a padded batch, if transformers would have left that to `is_causal` but for the padding."""
    padding, length = named.get("attention_mask"), named.get("q_length")
    if not isinstance(padding, Traced) or padding.owner.is_constant(padding) or padding.ndim != 2:
        return None
    if any(
        isinstance(offset, Tensor) or offset != 0 for offset in (named.get("q_offset", 0), named.get("kv_offset", 0))
    ):
        return None
    is_causal = named.get("mask_function") is masking_utils.causal_mask_function or named.get("local_size") is not None
    if not is_causal or named.get("kv_length") != length or padding.shape != (named.get("batch_size"), length):
        return None
    if length == 1 or original(**named | {"attention_mask": None, "allow_is_bidirectional_skip": False}) is not None:
        return None
    return causal_mask(padding)


@cache
def allow_skipping() -> None:
    """Replaces two of the functions behind transformers' masks. Outside our traces they answer as before."""
    was_tracing, make_mask = masking_utils.is_tracing, masking_utils.ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]

    def is_tracing(x: object = None) -> bool:
        with observer.paused():
            return not x.owner.is_constant(x) if isinstance(x, Traced) else was_tracing(x)

    @wraps(make_mask)
    def sdpa_mask(*args: Any, **named: Any) -> Tensor | None:
        with observer.paused():
            mask = None if args else _padded_mask(make_mask, named)
        return make_mask(*args, **named) if mask is None else mask

    masking_utils.is_tracing = is_tracing
    masking_utils.AttentionMaskInterface.register("sdpa", sdpa_mask)
