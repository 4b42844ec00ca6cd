"""Defines the ops whose ranks exchange data while they compute, and says what they send.

Reshardings around a local op cannot do for these. How many rows go to an expert is known only at run time, and
attention over a sharded sequence would hold several whole copies where it needs only a few heads at a time.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from meshfuser._base.dtypes import itemsize
from meshfuser._core import Expr, Val
from meshfuser._ir.op import Op
from meshfuser._ops.attention import Attending, AttentionBackward
from meshfuser._ops.grouped import GroupedProduct
from meshfuser._ops.views import Reshape, Set
from meshfuser._sharding.propagate import cuts
from meshfuser._sharding.reshard import largest_shard

MESSAGE_ELEMENTS = 1 << 14  # the start of a message takes about as long as sending so many
HIDING_QUERIES = 1024  # attending with so many to a block of keys takes longer than receiving the next block


@dataclass(frozen=True)
class Joint(Op):
    """An op that the ranks along `axes` run together, on operands that stay where they are."""

    op: Op
    axes: tuple[int, ...]
    cause: str = field(default="", repr=False)

    @property
    def name(self) -> str:
        return f"joint {self.op.name}"

    def attributes(self) -> dict[str, object]:
        return self.op.attributes()


class Method(Enum):
    """A way to attend over a sharded sequence."""

    GATHER = auto()  # each rank gets all the keys and values
    RING = auto()  # they go from rank to rank, and the results are merged by their logsumexp
    SWAP = auto()  # each rank gets the whole sequence of some heads


class SequenceSharing(NamedTuple):
    """Describes one rank's attention, by what all ranks of its group have alike."""

    parts: int
    heads: int
    repeats: int  # neighbouring heads that have the same keys and values, which are then sent once
    queries: int
    keys: int
    width: int  # of a token's head, over the whole batch
    is_causal: bool
    has_bias: bool  # or dropout
    has_rows: bool  # one of those differs from query to query, and is too large to move

    @property
    def deals_queries(self) -> bool:
        """Tells whether each rank takes early and late queries, so that a causal mask gives all the same work."""
        return self.is_causal and not self.has_rows

    @property
    def method(self) -> Method:
        """Gives the method with the least traffic that no computing hides."""
        parts = self.parts
        rest = self.width * (parts - 1) / parts
        queries = 2 * self.heads * self.queries * rest
        keys = 2 * self.heads // self.repeats * self.keys * rest
        dealing = (queries / parts + 2 * MESSAGE_ELEMENTS) * self.deals_queries
        costs = {Method.GATHER: dealing + keys + 2 * MESSAGE_ELEMENTS}
        if not self.has_rows and self.heads // self.repeats % parts == 0:
            costs[Method.SWAP] = (queries + keys) / parts + 4 * MESSAGE_ELEMENTS
        if not self.has_bias and self.queries >= parts * HIDING_QUERIES:  # merging needs a visible key in each block
            dealing += (keys / parts + 2 * MESSAGE_ELEMENTS) * self.deals_queries
            costs[Method.RING] = dealing + 2 * (parts - 1) * MESSAGE_ELEMENTS
        return min(costs, key=costs.__getitem__)


def _repeats(val: Val) -> int:
    """Counts how often each head of a key or a value was repeated to make it."""
    while val.definition and type(val.definition.call.op) is Set:
        val = val.definition.inputs[0]
    if not (val.definition and isinstance(val.definition.call.op, Reshape) and val.ndim == 4):
        return 1
    (x,) = val.definition.inputs
    is_repeated = x.ndim == 5 and x.broadcast[2] and all(cut.dim != 2 for cut in cuts(x.layout).values())
    return x.shape[2] if is_repeated and [x.shape[0], *x.shape[3:]] == [val.shape[0], *val.shape[2:]] else 1


def sequence_sharing(expr: Expr, rank: int) -> SequenceSharing:
    joint: Joint = expr.call.op
    op = joint.op
    assert isinstance(op, Attending)
    query, key, value = expr.inputs[op.query_port : op.query_port + 3]
    extras, result = expr.inputs[op.tensor_count :], expr.outputs[0]
    *batch, heads, _, size = result.layout.local_shape(result.shape, rank)
    return SequenceSharing(
        parts=len(result.layout.mesh.peers(rank, joint.axes)),
        heads=heads,
        repeats=max(_repeats(key), 1) if _repeats(key) == _repeats(value) else 1,
        queries=query.shape[-2],
        keys=key.shape[-2],
        width=math.prod(batch) * size,
        is_causal=op.is_causal,
        has_bias=bool(extras),
        has_rows=any(cut.dim == val.ndim - 2 for val in extras for cut in cuts(val.layout).values()),
    )


class Message(NamedTuple):
    kind: str
    val: Val
    bytes: int  # that a rank holds of it. For experts, that is what a rank sends, and receives if routing is even


def shard_bytes(val: Val) -> int:
    return largest_shard(val) * itemsize(val.dtype)


def travelling_rows(expr: Expr, op: Op) -> list[Message]:
    """Lists what a grouped matmul sends if its rows go to their experts."""
    vals = [expr.inputs[0], expr.outputs[0] if isinstance(op, GroupedProduct) else expr.inputs[1]]
    return [Message("all_to_all", val, shard_bytes(val)) for val in vals]


def messages(expr: Expr) -> Iterator[Message]:
    """Lists what a joint op sends. Attention sends each tensor in pieces of a few heads."""
    op = expr.call.op.op
    if not isinstance(op, Attending):
        yield from travelling_rows(expr, op)
        return
    sharing = sequence_sharing(expr, expr.outputs[0].layout.mesh.ranks[0])
    method, is_backward = sharing.method, isinstance(op, AttentionBackward)
    ports = op.query_port + 1, op.query_port + 2
    keys = [(expr.inputs[port], shard_bytes(expr.inputs[port]) // sharing.repeats) for port in ports]
    gradients = [(val, shard_bytes(val)) for val in expr.outputs[1:] if is_backward]
    moves_queries = method is Method.SWAP or sharing.deals_queries

    def by_query(vals: list[Val]) -> list[Message]:
        return [Message("all_to_all", val, shard_bytes(val)) for val in vals if moves_queries]

    yield from by_query([val for port, val in enumerate(expr.inputs[: op.tensor_count]) if port not in ports])
    if method is Method.GATHER:
        yield from (Message("all_gather", val, size * sharing.parts) for val, size in keys)
        yield from (Message("reduce_scatter", val, size * sharing.parts) for val, size in gradients)
    elif moves_queries:
        yield from (Message("all_to_all", val, size) for val, size in keys + gradients)
    if method is Method.RING:
        steps = keys * (sharing.parts - 1) + gradients * sharing.parts
        yield from (Message("send_recv", val, size) for val, size in steps)
    yield from by_query(expr.outputs[: 1 if is_backward else 2])
