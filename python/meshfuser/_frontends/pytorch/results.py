"""Describes the results of a trace, and gives each the memory order and the aliasing that it has in eager mode."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshfuser._base.strides import memory_order
from meshfuser._compiler.dtensors import OwnSpec
from meshfuser._core import Val
from meshfuser._frontends.pytorch.builder import Builder
from meshfuser._frontends.pytorch.geometry import Geometry
from meshfuser._frontends.pytorch.values import Memory, Traced
from meshfuser._ops.placing import Place
from meshfuser._ops.views import Reshape, viewed


@dataclass(frozen=True)
class Result:
    geometry: Geometry
    device: torch.device
    is_dtensor: bool
    requires_grad: bool = False
    own_spec: OwnSpec | None = None

    @staticmethod
    def like(x: Tensor, is_dtensor: bool, requires_grad: bool = False) -> "Result":
        """Describes a result like `x`, in the same order in memory, with no gaps or repeats."""
        return Result(Geometry.of(x).dense(), x.device, is_dtensor, requires_grad)


@dataclass(frozen=True)
class ViewOfResult:
    """Describes a result in the memory of the one at `base`, so that a write to either shows in both."""

    base: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, base: Tensor) -> Tensor:
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


def views_of_results(results: Mapping[int, Traced]) -> dict[int, ViewOfResult]:
    """Finds, by position, the results that are views into another result which fills its memory.

    Strides do not describe a complex view, which may be conjugated.
    """
    bases: dict[Memory, int] = {}
    for position, x in results.items():
        own, whole = x.geometry, x.memory.geometry
        if own.is_dense and own.count * own.dtype.itemsize == whole.count * whole.dtype.itemsize > 0:
            bases.setdefault(x.memory, position)
    return {
        position: ViewOfResult(base, x.geometry.shape, x.geometry.strides, x.geometry.offset)
        for position, x in results.items()
        if (base := bases.get(x.memory, position)) != position and x.dtype is results[base].dtype and not x.is_complex()
    }


class Handover:
    """Gives each result memory of its own, which none of the values in `taken` has."""

    def __init__(self, b: Builder, taken: Iterable[Val]) -> None:
        self._b, self._taken = b, set(map(viewed, taken))

    def __call__(self, val: Val, result: Result, may_share: bool = False, **placing: Any) -> Val:
        b, source = self._b, viewed(val)
        b.origin = ""
        b.applied.clear()
        if any(flag and extent > 1 for flag, extent in zip(val.broadcast, val.shape, strict=True)):
            val = b.apply(Reshape(tuple(val.shape)), val)  # its repeats must become elements
        copies = source in self._taken and not may_share
        self._taken.add(source)
        return b.apply(Place(order=tuple(memory_order(result.geometry.strides)), copies=copies, **placing), val)
