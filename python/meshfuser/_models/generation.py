"""Runs a Hugging Face decoder against a sharded cache, in steps of fixed shapes, so that any prompt reuses them."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy
import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, StaticLayer

from meshfuser import _dtensors
from meshfuser._frontends.pytorch import dtensor_methods
from meshfuser._frontends.pytorch.compiled import Compiled
from meshfuser._frontends.pytorch.trace import Outputs
from meshfuser._models.sharded import Spec, from_first_rank, shard_of, spec_of
from meshfuser._runtime import failures
from meshfuser._sharding.propagate import cuts
from meshfuser._sharding.reshard import resolved

CHUNK = 32  # a prompt is taken this many tokens at a time
CAPACITY = 2048  # of a new cache, in tokens. It doubles when it is full
_PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")
_CACHE_NAMES = ("cache", "past_key_values")  # transformers has renamed it
_UNDERSTOOD = {*_PER_TOKEN, "attention_mask", "cache", "use_cache", "logits_to_keep", "return_dict", "cache_position"}


def _cache_name(among: Sequence[str]) -> str:
    return next((name for name in _CACHE_NAMES if name in among), _CACHE_NAMES[-1])


def _summary(argument: Any) -> str:
    """Of tokens and numbers, which every rank must be given alike. A streamer, say, may be one rank's own."""
    if isinstance(argument, Tensor) and not argument.is_floating_point():
        return (
            f"a tensor of shape {list(argument.shape)} with the checksum {hash(tuple(argument.flatten().tolist())):x}"
        )
    return repr(argument) if isinstance(argument, int | float) else ""


@dataclass(frozen=True)
class _Buffer:
    """How one layer's keys or values are stored."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    spec: Spec | None

    def zeros(self, device: torch.device) -> Tensor:
        shape = self.spec.local_shape if self.spec else self.shape
        if device.type == "cpu" and 0 not in shape:  # NumPy's zeros take no memory until they are written
            local = torch.from_numpy(numpy.zeros((*shape[:-1], shape[-1] * self.dtype.itemsize), "uint8")).view(
                self.dtype
            )
        else:
            local = torch.zeros(shape, dtype=self.dtype, device=device)
        return self.spec.wrap(local) if self.spec else local


class _Writing(StaticLayer):
    """A layer of the cache as the traced model sees it. Without buffers, it notes what they have to be."""

    def __init__(
        self, capacity: int, start: Tensor, buffers: Sequence[Tensor], note: Callable[[Tensor], Tensor]
    ) -> None:
        self.max_cache_len, self.cumulative_length, self.is_initialized = capacity, start, True
        self._buffers, self._note = buffers, note

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        positions = torch.arange(keys.shape[2], device=keys.device) + self.cumulative_length
        self.keys, self.values = self._buffers or map(self._note, (keys, values))
        return self.keys.index_copy_(2, positions, keys), self.values.index_copy_(2, positions, values)


class _Stored(DynamicLayer):
    """A layer of the cache as the caller sees it. Only the first `length` tokens of its buffers count."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values, self.length, self.is_initialized = keys, values, 0, True

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError("this cache is sharded, and serves only the model that made it")

    def get_seq_length(self) -> int:
        return self.length

    def reset(self) -> None:
        self.length = 0

    def crop(self, count: int) -> None:
        self.length = min(self.length, count) if count > 0 else max(self.length + count, 0)

    def reorder_cache(self, rows: Tensor) -> None:
        for local in map(shard_of, (self.keys, self.values)):
            local[:, :, : self.length] = local[rows.to(local.device), :, : self.length]

    def batch_select_indices(self, rows: Tensor) -> None:
        def selected(x: Tensor) -> Tensor:
            local, spec = shard_of(x)[rows], spec_of(x)
            return Spec(spec.mesh, spec.layout, (len(local), *spec.shape[1:])).wrap(local) if spec else local

        self.keys, self.values = selected(self.keys), selected(self.values)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.keys)).repeat_interleave(repeats))


class Decoder:
    """A causal language model's forward. A call that needs no gradient, and wants only logits, goes by steps."""

    def __init__(self, model: Any, forward: Callable[..., Any], mesh: Any) -> None:
        self._forward, self._mesh, self._config = forward, mesh, model.config.get_text_config(decoder=True)
        self._model, self._whole = model, Compiled(forward, Outputs(gathers=True))
        self._parameters = list(inspect.signature(forward).parameters)
        self._steps: dict[tuple[str, ...], Compiled] = {}
        self._buffers: dict[tuple[Any, ...], list[_Buffer]] = {}
        self._noted: list[_Buffer] = []
        self._generate = model.generate
        self._period: object = None
        # Transformers marks the models whose attention is right when a cache has more room than tokens.
        self._takes_cache = getattr(model, "_can_compile_fullgraph", False) and not model.config.is_encoder_decoder
        if not self._takes_cache:
            model.generation_config.use_cache = False

    def _named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = dict(zip(self._parameters, args, strict=False)) | kwargs
        named["cache"] = next((named[name] for name in _CACHE_NAMES if named.get(name) is not None), None)
        named.pop("past_key_values", None)
        return {
            name: x for name, x in named.items() if x is not None and not (x is False and name.startswith("output_"))
        }

    def plan(self, *args: Any, **kwargs: Any) -> Any:
        """That of a call with no cache."""
        return self._whole.plan(**self._named(args, kwargs) | {"use_cache": False})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if dtensor_methods.active.methods:
            return self._forward(*args, **kwargs)
        with failures.FailingTogether(self._whole.ranks):
            return self._call(self._named(args, kwargs))

    def _call(self, named: dict[str, Any]) -> Any:
        cache, mask = named.get("cache"), named.get("attention_mask")
        obstacles = sorted(named.keys() - _UNDERSTOOD) + ["gradients"] * torch.is_grad_enabled()
        obstacles += ["this model"] * (not self._takes_cache) + ["a 4-D mask"] * (getattr(mask, "ndim", 2) != 2)
        if cache is not None and obstacles:
            raise RuntimeError(f"a sharded cache does not go with {' or '.join(obstacles)}. Pass use_cache=False")
        if cache is None and (obstacles or not named.get("use_cache", getattr(self._config, "use_cache", False))):
            return self._whole(**named | {"use_cache": False})
        return self._by_steps(named, DynamicCache() if cache is None else cache)

    def _note(self, new: Tensor, capacity: int) -> Tensor:
        assert dtensor_methods.active.methods is not None
        shape = (*new.shape[:2], capacity, *new.shape[3:])
        layout = resolved(dtensor_methods.active.methods.inferred_layout(new))
        is_kept = cuts(layout) and all(cut.dim in (1, 3) for cut in cuts(layout).values())
        self._noted.append(_Buffer(shape, new.dtype, Spec(self._mesh, layout, shape) if is_kept else None))
        return new.new_zeros(shape)

    def _step(self, names: tuple[str, ...]) -> Compiled:
        """It takes the tensors of those names, then the mask, the count of cached tokens and the buffers."""

        def step(*tensors: Tensor) -> Tensor:
            (mask, start, *buffers), count = tensors[len(names) :], self._config.num_hidden_layers
            capacity = mask.shape[1]
            layers = [
                _Writing(capacity, start, buffers[2 * i : 2 * i + 2], lambda new: self._note(new, capacity))
                for i in range(count)
            ]
            given: dict[str, Any] = dict(zip(names, tensors, strict=False))
            given[_cache_name(self._parameters)] = Cache(layers=layers)
            output = self._forward(**given, attention_mask=mask, use_cache=True, return_dict=True)
            self._output_type = type(output)
            return output.logits

        if names not in self._steps:
            self._steps[names] = Compiled(step, Outputs(gathers=True), watched=[self._model])
        self._steps[names].period = self._period
        return self._steps[names]

    def _make_room(self, cache: Any, tokens: dict[str, Tensor], needed: int) -> list[_Stored]:
        old, first = cache.layers, next(iter(tokens.values()))
        is_ours = bool(old) and isinstance(old[0], _Stored)
        if is_ours and old[0].keys.shape[2] >= needed:
            return old
        if not is_ours and cache.get_seq_length():
            raise RuntimeError("this cache was filled by another model. Start from an empty one")
        capacity = min(CAPACITY, getattr(self._config, "max_position_embeddings", None) or CAPACITY)
        while capacity < needed:
            capacity *= 2
        key = len(first), capacity, self._model.dtype, torch.is_autocast_enabled(first.device.type)
        if key not in self._buffers:
            self._noted, probe = [], [x[:, :1] for x in tokens.values()]
            self._steps.pop(tuple(tokens), None)
            self._step(tuple(tokens)).prepare(
                [*probe, first.new_ones(len(first), capacity, dtype=torch.bool), first.new_zeros((), dtype=torch.long)],
                {},
            )
            self._buffers[key] = self._noted
        buffers = [buffer.zeros(first.device) for buffer in self._buffers[key]]
        cache.layers, cache.layer_class_to_replicate = list(map(_Stored, buffers[::2], buffers[1::2])), None
        for before, after in zip(old if is_ours else (), cache.layers, strict=False):
            after.length = before.length
            for source, target in [(before.keys, after.keys), (before.values, after.values)]:
                shard_of(target)[:, :, : before.length] = shard_of(source)[:, :, : before.length]
        return cache.layers

    def _by_steps(self, named: dict[str, Any], cache: Any) -> Any:
        tokens = {name: named[name] for name in _PER_TOKEN if name in named}
        first, start = next(iter(tokens.values())), int(cache.get_seq_length())
        (batch, count), device, keep = first.shape[:2], first.device, named.get("logits_to_keep", 0)
        if "position_ids" in self._parameters and "position_ids" not in tokens:
            tokens["position_ids"] = torch.arange(start, start + count, device=device)[None]
        tokens = {name: x.expand(batch, *x.shape[1:]) for name, x in tokens.items()}
        layers = self._make_room(cache, tokens, start + count)
        buffers, capacity = [x for layer in layers for x in (layer.keys, layer.values)], layers[0].keys.shape[2]
        mask = torch.ones(batch, capacity, dtype=torch.bool, device=device)
        if "attention_mask" in named:
            mask[:, : start + count] = named["attention_mask"][:, : start + count]
        wants_last, pieces, done = isinstance(keep, int) and keep == 1 and "logits_to_keep" in self._parameters, [], 0
        while done < count:
            size = CHUNK if count - done > 1 and start + done + CHUNK <= capacity else 1
            real = min(size, count - done)
            # The padding repeats the last token. No real one attends to it, and later ones overwrite it.
            chosen = torch.arange(done, done + size, device=device).clamp_(max=count - 1)
            inputs = {name: x.index_select(1, chosen) for name, x in tokens.items()}
            if wants_last and size > 1:
                inputs["logits_to_keep"] = torch.tensor([real - 1], device=device)
            logits = self._step(tuple(inputs))(
                *inputs.values(), mask, torch.tensor(start + done, device=device), *buffers
            )
            pieces.append(logits[:, :real])
            done += real
        for layer in layers:
            layer.length = start + count
        logits = (
            pieces[-1] if wants_last else torch.cat(pieces, 1)[:, slice(-keep, None) if isinstance(keep, int) else keep]
        )
        output = self._output_type(logits=logits, **{_cache_name([x.name for x in fields(self._output_type)]): cache})
        return output if named.get("return_dict", True) else output.to_tuple()

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Every rank first takes the first one's random state. Otherwise they would sample apart."""
        ranks = _dtensors.mesh_of(self._mesh).ranks
        with failures.together(ranks) as agreed:
            summaries = {name: _summary(x) for name, x in [*enumerate(args), *sorted(kwargs.items())]}
            agreed += ["generates", *(f"has for argument {name} {text}" for name, text in summaries.items() if text)]
        for source in [torch, *[torch.cuda] * (self._mesh.device_type == "cuda")]:
            source.set_rng_state(from_first_rank(source.get_rng_state(), self._mesh))
        self._period = object()  # looking over a whole model for changes would take a tenth of each token's time
        try:
            with failures.together(ranks):  # a streamer, say, may fail between two steps
                return self._generate(*args, **kwargs)
        finally:
            self._period = None
