"""An exchange as a function of this rank's shard: pack, one call of the transport, unpack."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshfuser._core import Expr
from meshfuser._dtypes import TORCH_DTYPE, widened
from meshfuser._lowering.localize import Exchange, Region
from meshfuser._ops.reductions import REDUCE
from meshfuser._runtime.transport import Connect


class _Pieces:
    """Regions of a tensor, laid end to end in a flat buffer."""

    def __init__(self, regions: Sequence[Region], shape: Sequence[int], device: torch.device) -> None:
        self._shape = tuple(shape)
        shapes = [[0] if region is None else [sum(e - b for b, e in runs) for runs in region] for region in regions]
        self.counts = [math.prod(piece) for piece in shapes]
        self._pieces = [
            (_selection(region, device), piece, sum(self.counts[:i]))
            for i, (region, piece) in enumerate(zip(regions, shapes, strict=True))
            if region is not None and self.counts[i]
        ]
        self._in_order = sum(self.counts) == math.prod(shape) and all(
            _flat_start(selection, shape) == start for selection, _, start in self._pieces
        )

    def _with_parts(self, flat: Tensor) -> list[tuple[Any, Tensor]]:
        return [(at, flat[start : start + math.prod(shape)].view(shape)) for at, shape, start in self._pieces]

    def pack(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if self._in_order:
            return tensor.to(dtype).contiguous().view(-1)
        flat = tensor.new_empty(sum(self.counts), dtype=dtype)
        for selection, part in self._with_parts(flat):
            part.copy_(tensor[selection])
        return flat

    def unpack(self, flat: Tensor) -> Tensor:
        if self._in_order:
            return flat.view(self._shape)
        tensor = flat.new_empty(self._shape)
        for selection, part in self._with_parts(flat):
            tensor[selection] = part
        return tensor


def _selection(region: Sequence[Sequence[tuple[int, int]]], device: torch.device) -> tuple[Any, ...]:
    """Slices where they can say it; otherwise index tensors that broadcast to the region's shape."""

    def as_slice(runs: Sequence[tuple[int, int]]) -> slice | None:
        if len(runs) == 1:
            return slice(*runs[0])
        step = runs[1][0] - runs[0][0]
        regular = all((b, e) == (runs[0][0] + i * step, b + 1) for i, (b, e) in enumerate(runs))
        return slice(runs[0][0], runs[-1][1], step) if regular else None

    selection: list[Any] = [as_slice(runs) for runs in region]
    ragged = [dim for dim, chosen in enumerate(selection) if chosen is None]
    for dim in range(ragged[0], ragged[-1] + 1) if ragged else ():
        indices = torch.tensor([i for begin, end in region[dim] for i in range(begin, end)], device=device)
        selection[dim] = indices.view(-1, *[1] * (ragged[-1] - dim))
    return tuple(selection)


def _flat_start(selection: Sequence[Any], shape: Sequence[int]) -> int | None:
    """Where the selection starts in a row-major tensor, if it is one unbroken stretch of it."""
    if not all(isinstance(chosen, slice) and chosen.step is None for chosen in selection):
        return None
    first = last = 0
    for chosen, extent in zip(selection, shape, strict=True):
        first, last = first * extent + chosen.start, last * extent + chosen.stop - 1
    return first if last - first + 1 == math.prod(chosen.stop - chosen.start for chosen in selection) else None


def _summable(flat: Tensor) -> Tensor:
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


def exchange(expr: Expr, device: torch.device, connect: Connect) -> Callable[..., Tensor]:
    op: Exchange = expr.call.op
    source, result = expr.inputs, expr.outputs
    data_type = (source + result)[0].dtype
    dtype, group = TORCH_DTYPE[data_type], op.group
    shape = result[0].shape if result else [0]
    count = math.prod(shape)
    sent = _Pieces(op.sends, source[0].shape if source else [0], device)
    if op.kind == "slice":
        return lambda x: sent.pack(x, dtype).view(shape)
    received, transport = _Pieces(op.receives, shape, device), connect(group)
    # MPI's max and min may drop a NaN on some ranks and not on others, so only sums are left to a transport.
    sums = op.operator == "sum" and dtype is not torch.bool
    wide = TORCH_DTYPE[widened(data_type)]

    def empty(size: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def gathered(x: Tensor) -> Tensor:
        flat = empty(sum(received.counts))
        transport.all_gather(x.contiguous().view(-1), flat, received.counts)
        return flat

    def traded(x: Tensor | None = None) -> Tensor:
        flat = empty(sum(received.counts))
        transport.all_to_all(empty(0) if x is None else sent.pack(x, dtype), flat, sent.counts, received.counts)
        return flat

    def reduced(flat: Tensor) -> Tensor:
        return REDUCE[op.operator](flat.view(len(group), *shape).to(wide), [0]).to(dtype)

    def all_reduce(x: Tensor) -> Tensor:
        total = empty(count, wide)
        transport.all_reduce(_summable(x.to(wide).contiguous().view(-1)), _summable(total))
        return total.view(shape).to(dtype)

    def reduce_scatter(x: Tensor) -> Tensor:
        total, counts = empty(count, wide), [n * (1 + dtype.is_complex) for n in sent.counts]
        transport.reduce_scatter(_summable(sent.pack(x, wide)), _summable(total), counts)
        return total.view(shape).to(dtype)

    match op.kind:
        case "all_reduce":
            return all_reduce if sums else lambda x: reduced(gathered(x))
        case "reduce_scatter":
            return reduce_scatter if sums else lambda x: reduced(traded(x))
        case "all_gather":
            return lambda x: received.unpack(gathered(x))
    return lambda *x: received.unpack(traded(*x))
