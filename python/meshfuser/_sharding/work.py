"""Decides where each op runs, and how its operands and results are sharded while it does."""

from dataclasses import dataclass, replace

from meshfuser._core import DeviceMesh, Expr, Layout, Replicate
from meshfuser._ir.op import Division, Placement
from meshfuser._ops.attention import Attending
from meshfuser._ops.grouped import Grouped
from meshfuser._sharding.bind import Bound
from meshfuser._sharding.propagate import agree_on, cuts, divisions, references


@dataclass(frozen=True)
class Work:
    """Says on which mesh an op runs, and how it is divided along each axis of that."""

    mesh: DeviceMesh
    divisions: dict[int, Division]  # by mesh axis

    @property
    def reduces(self) -> bool:
        return any(division.reduces for division in self.divisions.values())

    @property
    def communicates(self) -> bool:
        """Tells whether ranks exchange data to finish the op, apart from reducing its results."""
        return any(division.carries or division.is_joint for division in self.divisions.values())

    @property
    def joint_axes(self) -> tuple[int, ...]:
        return tuple(sorted(axis for axis, division in self.divisions.items() if division.is_joint))

    def operand(self, port: int) -> Layout:
        return layout_of(self.mesh, {axis: division.operands[port] for axis, division in self.divisions.items()})

    def result(self, position: int) -> Layout:
        return layout_of(self.mesh, {axis: division.results[position] for axis, division in self.divisions.items()})


def layout_of(mesh: DeviceMesh, placements: dict[int, Placement]) -> Layout:
    return Layout(mesh, [placements.get(axis, Replicate()) for axis in range(-mesh.ndim, 0)])


def _contractions_in_place(bound: Bound, expr: Expr, mesh: DeviceMesh) -> dict[int, Division]:
    """Gives the divisions along a reduced factor for which no operand has to move."""
    return {
        axis: division
        for port, reference in references(bound, expr)
        if reference.layout.mesh == mesh
        for axis, division in divisions(expr, port, reference).items()
        if division.reduces
        and all(
            need == cuts(val.layout).get(axis, Replicate())
            for val, need in zip(expr.inputs, division.operands, strict=True)
            if need != Replicate()
        )
    }


def _joint_divisions(expr: Expr, mesh: DeviceMesh) -> dict[int, Division]:
    """Gives the joint divisions that leave the operands and the results in their layouts."""
    layouts = [val.layout if val.layout.mesh == mesh else Layout(mesh) for val in expr.inputs + expr.outputs]
    options = {axis: expr.call.op.divide_jointly([x.at(axis) for x in layouts]) for axis in range(-mesh.ndim, 0)}
    return {axis: division for axis, division in options.items() if division}


def choose_work(bound: Bound, expr: Expr, follow_result: bool = False) -> Work:
    """Chooses an op's mesh and divisions. A lone tensor operand stays where it is; several move to suit the result."""
    if expr in bound.bodies:
        return Work(DeviceMesh(), {})
    # A library call may give an empty tensor in place of a result that was not asked for.
    position = next((i for i, val in enumerate(expr.outputs) if 0 not in val.shape), 0)
    operands = expr.inputs
    result = expr.outputs[position]
    tensors = [(port, val) for port, val in enumerate(operands) if not val.is_scalar]
    mesh = result.layout.mesh
    chosen = divisions(expr, len(operands) + position, result)
    if len(tensors) == 1 and tensors[0][1].layout.mesh and not follow_result:
        port, operand = tensors[0]
        if operand.layout.mesh != mesh:
            chosen = {}
        mesh = operand.layout.mesh
        chosen = chosen | divisions(expr, port, operand)
    elif result in bound.fixed:
        chosen |= _contractions_in_place(bound, expr, mesh)
    chosen |= {
        axis: d for axis, d in bound.reductions.get(expr, {}).items() if agree_on(axis, mesh, result.layout.mesh)
    }
    if isinstance(expr.call.op, Attending | Grouped):
        for port, operand in (pair for pair in references(bound, expr) if pair[1].layout.mesh == mesh):
            chosen = {axis: d for axis, d in divisions(expr, port, operand).items() if d.is_optional} | chosen
        chosen |= _joint_divisions(expr, mesh)

    for axis in [axis for axis, division in chosen.items() if division.carries][1:]:
        del chosen[axis]  # totals are carried along one mesh axis only
    for axis, division in chosen.items():
        if mesh.shape[axis] == 1:  # a lone rank has the total already
            results = (Replicate(),) * len(division.results) if division.reduces else division.results
            chosen[axis] = replace(division, results=results, carries=False, is_joint=False)
    return Work(mesh, chosen)


def adds_bias_later(expr: Expr, work: Work) -> bool:
    return work.reduces and expr.call.op.addend(len(expr.inputs)) is not None
