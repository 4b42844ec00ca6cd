"""Rewrites each op as a local op between reshardings."""

from collections.abc import Sequence
from dataclasses import replace

from meshfuser._core import DataType, DeviceMesh, Expr, Fusion, Layout, Partial, Replicate, Val
from meshfuser._ops.graph import Graph
from meshfuser._ops.matmul import Product
from meshfuser._ops.op import Call, Division, Op, Placement
from meshfuser._ops.pointwise import Cast, add
from meshfuser._ops.reductions import Reduction
from meshfuser._ops.views import Broadcast, Set
from meshfuser._sharding.bind import Bound
from meshfuser._sharding.propagate import agree_on, cuts, divisions, references
from meshfuser._sharding.reshard import plan_reshard

Work = dict[int, Division]


def _work(bound: Bound, expr: Expr) -> tuple[DeviceMesh, Work]:
    """Where an op runs and, by mesh axis, how it is divided there.

    An op with one operand computes where that lies. With several, they move to suit the result.
    """
    operands, result = expr.inputs, expr.outputs[0]
    tensors = [(port, val) for port, val in enumerate(operands) if not val.is_scalar]
    mesh, work = result.layout.mesh, divisions(expr, len(operands), result)
    if len(tensors) == 1 and tensors[0][1].layout.mesh:
        port, operand = tensors[0]
        work = work if operand.layout.mesh == mesh else {}
        mesh, work = operand.layout.mesh, work | divisions(expr, port, operand)
    elif result in bound.fixed:
        # Operands that are all cut along a contracted axis stay, as they would for an inferred result.
        for port, reference in references(expr)[:1]:
            for axis, division in divisions(expr, port, reference).items():
                needs = zip(operands, division.operands, strict=True)
                in_place = all(need == Replicate() or cuts(val.layout).get(axis) == need for val, need in needs)
                if division.reduces and in_place and reference.layout.mesh == mesh:
                    work[axis] = division
    reductions = bound.reductions.get(expr, {})
    return mesh, work | {a: d for a, d in reductions.items() if agree_on(a, mesh, result.layout.mesh)}


def _layout(mesh: DeviceMesh, placements: dict[int, Placement]) -> Layout:
    return Layout(mesh, [placements.get(axis, Replicate()) for axis in range(-mesh.ndim, 0)])


class _Decomposer:
    def __init__(self, bound: Bound) -> None:
        self.bound = bound
        self.graph = Graph(prefix="r")
        self.twins: dict[Val, Val] = {}
        # Every layout in which a value of the new graph already exists.
        self.copies: dict[Val, dict[Layout, Val]] = {}

    def emit(self, op: Op, operands: Sequence[Val], like: Val, layout: Layout, dtype: DataType | None = None) -> Val:
        result = self.graph.like(like, dtype=dtype, layout=layout, name=self.graph.new_name())
        self.graph.fusion.add_expr(Call(op.bound(*operands), op.factors(*operands)), operands, [result])
        return result

    def moved(self, val: Val, layout: Layout) -> Val:
        if val.is_scalar or val.layout == layout:
            return val
        copies = self.copies.setdefault(val, {})
        if layout not in copies:
            for step, after in plan_reshard(val.shape, val.layout, layout):
                if after not in copies:
                    copies[after] = self.emit(step, [val], val, after)
                val = copies[after]
            copies[layout] = val if val.layout == layout else self.emit(Set(copies=False), [val], val, layout)
        return copies[layout]

    def operand(self, val: Val, layout: Layout) -> Val:
        return self.graph.like(val) if val.value is not None else self.moved(self.twins[val], layout)

    def decompose(self, expr: Expr) -> None:
        op, (mesh, work) = expr.call.op, _work(self.bound, expr)
        for axis, division in work.items():
            if division.reduces and mesh.shape[axis] == 1:  # a lone rank has the total already
                work[axis] = replace(division, results=(Replicate(),) * len(division.results))
        reduces = any(division.reduces for division in work.values())
        inputs, call, dtype = expr.inputs, expr.call, None
        if reduces and isinstance(op, Product):
            inputs = inputs[:2]
        operands = [
            self.operand(val, _layout(mesh, {axis: division.operands[port] for axis, division in work.items()}))
            for port, val in enumerate(inputs)
        ]
        if reduces and isinstance(op, Reduction) and op.accumulator is not op.dtype:
            # Partial results stay wide: they may overflow a small float although their total does not.
            if operands[0].dtype is not op.dtype:
                operands = [self.emit(Cast(op.dtype), operands, operands[0], operands[0].layout, op.dtype)]
            call, dtype = replace(call, op=replace(op, dtype=op.accumulator)), op.accumulator
        if len(inputs) < len(expr.inputs):
            call = replace(call, factors=op.factors(*operands))

        results = [
            self.graph.like(val, dtype=dtype, layout=_layout(mesh, {a: d.results[i] for a, d in work.items()}))
            for i, val in enumerate(expr.outputs)
        ]
        self.graph.fusion.add_expr(call, operands, results)
        for val, computed in zip(expr.outputs, results, strict=True):
            result = self.moved(computed, val.layout)
            if dtype:
                result = self.emit(Cast(val.dtype), [result], val, val.layout)
            for port in range(len(inputs), len(expr.inputs)):
                result = self.added(result, expr, port)
            if result is not computed:
                computed.name, result.name = result.name, val.name
                is_partial = any(isinstance(placement, Partial) for placement in computed.layout.placements)
                if val not in self.bound.fixed and not is_partial:
                    self.copies.setdefault(result, {})[computed.layout] = computed
            self.twins[val] = result

    def added(self, product: Val, expr: Expr, port: int) -> Val:
        """Adds a product's bias, after the reduction."""
        layout, factors = product.layout, expr.call.factors
        work = divisions(expr, len(expr.inputs), expr.outputs[0])
        bias = self.operand(expr.inputs[port], _layout(layout.mesh, {a: d.operands[port] for a, d in work.items()}))
        new_axes = tuple(factor not in factors.operands[port] for factor in factors.axes(len(expr.inputs)))
        aligned = self.graph.apply(Broadcast(new_axes), bias)
        aligned.layout = _layout(layout.mesh, {a: c for a, c in cuts(layout).items() if a in cuts(bias.layout)})
        total = self.emit(add, [product, aligned], product, layout, add.dtypes(product, aligned)[0])
        return total if total.dtype is product.dtype else self.emit(Cast(product.dtype), [total], product, layout)

    def add_outputs(self) -> None:
        """Returned values are read after the inputs have been overwritten."""
        fusion, twins = self.bound.fusion, self.twins
        written = {val: alias for val, alias in zip(fusion.outputs, fusion.aliases, strict=True) if alias}
        for val, alias, order in zip(fusion.outputs, fusion.aliases, self.bound.orders, strict=True):
            result = twins[val]
            if val in fusion.aliases or order is not None:
                result = self.emit(Set(order, copies=val in fusion.aliases), [result], val, val.layout)
            if alias:
                self.graph.fusion.add_output(self.moved(result, alias.layout), twins[alias])
            elif val in written and written[val].layout == val.layout:
                self.graph.fusion.add_output(twins[written[val]])
            else:
                self.graph.fusion.add_output(result)


def decompose(bound: Bound) -> Fusion:
    """In the result, layouts differ only across a Reshard: every other op needs just its rank's shards."""
    decomposer = _Decomposer(bound)
    graph = decomposer.graph
    for val in bound.fusion.inputs:
        decomposer.twins[val] = graph.like(val, layout=val.layout)
        graph.fusion.add_input(decomposer.twins[val])
    for expr in bound.fusion.live_exprs():
        decomposer.decompose(expr)
    decomposer.add_outputs()
    return graph.fusion
