"""Keeps a cache that will be dropped away from a model's layers, which then hold no state and can be traced once.

An empty cache gives back the keys and values that it is given. If the model does anything else with it, during the
layers or after them, the trace starts again with the real one.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from meshfuser._frontends.pytorch.layers.body import CallsDoNotSuit
from meshfuser._frontends.pytorch.layers.repeats import Stateless
from meshfuser._frontends.pytorch.layers.twins import peek


class _Forsaken(DynamicCache):
    """What the real cache becomes, since it lacks the layers' keys and values."""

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


def _are_numbered_apart(layers: Sequence[nn.Module]) -> bool:
    numbers = [{vars(part).get("layer_idx") for part in layer.modules()} - {None} for layer in layers]
    return sum(map(len, numbers)) == len(set().union(*numbers))


class UnkeptCache(Stateless):
    """Stands for an empty cache in the calls of the layers, for one trace."""

    def __init__(self) -> None:
        self._called: set[int] = set()
        self._filled: set[int] = set()

    def for_layer(self, layer: nn.Module, siblings: Sequence[nn.Module], argument: Any) -> Any:
        """Gives what a layer gets in place of one of its arguments."""
        if not self._called and _is_empty(argument) and _are_numbered_apart(siblings):
            argument.__class__ = _Forsaken
        if type(argument) is not _Forsaken:
            return argument
        if id(layer) in self._called:
            raise CallsDoNotSuit
        self._called.add(id(layer))
        return self

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if peek(layer_idx) in self._filled:
            raise CallsDoNotSuit
        self._filled.add(peek(layer_idx))
        return keys.clone(memory_format=torch.contiguous_format), values.clone(memory_format=torch.contiguous_format)

    @property
    def __class__(self) -> type:  # type: ignore[override]
        return DynamicCache

    def __getattr__(self, name: str) -> NoReturn:
        raise CallsDoNotSuit if hasattr(DynamicCache, name) or name == "layers" else AttributeError(name)

    def __len__(self) -> NoReturn:
        raise CallsDoNotSuit
