"""Serves the grouped matmuls of a data-parallel model from the ranks that store its experts.

All ranks take part in each request, with no rows if it is not theirs. So a request says all that is needed to serve it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshfuser._base.dtypes import TORCH_DTYPE
from meshfuser._models.data_parallel.members import Member
from meshfuser._ops.grouped import GroupedProduct, GroupedSum
from meshfuser._runtime.routing import Dispatch, indices
from meshfuser._runtime.team import Team

_DTYPES = list(TORCH_DTYPE.values())


class Rows(NamedTuple):
    """Holds this rank's operands of a grouped matmul, each [rows, width], and each group's bounds among the rows."""

    matrices: Sequence[Tensor]
    bounds: Sequence[tuple[int, int]]

    def summed(self) -> Tensor:
        """Gives the gradient of all experts, from this rank's rows alone."""
        left, right = self.matrices
        return GroupedSum().reference(left.T, right, torch.tensor(self.bounds, device="cpu"))


def _dispatch(member: Member, rows: Rows | None) -> Dispatch:
    axes, device = member.axes, member.parameter.device
    group, working = axes.group(member.cut_axes), axes.gathered(member.stored)
    owners = [indices(working.overlap(member.shape, axes.rank, member.stored, peer)[0]) for peer in group]
    team = Team(group, device, f"the all_to_all of the rows for {member.name}")
    return Dispatch(team, owners, rows.bounds if rows else [(0, 0)] * member.working_shape[0])


def product_details(op: GroupedProduct, rows: Tensor) -> tuple[int, ...]:
    """Describes a product by integers, for a request."""
    return int(op.is_transposed), -1 if op.depth is None else op.depth, rows.shape[1], _DTYPES.index(rows.dtype)


def product(member: Member, details: Sequence[int], rows: Rows | None) -> Tensor:
    is_transposed, depth, width, dtype = details
    op, weights = GroupedProduct(bool(is_transposed), None if depth < 0 else depth), member.shard
    given = rows.matrices[0] if rows else weights.new_empty(0, width, dtype=_DTYPES[dtype])
    return _dispatch(member, rows).product(op, given, weights)


def mean_gradient(member: Member, rows: Rows | None) -> Tensor:
    """Gives the gradient of this rank's experts, as the mean over the ranks that share them out."""
    left, right = rows.matrices if rows else [member.shard.new_empty(0, width) for width in member.shard.shape[1:]]
    # Dividing first keeps a float16 sum from overflowing where the mean would not.
    return _dispatch(member, rows).sum(left, right / len(member.axes.group(member.cut_axes)))
