"""Rough times of ops and collectives. They have to rank shardings, not to predict one machine."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from meshfuser._base.dtypes import itemsize
from meshfuser._core import Expr, Val
from meshfuser._ops.attention import Attending, Attention
from meshfuser._ops.grouped import GroupedProduct, GroupedSum
from meshfuser._ops.indexing import Lookup
from meshfuser._ops.matmul import Contraction
from meshfuser._ops.views import View
from meshfuser._sharding.joint import Joint

BETWEEN_HOSTS = 4  # a link is this many times as slow there


@dataclass(frozen=True)
class Machine:
    """Describes one rank: its operations and bytes a second, the seconds of a message, and the bytes it can hold."""

    operations: float
    memory: float
    link: float
    latency: float
    capacity: float
    ranks_per_host: int = 8

    def compute(self, expr: Expr, share: Callable[[Val], float]) -> float:
        """Estimates the seconds of an op. `share` gives the part of a value that the busiest rank has."""
        op, vals = expr.call.op, expr.inputs + expr.outputs
        op = op.op if isinstance(op, Joint) else op
        if isinstance(op, View):
            return 0
        if isinstance(op, GroupedProduct):  # a row meets one expert, and only those that have rows are read
            (rows, weights, bounds), (result,) = expr.inputs, expr.outputs
            experts, count = max(weights.shape[0], 1), _busiest(rows.shape[0], share(bounds))
            within = share(weights) / share(bounds)  # of one expert
            operations = 2 * count * rows.shape[1] * result.shape[1] * within
            read = size(weights) / experts * within * min(count, experts * share(bounds))
            return max(operations / self.operations, read / self.memory)
        if isinstance(op, Contraction | Attending):
            ports = (
                expr.call.factors.operands[: op.tensor_count]
                if isinstance(op, Attending)
                else expr.call.factors.results
            )
            factors = {factor for axes in ports for factor in axes}
            operations = 2 * math.prod(factor.extent for factor in factors) * min(map(share, vals))
            if isinstance(op, GroupedSum):
                operations /= max(vals[-1].shape[0], 1)
            if not isinstance(op, Contraction):  # two products or five, each of which lacks one of the two head sizes
                operations *= (2 if isinstance(op, Attention) else 5) / max(vals[0].shape[-1], 1)
            return max(operations / self.operations, sum(size(val) * share(val) for val in vals) / self.memory)
        # The rest is fused, so an op adds about one pass over what it writes, or else over what it reduces.
        touched = expr.outputs if isinstance(op, Lookup) else vals
        return max(size(val) * share(val) for val in touched) / self.memory / 4

    def spans_hosts(self, group: Sequence[int]) -> bool:
        return len({rank // self.ranks_per_host for rank in group}) > 1

    def collective(self, kind: str, whole_bytes: float, group: Sequence[int]) -> float:
        ranks, slowdown = len(group), BETWEEN_HOSTS if self.spans_hosts(group) else 1
        traffic = whole_bytes * (ranks - 1) / ranks * (2 if kind == "all_reduce" else 1)
        return slowdown * (self.latency * math.log2(max(ranks, 1)) + traffic / self.link)


MACHINES = {"cpu": Machine(5e10, 1e10, 3e9, 1e-5, 32e9), "cuda": Machine(4e14, 2.5e12, 2e11, 5e-6, 80e9)}


def _busiest(rows: int, share: float) -> float:
    """Estimates the most rows that any rank gets, if each has that share of the experts."""
    return rows * share + math.sqrt(rows * share * (1 - share))  # a standard deviation over the mean


def size(val: Val) -> int:
    return math.prod(val.shape) * itemsize(val.dtype)
