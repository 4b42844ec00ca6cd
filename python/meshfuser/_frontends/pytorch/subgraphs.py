"""Takes one definition out of a larger one."""

from collections.abc import Callable, Iterable, Sequence

from meshfuser._core import Expr, Val
from meshfuser._sharding.definition import Definition


def between(ends: Iterable[Val], is_start: Callable[[Val], bool]) -> tuple[list[Val], list[Expr]]:
    """The starts, or inputs, that `ends` are computed from, and the ops in between, both in order of definition."""
    stack, seen, exprs, starts = list(ends), set(), set(), []
    while stack:
        val = stack.pop()
        if val.is_scalar or val in seen:
            continue
        seen.add(val)
        if val.definition is None or is_start(val):
            starts.append(val)
            continue
        exprs.add(val.definition)
        stack += val.definition.inputs
    return sorted(starts, key=lambda val: val.id), sorted(exprs, key=lambda expr: expr.outputs[0].id)


def extract(inputs: Sequence[Val], outputs: Sequence[Val], written: Sequence[tuple[Val, Val]] = ()) -> Definition:
    """The values keep their names. `written` pairs an input with what overwrites it."""
    definition = Definition()
    definition.is_from_torch = True
    twins = {val: definition.add_input(definition.like(val)) for val in inputs}
    given = set(inputs)
    for expr in between([*outputs, *(val for _, val in written)], given.__contains__)[1]:
        operands = [definition.like(val) if val.is_scalar else twins[val] for val in expr.inputs]
        definition.origin = expr.call.origin
        for val, twin in zip(expr.outputs, definition.apply_many(expr.call.op, *operands), strict=True):
            twin.name, twin.layout = val.name, val.layout
            twins.setdefault(val, twin)
    for val in outputs:
        definition.fusion.add_output(twins[val])
    for target, val in written:
        definition.fusion.add_output(twins[val], twins[target])
    return definition
