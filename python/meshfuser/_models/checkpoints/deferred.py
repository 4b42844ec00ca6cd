"""Defines tensors that are read only when, and as far as, a rank asks for them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshfuser._comm.world import world
from meshfuser._compiler import dtensors
from meshfuser._models.spec import shard_of, spec_of

Runs = list[tuple[int, int]]  # ascending ranges of indices along one axis
Region = list[Runs]


def _length(runs: Runs) -> int:
    return sum(end - begin for begin, end in runs)


def _replaced(items: Sequence[Any], dim: int, *new: Any) -> list[Any]:
    return [*items[:dim], *new, *items[dim + 1 :]]


def _everything(shape: Sequence[int]) -> Region:
    return [[(0, extent)] for extent in shape]


def copy_region(source: Tensor, region: Region, out: Tensor) -> None:
    """Copies a region of `source` into `out`, which has the region's shape, and touches no other element."""
    axes = []
    for runs in region:
        starts = itertools.accumulate((end - begin for begin, end in runs), initial=0)
        axes.append([(slice(*run), slice(*here)) for run, here in zip(runs, itertools.pairwise(starts), strict=True)])
    for box in itertools.product(*axes):
        out[tuple(here for _, here in box)] = source[tuple(there for there, _ in box)]


@dataclass(frozen=True, eq=False)
class Deferred:
    """Describes a tensor that has not been read: `copy(region, out)` writes the values of a region into `out`.

    It stands in for a tensor in transformers' conversions. Stacking, joining, splitting and transposing only translate
    regions, so a rank that holds two of eight stacked experts reads those two. Other ops raise a TypeError or an
    AttributeError.
    """

    shape: torch.Size
    dtype: torch.dtype
    copy: Callable[[Region, Tensor], None]

    @classmethod
    def computed(cls, like: Tensor, compute: Callable[[torch.dtype], Tensor]) -> "Deferred":
        """Makes a deferred tensor that has to be computed in full. `compute` takes the dtype that is asked for."""
        return cls(like.shape, like.dtype, lambda region, out: copy_region(compute(out.dtype), region, out))

    def read(self, dtype: torch.dtype | None = None) -> Tensor:
        whole = torch.empty(self.shape, dtype=dtype or self.dtype, device="cpu")
        self.read_into(whole)
        return whole

    def read_into(self, target: Tensor) -> None:
        """Overwrites this rank's part of a plain or a sharded tensor."""
        local = shard_of(target).detach()
        if not local.numel():
            return
        if spec := spec_of(target):
            region = spec.region
        elif dtensors.is_dtensor(target):
            region = dtensors.layout_of("a DTensor to load", target).region(self.shape, world().rank)
        else:
            region = _everything(self.shape)
        self.copy(region, local)

    def equals(self, other: "Deferred", dtype: torch.dtype) -> bool:
        """Compares two deferred tensors of one shape, a few million elements at a time."""
        pieces = [(self, other)]
        if self.shape and self.shape[0]:
            count = 1 + self.shape.numel() // (1 << 22)
            pieces = list(zip(_chunk(self, count), _chunk(other, count), strict=True))
        return all(torch.equal(mine.read(dtype), theirs.read(dtype)) for mine, theirs in pieces)

    def contiguous(self) -> "Deferred":
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _FUNCTIONS:
            return NotImplemented
        return _FUNCTIONS[function](*args, **kwargs or {})


def _cat(parts: Sequence[Deferred], dim: int = 0) -> Deferred:
    dim %= len(parts[0].shape)
    if len({tuple(_replaced(part.shape, dim)) for part in parts}) > 1:
        raise RuntimeError(f"tensors of the shapes {sorted({tuple(part.shape) for part in parts})} cannot be joined")
    starts = list(itertools.accumulate((part.shape[dim] for part in parts), initial=0))

    def copy(region: Region, out: Tensor) -> None:
        done = 0
        for part, (start, stop) in zip(parts, itertools.pairwise(starts), strict=True):
            clipped = [(max(begin, start) - start, min(end, stop) - start) for begin, end in region[dim]]
            if runs := [(begin, end) for begin, end in clipped if begin < end]:
                part.copy(_replaced(region, dim, runs), out.narrow(dim, done, _length(runs)))
                done += _length(runs)

    return Deferred(torch.Size(_replaced(parts[0].shape, dim, starts[-1])), parts[0].dtype, copy)


def _unsqueeze(x: Deferred, dim: int) -> Deferred:
    dim %= len(x.shape) + 1
    shape = torch.Size([*x.shape[:dim], 1, *x.shape[dim:]])
    return Deferred(shape, x.dtype, lambda region, out: x.copy(_replaced(region, dim), out.squeeze(dim)))


def _stack(parts: Sequence[Deferred], dim: int = 0) -> Deferred:
    return _cat([_unsqueeze(part, dim) for part in parts], dim)


def _narrow(x: Deferred, dim: int, start: int, stop: int) -> Deferred:
    def copy(region: Region, out: Tensor) -> None:
        x.copy(_replaced(region, dim, [(begin + start, end + start) for begin, end in region[dim]]), out)

    return Deferred(torch.Size(_replaced(x.shape, dim, stop - start)), x.dtype, copy)


def _pieces_like(x: Deferred, examples: Sequence[Tensor], dim: int) -> list[Deferred]:
    starts = itertools.accumulate((example.shape[dim] for example in examples), initial=0)
    return [_narrow(x, dim % len(x.shape), start, stop) for start, stop in itertools.pairwise(starts)]


def _chunk(x: Deferred, chunks: int, dim: int = 0) -> list[Deferred]:
    return _pieces_like(x, torch.empty(x.shape, device="meta").chunk(chunks, dim), dim)


def _split(x: Deferred, sizes: int | list[int], dim: int = 0) -> list[Deferred]:
    return _pieces_like(x, torch.empty(x.shape, device="meta").split(sizes, dim), dim)


def _transpose(x: Deferred, dim0: int, dim1: int) -> Deferred:
    def swapped(items: Sequence[Any]) -> list[Any]:
        result = list(items)
        result[dim0], result[dim1] = items[dim1], items[dim0]
        return result

    def copy(region: Region, out: Tensor) -> None:
        x.copy(swapped(region), out.transpose(dim0, dim1))

    return Deferred(torch.Size(swapped(x.shape)), x.dtype, copy)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.cat: _cat,
    torch.stack: _stack,
    torch.chunk: _chunk,
    torch.split: _split,
    torch.transpose: _transpose,
}
