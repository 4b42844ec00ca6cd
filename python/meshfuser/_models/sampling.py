"""Chooses the next token as transformers would, with ops that suit logits whose vocabulary is sharded."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from meshfuser._frontends.pytorch.own_ops import largest

# These ban the same tokens in every sequence, by its length alone.
_BANS = (
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
)


def choose(
    logits: Tensor, banned: Tensor, noise: Tensor | None = None, temperature: Tensor | None = None, top_k: int = 0
) -> list[Tensor]:
    """Gives each row's token. With exponential `noise` it samples, as `torch.multinomial` does, and adds the score."""
    scores = logits.float().masked_fill(banned, -math.inf)
    if noise is None or temperature is None:
        return [scores.argmax(-1)]
    scores = scores / temperature
    if 0 < top_k < scores.shape[-1]:
        scores = scores.masked_fill(scores < largest(scores, top_k)[:, -1:], -math.inf)
    best, tokens = (scores - noise.log()).max(-1)
    return [tokens, best]


class Sampler:
    """Holds the arguments of `choose` that stand for some of transformers' logits processors."""

    def __init__(self, processors: Sequence[transformers.LogitsProcessor], samples: bool) -> None:
        rest = list(processors)
        self._bans = []
        while rest and type(rest[0]) in _BANS:
            self._bans.append(rest.pop(0))
        self._samples, self._temperature, self._top_k = samples, 1.0, 0
        if rest and samples and type(rest[0]) is transformers.TemperatureLogitsWarper:
            self._temperature = rest.pop(0).temperature
        if rest and samples and type(rest[0]) is transformers.TopKLogitsWarper and rest[0].filter_value == -math.inf:
            self._top_k = rest.pop(0).top_k
        self.is_faithful = not rest  # it does all that the processors do
        self._changes = {getattr(x, "min_length", None) for x in self._bans}
        self._changes |= {
            x.prompt_length_to_skip + x.min_new_tokens for x in self._bans if hasattr(x, "min_new_tokens")
        }
        self._arguments: dict[str, Any] = {}

    def arguments(self, ids: Tensor, vocabulary: int) -> dict[str, Any]:
        """Gives the arguments of `choose` for the token after `ids`. Each call overwrites the same tensors."""
        given, is_first = self._arguments, not self._arguments
        if is_first:
            given["banned"] = ids.new_zeros(vocabulary, dtype=torch.bool)
        if is_first and self._samples:
            given["noise"] = ids.new_empty(len(ids), vocabulary, dtype=torch.float32)
            given |= {"temperature": given["noise"].new_tensor(self._temperature), "top_k": self._top_k}
        if self._bans and (is_first or ids.shape[1] in self._changes):
            scores = ids.new_zeros(1, vocabulary, dtype=torch.float32)
            for ban in self._bans:
                scores = ban(ids[:1], scores)
            torch.ne(scores[0], 0, out=given["banned"])
        if self._samples:
            given["noise"].exponential_()
        return given

    @staticmethod
    def tokens(chosen: Sequence[Tensor]) -> Tensor:
        """Takes the tokens from the results of `choose`, and raises if a sampled score is not finite."""
        if len(chosen) > 1 and not chosen[1].isfinite().all():
            raise RuntimeError(
                f"cannot sample, since the best scores are {chosen[1].tolist()}. Use a wider dtype, or ban fewer tokens"
            )
        return chosen[0]
