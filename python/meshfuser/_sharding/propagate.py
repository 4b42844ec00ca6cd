"""Infers a layout for every tensor that the user did not fix: once forward through the ops, and once backward.

A policy answers the questions on which the frontends differ. `AsAnnotated` has nvFuser's rules. A torch program has no
annotations to put a poor guess right, so `LeastMovement` is more careful.

Forward, each op offers its operands' cuts to its results. Backward, it offers its results' cuts to its operands. Here
only `w` is sharded at first:

    h: [3, 8@x] = linear(a, w: [8@x, 4])    forward, from w
    c: [3, 8@x] = full(1)                   backward, from y, so that each rank makes only its own part
    y: [3, 8@x] = add(h, c)                 forward, from h
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from meshfuser._core import Cut, DeviceMesh, Expr, Layout, Replicate, Val
from meshfuser._ir.call import Call
from meshfuser._ir.op import Division, Placement
from meshfuser._ops.attention import Attending
from meshfuser._ops.grouped import GroupedProduct, GroupedSum
from meshfuser._ops.matmul import Contraction
from meshfuser._ops.views import Reshape
from meshfuser._sharding.bind import Bound, bind

Divisions = dict[int, Division]  # by mesh axis


def cuts(layout: Layout) -> dict[int, Cut]:
    """Gives a layout's cuts by mesh axis, counted from the end."""
    placements = layout.placements
    return {axis: cut for axis, cut in enumerate(placements, -len(placements)) if isinstance(cut, Cut)}


def agree_on(axis: int, a: DeviceMesh, b: DeviceMesh) -> bool:
    return -axis <= min(a.ndim, b.ndim) and a.shape[axis] == b.shape[axis]


def divisions(expr: Expr, port: int, val: Val) -> Divisions:
    """Gives the divisions of `expr` that suit `val` as it lies."""
    options = {axis: expr.call.op.divide(expr, port, cut) for axis, cut in cuts(val.layout).items()}
    return {axis: division for axis, division in options.items() if division}


class AsAnnotated:
    """Follows the most parallel operand, and takes every cut backward as far as it goes."""

    def __init__(self, bound: Bound) -> None:
        self._bound = bound

    def rank(self, val: Val, among: list[Val]) -> tuple[int, ...]:
        """Gives a key by which the highest of an op's operands, or of its results, is followed first."""
        return len(cuts(val.layout)) + (val in self._bound.streams), val.layout.mesh.ndim

    def inferred(self, options: Divisions) -> Divisions:
        """Gives the divisions by which cuts pass through an op."""
        return {axis: division for axis, division in options.items() if not division.is_optional}

    def followed(self, expr: Expr, port: int, chosen: Divisions) -> tuple[Divisions, bool]:
        """Gives the divisions that an operand suggests, and whether those that reduce may join the `chosen` ones."""
        options = self.inferred(divisions(expr, port, expr.inputs[port]))
        return options, all(options.get(axis) == division for axis, division in chosen.items())

    def passed_back(self, operand: Val, wanted: dict[int, Placement]) -> dict[int, Placement]:
        """Gives the cuts that an operand takes at once, of those that one of its consumers wants."""
        return wanted

    def agreed(self, val: Val) -> dict[int, Placement] | None:
        """Gives the cuts that a value takes once all its consumers have been seen."""
        return None


class LeastMovement(AsAnnotated):
    """Follows the largest operand, contracts a matmul only if no operand must move for that, and takes a cut backward
    only to a value whose every consumer wants it."""

    def __init__(self, bound: Bound) -> None:
        super().__init__(bound)
        self._wanted: dict[Val, dict[int, Placement]] = {}

    def rank(self, val: Val, among: list[Val]) -> tuple[int, ...]:
        # Sizes may be symbolic, so they are compared only where that can change a layout.
        matters = cuts(val.layout) or any(other.layout.mesh and other.layout.mesh != val.layout.mesh for other in among)
        return math.prod(val.shape) if matters and val.layout.mesh else 0, *super().rank(val, among)

    def inferred(self, options: Divisions) -> Divisions:
        return options

    def followed(self, expr: Expr, port: int, chosen: Divisions) -> tuple[Divisions, bool]:
        options = divisions(expr, port, expr.inputs[port])
        if isinstance(expr.call.op, Contraction) and port < 2:
            others = divisions(expr, 1 - port, expr.inputs[1 - port])
            options = {axis: d for axis, d in options.items() if not d.reduces or others.get(axis, d).reduces}
        return {axis: division for axis, division in options.items() if axis not in chosen}, True

    def passed_back(self, operand: Val, wanted: dict[int, Placement]) -> dict[int, Placement]:
        earlier = self._wanted.get(operand, wanted)
        self._wanted[operand] = {
            axis: placement for axis, placement in wanted.items() if earlier.get(axis) == placement
        }
        return {}

    def agreed(self, val: Val) -> dict[int, Placement] | None:
        return None if self._bound.is_explicit else self._wanted.get(val)


def _policy(bound: Bound) -> AsAnnotated:
    return LeastMovement(bound) if bound.is_from_torch else AsAnnotated(bound)


def _highest_first(policy: AsAnnotated, vals: list[Val]) -> list[int]:
    if len(vals) == 1:
        return [0]
    return sorted(range(len(vals)), key=lambda i: policy.rank(vals[i], vals), reverse=True)


def references(bound: Bound, expr: Expr) -> list[tuple[int, Val]]:
    """Lists the operands that have a mesh, with their positions, in the order in which they are followed."""
    op, operands, policy = expr.call.op, expr.inputs, _policy(bound)
    if isinstance(op, Attending):
        layouts = [val.layout for val in operands if cuts(val.layout)]
        if layouts and all(layout == layouts[0] for layout in layouts):
            policy = AsAnnotated(bound)  # comparing sizes would cost a trace when a cache outgrows the queries
    order = op.precedence(len(operands)) or _highest_first(policy, operands)
    return [(i, operands[i]) for i in order if operands[i].layout.mesh]


def _offer(bound: Bound, target: Val, reference: Val, offered: Mapping[int, Placement]) -> None:
    """Gives `target` those of one reference's cuts that it can take."""
    mesh = reference.layout.mesh
    layout = target.layout if target.layout.mesh else Layout(mesh)
    # An axis that is already split takes more only from a reference that splits it in the same way.
    closed = {cut.dim for axis, cut in cuts(layout).items() if offered.get(axis) != cut}
    if target in bound.streams and reference not in bound.streams:
        closed.add(bound.streams[target].cut.dim)
    for axis, cut in offered.items():
        usable = isinstance(cut, Cut) and cut.dim not in closed and agree_on(axis, mesh, layout.mesh)
        if usable and layout.at(axis) == Replicate():
            layout = layout.placing(axis, cut)
    target.layout = layout


class _Bodies:
    """Propagates through the body of a call, once for each way in which its operands lie."""

    def __init__(self, bound: Bound) -> None:
        self._bound = bound
        self._known: dict[Call, list[tuple[list[Layout], Bound]]] = defaultdict(list)

    def _body(self, op: Call, layouts: list[Layout]) -> Bound:
        for given, body in self._known[op]:
            if given == layouts:
                return body
        shapes = [val.shape for val in op.body.fusion.inputs]
        arrivals = {position: layout for position, layout in enumerate(layouts) if layout.mesh}
        body = propagate(bind(op.body, shapes, {}, arrivals, is_body=True), self._bound.shards_sequences)
        self._known[op].append((layouts, body))
        return self._known[op][-1][1]

    def forward(self, expr: Expr) -> None:
        """Fixes a call's results. An operand that has no mesh is taken as replicated on that of the others."""
        layouts = [val.layout for val in expr.inputs if not val.is_scalar]
        mesh = next((layout.mesh for layout in layouts if layout.mesh), DeviceMesh())
        body = self._body(expr.call.op, [layout if layout.mesh else Layout(mesh) for layout in layouts])
        self._bound.bodies[expr] = body
        for val, inner, alias in zip(expr.outputs, body.fusion.outputs, body.fusion.aliases, strict=True):
            val.layout = (alias or inner).layout
            self._bound.fixed.add(val)


def _shard_sequence(bound: Bound, reshape: Expr) -> None:
    """Cuts the tokens of a row-parallel linear's `[batch, tokens, width]`, which is sequence parallelism.

    Its all-reduce becomes a reduce-scatter. The residual stream and the norms then stay cut until a weight's cut wins.
    """
    (flat,), (val,) = reshape.inputs[:1], reshape.outputs
    if val.ndim == 3 and flat.definition and isinstance(flat.definition.call.op, Contraction):
        for axis in list(bound.reductions.get(flat.definition, ()))[:1]:
            block = -(-val.shape[1] // flat.layout.mesh.shape[axis])
            if val.shape[1] > 1:
                _offer(bound, val, flat, {axis: Cut(1, [], block, "sequence parallelism")})


def _follow_experts(bound: Bound, gradient: Expr) -> None:
    """Cuts the gradient of experts as the weights are that have the same groups. No operand of its own shows that."""
    for expr in gradient.inputs[2].uses:
        if isinstance(expr.call.op, GroupedProduct) and (weights := expr.inputs[1]).layout.mesh:
            by_expert = {axis: cut for axis, cut in cuts(weights.layout).items() if cut.dim == 0}
            _offer(bound, gradient.outputs[0], weights, by_expert)


def _forward(bound: Bound, policy: AsAnnotated, bodies: _Bodies, exprs: Iterable[Expr]) -> None:
    for expr in exprs:
        if isinstance(expr.call.op, Call):
            bodies.forward(expr)
            continue
        results = [(i, val) for i, val in enumerate(expr.outputs) if val not in bound.fixed and not val.is_scalar]
        if bound.is_from_torch and isinstance(expr.call.op, GroupedSum):
            _follow_experts(bound, expr)
        for port, reference in references(bound, expr) if results else ():
            mesh, layout = reference.layout.mesh, results[0][1].layout
            reductions = bound.reductions.setdefault(expr, {})
            options, may_reduce = policy.followed(expr, port, reductions)
            for axis, division in options.items() if may_reduce else ():
                if division.reduces and axis not in cuts(layout) and agree_on(axis, mesh, layout.mesh or mesh):
                    reductions[axis] = division
            for position, result in results:
                offered = {axis: division.results[position] for axis, division in options.items()}
                _offer(bound, result, reference, offered)
        if bound.shards_sequences and isinstance(expr.call.op, Reshape) and results:
            _shard_sequence(bound, expr)


def _backward(bound: Bound, policy: AsAnnotated, exprs: Iterable[Expr]) -> None:
    inputs = set(bound.fusion.inputs)
    for expr in exprs:
        operands, results = expr.inputs, expr.outputs
        if expr in bound.bodies:
            for operand, inner in zip(operands, bound.bodies[expr].fusion.inputs, strict=True):
                if operand not in bound.fixed and inner.layout.mesh:
                    _offer(bound, operand, inner, policy.passed_back(operand, {}))
            continue
        if len(results) == 1 and (agreed := policy.agreed(results[0])) is not None:
            _offer(bound, results[0], results[0], agreed)
        position = _highest_first(policy, results)[0]
        if not results[position].layout.mesh:
            continue
        options = policy.inferred(divisions(expr, len(operands) + position, results[position]))
        options |= bound.reductions.get(expr, {})
        for port, operand in enumerate(operands):
            if operand not in bound.fixed and not operand.is_scalar:
                wanted = {} if operand in inputs else {axis: d.operands[port] for axis, d in options.items()}
                _offer(bound, operand, results[position], policy.passed_back(operand, wanted))


def propagate(bound: Bound, shards_sequences: bool = False) -> Bound:
    bound.shards_sequences = shards_sequences
    exprs, policy, bodies = bound.fusion.live_exprs(), _policy(bound), _Bodies(bound)
    _forward(bound, policy, bodies, exprs)
    _backward(bound, policy, reversed(exprs))
    for val, alias in zip(bound.fusion.outputs, bound.fusion.aliases, strict=True):
        if alias and not alias.layout.mesh:
            alias.layout = Layout(val.layout.mesh)
    # The backward step may have given a mesh to an operand of an op that neither step reached.
    _forward(bound, policy, bodies, (expr for expr in exprs if not all(val.layout.mesh for val in expr.outputs)))
    return bound
