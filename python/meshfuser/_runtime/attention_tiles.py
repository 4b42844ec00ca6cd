"""Computes the attention of some queries to some keys, given the positions of both in their whole sequences.

Every tensor has the axes [batch, heads, length, size]. The logsumexp has a size of 1.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from meshfuser._base.strides import without_repeats
from meshfuser._lowering.joint import Runs
from meshfuser._ops.attention import Attending

MASK_ELEMENTS = 1 << 21  # of a causal mask that is written out


class Tile(NamedTuple):
    """Says which queries and keys go into one call of a kernel."""

    rows: slice
    keys: slice
    is_causal: bool = False
    extras: Sequence[Tensor] = ()


def _with_offsets(runs: Runs) -> Iterator[tuple[int, int, int]]:
    """Yields each run, and what to subtract from a position to get its index in a shard."""
    before = 0
    for start, end in runs:
        yield start, end, start - before
        before += end - start


def _causal_tiles(queries: Runs, keys: Runs) -> Iterator[Tile]:
    """Covers the pairs in which a key is no later than its query, with tiles that need no mask in memory.

    Each run of queries and run of keys give at most two tiles: a full one for the keys that precede all those queries,
    and a causal one for the keys among them. The queries 4 to 7 and the keys 0 to 5 give a full tile with the keys 0 to
    3, and a causal tile with the keys 4 and 5.
    """
    for start, end, row in _with_offsets(queries):
        for first, last, key in _with_offsets(keys):
            if first < min(last, start):
                yield Tile(slice(start - row, end - row), slice(first - key, min(last, start) - key))
            if (corner := max(first, start)) < min(last, end):
                yield Tile(slice(corner - row, end - row), slice(corner - key, min(last, end) - key), True)


def _masked_tiles(op: Attending, queries: Runs, extras: Sequence[Tensor], dtype: torch.dtype) -> Iterator[Tile]:
    """Puts the causal mask into the bias. Each row is then in one tile, as it must be if it may see no key at all."""
    batch, heads, _, count = extras[0].shape
    positions, device = [at for start, end in queries for at in range(start, end)], extras[0].device
    step = max(MASK_ELEMENTS // (batch * count), 64)
    for first in range(0, len(positions), step):
        rows = slice(first, first + step)
        keys = slice(min(positions[rows][-1] + 1, count))
        parts = [x[:, :, rows, keys] for x in extras]
        bias = parts.pop(0) if len(parts) > bool(op.dropout_p) else torch.zeros(1, 1, 1, 1, dtype=dtype, device=device)
        is_later = torch.arange(keys.stop, device=device) > torch.tensor(positions[rows], device=device)[:, None]
        bias = torch.where(is_later, -math.inf, bias[without_repeats(bias.stride())])
        yield Tile(rows, keys, extras=[bias.expand(batch, heads, -1, -1), *parts])


def tiles(op: Attending, queries: Runs, keys: Runs, extras: Sequence[Tensor], dtype: torch.dtype) -> Iterator[Tile]:
    """Splits the attention of the queries at some positions to the keys at others into calls of a kernel.

    With `extras`, which are the bias and the scores that dropout keeps, the keys must be all there are.
    """
    if not (queries and keys):
        return
    if not op.is_causal or (len(queries) == 1 and queries == keys and not keys[0][0]):
        yield Tile(slice(None), slice(None), op.is_causal, extras)
    elif extras:
        yield from _masked_tiles(op, queries, extras, dtype)
    else:
        yield from _causal_tiles(queries, keys)


def wide_zeros(x: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    return x.new_zeros(x.shape if shape is None else shape, dtype=torch.promote_types(x.dtype, torch.float32))


def _add(total: Tensor | None, like: Tensor, at: slice, term: Tensor) -> Tensor:
    if total is None and term.shape == like.shape:
        return term.to(torch.promote_types(term.dtype, torch.float32))
    total = wide_zeros(like) if total is None else total
    total[:, :, at] += term
    return total


def _zero_for_empty(logsumexp: Tensor) -> Tensor:
    return logsumexp.nan_to_num(math.nan, math.inf, 0)


class ForwardTotals:
    """Merges the outputs of tiles, each weighted by its share of the softmax."""

    def __init__(self, op: Attending, by_query: Sequence[Tensor], size: int) -> None:
        self._op, self._size = op, size
        (self._query,) = by_query
        self._totals: list[Tensor] = []

    def _so_far(self) -> list[Tensor]:
        if not self._totals:
            rows = self._query.shape[:3]
            self._totals = [wide_zeros(self._query, (*rows, self._size)), wide_zeros(self._query, (*rows, 1)).log_()]
        return self._totals

    def results(self) -> list[Tensor]:
        """Gives the output and the logsumexp."""
        output, logsumexp = self._so_far()
        return [output, _zero_for_empty(logsumexp)]

    def _attend(self, tile: Tile, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Gives a tile's output and logsumexp.

        Torch's kernels give zeros for a row whose scores are all -inf. Its logsumexp becomes -inf here, so that it has
        no weight in the merge.
        """
        query, key, value = self._query[:, :, tile.rows], key[:, :, tile.keys], value[:, :, tile.keys]
        output, logsumexp = replace(self._op, is_causal=tile.is_causal).reference(query, key, value, *tile.extras)
        logsumexp = logsumexp.unsqueeze(3)
        first_score = query.to(logsumexp.dtype) @ key[:, :, :1].mT.to(logsumexp.dtype) * self._op.scale
        is_empty = first_score.isneginf() & (logsumexp == 0) & ~output.any(3, keepdim=True)
        return output, logsumexp.masked_fill(is_empty, -math.inf)

    def add(self, found: Iterator[Tile], key: Tensor, value: Tensor) -> list[Tensor]:
        for tile in found:
            output, logsumexp = self._attend(tile, key, value)
            if not self._totals and output.shape[2] == self._query.shape[2]:
                self._totals = [output.to(logsumexp.dtype), logsumexp]
                continue
            total, earlier = (x[:, :, tile.rows] for x in self._so_far())
            merged = torch.logaddexp(earlier, logsumexp)
            base = _zero_for_empty(merged)
            total.mul_((earlier - base).exp()).addcmul_(output, (logsumexp - base).exp())
            earlier.copy_(merged)
        return []


class BackwardTotals:
    """Adds up the tiles' gradients. With the whole row's output and logsumexp, each tile needs no other."""

    def __init__(self, op: Attending, by_query: Sequence[Tensor], size: int) -> None:
        self._op, self._by_query = op, by_query
        self._of_query: Tensor | None = None

    def results(self) -> list[Tensor]:
        """Gives the gradient of the queries so far."""
        return [wide_zeros(self._by_query[1]) if self._of_query is None else self._of_query]

    def add(self, found: Iterator[Tile], key: Tensor, value: Tensor) -> list[Tensor]:
        """Gives these tiles' gradients of the keys and the values."""
        of_key = of_value = None
        for rows, keys, is_causal, extras in found:
            gradient, query, output, logsumexp = (x[:, :, rows] for x in self._by_query)
            operands = gradient, query, key[:, :, keys], value[:, :, keys], output, logsumexp[..., 0], *extras
            terms = replace(self._op, is_causal=is_causal).reference(*operands)
            self._of_query = _add(self._of_query, self._by_query[1], rows, terms[0])
            of_key, of_value = _add(of_key, key, keys, terms[1]), _add(of_value, value, keys, terms[2])
        return [wide_zeros(x) if total is None else total for x, total in [(key, of_key), (value, of_value)]]
