"""Runs a Hugging Face decoder against a sharded cache, in steps that serve prompts of any length."""

import inspect
import itertools
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from meshfuser._base import _torch
from meshfuser._comm.failures import FailingTogether
from meshfuser._core import Fusion, Val
from meshfuser._frontends.pytorch import dtensor_methods
from meshfuser._frontends.pytorch.layers.substitutes import substituting
from meshfuser._frontends.pytorch.trace import Trace
from meshfuser._frontends.pytorch.values import Untraceable, first_sentence
from meshfuser._ir.call import Call
from meshfuser._models import hugging_face
from meshfuser._models.cache import Buffer, Stored, Writing, stored_layers
from meshfuser._models.forward import CompiledModel, Ranks
from meshfuser._models.layer_caches import LayerCaches
from meshfuser._models.sampling import choose
from meshfuser._models.spec import Spec, shard_of
from meshfuser._ops.ordering import Scan
from meshfuser._ops.reductions import Reduction
from meshfuser._sharding.propagate import cuts
from meshfuser._sharding.reshard import resolved

PIECE = 512  # a prompt is taken this many tokens at a time, which bounds its activations and its mask
CAPACITY = 2048  # of a new cache, in tokens. It doubles when it is full
CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")
_UNDERSTOOD = {*_PER_TOKEN, "attention_mask", "use_cache", "logits_to_keep", "return_dict", "cache_position"}
_STOCK = ("transformers.", "torch.", "peft.")


def cache_name(among: Sequence[str]) -> str | None:
    return next((name for name in CACHE_NAMES if name in among), None)


class Misfit(Exception):
    """The sharded cache does not go with this model or this call."""


def is_stock(model: nn.Module) -> bool:
    """Tells whether only the libraries' own code runs in a model. A user's hook may look at the whole prompt."""
    parts = _torch.forward_hooks(None)
    for module in model.modules():
        parts.append(type(module).forward)
        if module is not model:
            parts += [*_torch.forward_hooks(module), *([module.forward] if "forward" in vars(module) else [])]
    return all(str(getattr(part, "__module__", "")).startswith(_STOCK) for part in parts)


def _is_causal(config: object) -> bool:
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        return False
    return bool(getattr(config, "is_causal", True) and getattr(config, "is_decoder", True))


def _surveys_the_prompt(fusion: Fusion, tokens: Iterable[Val]) -> bool:
    """Tells whether a step reduces or scans its ids or positions, as long-context rotary embeddings do."""
    known, bodies = set(tokens), set[Hashable]()
    for expr in fusion.live_exprs():
        if isinstance(op := expr.call.op, Call):
            inner = tuple(val for val, x in zip(op.body.fusion.inputs, expr.inputs, strict=True) if x in known)
            if inner not in bodies and _surveys_the_prompt(op.body.fusion, inner):
                return True
            bodies.add(inner)
        elif all(val.is_scalar or val in known for val in expr.inputs):
            if isinstance(op, Reduction | Scan):
                return True
            known.update(expr.outputs)
    return False


def _dense(x: Tensor) -> Tensor:
    """Copies a tensor, so that its strides, on which a trace depends, follow from its shape."""
    return x.new_empty(x.shape).copy_(x)


class _Step(CompiledModel):
    """Compiles a step that is symbolic in a prompt's length from the first call on, and in no other size."""

    prompt: Sequence[Tensor] = ()

    def _varying(self, form: Hashable, sizes: list[int], tensors: list[Tensor]) -> Collection[int]:
        starts = itertools.accumulate((2 * x.ndim for x in tensors), initial=0)
        return [start for x, start in zip(tensors, starts, strict=False) if any(x is y for y in self.prompt)]


class Steps:
    """Runs a causal language model's forward against a sharded cache, for calls that want only logits."""

    def __init__(self, model: Any, forward: Callable[..., Any], ranks: Ranks) -> None:
        self._model, self._forward, self._mesh = model, forward, ranks.mesh
        self._parameters = list(inspect.signature(forward).parameters)
        self._step = _Step(self._traced_step, model, ranks)
        self.ranks, self.takes_positions = ranks.ranks, "position_ids" in self._parameters
        # What each trace of a step with no buffers has found out: those that it needs, and if it takes chunks.
        self._probes = weakref.WeakKeyDictionary[Trace, tuple[list[Buffer], bool]]()
        self._noted: list[list[Buffer]] = []  # for each layer
        self._failed: dict[Hashable, str] = {}

    @property
    def _config(self) -> Any:
        return self._model.config.get_text_config(decoder=True)

    def require_fit(self, named: dict[str, Any], cache: Any) -> None:
        mask, model = named.get("attention_mask"), self._model
        if not hugging_face.takes_a_fixed_cache(model) or model.config.is_encoder_decoder:
            raise Misfit("it needs a cache of exactly its length")
        if not model.can_generate() or cache_name(self._parameters) is None:
            raise Misfit("the sharded cache serves only a language model's logits")
        if unknown := sorted(named.keys() - _UNDERSTOOD):
            raise Misfit(f"the sharded cache does not go with {unknown[0]}")
        if torch.is_grad_enabled():
            raise Misfit("the sharded cache has no gradients")
        if mask is not None and getattr(mask, "ndim", None) != 2:
            raise Misfit("the sharded cache takes only a 2-D attention mask")
        if ("input_ids" in named) == ("inputs_embeds" in named) or any(
            named[x].ndim < 2 for x in _PER_TOKEN if x in named
        ):
            raise Misfit("the sharded cache takes one batch of sequences")
        if stored := stored_layers(cache):
            if len(stored) != len(cache.layers) or len({layer.length for layer in stored}) > 1:
                raise Misfit("its cache has been edited")
            return
        if type(cache) is not DynamicCache or cache.offloading:
            raise Misfit(f"it was given a {type(cache).__name__}")
        for layer in cache.layers:
            if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
                raise Misfit(f"its cache has a {type(layer).__name__}, and the sharded one holds only keys and values")
        if cache.get_seq_length():
            raise Misfit("it was given an ordinary cache that holds tokens")

    def _note(self, number: int, capacity: int, new: Tensor) -> Tensor:
        assert dtensor_methods.active.methods is not None
        shape = (*new.shape[:2], capacity, *new.shape[3:])
        layout = resolved(dtensor_methods.active.methods.inferred_layout(new))
        is_kept = cuts(layout) and all(cut.dim in (1, 3) for cut in cuts(layout).values())
        self._noted[number].append(Buffer(shape, new.dtype, Spec(self._mesh, layout, shape) if is_kept else None))
        return new.new_zeros(shape)

    def _traced_step(
        self, count: int, buffers: list[Tensor], start: Tensor, choosing: dict[str, Any] | None = None, **given: Any
    ) -> Any:
        """Takes the number of layers, their buffers, how many tokens those hold, and the model's arguments.

        It gives logits or, with the other arguments of `choose`, the results of that.
        """
        if choosing:  # the mask is that of all the steps to come
            mask = given["attention_mask"]
            given["attention_mask"] = mask & (torch.arange(mask.shape[1], device=mask.device) <= start)
        capacity = given["attention_mask"].shape[1]
        self._noted = [[] for _ in range(count)]
        layers = [
            Writing(capacity, start, buffers[2 * i : 2 * i + 2], partial(self._note, i, capacity)) for i in range(count)
        ]
        cache = given[str(cache_name(self._parameters))] = Cache(layers=layers)
        with substituting(LayerCaches(cache, lambda number, like: self._noted[number].extend(self._noted[like]))):
            output = self._forward(**given, use_cache=True, return_dict=True)
        if others := [name for name in output if name not in ("logits", *CACHE_NAMES)]:
            raise Untraceable(f"the sharded cache does not go with {others[0]}")
        if not buffers and any(len(noted) != 2 for noted in self._noted):
            raise Untraceable("some layers keep no keys and values")
        self._output_type = type(output)
        return choose(output.logits[:, -1], **choosing) if choosing else output.logits

    def prepare(self, count: int, buffers: list[Tensor], start: Tensor, given: dict[str, Any]) -> Any:
        """Traces a step, or raises a Misfit if that fails. If the call itself is wrong, eager mode will say so."""
        kind = self._model.training, tuple(given)
        if kind not in self._failed:
            self._step.prompt = [given[x] for x in _PER_TOKEN if buffers and x in given and given[x].shape[1] > 1]
            try:
                return self._step.prepare((count, buffers, start), given)
            except Exception as error:
                reason = first_sentence(error)
                if not isinstance(error, Untraceable):
                    raise Misfit(reason) from error
                self._failed[kind] = reason
        raise Misfit(self._failed[kind])

    def _probe(self, count: int, tokens: dict[str, Tensor], capacity: int) -> tuple[list[Buffer], bool]:
        """Traces a step with no buffers, to find the buffers that it needs and whether it takes chunks."""
        first = next(iter(tokens.values()))
        given = {name: x[:, :1].repeat_interleave(2, 1) for name, x in tokens.items()}
        given["attention_mask"] = first.new_ones(len(first), capacity, dtype=torch.bool)
        call, *_ = self.prepare(count, [], first.new_zeros((), dtype=torch.long), given)
        if call.trace not in self._probes:
            fusion = call.trace.definition.fusion
            ids = [val for val in fusion.inputs if (val.name in tokens and val.ndim == 2) or val.name == "start"]
            buffers = [buffer for pair in self._noted for buffer in pair]
            self._probes[call.trace] = buffers, not _surveys_the_prompt(fusion, ids)
        return self._probes[call.trace]

    def make_room(self, cache: Cache, tokens: dict[str, Tensor], needed: int) -> list[Stored]:
        old, first = stored_layers(cache), next(iter(tokens.values()))
        if old and old[0].capacity >= needed:
            return old
        capacity = max(2, min(CAPACITY, getattr(self._config, "max_position_embeddings", None) or CAPACITY))
        while capacity < needed:
            capacity *= 2
        kinds, _ = self._probe(len(cache.layers) or self._config.num_hidden_layers, tokens, capacity)
        buffers = [kind.zeros(first.device) for kind in kinds]
        cache.layers = list(map(Stored, buffers[::2], buffers[1::2]))
        cache.layer_class_to_replicate = None
        for before, after in zip(old, cache.layers, strict=False):
            after.length = before.length
            for source, target in zip(before.buffers, after.buffers, strict=True):
                shard_of(target)[:, :, : before.length] = shard_of(source)[:, :, : before.length]
        return cache.layers

    def _takes_chunks(self, tokens: dict[str, Tensor], mask: Tensor, layers: list[Stored]) -> bool:
        """Tells whether a prompt gives the same in pieces."""
        if not is_stock(self._model) or not _is_causal(self._config):
            return False
        if "position_ids" not in tokens and not mask.all():  # the model may count positions along the mask
            return False
        return self._probe(len(layers), tokens, layers[0].capacity)[1]

    def __call__(self, named: dict[str, Any], cache: Any) -> Any:
        """Runs a call. If it has to go another way, this raises a Misfit and leaves the cache's contents alone."""
        cache = DynamicCache(config=self._model.config) if cache is None else cache
        self.require_fit(named, cache)
        tokens = {name: named[name] for name in _PER_TOKEN if name in named}
        first, start = next(iter(tokens.values())), int(cache.get_seq_length())
        batch, count = first.shape[:2]
        device = first.device
        keep = named.get("logits_to_keep", 0)
        shapes = [x.shape[:2] for x in tokens.values()]
        if not count or any(shape not in [(batch, count), (1, count)] for shape in shapes):
            raise Misfit("the sharded cache takes one position for each token")
        if "attention_mask" in named and named["attention_mask"].shape != (batch, start + count):
            raise Misfit("the sharded cache takes a mask with a column for each token")
        tokens = {name: x.expand(batch, *x.shape[1:]) for name, x in tokens.items()}
        layers = self.make_room(cache, tokens, start + count)
        buffers, capacity = [x for layer in layers for x in layer.buffers], layers[0].capacity
        mask = torch.zeros(batch, capacity, dtype=torch.bool, device=device)
        mask[:, : start + count] = named.get("attention_mask", True)
        size = PIECE if count > PIECE and self._takes_chunks(tokens, mask[:, : start + count], layers) else count
        wants_last = isinstance(keep, int) and keep == 1 and "logits_to_keep" in self._parameters
        pieces = []
        for done in range(0, count, size):
            given: dict[str, Any] = {name: _dense(x[:, done : done + size]) for name, x in tokens.items()}
            given |= {"attention_mask": mask} | ({"logits_to_keep": 1} if wants_last else {})
            call, *arguments = self.prepare(len(layers), buffers, torch.tensor(start + done, device=device), given)
            with FailingTogether(self._step.ranks):
                pieces.append(call(*arguments))
        for layer in layers:
            layer.length = start + count
        kept = slice(-keep, None) if isinstance(keep, int) else keep
        logits = pieces[-1] if wants_last else torch.cat(pieces, 1)[:, kept]
        field = cache_name([x.name for x in fields(self._output_type)])
        return self._output_type(logits=logits, **{str(field): cache})


class Stride:
    """Decodes a token at a time after a prompt. Its program is bound to tensors that it overwrites."""

    def __init__(self, steps: Steps, cache: Cache, prompt: dict[str, Any]) -> None:
        self._steps, self._cache, ids = steps, cache, prompt["input_ids"]
        self._layers, self._prompt_mask = stored_layers(cache), prompt.get("attention_mask")
        last = {name: prompt[name][:, -1:].expand(len(ids), 1) for name in _PER_TOKEN if name in prompt}
        self._tokens = {name: _dense(x) for name, x in last.items()}
        self._start = ids.new_zeros((), dtype=torch.long)
        self._bound: Callable[[bool], Any] | None = None

    def _bind(self, choosing: dict[str, Any]) -> Callable[[bool], Any]:
        layers = self._layers = self._steps.make_room(self._cache, self._tokens, self._layers[0].length + 1)
        mask = self._start.new_ones(len(self._tokens["input_ids"]), layers[0].capacity, dtype=torch.bool)
        if self._prompt_mask is not None:
            mask[:, : self._prompt_mask.shape[1]] = self._prompt_mask
        given = self._tokens | {"attention_mask": mask, "choosing": choosing}
        buffers = [x for layer in layers for x in layer.buffers]
        call, *arguments = self._steps.prepare(len(layers), buffers, self._start, given)
        return call.repeated(*arguments)

    def __call__(self, tokens: Tensor, choosing: dict[str, Any], may_have_changed: bool) -> Sequence[Tensor]:
        """Feeds one token of each sequence, and gives the results of `choose`."""
        length = self._layers[0].length
        self._start.fill_(length)
        self._tokens["input_ids"].copy_(tokens[:, None])
        if "position_ids" in self._tokens:
            self._tokens["position_ids"].add_(1)
        with FailingTogether(lambda: set(self._steps.ranks)):
            chosen = self._bound(may_have_changed) if self._bound and length < self._layers[0].capacity else None
            if chosen is None:
                self._bound = self._bind(choosing)
                chosen = self._bound(False)
        for layer in self._layers:
            layer.length = length + 1
        return chosen
