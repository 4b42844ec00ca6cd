"""Describes the shapes and strides of traced tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshfuser._base import _torch
from meshfuser._base.strides import Strides, dense_strides, memory_order, same_strides
from meshfuser._base.symbols import current, is_symbolic, pinned
from meshfuser._frontends.pytorch.symints import ours, theirs


@dataclass(frozen=True)
class Geometry:
    """Describes all of a tensor but its values and its device. The numbers may be symbols."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: Strides
    offset: int = 0

    @staticmethod
    def of(x: Tensor) -> "Geometry":
        return Geometry(x.dtype, ours(x.shape), ours(x.stride()), ours(x.storage_offset()))

    @property
    def is_symbolic(self) -> bool:
        return any(map(is_symbolic, (*self.shape, *self.strides, self.offset)))

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        """Tells whether it fills its memory from the start, with no repeats."""
        return same_strides(self.shape, self.strides, self.dense().strides) and not self.offset

    def mapped(self, function: Callable[[int], int]) -> "Geometry":
        shape, strides = (tuple(map(function, numbers)) for numbers in (self.shape, self.strides))
        return Geometry(self.dtype, shape, strides, function(self.offset))

    def dense(self) -> "Geometry":
        """Gives the geometry of a copy in the same order in memory, with no gaps or repeats."""
        pairs = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        is_contiguous = 0 in self.shape or all(extent == 1 or stride == dense for extent, stride, dense in pairs)
        order = None if is_contiguous else memory_order(self.strides)
        return Geometry(self.dtype, self.shape, dense_strides(self.shape, order))

    def meta(self) -> Tensor:
        shape, strides, offset = theirs((self.shape, self.strides, self.offset))
        with _torch.without_modes():
            meta = torch.empty_strided(shape, strides, dtype=self.dtype, device="meta")
            return meta.as_strided(shape, strides, offset) if is_symbolic(self.offset) or self.offset else meta

    def stretched(self, shape: Sequence[int]) -> "Geometry":
        """Rewrites a geometry of plain numbers in terms of a symbolic shape that has the same current value."""
        if not any(map(is_symbolic, shape)):
            return self
        strides = []
        for extent, stride in zip(self.shape, self.strides, strict=True):
            inner = math.prod(n for n, step in zip(shape, self.strides, strict=True) if 0 < step < stride)
            if current(inner) != stride and extent > 1 and stride:  # it has gaps
                return Geometry(self.dtype, tuple(map(pinned, shape)), self.strides, self.offset)
            strides.append(inner if current(inner) == stride else stride)
        return Geometry(self.dtype, tuple(shape), tuple(strides), self.offset)


def replaced(x: Any, for_geometry: Callable[[Geometry], Any], for_other: Callable[[Any], Any]) -> Any:
    """Maps the leaves of an op's arguments or results, in which geometries stand for the tensors."""
    if type(x) is Geometry:
        return for_geometry(x)
    if type(x) is dict:
        return {name: replaced(value, for_geometry, for_other) for name, value in x.items()}
    return [replaced(item, for_geometry, for_other) for item in x] if type(x) in (list, tuple) else for_other(x)


def geometries_in(x: Any) -> list[Geometry]:
    found: list[Geometry] = []
    replaced(x, found.append, id)
    return found
