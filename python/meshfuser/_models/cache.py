"""Defines the sharded key-value cache, in the forms that a traced model and its caller see."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, StaticLayer

from meshfuser._models.spec import Spec, shard_of, spec_of


@dataclass(frozen=True)
class Buffer:
    """Describes how one layer's keys or values are stored."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    spec: Spec | None

    def zeros(self, device: torch.device) -> Tensor:
        shape = self.spec.local_shape if self.spec else self.shape
        if device.type == "cpu" and 0 not in shape:  # NumPy's zeros take no memory until they are written
            zeros = numpy.zeros((*shape[:-1], shape[-1] * self.dtype.itemsize), "uint8")
            local = torch.from_numpy(zeros).view(self.dtype)
        else:
            local = torch.zeros(shape, dtype=self.dtype, device=device)
        return self.spec.wrap(local) if self.spec else local


class Writing(StaticLayer):
    """A layer of the cache as the traced model sees it. Without buffers, it notes what they have to be."""

    def __init__(
        self, capacity: int, start: Tensor, buffers: Sequence[Tensor], note: Callable[[Tensor], Tensor]
    ) -> None:
        self.max_cache_len, self.cumulative_length, self.is_initialized = capacity, start, True
        self.buffers, self._note = buffers, note
        if buffers:
            self.keys, self.values = buffers

    def write(self, buffers: Sequence[Tensor], start: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        all_keys, all_values = buffers or map(self._note, (keys, values))
        positions = torch.arange(keys.shape[2], device=keys.device) + start
        positions = positions.clamp(0, all_keys.shape[2] - 1)  # there is room, and this spares a check of that
        return all_keys.index_copy_(2, positions, keys), all_values.index_copy_(2, positions, values)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys, self.values = self.write(self.buffers, self.cumulative_length, keys, values)
        return self.keys, self.values


def _like(buffer: Tensor, local: Tensor) -> Tensor:
    """Wraps some rows or tokens of a buffer's shard. A buffer is never cut along those two axes."""
    if (spec := spec_of(buffer)) is None:
        return local
    return replace(spec, shape=(len(local), spec.shape[1], local.shape[2], spec.shape[3])).wrap(local)


def _whole(x: Any) -> Tensor:
    return x.full_tensor() if spec_of(x) else x


class Stored(DynamicLayer):
    """A layer of the cache as the caller sees it. Its keys and values are the first `length` tokens of its buffers."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.buffers, self.length, self.is_initialized = [keys, values], 0, True

    @property
    def capacity(self) -> int:
        return self.buffers[0].shape[2]

    def _tokens(self, which: int) -> Tensor:
        return _like(self.buffers[which], shard_of(self.buffers[which])[:, :, : self.length])

    def _replace(self, name: str, x: Tensor) -> None:
        """Sets the keys or the values, and so turns this layer into an ordinary, replicated one."""
        state = {"keys": self.keys, "values": self.values} | {name: x}
        self.__class__ = DynamicLayer
        self.__dict__ = {name: _whole(x) for name, x in state.items()}
        self.dtype, self.device, self.is_initialized = x.dtype, x.device, True

    keys = property(lambda self: self._tokens(0), lambda self, x: self._replace("keys", x))
    values = property(lambda self: self._tokens(1), lambda self, x: self._replace("values", x))

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._replace("keys", self.keys)
        return self.update(keys, values, *args, **kwargs)

    def get_seq_length(self) -> int:
        return self.length

    def reset(self) -> None:
        self.length = 0

    def crop(self, count: int) -> None:
        self.length = min(self.length, count) if count > 0 else max(self.length + count, 0)

    def reorder_cache(self, rows: Tensor) -> None:
        for local in map(shard_of, self.buffers):
            local[:, :, : self.length] = local[rows.to(local.device), :, : self.length]

    def batch_select_indices(self, rows: Tensor) -> None:
        self.buffers = [_like(x, shard_of(x)[rows]) for x in self.buffers]

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.buffers[0])).repeat_interleave(repeats))


def stored_layers(cache: object) -> list[Stored]:
    return [layer for layer in getattr(cache, "layers", ()) if isinstance(layer, Stored)]


def make_ordinary(cache: Any, config: Any) -> None:
    """Turns a sharded cache, in place, into one that eager code can go on with."""
    if not stored_layers(cache):
        return
    ordinary = DynamicCache(config=config)
    for number, layer in enumerate(cache.layers):
        if layer.get_seq_length():
            ordinary.update(_whole(layer.keys), _whole(layer.values), number)
    vars(cache).update(vars(ordinary))
