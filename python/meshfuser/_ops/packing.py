"""The format of quantized weights, and how a float weight is rounded to it.

A weight [..., n, k] is packed as int16 [..., groups, words + 1, n]. Each group of 32 along k has a float16 scale, whose
bits are its last row. Its other rows hold the codes: 8 words of four 4-bit fields, or 16 words of two 8-bit fields.
Element i of a group is field i // words of word i % words, and stands for (code - 2 ** (bits - 1)) * scale.

n is innermost so that a vector's lanes are columns of the product, and no lanes have to be added up.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 32
WORD_BITS = 16
FORMATS = {"int8": 8, "int4": 4}
# A group's largest weight is tried this far beyond the lowest code. The trial with the least error wins.
_OVERSHOOTS = {4: (0, -0.9, -0.6, -0.4, -0.2, 0.2, 0.4, 0.6), 8: (0, -3.1, -2.6, -2.1, -1.6, -1.1, -0.6, 0.3)}
_PIECE = {"cpu": 1 << 16, "cuda": 1 << 24}  # elements that are rounded at a time; a CPU's stay in its cache


def bits_of_format(name: object) -> int:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"weights are quantized to {' or '.join(map(repr, FORMATS))}, but got {name!r}")
    return FORMATS[name]


def words_of(bits: int) -> int:
    return GROUP * bits // WORD_BITS


HEIGHTS = tuple(words_of(bits) + 1 for bits in FORMATS.values())  # the rows of a group


def bits_of(packed_shape: Sequence[int]) -> int:
    return int(packed_shape[-2] - 1) * WORD_BITS // GROUP


def groups_of(depth: int) -> int:
    return -(-depth // GROUP)


def packed_shape(shape: Sequence[int], bits: int) -> list[int]:
    *stack, rows, depth = shape
    return [*stack, groups_of(depth), words_of(bits) + 1, rows]


def _codes(groups: Tensor, scales: Tensor, bits: int) -> Tensor:
    half = 2 ** (bits - 1)
    return (groups * scales.reciprocal().nan_to_num_(0, 0, 0)).round_().clamp_(-half, half - 1)


def _best_scales(groups: Tensor, bits: int) -> Tensor:
    """Gives each group the scale with the least squared error, where a weight's error counts by its magnitude.

    Counting all alike would shrink the largest weights, which matter most to a model. A scale has the sign that gives
    the largest weight the lowest code, which has no positive counterpart.
    """
    lowest, highest = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    largest = torch.where(highest < -lowest, lowest, highest)
    importance = (groups / largest).abs_().nan_to_num_(0)
    scales, gains = [], []
    for overshoot in _OVERSHOOTS[bits]:
        codes = _codes(groups, largest / -(2 ** (bits - 1) + overshoot), bits)
        counted = codes * importance
        overlap = (counted * groups).sum(-1, keepdim=True)
        scales.append(overlap / counted.mul_(codes).sum(-1, keepdim=True).clamp_(min=1))  # by least squares
        gains.append(overlap * scales[-1])
    return torch.cat(scales, -1).gather(-1, torch.cat(gains, -1).argmax(-1, keepdim=True)).half()


def _pack_rows(rows: Tensor, bits: int, name: str) -> Tensor:
    groups = F.pad(rows.float(), (0, -rows.shape[1] % GROUP)).contiguous().view(len(rows), -1, GROUP)
    scales = _best_scales(groups, bits)
    if not scales.isfinite().all():
        raise RuntimeError(
            f"{name} cannot be quantized, since it holds {rows.abs().max().item():g} and a group's scale is a float16. "
            "Mend the weight, or leave it in floats"
        )
    codes = _codes(groups, scales.float(), bits).add_(2 ** (bits - 1)).int().unflatten(-1, (-1, words_of(bits)))
    shifts = torch.arange(0, WORD_BITS, bits, dtype=torch.int32, device=rows.device)
    words = (codes << shifts[:, None]).sum(-2, dtype=torch.int32).to(torch.int16)
    return torch.cat([words, scales.view(torch.int16)], -1).permute(1, 2, 0)


def pack(weight: Tensor, bits: int, name: str = "the weight") -> Tensor:
    """Rounds each group by itself, so any part of a weight that keeps groups whole gives that part of the result."""
    packed = weight.new_empty(packed_shape(weight.shape, bits), dtype=torch.int16)
    if weight.ndim > 2:
        for number, matrix in enumerate(weight):
            packed[number] = pack(matrix, bits, name)
    elif weight.numel():
        step = max(_PIECE[weight.device.type] // weight.shape[1], 1)
        for rows, target in zip(weight.split(step), packed.split(step, -1), strict=True):
            target.copy_(_pack_rows(rows, bits, name))
    return packed


def unpack(packed: Tensor, depth: int) -> Tensor:
    """Gives the float32 weight [..., n, depth], exactly."""
    bits = bits_of(packed.shape)
    shifts = torch.arange(0, WORD_BITS, bits, dtype=torch.int16, device=packed.device)
    codes = (packed[..., None, :-1, :] >> shifts[:, None, None]) & (2**bits - 1)
    scales = packed[..., -1:, :].contiguous().view(torch.float16).float()
    weights = (codes.flatten(-3, -2) - 2 ** (bits - 1)) * scales
    return weights.flatten(-3, -2)[..., :depth, :].mT
