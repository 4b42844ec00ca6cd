"""Takes one definition out of a larger one."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from meshfuser._base.symbols import Template
from meshfuser._core import Expr, Symbols, Val, Values
from meshfuser._ir.call import Call
from meshfuser._ir.definition import Definition
from meshfuser._ir.op import Op

T = TypeVar("T")


def between(ends: Iterable[Val], is_start: Callable[[Val], bool]) -> tuple[list[Val], list[Expr]]:
    """Gives the starts or inputs that `ends` are computed from, and the ops in between, both in order of definition."""
    stack = list(ends)
    seen: set[Val] = set()
    exprs: set[Expr] = set()
    starts: list[Val] = []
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


def in_shared_order(ends: Sequence[Val], starts: Collection[Val], anchors: Collection[Val]) -> list[Expr]:
    """Orders the ops between `starts` and `ends` so that ranks agree, even if their Python went through a set.

    A model may make its masks and tables with `for kind in set(kinds)`, and each process hashes strings its own way.
    So an op keeps its place only if it is one of the `anchors` or follows from one, or places a value. Any other
    goes just before its first user, deepest operand first, which depends on the graph alone.
    """
    _, exprs = between(ends, starts.__contains__)
    anchored = set(anchors)
    depth: dict[Val, int] = {}
    kept = []
    for expr in exprs:
        depth.update(dict.fromkeys(expr.outputs, 1 + max((depth.get(val, 0) for val in expr.inputs), default=0)))
        if expr.call.op.is_constraint or not anchored.isdisjoint([*expr.inputs, *expr.outputs]):
            anchored.update(expr.outputs)
            kept.append(expr.outputs[0])
    order: dict[Expr, None] = {}
    stack = [(val, False) for val in reversed([*kept, *ends])]
    while stack:
        val, is_ready = stack.pop()
        if val in starts or val not in depth or val.definition is None or val.definition in order:
            continue
        if is_ready:
            order[val.definition] = None
        else:
            operands = sorted(reversed(val.definition.inputs), key=lambda operand: depth.get(operand, 0))
            stack += [(val, True), *((operand, False) for operand in operands)]
    return list(order)


def in_order_of_use(ends: Sequence[Val], starts: Collection[Val], anchors: Collection[Val]) -> list[Val]:
    """Lists the `starts` that `ends` need, in an order that is the same on every rank, however each has made them."""
    used = [val for expr in in_shared_order(ends, starts, anchors) for val in expr.inputs]
    return [val for val in dict.fromkeys([*used, *ends]) if val in starts]


def copy_ops(definition: Definition, exprs: Iterable[Expr], twins: dict[Val, Val]) -> None:
    """Applies the ops of another graph to the `twins` of their operands, and adds their results to those."""
    for expr in exprs:
        operands = [definition.like(val) if val.is_scalar else twins[val] for val in expr.inputs]
        definition.origin = expr.call.origin
        for val, twin in zip(expr.outputs, definition.apply_many(expr.call.op, *operands), strict=True):
            twin.name, twin.layout = val.name, val.layout
            twins.setdefault(val, twin)


def extract(
    inputs: Sequence[Val],
    outputs: Sequence[Val],
    written: Sequence[tuple[Val, Val]] = (),
    anchors: Collection[Val] | None = None,
    symbols: Symbols | None = None,
) -> Definition:
    """Makes a definition whose values keep their names. `written` pairs an input with what overwrites it.

    With `anchors`, its ops are `in_shared_order`.
    """
    definition = Definition()
    definition.is_from_torch, definition.symbols = True, symbols
    twins = {val: definition.add_input(definition.like(val)) for val in inputs}
    given, ends = set(inputs), [*outputs, *(val for _, val in written)]
    exprs = between(ends, given.__contains__)[1] if anchors is None else in_shared_order(ends, given, anchors)
    copy_ops(definition, exprs, twins)
    for val in outputs:
        definition.fusion.add_output(twins[val])
    for target, val in written:
        definition.fusion.add_output(twins[val], twins[target])
    return definition


def resized(traced: Definition, inputs: Sequence[int]) -> Definition:
    """Copies a symbolic trace for other inputs of its symbols, which may be symbols of a plan."""
    values = traced.symbols.evaluate(inputs) if traced.symbols else None
    assert values is not None
    return _resized(traced, values, {})


def _resized(traced: Definition, values: Values, ops: dict[Op, Op]) -> Definition:
    def sized(data: T) -> T:
        return Template(data).at(values)

    def sized_op(op: Op) -> Op:
        if not isinstance(op, Call):
            return sized(op)
        if op not in ops:
            ops[op] = replace(op, body=_resized(op.body, values, ops))
        return ops[op]

    definition, fusion = Definition(), traced.fusion
    definition.is_from_torch = True
    twins = {val: definition.add_input(definition.like(val, shape=sized(val.shape))) for val in fusion.inputs}
    for expr in fusion.live_exprs():
        operands = [twins[x] if x.value is None else definition.constant(sized(x.value), x.dtype) for x in expr.inputs]
        definition.origin = expr.call.origin
        for val, twin in zip(expr.outputs, definition.apply_many(sized_op(expr.call.op), *operands), strict=True):
            twin.name, twin.layout = val.name, val.layout
            twins[val] = twin
    for val, alias in zip(fusion.outputs, fusion.aliases, strict=True):
        definition.fusion.add_output(twins[val], alias and twins[alias])
    return definition
