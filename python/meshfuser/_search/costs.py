"""Rough times of ops and collectives. They have to rank shardings, not to predict one machine."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from meshfuser._base.dtypes import itemsize
from meshfuser._core import Expr, Val
from meshfuser._ops.attention import Attention
from meshfuser._ops.indexing import Lookup
from meshfuser._ops.matmul import Contraction
from meshfuser._ops.views import View

RANKS_PER_HOST = 8


@dataclass(frozen=True)
class Machine:
    """For one rank: operations and bytes a second, and the seconds of a message. Links between hosts are slower."""

    operations: float
    memory: float
    link: float
    latency: float

    def compute(self, expr: Expr, share: Callable[[Val], float]) -> float:
        """`share` is the part of a value that the busiest rank has."""
        op, vals = expr.call.op, expr.inputs + expr.outputs
        if isinstance(op, View):
            return 0
        if isinstance(op, Contraction | Attention):
            factors = {factor for axes in expr.call.factors.operands for factor in axes}
            operations = 2 * math.prod(factor.extent for factor in factors) * min(map(share, vals))
            if isinstance(op, Attention):  # two products, each of which lacks one of the two head sizes
                operations *= 2 / max(vals[0].shape[-1], 1)
            return max(operations / self.operations, sum(size(val) * share(val) for val in vals) / self.memory)
        # The rest is fused, so an op adds about one pass over what it writes, or else over what it reduces.
        touched = expr.outputs if isinstance(op, Lookup) else vals
        return max(size(val) * share(val) for val in touched) / self.memory / 4

    def collective(self, kind: str, whole_bytes: float, ranks: int, span: int) -> float:
        """Among `ranks` ranks that lie within `span` consecutive ones."""
        slowdown = 4 if span > RANKS_PER_HOST else 1
        traffic = whole_bytes * (ranks - 1) / ranks * (2 if kind == "all_reduce" else 1)
        return slowdown * (self.latency * math.log2(max(ranks, 1)) + traffic / self.link)


MACHINES = {"cpu": Machine(5e10, 1e10, 3e9, 1e-5), "cuda": Machine(4e14, 2.5e12, 2e11, 5e-6)}


def size(val: Val) -> int:
    return math.prod(val.shape) * itemsize(val.dtype)
