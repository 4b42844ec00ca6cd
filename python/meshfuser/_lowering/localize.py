"""Restates the sharded program for one rank, in the shapes of its shards."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from meshfuser._base.dtypes import Kind, kind, widened
from meshfuser._base.strides import Strides, dense_strides
from meshfuser._core import Cut, DataType, Expr, Fusion, Layout, Partial, Val
from meshfuser._ir.call import PlannedCall
from meshfuser._ir.factors import Factor, Factors
from meshfuser._ir.graph import Graph
from meshfuser._ir.op import Application, Op
from meshfuser._lowering.confirms import Confirm, with_confirms
from meshfuser._lowering.fetching import Defer, Deliver, Errand, Fetch, Remotes, Route, StoreOp, with_errands
from meshfuser._lowering.joint import LocalJoint, local_joint
from meshfuser._lowering.routing import Routes
from meshfuser._ops.assembly import Cat
from meshfuser._ops.factories import Full
from meshfuser._ops.grouped import GroupedProduct
from meshfuser._ops.pointwise import Cast
from meshfuser._ops.random import Seed
from meshfuser._ops.views import Expand, Set, Slice, viewed
from meshfuser._ops.writing import IndexCopy
from meshfuser._sharding.joint import Joint
from meshfuser._sharding.overlap import Phase, overlapped
from meshfuser._sharding.reshard import Join, Reshard, sent_dtype

# For each axis, index ranges into a local tensor. None is no element, even of a tensor without axes.
Region = Sequence[Sequence[tuple[int, int]]] | None


@dataclass(frozen=True)
class Exchange(Op):
    """This rank's part in one resharding step. The regions go with the ranks of `group`, in order.

    A "slice" picks its one region out of its operand, and a "join" puts its operands into its regions.
    When an exchange is split in two phases, a scalar from the start to the finish stands for the request.
    """

    kind: str = field(repr=False)
    group: tuple[int, ...]
    dtype: DataType = field(repr=False)
    shape: tuple[int, ...] = field(repr=False)  # global
    sources: tuple[Layout, ...] = field(repr=False)  # of its operands
    target: Layout = field(repr=False)
    rank: int = field(repr=False)
    operator: str = field(default="", repr=False)
    tensor: str = field(default="", repr=False)  # its name and dtype, for messages
    phase: Phase = field(default=Phase.WHOLE, repr=False)

    @property
    def name(self) -> str:
        return self.kind if self.phase is Phase.WHOLE else f"{self.phase.name.lower()} {self.kind}"

    @property
    def communicates(self) -> bool:
        return self.kind not in ("slice", "join")

    def is_capturable(self, dtype: DataType) -> bool:
        return True

    @property
    def is_plain_sum(self) -> bool:
        is_summed = self.operator == "sum" and kind(self.dtype) in (Kind.INTEGER, Kind.FLOAT)
        return is_summed and self.kind == "all_reduce" and self.phase is Phase.WHOLE

    @property
    def title(self) -> str:
        return f"the {self.kind} of {self.tensor}{self.sources[0].describe(self.shape)}"

    @property
    def shapes(self) -> tuple[Sequence[int], Sequence[int]]:
        """Gives this rank's shape before and after."""
        after = self.target.local_shape(self.shape, self.rank) if self.rank in self.target.mesh else [0]
        return self.sources[0].local_shape(self.shape, self.rank), after

    def sent_regions(self) -> Sequence[Region]:
        source, peers = self.sources[0], self.group
        if self.kind == "send_recv":
            peers = tuple(peer for peer in peers if self.rank in _sources(source, self.target, peer))
        return [source.overlap(self.shape, self.rank, self.target, p) if p in peers else None for p in self.group]

    def received_regions(self) -> Sequence[Region]:
        if self.kind == "join":
            return [self.target.overlap(self.shape, self.rank, chunk, self.rank) for chunk in self.sources]
        source = self.sources[0]
        peers = _sources(source, self.target, self.rank) if self.kind == "send_recv" else self.group
        return [self.target.overlap(self.shape, self.rank, source, p) if p in peers else None for p in self.group]


@dataclass(frozen=True)
class Absent(Op):
    """Gives a tensor with no elements, for an output that has been delivered or is on a mesh without this rank."""


def has_effect(op: Op) -> bool:
    """Tells whether an op must run even if its result is unused, as other ranks wait for it or it writes an input."""
    return (
        isinstance(op, Seed | Confirm | StoreOp | LocalJoint)
        or (isinstance(op, Exchange) and op.communicates)
        or (isinstance(op, IndexCopy) and op.in_place)
        or (isinstance(op, PlannedCall) and (op.sends or bool(op.in_place)))
    )


def _sources(source: Layout, target: Layout, receiver: int) -> list[int]:
    """Lists the ranks that serve `receiver` in a send_recv. Together they hold one copy of the tensor."""
    if receiver not in target.mesh:
        return []
    ranks = source.mesh.ranks
    anchor = receiver if receiver in source.mesh else ranks[target.mesh.ranks.index(receiver) % len(ranks)]
    return source.mesh.peers(anchor, [axis for axis, p in enumerate(source.placements) if isinstance(p, Cut)])


def _local_reshard(expr: Expr, rank: int) -> Op:
    step, (before,), (after,) = expr.call.op, expr.inputs, expr.outputs
    shape, source, target = before.shape, before.layout, after.layout
    between = tuple(shape), (source,), target, rank
    if step.kind == "slice":
        region = source.overlap(shape, rank, target, rank)
        if all(len(runs) <= 1 for runs in region):
            ranges = [runs[0] if runs else (0, 0) for runs in region]
            return Slice(tuple(begin for begin, _ in ranges), tuple(end for _, end in ranges))
        return Exchange("slice", (rank,), before.dtype, *between)
    if step.kind == "send_recv":
        group = sorted({*source.mesh.ranks, *target.mesh.ranks})
    else:
        group = sorted(source.mesh.peers(rank, step.axes))
    pending = source.at(step.axes[0]) if step.axes else None
    return Exchange(
        step.kind,
        tuple(group),
        sent_dtype(expr),
        *between,
        pending.op if isinstance(pending, Partial) else "",
        f"{before.name}: {before.type.partition('[')[0]}",
    )


def _local_piece(graph: Graph, step: Reshard, layout: Layout, whole: Val, rank: int) -> tuple[Op, list[Val]]:
    """Gives the op and operands that make this rank's term of a partial value from a replicated one.

    For a sum, the first rank keeps the value and the others have zeros. Unlike dividing it, that is exact for any type.
    """
    coordinates = layout.mesh.coordinates(rank)
    if any(coordinates[axis] and layout.at(axis) == Partial("sum") for axis in step.axes):
        return Full(tuple(whole.shape), whole.dtype), [graph.constant(0)]
    return Set(copies=False), [whole]


def _local_join(expr: Expr, chunks: list[Val], result: Val, rank: int) -> tuple[Op, list[Val]]:
    """Gives the op and operands that join a loop's chunks. Unless they interleave it is a Cat, which can fuse."""
    whole, window = expr.outputs[0], expr.inputs[0].layout.window
    assert window is not None
    regions = [whole.layout.overlap(whole.shape, rank, chunk.layout, rank) for chunk in expr.inputs]
    runs = [region[window.cut.dim] for region in regions]
    if all(len(ranges) <= 1 for ranges in runs):
        return Cat(window.cut.dim, len(chunks)), [chunks[i] for i in sorted(range(len(chunks)), key=runs.__getitem__)]
    sources = tuple(chunk.layout for chunk in expr.inputs)
    return Exchange("join", (rank,), result.dtype, tuple(whole.shape), sources, whole.layout, rank), chunks


def _stretched(graph: Graph, expr: Expr, operands: list[Val], results: list[Val]) -> list[Val]:
    """Gives each stretched axis its factor's local extent."""
    factors: Factors = expr.call.factors
    extents = {
        factor: extent
        for port, val in enumerate(operands + results)
        for factor, extent in zip(factors.axes(port), val.shape, strict=True)
    }
    for port, dim in sorted(factors.stretched):
        val, factor = operands[port], factors.operands[port][dim]
        shape = val.shape
        if shape[dim] != extents[factor]:
            shape[dim] = extents[factor]
            operands[port] = graph.apply(Expand(tuple(shape)), val)
    return operands


def _updated(expr: Expr, x: Val) -> Val | None:
    """Gives the result of an op that is `x` with some changes, if the op could make those in place."""
    op = expr.call.op
    if expr.inputs.count(x) > 1:
        return None
    if isinstance(op, PlannedCall):
        return dict(op.updates(expr)).get(expr.inputs.index(x))
    return expr.outputs[0] if isinstance(op, IndexCopy) and expr.inputs[0] is x else None


def _written_in_place(sharded: Fusion) -> dict[Val, Val]:
    """Gives, by output, the input that one op can write it straight into, such as a cache, as nothing else reads it."""
    pairs = list(zip(sharded.outputs, sharded.aliases, strict=True))
    returned = {viewed(val) for val, alias in pairs if not alias}
    found: dict[Val, Val] = {}
    for val, alias in pairs:
        if alias and len(alias.uses) == 1 and val.definition and isinstance(val.definition.call.op, Set):
            new = _updated(alias.uses[0], alias)
            if new and val.definition.inputs == [new] and returned.isdisjoint([alias, new]):
                found[val] = alias
    return found


def _local_call(op: PlannedCall, rank: int, confirms: bool, routes: Routes) -> PlannedCall:
    # Only the strides of what it writes to matter here, and that is always dense.
    strides = [dense_strides(val.layout.local_shape(val.shape, rank)) for val in op.body.inputs]
    seed = next((val for val in op.body.inputs if val.is_scalar), None)
    body = localize(op.body, rank, strides, confirms, Remotes(), seed, routes)
    return replace(op, body=body, sends=any(has_effect(x.call.op) for x in body.live_exprs()))


def localize(
    sharded: Fusion,
    rank: int,
    input_strides: Sequence[Strides],
    confirms: bool,
    remotes: Remotes,
    seed: Val | None = None,
    given_routes: Routes | None = None,
) -> Fusion:
    """Builds the graph of one rank, in the shapes of its shards and in the order in which its steps run.

    `confirms` is set if the call has several ranks. The body of a call is given its routes, and perhaps a `seed`.
    """
    routes = remotes.routes(sharded) if given_routes is None else given_routes
    graph = Graph(prefix="e")
    twins: dict[Val, Val] = {}
    requests: dict[Expr, Val] = {}
    calls: dict[tuple[Op, Routes], PlannedCall] = {}

    def twin(val: Val) -> Val:
        if val in twins:
            return twins[val]
        if val.is_scalar and (val is seed or (val.definition and isinstance(val.definition.call.op, Seed))):
            twins[val] = graph.tensor(val.dtype, [], val.name)  # a CUDA graph would fix a scalar's value
        elif val in routes:
            twins[val] = graph.tensor(DataType.Int, [Factor(1, broadcast=True)], val.name)
        else:
            twins[val] = graph.like(val, shape=val.layout.local_shape(val.shape, rank))
        return twins[val]

    def here(vals: Sequence[Val]) -> list[Val]:
        return [twin(val) for val in vals if rank in val.layout.mesh]

    def add_errand(errand: Errand) -> None:
        operands = list(map(twin, errand.vals)) if isinstance(errand.op, Deliver) else []
        fetched = errand.vals if isinstance(errand.op, Fetch) else []
        for val in fetched:
            del twins[val]
        graph.fusion.add_expr(Application(errand.op, Factors([], [])), operands, list(map(twin, fetched)), True)

    for val in sharded.inputs:
        is_placeholder = val in routes and given_routes is None
        graph.fusion.add_input(
            graph.like(val, shape=val.layout.local_shape(val.shape, rank)) if is_placeholder else twin(val)
        )
    for remote in remotes.fetched:
        if (val := sharded.inputs[remote.position]) in routes:
            twins[val] = graph.apply(Full((1,), DataType.Int), remote.number)
    strides = dict(zip(sharded.inputs, input_strides, strict=True))
    in_place = {val: x for val, x in _written_in_place(sharded).items() if strides[x] == dense_strides(twin(x).shape)}
    overwritten = set(in_place.values())
    for step in with_errands(sharded, with_confirms(sharded) if confirms else overlapped(sharded), remotes):
        if isinstance(step, Errand):
            add_errand(step)
            continue
        if step is None:
            graph.fusion.add_expr(Application(Confirm(), Factors([], [])), [], [], has_effect=True)
            continue
        expr, phase = step
        op, operands, results = expr.call.op, here(expr.inputs), here(expr.outputs)
        graph.origin = expr.call.origin
        if isinstance(op, PlannedCall):
            if (key := (op, routes.within(expr))) not in calls:
                calls[key] = _local_call(op, rank, confirms, key[1])
            op = replace(calls[key], in_place=tuple(i for i in op.written if expr.inputs[i] in overwritten))
            operands, results = list(map(twin, expr.inputs)), list(map(twin, expr.outputs))
        elif isinstance(op, Reshard) and op.kind == "to_partial" and results:
            op, operands = _local_piece(graph, op, expr.outputs[0].layout, operands[0], rank)
        elif isinstance(op, Reshard) and (results or (operands and op.sends)):
            op = _local_reshard(expr, rank)
        elif not results:
            continue
        elif isinstance(op, Join):
            op, operands = _local_join(expr, operands, results[0], rank)
        elif isinstance(op, Joint):
            op = local_joint(expr, [val.shape for val in results], rank)
            operands = _stretched(graph, expr, operands, results)
        elif routes.takes(expr):
            local: Any = op.localized(expr, [val.shape for val in results], rank)
            is_product = isinstance(op, GroupedProduct)
            op = Route((), local) if is_product else Defer((), local, routes.gradients[expr.outputs[0]])
        elif expr.outputs[0] in routes:  # a copy or a view
            twins[expr.outputs[0]] = operands[0]
            continue
        else:
            operands = _stretched(graph, expr, operands, results)
            op = (
                replace(op, in_place=True)
                if expr.inputs and expr.inputs[0] in overwritten
                else op.localized(expr, [val.shape for val in results], rank)
            )
        # Where small floats travel wide, the two casts are ops of their own, and so fuse with their neighbours.
        narrow = results[0] if isinstance(op, Exchange) and results and op.dtype is not results[0].dtype else None
        if narrow and phase is not Phase.FINISH:
            operands = [graph.apply(Cast(widened(narrow.dtype)), *operands)]
        if narrow:
            results = [graph.like(narrow, dtype=widened(narrow.dtype), name=graph.new_name())]
        if phase is Phase.START:
            requests[expr] = graph.scalar(DataType.Int, f"request{len(requests)}")
            op, results = replace(op, phase=phase), [requests[expr]]
        elif phase is Phase.FINISH:
            op, operands = replace(op, phase=phase), [requests[expr]]
        graph.fusion.add_expr(replace(expr.call, op=op), operands, results, has_effect=has_effect(op))
        if narrow and phase is not Phase.START:
            graph.fusion.add_expr(replace(expr.call, op=Cast(narrow.dtype)), results, [narrow])
    delivered = {remote.position for remote in remotes.delivered}
    for position, (val, alias) in enumerate(zip(sharded.outputs, sharded.aliases, strict=True)):
        if val in in_place:
            continue
        if here([val]) and position not in delivered:
            graph.fusion.add_output(twin(val), alias and twin(alias))
        elif not alias:
            nothing = graph.tensor(val.dtype, [Factor(0)] * max(val.ndim, 1), val.name)
            graph.fusion.add_expr(Application(Absent(), Factors([], [])), [], [nothing])
            graph.fusion.add_output(nothing)
    return graph.fusion
