"""Compiles the calls that generation makes with transformers' own cache, whatever its class, or with none.

The cache enters a program as its tensors, and is put together again for the model. All sizes are symbols from the first
trace on, and so are the cache's counts of tokens. What the model leaves in the cache is written to the caller's.
"""

import logging
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh
from transformers.utils import ModelOutput

from meshfuser._base.symbols import is_symbolic
from meshfuser._compiler.cache import MAX_FORMS, Recent
from meshfuser._frontends.pytorch import dtensor_methods
from meshfuser._frontends.pytorch.layers.substitutes import Substitution, substituting
from meshfuser._frontends.pytorch.symints import ours
from meshfuser._frontends.pytorch.trace import Trace
from meshfuser._frontends.pytorch.values import Untraceable, first_sentence
from meshfuser._models import masks
from meshfuser._models.carried import carried, gathered
from meshfuser._models.forward import CompiledModel, Ranks
from meshfuser._models.outlines import Outline
from meshfuser._models.steps import cache_name
from meshfuser._models.views import View

MAX_DEBT = 7  # in traces of one kind of call
FADING = 0.95
MAX_FIXED_TOKENS = 16  # of a trace that serves no other number, as when the model loops over them
_TOKENS = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")
_CACHE = "the cache that the call leaves"

_logger = logging.getLogger("meshfuser")


def _argument(leaf: Any, device: str) -> Any:
    """Makes a call's argument of a cache's leaf.

    An integer goes as the length of a tensor with no elements, in a tuple, so that it may be symbolic.
    """
    if type(leaf) is int:
        return (torch.empty(leaf, 0, device=device),)
    return leaf.wait() if isinstance(leaf, View) else leaf


def _cache_field(output: Any) -> str | None:
    return cache_name(list(output)) if isinstance(output, ModelOutput) else None


class _LongLoop(Untraceable):
    """A trace would hold for only one length of a long prompt. Its ops may be as many as the tokens."""


class _NoLongLoops(Substitution):
    """Raises `_LongLoop` at the next layer, once the length of a long prompt has stopped being symbolic."""

    def __init__(self, named: dict[str, Any]) -> None:
        self._tokens = next((x for name in _TOKENS if isinstance(x := named.get(name), Tensor) and x.ndim > 1), None)

    def check(self) -> None:
        count = 0 if self._tokens is None else ours(self._tokens.shape[1])
        if not is_symbolic(count) and count > MAX_FIXED_TOKENS:
            raise _LongLoop("each length of a prompt would need a trace of its own")

    def for_layer(self, layer: nn.Module, siblings: Sequence[nn.Module], argument: Any) -> Any:
        self.check()
        return argument


def _with_cache(forward: Callable[..., Any], name: str, cache: Any, named: dict[str, Any]) -> Any:
    return forward(**named) if cache is None else forward(**named, **{name: cache})


def _traced_call(
    forward: Callable[..., Any], mesh: DeviceMesh, outline: Outline, given: list[Any], /, **named: Any
) -> tuple[Any, Outline, list[Any]]:
    """Gives the output, and then the outline and the leaves of both the given cache and the one that is returned."""
    cache, _ = outline.filled([x[0].shape[0] if type(x) is tuple else x for x in given])
    with substituting(loops := _NoLongLoops(named)):
        output = forward(cache, masks.with_tensors(named))
    loops.check()
    returned = None
    if field := _cache_field(output):
        returned, output[field] = output[field], _CACHE
    leaves: list[Any] = []
    after = Outline((cache, None if returned is cache else returned), leaves)
    return output, after, [carried(x, mesh) if isinstance(x, Tensor) else x for x in leaves]


def _make_whole(cache: object) -> None:
    """Gathers, in place, the tensors that compiled calls have left sharded in a cache."""
    leaves: list[Any] = []
    with suppress(Untraceable):  # no compiled call takes such a cache
        Outline(cache, leaves).filled(list(map(gathered, leaves)), cache)


@dataclass
class _Allowance:
    """Stops the tracing of one kind of call if its traces serve too few calls, since op by op is then much faster."""

    debt: float = 0  # counts the traces, and fades with each call that needs none
    refusal: str | None = None

    def note_trace(self) -> None:
        self.debt += 1
        if self.debt > MAX_DEBT:
            self.refusal = "it keeps needing new traces, as its lengths or its own attributes change"

    def note_reuse(self) -> None:
        self.debt *= FADING


class GrowingCalls(CompiledModel):
    """Compiles a model's forward, or its encoder's, for lengths that keep changing, or else runs it op by op."""

    def __init__(self, model: nn.Module, forward: Callable[..., Any], ranks: Ranks, cache_name: str = "") -> None:
        masks.allow_skipping()
        self._forward = partial(_with_cache, forward, cache_name)
        super().__init__(partial(_traced_call, self._forward, ranks.mesh), model, ranks)
        self._counters: set[str] = set()  # the attributes of a cache whose integers have been seen to change
        self._allowances = Recent[_Allowance](MAX_FORMS)
        self._allowance = _Allowance()  # that of the latest call
        self._has_traced = False

    def _varying(self, form: Hashable, sizes: list[int], tensors: list[Tensor]) -> Collection[int]:
        return range(len(sizes))

    def _trace(self, *details: Any) -> Trace:
        if self._allowance.refusal:
            raise Untraceable(self._allowance.refusal)
        self._has_traced = True
        return super()._trace(*details)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a call, or returns the error if tracing fails. If the call is wrong, eager mode will say so."""
        try:
            prepared = self.prepare(args, kwargs)
        except Exception as error:
            _logger.debug("a call with a cache has no trace", exc_info=True)
            return error
        return self._run(args, kwargs, *prepared)

    def _eagerly(self, named: dict[str, Any], cache: Any, reason: str) -> Any:
        def call() -> Any:
            _make_whole(cache)
            return self._forward(cache, named)

        return self._ranks.eagerly(reason, (), named, call)

    def run(self, named: dict[str, Any], cache: Any = None) -> Any:
        """Gives the model's output, and leaves in the cache what the model would."""
        if torch.is_grad_enabled():
            return self._eagerly(named, cache, "it needs both a cache and gradients")
        leaves: list[Any] = []
        try:
            outline = Outline(cache, leaves, self._counters)
        except Untraceable as error:
            return self._eagerly(named, cache, str(error))
        kind = self._model.training, outline, tuple(named)
        allowance = self._allowance = self._allowances.get(kind) or self._allowances.put(kind, _Allowance())
        self._has_traced = False
        is_prompt = not any(isinstance(x, Tensor) and x.ndim for x in leaves)  # only then is a mask a matrix
        arguments = [_argument(x, self._ranks.mesh.device_type) for x in leaves]
        result = self(outline, arguments, **(masks.with_constants(named) if is_prompt else named))
        if isinstance(result, Exception):
            reason = first_sentence(result)
            output = self._eagerly(named, cache, reason)
            if not isinstance(result, _LongLoop):  # eager mode has shown the call itself to be sound
                allowance.refusal = reason
        else:
            output = self._with_results(cache, *result)
        if self._has_traced:
            allowance.note_trace()
        else:
            allowance.note_reuse()
        return output

    def _with_results(self, cache: Any, output: Any, after: Outline, leaves: list[Any]) -> Any:
        (cache, made), changed = after.filled(leaves, (cache, None))
        self._counters |= changed
        if field := _cache_field(output):
            output[field] = cache if made is None else made
        return output


class CompiledEncoder:
    """Takes the place of the forward of a model's encoder, which `generate` calls by itself."""

    def __init__(self, model: Any, ranks: Ranks) -> None:
        encoder = model.get_encoder() if model.config.is_encoder_decoder else model
        self._encoder = None if encoder is model else encoder
        self._forward = encoder.forward
        self._calls = GrowingCalls(encoder, self._forward, ranks)
        update_wrapper(self, self._forward, updated=())  # `generate` reads its signature

    def installed(self) -> AbstractContextManager[object]:
        return mock.patch.object(self._encoder, "forward", self) if self._encoder else nullcontext()

    def __call__(self, *args: Any, **named: Any) -> Any:
        if args or dtensor_methods.active.methods:
            return self._forward(*args, **named)
        return self._calls.run(named)
