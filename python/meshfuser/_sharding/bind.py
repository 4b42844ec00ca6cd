"""Binds a definition to the global shapes of its inputs."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from meshfuser._base.dtypes import Number
from meshfuser._core import DataType, Expr, Fusion, Layout, Val, Window
from meshfuser._ir.call import Call
from meshfuser._ir.definition import Definition
from meshfuser._ir.factors import Factor, Factors
from meshfuser._ir.graph import Graph, in_domain
from meshfuser._ir.op import Division, Op, Ref, divide_factor, operands_of, whole_number
from meshfuser._ops.functions import add
from meshfuser._ops.placing import Place
from meshfuser._ops.pointwise import Cast
from meshfuser._ops.random import Drawing, Seed
from meshfuser._ops.views import Set
from meshfuser._sharding.reshard import partial_axes, resolved


@dataclass
class Bound:
    """A program of primitives with known extents. Its values' layouts are what is known so far."""

    fusion: Fusion
    fixed: set[Val] = field(default_factory=set)
    # By mesh axis, the divisions of an op along a factor that it reduces.
    reductions: dict[Expr, dict[int, Division]] = field(default_factory=dict)
    streams: dict[Val, Window] = field(default_factory=dict)
    # How inputs that were DTensors, and the results of Place ops, really lie. That may be Partial.
    arrivals: dict[Val, Layout] = field(default_factory=dict)
    # The memory order that the user gave each output.
    orders: list[tuple[int, ...] | None] = field(default_factory=list)
    is_from_torch: bool = False
    is_explicit: bool = False  # nothing moves until an op needs it to
    bodies: dict[Expr, "Bound"] = field(default_factory=dict)  # of its calls, for the layouts that those are given
    shards_sequences: bool = False  # activations that would be replicated after a matmul's sum are cut instead
    keeps_partials: bool = False  # a result may have to be Partial, so reductions stay pending at any cost


def wants_partial(expr: Expr) -> bool:
    op = expr.call.op
    return isinstance(op, Place) and (op.keeps_partial or (op.layout is not None and bool(partial_axes(op.layout))))


def stream_count(op: Op) -> int:
    """Counts the streams of random values that an op needs."""
    if isinstance(op, Call):
        return op.streams
    return int(isinstance(op, Drawing))


class _Expanding(Graph):
    """Replaces composite ops by primitives, and scalar arithmetic by its result."""

    def apply_many(self, op: Op, *arguments: Val | Number) -> Sequence[Val]:
        operands = [x if isinstance(x, Val) else self.constant(x) for x in arguments]
        if isinstance(op, Call):
            return super().apply_many(op, *operands)
        _, dtypes = self.infer(op, operands)
        op = op.bound(*operands)
        if (results := op.expand(self, *operands)) is not None:
            return results
        if operands and op.gives_scalar(*operands) and all(val.value is not None for val in operands):
            return [self.constant(op.folded(*(val.value for val in operands)), dtypes[0])]
        return super().apply_many(op, *operands)


def bind(
    definition: Definition,
    shapes: Sequence[Sequence[int]],
    scalars: Mapping[int, Number],
    arrivals: Mapping[int, Layout],
    is_explicit: bool = False,
    is_body: bool = False,
) -> Bound:
    """Copies a definition with known extents, with composite ops expanded and loop domains turned into layouts.

    `scalars` holds the values of the inputs that decide a shape. It and `arrivals` go by position.

    The body of a call that draws random values gets more inputs: its caller's seed, and a number for each stream.
    """
    graph = _Expanding(prefix="t")
    exprs = definition.fusion.live_exprs()
    is_explicit = is_explicit and definition.is_from_torch
    bound = Bound(graph.fusion, is_from_torch=definition.is_from_torch, is_explicit=is_explicit)
    bound.keeps_partials = is_explicit or any(map(wants_partial, exprs))
    vals: dict[Val, Val] = {}

    def twin(val: Val) -> Val:
        return vals[val] if val.value is None else graph.like(val)

    def value_of(ref: Ref) -> Number:
        scalar = twin(definition.fusion.val(ref.id))
        assert scalar.value is not None
        return whole_number(scalar) if ref.is_extent else scalar.value

    def annotate(val: Val, twin: Val, extents: Sequence[int], default: Layout | None = None) -> None:
        layout = definition.layout(val, extents)
        if layout.mesh or default:
            twin.layout = layout if layout.mesh or not default else resolved(default)
            bound.fixed.add(twin)
        if window := definition.stream(val, extents):
            bound.streams[twin] = window

    for position, (val, shape) in enumerate(zip(definition.fusion.inputs, shapes, strict=True)):
        vals[val] = graph.like(val, shape=shape)
        graph.fusion.add_input(vals[val])
        annotate(val, vals[val], shape, arrivals.get(position))
        if position in arrivals:
            bound.arrivals[vals[val]] = arrivals[position]
        if position in scalars:
            vals[val] = graph.constant(scalars[position], val.dtype)

    # Streams are numbered as `repr` orders the ops, so that the script it prints draws the same values.
    counts = {expr: count for expr in definition.depth_first() if (count := stream_count(expr.call.op))}
    if is_body and counts:
        seed, *numbers = (graph.scalar(DataType.Int) for _ in range(1 + sum(counts.values())))
        for val in (seed, *numbers):
            graph.fusion.add_input(val)
    else:
        meshes = [mesh for _, mesh in definition.meshes()] + [layout.mesh for layout in arrivals.values()]
        seed = graph.apply(Seed(tuple(sorted({rank for mesh in set(meshes) for rank in mesh.ranks}))))
        numbers = list(map(graph.constant, range(sum(counts.values()))))
    remaining = iter(numbers)
    streams = {expr: list(itertools.islice(remaining, count)) for expr, count in counts.items()}

    for expr in exprs:
        graph.origin = expr.call.origin
        try:
            op = expr.call.op.resolved(value_of)
        except RuntimeError as error:
            raise RuntimeError(f"{expr.call.origin}: {error}") from None
        operands = [twin(val) for val in operands_of(expr)]
        if isinstance(op, Call):
            results = graph.apply_many(op, *operands, *([seed, *streams[expr]] if expr in streams else []))
            for val, result in zip(expr.outputs, results, strict=True):
                vals[val], result.name = result, val.name
            continue
        if expr in streams and op.needs_seed:
            op, operands = op.with_seed(), [*operands, seed, *streams[expr]]
        first_new = graph.fusion.val_count
        if bound.keeps_partials and op.addend(len(operands)) is not None:
            biased = graph.apply(add, graph.apply(op, *operands[:-1]), operands[-1])
            results = [graph.apply(Cast(operands[0].dtype, only_rounds=True), biased)]
        else:
            results = graph.apply_many(op, *operands)
        for position, (val, result) in enumerate(zip(expr.outputs, results, strict=True)):
            if result.id < first_new and not result.is_scalar:  # an expansion handed back an operand
                result = graph.apply(Set(), result)
            vals[val] = result
            if val.is_scalar:
                continue
            result.name = val.name
            producer = result.definition
            assert producer is not None
            is_primitive = type(producer.call.op) is type(op)
            factors = producer.call.factors if is_primitive else op.factors(*operands)
            domain = _domain(expr.call.factors, factors, position)
            extents = [factor.extent for factor in domain]
            annotate(val, result, extents)
            if isinstance(op, Place) and (layout := op.result_layout) is not None:
                result.layout, bound.arrivals[result] = resolved(layout), layout
                bound.fixed.add(result)
            for axis, cut in definition.reduction_cuts(val, extents).items():
                if is_primitive and (division := divide_factor(factors, domain[cut.dim], cut)):
                    bound.reductions.setdefault(producer, {})[axis] = division

    for val, alias in zip(definition.fusion.outputs, definition.fusion.aliases, strict=True):
        if alias and (vals[alias].shape, alias.dtype) != (vals[val].shape, val.dtype):
            raise RuntimeError(f"the output {vals[val]} cannot be written into {vals[alias]}, whose type differs")
        graph.fusion.add_output(vals[val], alias and vals[alias])
        bound.orders.append(tuple(val.domain.memory_order()) if val.domain.has_allocation else None)
    return bound


def _domain(defined: Factors, bound: Factors, result: int) -> list[Factor]:
    """Gives the bound factors of a result's logical domain. Which axes that has was settled at definition."""
    return [now for then, now in zip(defined.results[result], bound.results[result], strict=True) if in_domain(then)]
