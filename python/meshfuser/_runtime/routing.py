"""Sends rows to the ranks that hold their experts, by an all-to-all whose counts are known only at run time."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from meshfuser._lowering.joint import LocalJoint, Runs
from meshfuser._ops.grouped import Grouped, GroupedProduct, GroupedSum
from meshfuser._runtime.team import Team

Owners = Sequence[Sequence[int]]  # for each rank of a team, the groups whose experts it holds


def indices(runs: Runs) -> list[int]:
    return [index for start, end in runs for index in range(start, end)]


class Dispatch:
    """Sends a team's rows to the ranks that hold their experts, and the results back.

    Making one is a collective, in which the ranks tell each other how many rows they have for each expert. Say rank 0
    holds the experts 0 and 1, and has 2 and 1 rows for them, while rank 1 has 1 and 3. Then the rows that arrive at
    rank 0 are for the experts [0, 0, 1, 0, 1, 1, 1]. It sorts them by expert, multiplies them, and undoes both the sort
    and the exchange.
    """

    def __init__(self, team: Team, owners: Owners, bounds: Runs) -> None:
        """`bounds` are those of each group among this rank's rows."""
        counts, own = team.gathered([end - start for start, end in bounds]), list(owners[team.position])
        arriving = counts[:, own]
        self._team = team
        self._received = arriving.sum(1).tolist()
        self._sent = [sum(bounds[group][1] - bounds[group][0] for group in groups) for groups in owners]
        taken = [torch.arange(*bounds[group], device="cpu") for groups in owners for group in groups]
        self._taken = torch.cat([counts.new_empty(0), *taken]).to(team.device)
        # Rows arrive rank by rank, and are multiplied expert by expert.
        experts = torch.arange(len(own), device="cpu").repeat(team.size).repeat_interleave(arriving.flatten())
        self._order = experts.argsort(stable=True).to(team.device)
        totals = arriving.sum(0)
        self._bounds = torch.stack([totals.cumsum(0) - totals, totals.cumsum(0)], 1)

    def _exchanged(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        width = rows.shape[1]
        flat = self._team.all_to_all(rows.view(-1), [n * width for n in sent], [n * width for n in received])
        return flat.view(sum(received), width)

    def _at_experts(self, rows: Tensor) -> Tensor:
        arrived = self._exchanged(rows.index_select(0, self._taken).contiguous(), self._sent, self._received)
        return arrived.index_select(0, self._order)

    def product(self, op: GroupedProduct, rows: Tensor, weights: Tensor) -> Tensor:
        """Multiplies this rank's rows by their experts, and the others' by the `weights` that it holds."""
        products = replace(op, first=0).reference(self._at_experts(rows), weights, self._bounds)
        unsorted = torch.empty_like(products).index_copy_(0, self._order, products)
        returned = self._exchanged(unsorted, self._received, self._sent)
        return returned.new_zeros(len(rows), returned.shape[1]).index_copy_(0, self._taken, returned)

    def sum(self, left: Tensor, right: Tensor) -> Tensor:
        """Gives `left.T @ right` for each of this rank's experts, over all ranks' rows."""
        return GroupedSum().reference(self._at_experts(left).T, self._at_experts(right), self._bounds)


def routed_matmul(joint: LocalJoint, team: Team) -> Callable[..., Tensor]:
    op = joint.op
    assert isinstance(op, Grouped)
    groups = {expert: group for group, expert in enumerate(indices(joint.runs(2, 0)[team.position]))}
    owners = [[groups[x] for x in indices(runs)] for runs in joint.runs(1 if isinstance(op, GroupedProduct) else 3, 0)]

    def multiply(a: Tensor, b: Tensor, bounds: Tensor) -> Tensor:
        dispatch = Dispatch(team, owners, op.own_bounds(bounds, a.shape[op.row_dim]))
        return dispatch.product(op, a, b) if isinstance(op, GroupedProduct) else dispatch.sum(a.T, b)

    return multiply
