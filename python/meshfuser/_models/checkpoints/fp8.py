"""Presents a checkpoint's FP8 weights and their scales as float tensors, which are dequantized as they are read.

This happens under the stored names, before any conversion. So experts that are stacked, and projections that are
joined or split, keep their own blocks.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from meshfuser._models.checkpoints.deferred import Deferred, Region

METHODS = ("fp8", "mxfp8", "fbgemm_fp8")  # values of a quantization_config's quant_method
DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
# A byte is a power of two, as float8_e8m0fnu is.
_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.float8_e8m0fnu, torch.uint8)
_DEFAULT_BLOCK = (128, 128)  # as in transformers
_ELEMENTS_AT_ONCE = 1 << 20  # it bounds the float32 temporaries


def scale_names(weight: str) -> list[str]:
    """Gives the names that a weight's scale may have. Despite its name, `_scale_inv` too is multiplied by."""
    # Other tensors that end in `_scale`, such as those of FBGEMM's stacked experts, have their axes in other orders.
    return [f"{weight}_scale_inv", f"{weight}_scale"] if weight.endswith("weight") else [f"{weight}_scale_inv"]


def _activation_scale_names(weight: str) -> list[str]:
    module = weight.removesuffix("weight")
    return [f"{module}input_scale", f"{module}activation_scale", f"{weight}_activation_scale"]


def _block_size(settings: Mapping[str, Any]) -> Sequence[int] | None:
    block = settings.get("weight_block_size", _DEFAULT_BLOCK)
    is_pair = isinstance(block, list | tuple) and len(block) == 2
    if block is not None and not (is_pair and all(type(size) is int and size > 0 for size in block)):
        raise ValueError(f"its weight_block_size must be two positive integers, but is {block!r}")
    return block


def _blocks(name: str, weight: Deferred, scale_name: str, scale: Deferred, block: Sequence[int] | None) -> list[int]:
    """Gives, for each axis of a weight, how many of its indices share a scale."""
    shape = list(weight.shape)
    expected = []
    if block is not None and len(shape) >= 2:
        blocks = [1] * (len(shape) - 2) + list(block)
        counts = [-(-extent // size) for extent, size in zip(shape, blocks, strict=True)]
        if list(scale.shape) == counts:
            return blocks
        expected.append(f"{counts}, for blocks of {list(block)}")
    # Checkpoints with blocks may still have a `weight_scale` for a whole tensor, such as an embedding.
    if not expected or not scale_name.endswith("_inv"):
        if scale.shape.numel() == 1:
            return shape
        if len(scale.shape) == len(shape) and all(n in (1, x) for n, x in zip(scale.shape, shape, strict=True)):
            return [extent // count for extent, count in zip(shape, scale.shape, strict=True)]
        expected.append(f"{[*shape[:-1], 1]}, for rows, or one element")
    raise ValueError(
        f"{scale_name} has the shape {list(scale.shape)}, but {name} has the shape {shape}, and so needs "
        + ", or ".join(expected)
    )


def _read_scales(scale: Deferred, blocks: Sequence[torch.Tensor]) -> torch.Tensor:
    """Reads the scales from the first to the last of these blocks on each axis, as float32."""
    if scale.shape.numel() == 1:
        values = scale.read().reshape([1] * len(blocks))
    else:
        region = [[(int(numbers[0]), int(numbers[-1]) + 1)] for numbers in blocks]
        values = torch.empty([end - begin for [(begin, end)] in region], dtype=scale.dtype, device="cpu")
        scale.copy(region, values)
    return (values.view(torch.float8_e8m0fnu) if values.dtype == torch.uint8 else values).float()


def _scaled(weight: Deferred, scale: Deferred, sizes: Sequence[int]) -> Deferred:
    """Multiplies each block of a weight by its scale, in float32. A region may start and end inside a block."""

    def copy(region: Region, out: torch.Tensor) -> None:
        codes = torch.empty(out.shape, dtype=weight.dtype, device="cpu")
        weight.copy(region, codes)
        indices = [torch.cat([torch.arange(*run, device="cpu") for run in runs]) for runs in region]
        blocks = [index // size for index, size in zip(indices, sizes, strict=True)]
        scales = _read_scales(scale, blocks)
        first, *others = (numbers - numbers[0] for numbers in blocks)
        step = max(1, _ELEMENTS_AT_ONCE // codes[0].numel())
        for start in range(0, len(codes), step):
            rows = slice(start, start + step)
            factors = scales[first[rows]]
            for dim, numbers in enumerate(others, 1):
                factors = factors.index_select(dim, numbers)
            out[rows] = factors.mul_(codes[rows].float())

    return Deferred(weight.shape, torch.float32, copy)


def dequantized(
    stored: Mapping[str, Deferred], settings: Mapping[str, Any], own: Collection[str]
) -> dict[str, Deferred]:
    """Replaces each pair of a weight and its scale by their product, or raises a ValueError if they do not fit.

    `settings` is the quantization_config. Scales that are among the model's `own` tensors are left for it to apply. A
    weight with no scale stays FP8.
    """
    block = _block_size(settings)
    tensors = dict(stored)
    for name, weight in stored.items():
        found = [x for x in scale_names(name) if x in stored and x not in own]
        if not found:
            continue
        if len(found) > 1:
            raise ValueError(f"{name} has two scales, {found[0]} and {found[1]}")
        scale = tensors.pop(found[0])
        if weight.dtype not in DTYPES or not weight.shape:
            raise ValueError(f"{name} has a scale, {found[0]}, but is no FP8 matrix: it is {weight.dtype}")
        if scale.dtype not in _SCALE_DTYPES:
            raise ValueError(f"the scale {found[0]} is {scale.dtype}, but must be float32, 16-bit or float8_e8m0fnu")
        tensors[name] = _scaled(weight, scale, _blocks(name, weight, found[0], scale, block))
        for unneeded in _activation_scale_names(name):  # activations are not quantized
            if unneeded not in own:
                tensors.pop(unneeded, None)
    return tensors
