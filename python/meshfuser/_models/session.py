"""Runs the loop of `generate` for greedy decoding and plain sampling. One program takes a token to the next."""

from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import GenerateDecoderOnlyOutput

from meshfuser._models import hugging_face
from meshfuser._models.callbacks import may_change_a_model
from meshfuser._models.sampling import Sampler, choose
from meshfuser._models.steps import CACHE_NAMES, Misfit, Steps, Stride, cache_name

_UNDERSTOOD = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", *CACHE_NAMES}
# Checking a model's guards takes as long as a third of a small model's step. If no callback can have changed the
# model, only another thread can, and that is looked for this often.
TOKENS_PER_CHECK = 16


class Session:
    """Runs the decoding loop of one call of `generate`.

    Making one runs the prompt. That raises a Misfit, with nothing changed, if transformers' own loop is needed.
    """

    def __init__(
        self,
        model: nn.Module,
        steps: Steps,
        ids: Tensor,
        processors: LogitsProcessorList,
        config: GenerationConfig,
        given: dict[str, Any],
    ) -> None:
        named = {name: x for name, x in given.items() if x is not None}
        self._model, self._given = model, given
        self._ids, self._config, self._sampler = ids, config, Sampler(processors, bool(config.do_sample))
        self._cache = named.pop(cache_name(list(named)) or "", None)
        wants_more = config.return_dict_in_generate and (config.output_scores or config.output_logits)
        if wants_more or not self._sampler.is_faithful or config.prefill_chunk_size or named.keys() - _UNDERSTOOD:
            raise Misfit("the session gives only tokens")
        if self._cache is None or not named.get("use_cache") or steps.takes_positions != ("position_ids" in named):
            raise Misfit("the session needs a cache, and the positions that the model takes")
        steps.require_fit(named | {"input_ids": ids}, self._cache)
        seen, mask = int(self._cache.get_seq_length()), named.get("attention_mask")
        covered = hugging_face.dropped_mask_length(config) if mask is None else mask.shape[1]
        if seen >= ids.shape[1] or (seen and covered != ids.shape[1]):
            raise Misfit("the session takes the whole sequence")
        named["input_ids"] = ids
        named |= {name: named[name][:, seen:] for name in ("input_ids", "position_ids") if name in named}
        self._logits = steps(named, self._cache).logits[:, -1]
        self._stride: Stride | None = Stride(steps, self._cache, named)

    def _next(self, ids: Tensor, may_have_changed: bool) -> Tensor:
        """Gives the tokens after `ids`. If the step cannot be compiled, the model's forward finds another way."""
        choosing = self._sampler.arguments(ids, self._logits.shape[-1])
        with suppress(Misfit):
            if self._stride:
                return self._sampler.tokens(self._stride(ids[:, -1], choosing, may_have_changed))
        self._stride = None
        given = dict(self._given)
        added = ids.shape[1] - self._ids.shape[1]
        if given.get("attention_mask") is not None:
            given["attention_mask"] = F.pad(given["attention_mask"], (0, added), value=1)
        if given.get("position_ids") is not None:
            given["position_ids"] = given["position_ids"][:, -1:] + added
        logits = self._model(ids[:, -1:], **given, return_dict=True).logits[:, -1]
        return self._sampler.tokens(choose(logits.to(ids.device), **choosing))

    def run(self, criteria: StoppingCriteriaList, streamer: Any) -> Any:
        ids, sampler, vocabulary = self._ids, self._sampler, self._logits.shape[-1]
        pads = any(hasattr(x, "eos_token_id") for x in criteria)
        may_meddle = any(map(may_change_a_model, [*criteria, streamer]))
        finished = ids.new_zeros(len(ids), dtype=torch.bool)
        some_have_finished = False
        tokens = sampler.tokens(choose(self._logits.to(ids.device), **sampler.arguments(ids, vocabulary)))
        while True:
            if pads and some_have_finished:
                tokens = torch.where(finished, hugging_face.pad_token(self._config).to(ids.device), tokens)
            ids = torch.cat([ids, tokens[:, None]], 1)
            finished |= criteria(ids, None)
            if streamer is not None:
                streamer.put(tokens.cpu())
            flags = finished.tolist()
            if all(flags):
                break
            some_have_finished = any(flags)
            tokens = self._next(ids, may_meddle or ids.shape[1] % TOKENS_PER_CHECK == 0).to(ids.device)
        if streamer is not None:
            streamer.end()
        if not self._config.return_dict_in_generate:
            return ids
        field = cache_name(list(GenerateDecoderOnlyOutput.__dataclass_fields__))
        return GenerateDecoderOnlyOutput(sequences=ids, **{str(field): self._cache})
