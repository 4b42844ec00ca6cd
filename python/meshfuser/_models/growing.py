"""Compiles the calls that generation makes with transformers' own cache, whatever its class, or with none.

The cache enters a program as its tensors, and is put together again for the model. All sizes are symbols from the first
trace on, and so are the cache's counts of tokens. What the model leaves in the cache is written to the caller's.
"""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, update_wrapper
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from meshfuser._base.symbols import is_symbolic
from meshfuser._frontends.pytorch import dtensor_methods
from meshfuser._frontends.pytorch.layers.substitutes import Substitution, substituting
from meshfuser._frontends.pytorch.symints import ours
from meshfuser._frontends.pytorch.trace import Trace
from meshfuser._frontends.pytorch.values import Untraceable
from meshfuser._models import masks
from meshfuser._models.carried import carried, gathered
from meshfuser._models.forward import CompiledModel, Ranks
from meshfuser._models.outlines import Outline
from meshfuser._models.steps import Misfit, cache_name
from meshfuser._models.views import View

MAX_MISSES = 6  # calls of one kind in a row that each needed a trace. Later ones get none
MAX_FIXED_TOKENS = 16  # of a trace that serves no other number, as when the model loops over them
_TOKENS = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")
_CACHE = "the cache that the call leaves"

_logger = logging.getLogger("meshfuser")


def _argument(leaf: Any, device: str) -> Any:
    """An integer goes as the length of a tensor with no elements, in a tuple, so that it may be symbolic."""
    if type(leaf) is int:
        return (torch.empty(leaf, 0, device=device),)
    return leaf.wait() if isinstance(leaf, View) else leaf


def _cache_field(output: Any) -> str | None:
    return cache_name(list(output)) if isinstance(output, ModelOutput) else None


class _NoLongLoops(Substitution):
    """Ends a trace as soon as it holds for only one length of a long prompt. Its ops may be as many as the tokens."""

    def __init__(self, named: dict[str, Any]) -> None:
        self._tokens = next((x for name in _TOKENS if isinstance(x := named.get(name), Tensor) and x.ndim > 1), None)

    def check(self) -> None:
        count = 0 if self._tokens is None else ours(self._tokens.shape[1])
        if not is_symbolic(count) and count > MAX_FIXED_TOKENS:
            raise Untraceable("each length of a prompt would need a trace of its own")

    def for_layer(self, layer: nn.Module, siblings: Sequence[nn.Module], argument: Any) -> Any:
        self.check()
        return argument


def _traced_call(
    forward: Callable[..., Any], mesh: Any, name: str, outline: Outline, given: list[Any], /, **named: Any
) -> tuple[Any, Outline, list[Any]]:
    """Gives the output, and then the outline and the leaves of both the given cache and the one that is returned."""
    cache, _ = outline.filled([x[0].shape[0] if type(x) is tuple else x for x in given])
    with substituting(loops := _NoLongLoops(named)):
        output = forward(**masks.with_tensors(named), **({} if cache is None else {name: cache}))
    loops.check()
    returned = None
    if field := _cache_field(output):
        returned, output[field] = output[field], _CACHE
    leaves: list[Any] = []
    after = Outline((cache, None if returned is cache else returned), leaves)
    return output, after, [carried(x, mesh) if isinstance(x, Tensor) else x for x in leaves]


def make_whole(cache: Any) -> None:
    """Gathers, in place, the tensors that compiled calls have left sharded in a cache."""
    leaves: list[Any] = []
    try:
        outline = Outline(cache, leaves)
    except Untraceable:  # no compiled call takes it
        return
    outline.filled(list(map(gathered, leaves)), cache)


class GrowingCalls(CompiledModel):
    """A model's forward, or its encoder's, for calls with no gradients whose lengths keep changing."""

    def __init__(self, model: Any, forward: Callable[..., Any], ranks: Ranks, cache_name: str = "") -> None:
        masks.allow_skipping()
        super().__init__(partial(_traced_call, forward, ranks.mesh, cache_name), model, ranks)
        self._counters: set[str] = set()  # the attributes of a cache whose integers have been seen to change
        self._misses = Counter[Hashable]()
        self._refusals: dict[Hashable, str] = {}
        self._kind: Hashable = None  # of the call that is being prepared

    def _varying(self, form: Hashable, sizes: Sequence[int]) -> Collection[int]:
        return range(len(sizes))

    def _trace(self, *details: Any) -> Trace:
        if self._kind in self._refusals:
            raise Untraceable(self._refusals[self._kind])
        self._has_traced = True
        return super()._trace(*details)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Gives a Misfit if there is no trace. If the call itself is wrong, eager mode will say so."""
        self._kind = kind = self._model.training, args[0], tuple(kwargs)
        self._has_traced, reason = False, "each new length would need a trace of its own"
        try:
            prepared = self.prepare(args, kwargs)
        except Exception as error:
            _logger.debug("a call with a cache has no trace", exc_info=True)
            prepared, reason = None, str(error).splitlines()[0].partition(". ")[0] if str(error) else repr(error)
        self._misses[kind] = self._misses[kind] + 1 if self._has_traced else 0
        if self._misses[kind] >= MAX_MISSES:
            self._refusals[kind] = reason
        return self._run(args, kwargs, *prepared) if prepared else Misfit(reason)

    def run(self, named: dict[str, Any], cache: Any = None) -> Any:
        """Raises a Misfit, with the cache unchanged, if the call has to run op by op."""
        if torch.is_grad_enabled():
            raise Misfit("it is given a cache, and needs gradients")
        leaves: list[Any] = []
        try:
            outline = Outline(cache, leaves, self._counters)
        except Untraceable as error:
            raise Misfit(str(error)) from None
        if not any(isinstance(x, Tensor) and x.ndim for x in leaves):  # a prompt, whose mask may be large
            named = masks.with_constants(named)
        result = self(outline, [_argument(x, self._ranks.mesh.device_type) for x in leaves], **named)
        if isinstance(result, Misfit):
            raise result
        output, after, leaves = result
        (cache, made), changed = after.filled(leaves, (cache, None))
        self._counters |= changed
        if field := _cache_field(output):
            output[field] = cache if made is None else made
        return output


class CompiledEncoder:
    """Takes the place of the forward of a model's encoder, which `generate` calls by itself."""

    def __init__(self, model: Any, ranks: Ranks) -> None:
        encoder = model.get_encoder() if model.config.is_encoder_decoder else model
        self._encoder, self._ranks = None if encoder is model else encoder, ranks
        self._forward = encoder.forward
        self._calls = GrowingCalls(encoder, self._forward, ranks)
        update_wrapper(self, self._forward, updated=())  # `generate` reads its signature

    def installed(self) -> AbstractContextManager[Any]:
        return mock.patch.object(self._encoder, "forward", self) if self._encoder else nullcontext()

    def __call__(self, *args: Any, **named: Any) -> Any:
        if args or dtensor_methods.active.methods:
            return self._forward(*args, **named)
        try:
            return self._calls.run(named)
        except Misfit as misfit:
            reason = str(misfit)
        return self._ranks.eagerly(reason, (), named, lambda: self._forward(**named))
