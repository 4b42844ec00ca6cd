"""Defines torch ops for those of the compiler's that ATen lacks. Outside a trace they run as any other does."""

import torch
from torch import Tensor

from meshfuser._ops import packing

_library = torch.library.Library("meshfuser", "FRAGMENT")


def _empty_weight(packed: Tensor, depth: int, dtype: torch.dtype) -> Tensor:
    return packed.new_empty(*packed.shape[:-3], packed.shape[-1], depth, dtype=dtype)


def _dequantize(packed: Tensor, depth: int, dtype: torch.dtype) -> Tensor:
    return _empty_weight(packed, depth, dtype).copy_(packing.unpack(packed, depth))


def _largest(x: Tensor, k: int) -> Tensor:
    """Gives the values of `topk`. With no indices, whose order among ties is torch's own, the axis can stay sharded."""
    return x.topk(k).values


_library.define("dequantize(Tensor packed, int depth, ScalarType dtype) -> Tensor")
_library.impl("dequantize", _dequantize, "CompositeExplicitAutograd")
_library.impl("dequantize", _empty_weight, "Meta")
_library.define("largest(Tensor x, int k) -> Tensor")
_library.impl("largest", _largest, "CompositeExplicitAutograd")

dequantize, largest = torch.ops.meshfuser.dequantize, torch.ops.meshfuser.largest
