"""Restates the sharded program for one rank, in the shapes of its shards."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from meshfuser._core import Cut, Expr, Fusion, Layout, Partial, Val
from meshfuser._ops.factors import Factor, Factors
from meshfuser._ops.graph import Graph
from meshfuser._ops.op import Call, Op
from meshfuser._ops.views import Expand, Slice
from meshfuser._sharding.reshard import Reshard

# For each axis, index ranges into a local tensor. None is no element, even of a tensor without axes.
Region = Sequence[Sequence[tuple[int, int]]] | None


@dataclass(frozen=True)
class Exchange(Op):
    """This rank's part in one resharding step. The regions go with the ranks of `group`, in order."""

    kind: str = field(repr=False)
    group: tuple[int, ...]
    sends: Sequence[Region] = field(repr=False)
    receives: Sequence[Region] = field(repr=False)
    operator: str = field(repr=False)

    @property
    def name(self) -> str:
        return self.kind


@dataclass(frozen=True)
class Absent(Op):
    """What a rank outside an output's mesh returns: a tensor with no elements."""


def _sources(source: Layout, target: Layout, receiver: int) -> list[int]:
    """The ranks that serve `receiver` from another mesh: together they hold one copy of the tensor."""
    if receiver not in target.mesh:
        return []
    ranks = source.mesh.ranks
    anchor = receiver if receiver in source.mesh else ranks[target.mesh.ranks.index(receiver) % len(ranks)]
    return source.mesh.peers(anchor, [axis for axis, p in enumerate(source.placements) if isinstance(p, Cut)])


def _local_reshard(step: Reshard, before: Val, after: Val, rank: int) -> Op:
    shape, source, target = before.shape, before.layout, after.layout
    if step.kind == "slice":
        region = source.overlap(shape, rank, target, rank)
        if all(len(runs) <= 1 for runs in region):
            ranges = [runs[0] if runs else (0, 0) for runs in region]
            return Slice(tuple(begin for begin, _ in ranges), tuple(end for _, end in ranges))
        return Exchange("slice", (rank,), [region], [], "")
    if step.kind == "send_recv":
        group = sorted({*source.mesh.ranks, *target.mesh.ranks})
        receivers, senders = (
            [p for p in group if rank in _sources(source, target, p)],
            _sources(source, target, rank),
        )
    else:
        group = sorted(source.mesh.peers(rank, step.axes))
        receivers = senders = group
    pending = source.at(step.axes[0]) if step.axes else None
    return Exchange(
        step.kind,
        tuple(group),
        [source.overlap(shape, rank, target, peer) if peer in receivers else None for peer in group],
        [target.overlap(shape, rank, source, peer) if peer in senders else None for peer in group],
        pending.op if isinstance(pending, Partial) else "",
    )


def _stretched(graph: Graph, expr: Expr, operands: list[Val], results: list[Val]) -> list[Val]:
    """Gives each stretched axis its factor's local extent."""
    factors: Factors = expr.call.factors
    extents = {
        factor: extent
        for port, val in enumerate(operands + results)
        for factor, extent in zip(factors.axes(port), val.shape, strict=True)
    }
    for port, dim in factors.stretched:
        val, factor = operands[port], factors.operands[port][dim]
        shape = val.shape
        if shape[dim] != extents[factor]:
            shape[dim] = extents[factor]
            operands[port] = graph.apply(Expand(tuple(shape)), val)
    return operands


def localize(sharded: Fusion, rank: int) -> Fusion:
    graph = Graph(prefix="e")
    twins: dict[Val, Val] = {}

    def here(vals: Sequence[Val]) -> list[Val]:
        return [val for val in vals if rank in val.layout.mesh]

    def twin(val: Val) -> Val:
        if val not in twins:
            twins[val] = graph.like(val, shape=val.layout.local_shape(val.shape, rank))
        return twins[val]

    for val in sharded.inputs:
        graph.fusion.add_input(twin(val))
    for expr in sharded.live_exprs():
        op: Op = expr.call.op
        operands, results = (
            [twin(val) for val in here(expr.inputs)],
            [twin(val) for val in here(expr.outputs)],
        )
        if isinstance(op, Reshard) and (results or (operands and op.sends)):
            op = _local_reshard(op, expr.inputs[0], expr.outputs[0], rank)
        elif results:
            operands = _stretched(graph, expr, operands, results)
            op = op.localized(expr, [val.shape for val in results], rank)
        else:
            continue
        # Other ranks wait for an exchange, even if this one has no use for its result.
        graph.fusion.add_expr(Call(op, expr.call.factors), operands, results, has_effect=isinstance(op, Exchange))
    for val, alias in zip(sharded.outputs, sharded.aliases, strict=True):
        if here([val]):
            graph.fusion.add_output(twin(val), alias and twin(alias))
        elif not alias:
            nothing = graph.tensor(val.dtype, [Factor(0)] * max(val.ndim, 1), val.name)
            graph.fusion.add_expr(Call(Absent(), Factors([], [])), [], [nothing])
            graph.fusion.add_output(nothing)
    return graph.fusion
