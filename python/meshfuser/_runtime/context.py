"""Runs attention, or its backward, over a sequence that is sharded among a team.

It takes a few heads at a time, so that its buffers stay small beside the operands. For those heads, it moves the
queries and the keys to where the method wants them, attends, and moves the results back.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from meshfuser._lowering.joint import LocalJoint, Runs
from meshfuser._ops.attention import Attending, AttentionBackward, four_axes
from meshfuser._runtime.attention_tiles import BackwardTotals, ForwardTotals, tiles
from meshfuser._runtime.packing import Pieces
from meshfuser._runtime.team import Team
from meshfuser._sharding.joint import Method, SequenceSharing

PIECE_ELEMENTS = 1 << 19  # of the heads that a rank works on at a time, unless its threads need more heads
GPU_HEADS = 16  # over the batch. With fewer, a long sequence would not keep a card busy


def _count(runs: Runs) -> int:
    return sum(end - start for start, end in runs)


def _within(mine: Runs, theirs: Runs) -> Runs:
    """Gives the indices, in a shard that holds `mine`, of the positions that are also `theirs`."""
    found, before = [], 0
    for start, end in mine:
        shared = ((max(start, first), min(end, last)) for first, last in theirs)
        found += [(before + first - start, before + last - start) for first, last in shared if first < last]
        before += end - start
    return found


def _dealt(length: int, parts: int) -> list[Runs]:
    """Divides a sequence among ranks so that each has about the same causal work.

    Of 2 * `parts` chunks, one rank gets the first and the last, the next gets the second and the last but one, and so
    on. With 8 positions and 2 ranks, one gets 0, 1, 6 and 7, and the other 2 to 5.
    """
    chunks = list(itertools.pairwise(length * i // (2 * parts) for i in range(2 * parts + 1)))
    return [[(start, end) for start, end in (chunks[i], chunks[-1 - i]) if start < end] for i in range(parts)]


class _Move:
    """Takes tensors from the positions that the ranks hold to those that they work on, and results back."""

    def __init__(self, team: Team, held: list[Runs], worked: list[Runs], swaps: bool) -> None:
        """If it `swaps`, each rank also works on only its share of the heads."""
        self._team, self._held, self.worked, self._swaps = team, held, worked, swaps
        self._is_still = held == worked
        self._overlaps = not swaps and sum(map(_count, worked)) > sum(map(_count, held))
        self._sides = functools.cache(self._make_sides)

    def _make_sides(self, batch: int, heads: int, size: int) -> tuple[Pieces, Pieces]:
        """Gives the parts of a held tensor that go to each rank, and those of a worked one that come from each."""
        team = self._team
        own = heads // team.size if self._swaps else heads
        held, worked = self._held[team.position], self.worked[team.position]
        starts = [peer * own if self._swaps else 0 for peer in range(team.size)]
        going = [
            [[(0, batch)], [(start, start + own)], _within(held, runs), [(0, size)]]
            for start, runs in zip(starts, self.worked, strict=True)
        ]
        coming = [[[(0, batch)], [(0, own)], _within(worked, runs), [(0, size)]] for runs in self._held]
        return (
            Pieces(going, (batch, heads, _count(held), size), team.device),
            Pieces(coming, (batch, own, _count(worked), size), team.device),
        )

    def there(self, x: Tensor) -> Tensor:
        if self._is_still:
            return x
        held, worked = self._sides(len(x), x.shape[1], x.shape[3])
        return worked.unpack(self._team.all_to_all(held.pack(x), held.counts, worked.counts))

    def back(self, x: Tensor, target: Tensor) -> None:
        """Sends results to the ranks that hold their positions, and adds up several ranks' terms for one."""
        if self._is_still:
            target.copy_(x)
            return
        held, worked = self._sides(len(x), target.shape[1], x.shape[3])
        flat = self._team.all_to_all(worked.pack(x.to(target.dtype)), worked.counts, held.counts)
        if self._overlaps:  # every rank has sent a whole term
            target.copy_(flat.view(self._team.size, *target.shape).sum(0))
        else:
            held.unpack_into(flat, target)


class SharedAttention:
    def __init__(self, joint: LocalJoint, team: Team) -> None:
        assert isinstance(joint.op, Attending)
        self._op, self._team, self._sharing = joint.op, team, SequenceSharing(*joint.sharing)
        self._is_backward = isinstance(joint.op, AttentionBackward)
        sharing = self._sharing
        self._method = sharing.method
        queries, keys = joint.runs(joint.op.query_port, -2), joint.runs(joint.op.query_port + 1, -2)
        swaps = self._method is Method.SWAP
        worked_queries = _dealt(sharing.queries, team.size) if sharing.deals_queries else queries
        worked_keys = _dealt(sharing.keys, team.size) if sharing.deals_queries else keys
        if swaps:
            worked_queries = [[(0, sharing.queries)]] * team.size
        if self._method is not Method.RING:
            worked_keys = [[(0, sharing.keys)]] * team.size
        self._queries, self._keys = _Move(team, queries, worked_queries, swaps), _Move(team, keys, worked_keys, swaps)
        self._step = 0

    def _heads_at_a_time(self, batch: int) -> int:
        """Chooses how many heads to take at a time, so that each of torch's threads has one.

        Ranks may have different numbers of threads, so this is a collective.
        """
        sharing, team = self._sharing, self._team
        threads = GPU_HEADS if team.device.type == "cuda" else torch.get_num_threads()
        busy = math.ceil(int(team.gathered([threads]).max()) / batch)
        heads = max(busy, PIECE_ELEMENTS // max(sharing.width * max(sharing.queries, sharing.keys), 1))
        return math.ceil(heads / sharing.repeats) * sharing.repeats * (team.size if self._method is Method.SWAP else 1)

    def _extras(self, extras: Sequence[Tensor], heads: int) -> list[Tensor]:
        """Gives the bias and the dropout mask for the heads and the queries that this rank works on."""
        team, rows = self._team, _count(self._queries.worked[self._team.position])
        if self._method is Method.SWAP:
            extras = [x[:, team.position * heads : (team.position + 1) * heads] for x in extras]
        extras = extras if self._sharing.has_rows else [x[:, :, :1] for x in extras]
        # One that has no rows of its own may have been expanded to those of all ranks.
        return [(x if x.shape[2] == rows else x[:, :, :1]).expand(-1, -1, rows, self._sharing.keys) for x in extras]

    def _attend(
        self, totals: ForwardTotals | BackwardTotals, pair: list[Tensor], extras: Sequence[Tensor]
    ) -> list[Tensor]:
        """Adds all keys and values to the totals, and gives the gradients of the `pair` that this rank started with."""
        team, repeats, gradients = self._team, self._sharing.repeats, list[Tensor]()
        steps = team.size if self._method is Method.RING else 1
        for step in range(steps):
            runs, coming = (self._keys.worked[(team.position - step - ahead) % team.size] for ahead in (0, 1))
            shapes = [(*x.shape[:2], _count(coming), x.shape[3]) for x in pair]
            arrivals = list(map(team.pass_on, pair, shapes)) if step + 1 < steps else []
            found = tiles(self._op, self._queries.worked[team.position], runs, extras, pair[0].dtype)
            terms = totals.add(found, *(x.repeat_interleave(repeats, 1) if repeats > 1 else x for x in pair))
            gradients = list(map(torch.add, terms, gradients)) if step else terms
            pair = [arrival() for arrival in arrivals]
            if steps > 1:  # the gradients follow their keys, and take one more step to get home
                gradients = [team.pass_on(x, (*x.shape[:2], _count(coming), x.shape[3]))() for x in gradients]
        return gradients

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        op, port, leading = self._op, self._op.query_port, operands[0].shape[:-2]
        given = [four_axes(x if x.ndim > len(leading) + 1 else x.unsqueeze(-1)) for x in operands]
        query, key, value = given[port : port + 3]
        by_query, extras = given[: port + 1] + given[port + 3 : op.tensor_count], given[op.tensor_count :]
        if self._is_backward:
            results = [x.new_empty(x.shape) for x in (query, key, value)]
        else:
            wide = torch.promote_types(query.dtype, torch.float32)
            results = [
                query.new_empty(*query.shape[:3], value.shape[3]),
                query.new_empty(*query.shape[:3], 1, dtype=wide),
            ]
        batch, heads = query.shape[:2]
        if batch and heads:
            self._step = self._step or self._heads_at_a_time(batch)
            for first in range(0, heads, self._step):
                pieces = [
                    [x[:, first : first + self._step] for x in xs] for xs in (by_query, (key, value), extras, results)
                ]
                self._piece(*pieces)
        results = [x.view(*leading, *x.shape[2:]) for x in results]
        return results if self._is_backward else [results[0], results[1].squeeze(-1)]

    def _piece(self, by_query: list[Tensor], pair: list[Tensor], extras: list[Tensor], results: list[Tensor]) -> None:
        by_query = list(map(self._queries.there, by_query))
        pair = [self._keys.there(x[:, :: self._sharing.repeats]) for x in pair]
        totals = (BackwardTotals if self._is_backward else ForwardTotals)(self._op, by_query, pair[1].shape[3])
        gradients = self._attend(totals, pair, self._extras(extras, by_query[0].shape[1]))
        own = totals.results()
        del by_query, pair, totals
        for move, x, target in zip(
            [self._queries] * len(own) + [self._keys] * 2, own + gradients, results, strict=False
        ):
            move.back(x, target)
