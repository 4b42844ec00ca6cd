"""Lets transformers leave out the attention mask of a batch with no padding, as it does in eager mode.

While it is traced, transformers never looks at a mask's values, and so builds a matrix of them. Here a mask of ones and
plain positions enter the trace as constants, and transformers is told that it may look at those.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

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


@cache
def allow_skipping() -> None:
    """Replaces the `is_tracing` that transformers' masks consult. Outside our traces it answers as before."""
    original = masking_utils.is_tracing

    def is_tracing(x: Any = None) -> bool:
        with observer.paused():
            return not x.owner.is_constant(x) if isinstance(x, Traced) else original(x)

    masking_utils.is_tracing = is_tracing
