"""Copies regions of a tensor to and from a flat buffer."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshfuser._lowering.localize import Region


class Pieces:
    """Lays regions of a tensor end to end in a flat buffer, and copies nothing if they already lie so.

    A region has a list of runs for each axis. Of a 2 x 4 tensor, the regions [[(0, 2)], [(0, 2)]] and [[(0, 2)], [(2,
    4)]] are the left and the right half, so the buffer holds the elements 0, 1, 4, 5, 2, 3, 6, 7.
    """

    def __init__(self, regions: Sequence[Region], shape: Sequence[int], device: torch.device) -> None:
        self._shape = tuple(shape)
        shapes = [[0] if region is None else [sum(e - b for b, e in runs) for runs in region] for region in regions]
        self.counts = [math.prod(piece) for piece in shapes]
        self._pieces = [
            (selection(region, device), piece, sum(self.counts[:i]))
            for i, (region, piece) in enumerate(zip(regions, shapes, strict=True))
            if region is not None and self.counts[i]
        ]
        self._in_order = sum(self.counts) == math.prod(shape) and all(
            _flat_start(index, shape) == start for index, _, start in self._pieces
        )

    def _with_parts(self, flat: Tensor) -> list[tuple[Any, Tensor]]:
        return [(at, flat[start : start + math.prod(shape)].view(shape)) for at, shape, start in self._pieces]

    def pack(self, tensor: Tensor) -> Tensor:
        if self._in_order:
            return tensor.contiguous().view(-1)
        flat = tensor.new_empty(sum(self.counts))
        for index, part in self._with_parts(flat):
            part.copy_(tensor[index])
        return flat

    def unpack(self, flat: Tensor) -> Tensor:
        if self._in_order:
            return flat.view(self._shape)
        return self.unpack_into(flat, flat.new_empty(self._shape))

    def unpack_into(self, flat: Tensor, tensor: Tensor) -> Tensor:
        for index, part in self._with_parts(flat):
            tensor[index] = part
        return tensor


def selection(region: Sequence[Sequence[tuple[int, int]]], device: torch.device) -> tuple[Any, ...]:
    """Gives an index for a region: slices where possible, and otherwise tensors that broadcast to its shape."""

    def as_slice(runs: Sequence[tuple[int, int]]) -> slice | None:
        if len(runs) == 1:
            return slice(*runs[0])
        step = runs[1][0] - runs[0][0]
        regular = all((b, e) == (runs[0][0] + i * step, b + 1) for i, (b, e) in enumerate(runs))
        return slice(runs[0][0], runs[-1][1], step) if regular else None

    index: list[Any] = [as_slice(runs) for runs in region]
    ragged = [dim for dim, chosen in enumerate(index) if chosen is None]
    for dim in range(ragged[0], ragged[-1] + 1) if ragged else ():
        indices = torch.tensor([i for begin, end in region[dim] for i in range(begin, end)], device=device)
        index[dim] = indices.view(-1, *[1] * (ragged[-1] - dim))
    return tuple(index)


def _flat_start(index: Sequence[Any], shape: Sequence[int]) -> int | None:
    """Gives where a selection starts in a row-major tensor, if it is one unbroken stretch of it."""
    if not all(isinstance(chosen, slice) and chosen.step is None for chosen in index):
        return None
    first = last = 0
    for chosen, extent in zip(index, shape, strict=True):
        first, last = first * extent + chosen.start, last * extent + chosen.stop - 1
    return first if last - first + 1 == math.prod(chosen.stop - chosen.start for chosen in index) else None
