"""Drops the all-reduce between two grouped matmuls whose experts are on the same ranks.

A rank reads only the rows of its own experts, which are the ones that it has just computed:

    h = grouped(x, up)      a rank's other rows are zero, so this is a partial sum
    a = silu(h)             but no op on the way mixes rows, and the others may hold anything
    y = grouped(a, down)    since this never reads them
"""

from collections.abc import Mapping
from dataclasses import replace

from meshfuser._core import Cut, Expr, Replicate, Val
from meshfuser._ops.grouped import Grouped, GroupedProduct, GroupedSum
from meshfuser._sharding.bind import Bound
from meshfuser._sharding.propagate import cuts
from meshfuser._sharding.work import Work


def _groups_held(expr: Expr, work: Work, axis: int) -> tuple[object, ...] | None:
    """Says which rows each rank computes, if an op is divided by expert along a mesh axis."""
    if isinstance(expr.call.op, Grouped) and axis in work.divisions:
        cut = work.divisions[axis].operands[2]
        return (expr.inputs[2], work.mesh, cut) if isinstance(cut, Cut) else None
    return None


def _only_own_rows_are_read(bound: Bound, works: Mapping[Expr, Work], source: Expr, axis: int) -> bool:
    held, outputs = _groups_held(source, works[source], axis), set(bound.fusion.outputs)
    rows: dict[Val, Cut] = {source.outputs[0]: Cut(0, [], 1)}  # of the values whose other rows are unknown
    pending = list(rows)
    while pending:
        val = pending.pop()
        if val in outputs or val in bound.fixed or axis in cuts(val.layout):
            return False
        for expr in filter(works.__contains__, val.uses):
            op, work = expr.call.op, works[expr]
            if isinstance(op, Grouped):
                dims = {0: op.row_dim} | ({1: 0} if isinstance(op, GroupedSum) else {})
                ports = [port for port, x in enumerate(expr.inputs) if x is val]
                if _groups_held(expr, work, axis) != held or any(dims.get(p) != rows[val].dim for p in ports):
                    return False
                continue
            if not op.fusible or axis in work.divisions or work.mesh != works[source].mesh:
                return False
            for port in (port for port, x in enumerate(expr.inputs) if x is val):
                division = op.divide(expr, port, rows[val])
                if division is None or not isinstance(cut := division.results[0], Cut):
                    return False
                if expr.outputs[0] not in rows:
                    pending.append(expr.outputs[0])
                if rows.setdefault(expr.outputs[0], cut) != cut or cut.block != 1 or cut.periods:
                    return False
    return True


def without_needless_sums(bound: Bound, works: Mapping[Expr, Work]) -> dict[Expr, Work]:
    """Gives the works, with a grouped matmul's result marked replicated where each rank reads only its own rows."""
    changed = dict(works)
    for expr in (expr for expr in works if isinstance(expr.call.op, GroupedProduct)):
        work = works[expr]
        private = {
            axis: replace(division, results=(Replicate(),))
            for axis, division in work.divisions.items()
            if _groups_held(expr, work, axis) and _only_own_rows_are_read(bound, works, expr, axis)
        }
        changed[expr] = Work(work.mesh, work.divisions | private)
    return changed
