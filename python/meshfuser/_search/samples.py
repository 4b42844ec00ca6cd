"""Writes out one call of each body for the search, which then stands for the others."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from meshfuser._core import Expr, Val
from meshfuser._ir.call import Call
from meshfuser._ir.definition import Definition
from meshfuser._ir.subgraphs import copy_ops


@dataclass(frozen=True)
class Sampled:
    """A definition with the same inputs and no calls. It computes something else, but shards alike."""

    definition: Definition
    leaders: dict[int, int]  # for each input that only a call which was left out reads, the one that stands for it


def sampled(definition: Definition, pinned: Mapping[int, Hashable]) -> Sampled:
    fusion, exprs = definition.fusion, definition.fusion.live_exprs()
    if not any(isinstance(expr.call.op, Call) for expr in exprs):
        return Sampled(definition, {})
    flat = Definition()
    flat.is_from_torch = True
    twins = {val: flat.add_input(flat.like(val)) for val in fusion.inputs}
    uses = Counter(val for expr in exprs for val in expr.inputs) + Counter(fusion.outputs)
    own = {val: position for position, val in enumerate(fusion.inputs) if uses[val] == 1}
    samples: dict[Hashable, Expr] = {}
    leaders: dict[int, int] = {}

    def role(val: Val) -> Hashable:
        """Calls can stand for each other if their operands have the same roles."""
        if val in own:
            return "its own", pinned.get(own[val])
        return "a result" if val.definition and isinstance(val.definition.call.op, Call) else val

    for expr in exprs:
        if not isinstance(op := expr.call.op, Call):
            copy_ops(flat, [expr], twins)
            continue
        sample = samples.setdefault((op, *map(role, expr.inputs)), expr)
        if sample is expr:
            inner = {val: twins[operand] for val, operand in zip(op.body.fusion.inputs, expr.inputs, strict=True)}
            copy_ops(flat, op.body.fusion.live_exprs(), inner)
            results = [inner[val] for val in op.body.fusion.outputs]
        else:
            results = [twins[val] for val in sample.outputs]
            leaders |= {own[a]: own[b] for a, b in zip(expr.inputs, sample.inputs, strict=True) if a in own}
        twins.update(zip(expr.outputs, results, strict=True))
    for val, alias in zip(fusion.outputs, fusion.aliases, strict=True):
        flat.fusion.add_output(twins[val], alias and twins[alias])
    return Sampled(flat, leaders)
