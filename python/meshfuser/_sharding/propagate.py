"""Infers a layout for every tensor that the user did not fix, by nvFuser's rules.

A torch program has no annotations to put a poor guess right, so three rules differ for it: the largest operand is
followed, a product is contracted only if no operand must move for that, and a cut goes backward only where it is free.
"""

import math
from collections.abc import Iterable, Mapping

from meshfuser._core import Cut, DeviceMesh, Expr, Layout, Replicate, Val
from meshfuser._ir.op import Division, Placement
from meshfuser._ops.matmul import Contraction
from meshfuser._sharding.bind import Bound


def cuts(layout: Layout) -> dict[int, Cut]:
    """By mesh axis, counted from the end."""
    placements = layout.placements
    return {axis: cut for axis, cut in enumerate(placements, -len(placements)) if isinstance(cut, Cut)}


def agree_on(axis: int, a: DeviceMesh, b: DeviceMesh) -> bool:
    return -axis <= min(a.ndim, b.ndim) and a.shape[axis] == b.shape[axis]


def divisions(expr: Expr, port: int, val: Val) -> dict[int, Division]:
    """By mesh axis, the divisions of `expr` that suit `val` as it lies."""
    options = {axis: expr.call.op.divide(expr, port, cut) for axis, cut in cuts(val.layout).items()}
    return {axis: division for axis, division in options.items() if division}


def _most_parallel_first(bound: Bound, vals: list[Val]) -> list[int]:
    def parallelism(val: Val) -> tuple[int, int, int]:
        size = math.prod(val.shape) if bound.is_from_torch else 0
        return size, len(cuts(val.layout)) + (val in bound.streams), val.layout.mesh.ndim

    return sorted(range(len(vals)), key=lambda i: parallelism(vals[i]), reverse=True)


def references(bound: Bound, expr: Expr) -> list[tuple[int, Val]]:
    """The operands that have a mesh, with their positions, in the order in which they are followed."""
    operands = expr.inputs
    order = expr.call.op.precedence(len(operands)) or _most_parallel_first(bound, operands)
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


def _followed(bound: Bound, expr: Expr, port: int, reference: Val) -> dict[int, Division]:
    options = divisions(expr, port, reference)
    if not (bound.is_from_torch and isinstance(expr.call.op, Contraction) and port < 2):
        return options
    others = divisions(expr, 1 - port, expr.inputs[1 - port])
    return {axis: d for axis, d in options.items() if not d.reduces or others.get(axis, d).reduces}


def _forward(bound: Bound, exprs: Iterable[Expr]) -> None:
    for expr in exprs:
        results = [(i, val) for i, val in enumerate(expr.outputs) if val not in bound.fixed and not val.is_scalar]
        for port, reference in references(bound, expr) if results else ():
            mesh, options = reference.layout.mesh, _followed(bound, expr, port, reference)
            layout = results[0][1].layout
            reductions = bound.reductions.setdefault(expr, {})
            if bound.is_from_torch:
                options = {axis: division for axis, division in options.items() if axis not in reductions}
            if bound.is_from_torch or all(options.get(axis) == division for axis, division in reductions.items()):
                for axis, division in options.items():
                    if division.reduces and axis not in cuts(layout) and agree_on(axis, mesh, layout.mesh or mesh):
                        reductions[axis] = division
            for position, result in results:
                _offer(
                    bound, result, reference, {axis: division.results[position] for axis, division in options.items()}
                )


def _backward(bound: Bound, exprs: Iterable[Expr]) -> None:
    inputs = set(bound.fusion.inputs)
    agreed: dict[Val, dict[int, Placement]] = {}  # the cuts that all consumers would take
    for expr in exprs:
        operands, results = expr.inputs, expr.outputs
        if len(results) == 1 and results[0] in agreed and not bound.is_explicit:
            _offer(bound, results[0], results[0], agreed[results[0]])
        position = _most_parallel_first(bound, results)[0]
        if not results[position].layout.mesh:
            continue
        options = divisions(expr, len(operands) + position, results[position]) | bound.reductions.get(expr, {})
        for port, operand in enumerate(operands):
            if operand not in bound.fixed and not operand.is_scalar:
                offered = {} if operand in inputs else {axis: d.operands[port] for axis, d in options.items()}
                if bound.is_from_torch:
                    earlier = agreed.get(operand, offered)
                    agreed[operand] = {axis: p for axis, p in offered.items() if earlier.get(axis) == p}
                _offer(bound, operand, results[position], {} if bound.is_from_torch else offered)


def propagate(bound: Bound) -> Bound:
    exprs = bound.fusion.live_exprs()
    _forward(bound, exprs)
    _backward(bound, reversed(exprs))
    for val, alias in zip(bound.fusion.outputs, bound.fusion.aliases, strict=True):
        if alias and not alias.layout.mesh:
            alias.layout = Layout(val.layout.mesh)
    # The backward step may have given a mesh to an operand of an op that neither step reached.
    _forward(bound, (expr for expr in exprs if not all(val.layout.mesh for val in expr.outputs)))
    return bound
