"""Translates between DTensor's placements and layouts.

In a DTensor, each mesh axis chunks what the earlier ones left. With a split factor, it chunks each of that many blocks:
of 8 elements on 2 ranks, the first rank holds 0 to 3, or with a split factor of 2 it holds 0, 1, 4 and 5.

An argument named `sharded` says only which tensor axis each mesh axis cuts.
"""

import itertools
import math
from collections.abc import Sequence

from meshfuser._core import Cut, Layout, Replicate


def _chunked_in_turn(shape: Sequence[int], sharded: Layout) -> Layout:
    """Gives the layout of plain `Shard` placements.

    Where pieces of unequal length would be cut a third time, which no Cut describes, that mesh axis is replicated.
    """
    placements = sharded.placements
    periods: list[list[int]] = [[] for _ in shape]
    is_even = [True] * len(shape)
    for axis, (cut, parts) in enumerate(zip(sharded.placements, sharded.mesh.shape, strict=True)):
        if isinstance(cut, Cut):
            dim, earlier = cut.dim, periods[cut.dim]
            if len(earlier) > 1 and not is_even[dim]:
                placements[axis] = Replicate()
                continue
            piece = earlier[-1] if earlier else shape[dim]
            block = max(-(-piece // parts), 1)
            is_even[dim] = not earlier or shape[dim] % max(piece, 1) == 0
            placements[axis] = Cut(dim, earlier, block if is_even[dim] else None, cut.cause).normalized(shape[dim])
            earlier.append(block)
    return Layout(sharded.mesh, placements)


def _chunk(indices: Sequence[int], parts: int, which: int) -> Sequence[int]:
    size = -(-len(indices) // parts)
    return indices[which * size : (which + 1) * size]


def _cut_dealing(extent: int, held: Sequence[Sequence[int]], like: Cut) -> Cut | None:
    """Finds the cut that gives each coordinate the indices in `held`, from the first coordinate's first two runs."""
    first = held[0]
    block = next((position for position, index in enumerate(first) if index != position), len(first))
    for size in (max(block, 1), None):
        cut = Cut(like.dim, first[block : block + 1], size, like.cause).normalized(extent)
        runs = (cut.owned(extent, len(held), coordinate) for coordinate in range(len(held)))
        if [[i for run in owned for i in range(*run)] for owned in runs] == held:
            return cut
    return None


def meant_layout(shape: Sequence[int], sharded: Layout, split_factors: Sequence[int]) -> Layout | None:
    """Gives the layout that DTensor's placements mean with these split factors, or None if no layout says the same."""
    layout = _chunked_in_turn(shape, sharded)
    cuts = {axis: cut for axis, cut in enumerate(sharded.placements) if isinstance(cut, Cut)}
    for dim in sorted({cut.dim for axis, cut in cuts.items() if split_factors[axis] > 1}):
        pieces: list[Sequence[int]] = [range(shape[dim])]
        for axis in (axis for axis, cut in cuts.items() if cut.dim == dim):
            parts, factor = sharded.mesh.shape[axis], split_factors[axis]
            pieces = [
                [i for block in range(factor) for i in _chunk(_chunk(piece, factor, block), parts, coordinate)]
                for piece in pieces
                for coordinate in range(parts)
            ]
            held = [sorted(itertools.chain(*pieces[coordinate::parts])) for coordinate in range(parts)]
            layout = layout.placing(axis, _cut_dealing(shape[dim], held, cuts[axis]) or Replicate())
    return layout if all(isinstance(layout.at(axis), Cut) for axis in cuts) else None


def split_factors(shape: Sequence[int], layout: Layout) -> list[int] | None:
    """Gives the split factors with which DTensor's placements mean `layout`, or None if there are none."""
    placements, sizes = layout.placements, layout.mesh.shape
    strided = [1] * len(sizes)
    for axis, cut in enumerate(placements):
        if isinstance(cut, Cut) and cut.periods:
            outer = [
                size
                for other, size in zip(placements[:axis], sizes, strict=False)
                if isinstance(other, Cut) and other.dim == cut.dim and (other.block or 0) >= cut.periods[-1]
            ]
            strided[axis] = max(1, -(-shape[cut.dim] // cut.periods[-1]) // math.prod(outer))
    for factors in ([1] * len(sizes), strided):
        meant = meant_layout(shape, layout, factors)
        if meant is not None and all(layout.equivalent(shape, axis, p) for axis, p in enumerate(meant.placements)):
            return factors
    return None


def nearest_form(shape: Sequence[int], layout: Layout) -> Layout:
    """Gives `layout` if a DTensor can have it, and otherwise one that shards the same axes in plain chunks."""
    return layout if split_factors(shape, layout) is not None else _chunked_in_turn(shape, layout)
