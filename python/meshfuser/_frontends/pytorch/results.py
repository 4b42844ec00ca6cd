"""How a value leaves a definition."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshfuser import _torch
from meshfuser._core import Val
from meshfuser._dtensors import OwnSpec
from meshfuser._frontends.pytorch.builder import Builder
from meshfuser._ops.placing import Place
from meshfuser._ops.views import Reshape, viewed
from meshfuser._strides import dense_strides, memory_order


@dataclass(frozen=True)
class Result:
    meta: Tensor
    device: torch.device
    is_dtensor: bool
    requires_grad: bool = False
    own_spec: OwnSpec | None = None

    @staticmethod
    def like(x: Tensor, is_dtensor: bool, requires_grad: bool = False) -> "Result":
        """In the same order in memory, with no gaps or repeats."""
        strides = dense_strides(x.shape, None if x.is_contiguous() else memory_order(x.stride()))
        with _torch.without_modes():
            meta = torch.empty_strided(x.shape, strides, dtype=x.dtype, device="meta")
        return Result(meta, x.device, is_dtensor, requires_grad)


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
        return b.apply(Place(order=tuple(memory_order(result.meta.stride())), copies=copies, **placing), val)
