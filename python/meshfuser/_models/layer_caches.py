"""Gives a model's layers stand-ins for its cache that hold no Python state, so that a layer can be traced once.

If the model does anything with one but update its own part, the trace starts again with the real cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from meshfuser._frontends.pytorch.layers.body import CallsDoNotSuit
from meshfuser._frontends.pytorch.layers.substitutes import Stateless, Substitution
from meshfuser._frontends.pytorch.layers.twins import peek
from meshfuser._models.cache import Writing

_NUMBER = "layer_idx"


def _numbers(layer: nn.Module) -> set[int]:
    return {vars(part).get(_NUMBER) for part in layer.modules()} - {None}  # type: ignore[return-value]


def _are_numbered_apart(layers: Sequence[nn.Module]) -> bool:
    numbers = list(map(_numbers, layers))
    return sum(map(len, numbers)) == len(set().union(*numbers))


class _OnlyUpdated(Stateless):
    """Passes for a cache, of which nothing but `update` may be used."""

    _like: type = DynamicCache

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._like

    def __getattr__(self, name: str) -> NoReturn:
        raise CallsDoNotSuit if hasattr(DynamicCache, name) or name == "layers" else AttributeError(name)

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            raise CallsDoNotSuit
        object.__setattr__(self, name, value)

    def __len__(self) -> NoReturn:
        raise CallsDoNotSuit


class _Forsaken(DynamicCache):
    """Replaces the class of the real cache, which lacks the layers' keys and values, so that any use raises."""

    def __getattribute__(self, name: str) -> Any:
        if name != "__class__" and (hasattr(DynamicCache, name) or name in object.__getattribute__(self, "__dict__")):
            raise CallsDoNotSuit
        return object.__getattribute__(self, name)


def _is_empty(x: Any) -> bool:
    if type(x) is not DynamicCache or x.offloading:
        return False
    return all(
        type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and not layer.is_initialized for layer in x.layers
    )


class UnkeptCache(_OnlyUpdated, Substitution):
    """Stands for an empty cache that will be dropped, which just gives back the keys and values that it is given."""

    def __init__(self) -> None:
        self._called: set[int] = set()
        self._filled: set[int] = set()

    def for_layer(self, layer: nn.Module, siblings: Sequence[nn.Module], argument: Any) -> Any:
        if not self._called and _is_empty(argument) and _are_numbered_apart(siblings):
            argument.__class__ = _Forsaken
        if type(argument) is not _Forsaken:
            return argument
        if id(layer) in self._called:
            raise CallsDoNotSuit
        self._called.add(id(layer))
        return self

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if peek(layer_idx, _NUMBER) in self._filled:
            raise CallsDoNotSuit
        self._filled.add(peek(layer_idx, _NUMBER))
        return keys.clone(memory_format=torch.contiguous_format), values.clone(memory_format=torch.contiguous_format)


class LayerCaches(Substitution):
    """Gives each layer only its own part of a cache of `Writing` layers."""

    def __init__(self, cache: Cache, copy_notes: Callable[[int, int], None]) -> None:
        """`copy_notes` takes the number of a layer whose Python does not run, and that of one which is like it."""
        self._cache, self._copy_notes = cache, copy_notes
        self._number = -1  # of the layer that is being called

    def for_layer(self, layer: nn.Module, siblings: Sequence[nn.Module], argument: Any) -> Any:
        if argument is not self._cache:
            return argument
        numbers = _numbers(layer)
        if len(numbers) != 1 or not numbers <= set(range(len(self._cache.layers))):
            return argument
        (self._number,) = numbers
        own = self._cache.layers[self._number]
        return _LayerCache(self, tuple(own.buffers), own.cumulative_length)

    def note_twin(self, layer: nn.Module, model: nn.Module) -> None:
        for number, like in zip(_numbers(layer), _numbers(model), strict=False):
            self._copy_notes(number, like)

    def own_part(self, number: Any) -> Writing:
        if peek(number, _NUMBER) != self._number:
            raise CallsDoNotSuit
        return self._cache.layers[self._number]


@dataclass(eq=False)
class _LayerCache(_OnlyUpdated):
    _caches: LayerCaches
    _buffers: tuple[Tensor, ...]
    _start: Tensor
    _like = Cache

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self._caches.own_part(layer_idx).write(self._buffers, self._start, keys, values)
