"""Replaces the forward and `generate` of a Hugging Face model, and chooses a way for each call.

| The call | Its way |
|---|---|
| wants only logits and a cache, with no gradient | compiled steps against the sharded cache |
| is given no cache, outside `generate` | one compiled program. The cache in its output is filled only if it is used |
| is any other with no gradient | a compiled program that takes transformers' own cache, at any length |
| cannot be traced, or has both a cache and gradients | eager mode |
"""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList
from transformers.utils import ModelOutput

from meshfuser._base import _torch
from meshfuser._comm import failures
from meshfuser._compiler import dtensors
from meshfuser._frontends.pytorch import dtensor_methods
from meshfuser._frontends.pytorch.layers.substitutes import substituting
from meshfuser._models import hugging_face, masks
from meshfuser._models.cache import make_ordinary
from meshfuser._models.forward import CompiledOrEager, Forward
from meshfuser._models.growing import CompiledEncoder, GrowingCalls
from meshfuser._models.layer_caches import UnkeptCache
from meshfuser._models.logits import Logits, leave_sharded
from meshfuser._models.session import Session
from meshfuser._models.sharded import running_a_model
from meshfuser._models.spec import MARK, shard_of
from meshfuser._models.steps import CACHE_NAMES, Misfit, Steps, cache_name, is_stock
from meshfuser._reports.plan import Plan

_DROPPED = "a cache that the program does not return"
_CACHE_FIELDS = ("layers", "self_attention_cache", "cross_attention_cache", "is_updated")


class DeferredCache:
    """Stands for the cache of a call that kept none. Few callers want it, and gathering it would slow every step."""

    def __init__(self, fill: Callable[[], Any]) -> None:
        self._fill = functools.cache(fill)

    def filled(self) -> Any:
        return self._fill()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not (hasattr(Cache, name) or name in _CACHE_FIELDS):  # libraries probe outputs
            raise AttributeError(name)
        return getattr(self.filled(), name)

    def __len__(self) -> int:
        return len(self.filled())

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return iter(self.filled())

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return copy.copy, (self.filled(),)


def _filled(x: Any) -> Any:
    return x.filled() if isinstance(x, DeferredCache) else x


def _dropping_the_cache(forward: Callable[..., Any], /, **named: Any) -> Any:
    """Lets the model make its cache, since some compute otherwise without one, but leaves it out of the program."""
    with substituting(UnkeptCache()):
        output = forward(**masks.with_tensors(named))
    if dtensor_methods.active.methods and isinstance(output, ModelOutput) and (name := cache_name(list(output))):
        output[name] = _DROPPED
    leave_sharded(output)
    return output


class TransformersForward(Forward):
    _is_generating = False

    @functools.cached_property
    def whole(self) -> CompiledOrEager:
        masks.allow_skipping()
        return self._compiled(functools.partial(_dropping_the_cache, self.function))

    @functools.cached_property
    def _logits(self) -> Logits:
        return Logits(self.ranks.mesh)

    @functools.cached_property
    def _steps(self) -> Steps:
        return Steps(self.model, self.function, self.ranks)

    @functools.cached_property
    def _growing(self) -> GrowingCalls:
        return GrowingCalls(self.model, self.function, self.ranks, self._cache_name or CACHE_NAMES[1])

    @functools.cached_property
    def _encoder(self) -> CompiledEncoder:
        return CompiledEncoder(self._inner, self.ranks)

    @functools.cached_property
    def _positional(self) -> list[str]:
        """Names the leading arguments. A wrapper that takes `*args` passes them on to the model within it."""
        for function in (self.function, self._inner.forward):
            parameters = inspect.signature(function).parameters.values()
            if names := [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]:
                return names
        return []

    @functools.cached_property
    def _inner(self) -> Any:
        """Gives the model itself, or the one within a wrapper such as PEFT's."""
        return next((x for x in self.model.modules() if isinstance(x, PreTrainedModel)), self.model)

    @functools.cached_property
    def _cache_name(self) -> str | None:
        return cache_name(list(inspect.signature(self._inner.forward).parameters))

    def _named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        """Gives the arguments that say something, by name, and apart from them the cache."""
        if len(args) > len(self._positional) or kwargs.keys() & self._positional[: len(args)]:
            raise TypeError(f"the model takes {', '.join(self._positional)}, each once")
        named = dict(zip(self._positional, args, strict=False)) | kwargs
        caches = [named.pop(name) for name in CACHE_NAMES if name in named]
        config = self.model.config
        named = {
            name: x
            for name, x in named.items()
            if x is not None and not (x is False and name.startswith("output_") and not getattr(config, name, False))
        }
        return named, _filled(next((x for x in caches if x is not None), None))

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """Gives the plan of a call that is given no cache."""
        named = self._named(args, kwargs)[0] | ({"return_dict": True} if self._cache_name else {})
        return super().plan(**masks.with_constants(named))

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if dtensor_methods.active.methods:
            return self.function(*args, **kwargs)
        with failures.FailingTogether(self.whole.ranks):
            named, cache = self._named(args, kwargs)
            if cache is None and not self._makes_a_cache(named):
                return self._uncached(named)
            is_tuple = not named.pop("return_dict", getattr(self.model.config, "return_dict", True))
            output = self._cached(named | {"return_dict": True}, cache)
            return output.to_tuple() if is_tuple and isinstance(output, ModelOutput) else output

    def _makes_a_cache(self, named: dict[str, Any]) -> bool:
        config = self.model.config.get_text_config(decoder=True)  # it copies that of an encoder-decoder
        return bool(self._cache_name and named.get("use_cache", getattr(config, "use_cache", False)))

    def _uncached(self, named: dict[str, Any]) -> Any:
        if not self._is_generating:
            return self._at_once(named)
        return self._with_own_cache(named, None)

    def _cached(self, named: dict[str, Any], cache: Any) -> Any:
        if not self._is_generating and not torch.is_grad_enabled():
            self.ranks.compare("calls a model", (), named)  # a step sees only a part of them
        with suppress(Misfit):
            return self._steps(named, cache)
        if cache is not None or self._is_generating:
            return self._with_own_cache(named, cache)
        return self._at_once(named)

    def _with_own_cache(self, named: dict[str, Any], cache: Any) -> Any:
        """Makes a call with transformers' own cache, if it has one: compiled, or failing that op by op."""
        make_ordinary(cache, self.model.config)
        return self._growing.run(named, cache)

    def _at_once(self, named: dict[str, Any]) -> Any:
        """Runs the whole call as one program."""
        output = self.whole(**masks.with_constants(named))
        name = cache_name(list(output)) if isinstance(output, ModelOutput) else None
        if name and output[name] is _DROPPED:
            output[name] = DeferredCache(self._repetition(named, name))
        if isinstance(output, ModelOutput) and dtensors.is_dtensor(output.get("logits")):
            self._logits.fill(output)
        return output

    def _repetition(self, named: dict[str, Any], name: str) -> Callable[[], Any]:
        """Gives a function that repeats the latest call for its cache, if that is sure to come out the same."""
        model, device, call = self.model, self.mesh.device_type, self.whole.latest
        assert call is not None
        tensors = [*call.compiled.captured, *(x for x in named.values() if isinstance(x, Tensor))]

        def versions() -> list[tuple[int, int]]:
            return [(x.data_ptr(), _torch.version(x)) for x in map(shard_of, tensors)]

        def repeat() -> Any:
            if guards is None or guards.first_broken() or before != versions() or not is_stock(model):
                raise RuntimeError(
                    "this call kept no cache, and cannot be repeated for one, since the model was training, has hooks "
                    "or has changed. Pass the call an empty cache, such as DynamicCache(config=model.config), or "
                    "use_cache=False if you need none"
                )
            with torch.set_grad_enabled(had_grad), torch.autocast(device, dtype, had_autocast), self.calling(had_grad):
                return self._with_own_cache(named, None)[name]

        guards, before = None, []
        if not model.training:
            guards, before = call.trace.guards.renewed() if call.trace.writes else call.trace.guards, versions()
        had_grad, had_autocast = torch.is_grad_enabled(), torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device)
        return repeat

    def session(self, *details: Any) -> Session | None:
        """Starts our own loop, unless something would miss the calls of the model that it leaves out."""
        model = self.model
        is_plain = model.forward is self and not _torch.forward_hooks(model) and hugging_face.has_the_usual_loop(model)
        with suppress(Misfit):
            if self._is_generating and is_plain and is_stock(model):
                return Session(model, self._steps, *details)
        return None

    def generate(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs the `original` method, once a replica's ranks share one random state and so will sample alike."""
        hugging_face.offer_sampling(_in_a_session)
        was_generating, self._is_generating = self._is_generating, True
        try:
            with self.calling(has_gradients=False), self._encoder.installed():
                self.ranks.compare("generates", args, kwargs)
                self.ranks.share_random_state()
                with failures.together(self.ranks.ranks), running_a_model():  # a streamer may fail between two steps
                    return original(*args, **{name: _filled(x) for name, x in kwargs.items()})
        finally:
            self._is_generating = was_generating


def _in_a_session(
    model: nn.Module,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    synced_gpus: bool = False,
    streamer: Any = None,
    **given: Any,
) -> Any:
    forward = vars(model).get(MARK)
    if not isinstance(forward, TransformersForward) or synced_gpus:
        return None
    session = forward.session(input_ids, logits_processor, generation_config, given)
    return session and session.run(stopping_criteria, streamer)
