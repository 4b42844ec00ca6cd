"""Implements `meshfuser.quantize` and `meshfuser.dequantize`."""

import torch
from torch import Tensor

from meshfuser._frontends.pytorch import own_ops
from meshfuser._ops import packing


def quantize(weight: Tensor, format: str) -> Tensor:
    """Rounds a weight [..., n, k] to "int8" or "int4", and packs it as int16 [..., ceil(k / 32), 17 or 9, n]."""
    bits = packing.bits_of_format(format)
    if not isinstance(weight, Tensor) or weight.ndim < 2 or not weight.is_floating_point():
        found = f"{weight.dtype} {list(weight.shape)}" if isinstance(weight, Tensor) else type(weight).__name__
        raise TypeError(f"quantize takes a float weight [..., n, k], but got {found}")
    if hasattr(weight, "full_tensor"):
        raise TypeError("quantize takes a plain tensor. Quantize the whole weight, and then shard the result")
    return packing.pack(weight.detach(), bits)


def dequantize(packed: Tensor, depth: int | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
    """Gives the weight [..., n, depth] that `quantize` packed. `depth` is needed if it is no multiple of 32.

    In a compiled function, a product with the result or a lookup in it reads the packed weight itself.
    """
    if packed.dtype is not torch.int16 or packed.ndim < 3 or packed.shape[-2] not in packing.HEIGHTS:
        raise TypeError(f"dequantize takes what quantize gives, but got {packed.dtype} {list(packed.shape)}")
    groups = int(packed.shape[-3])
    depth = groups * packing.GROUP if depth is None else int(depth)
    if packing.groups_of(depth) != groups or not dtype.is_floating_point:
        raise ValueError(f"{groups} groups of {packing.GROUP} floats cannot give a depth of {depth} in {dtype}")
    return own_ops.dequantize(packed, depth, dtype)
