"""Finds the range of an integer tensor from the ops that made it, so that a check of its values can be left out."""

from typing import Any

from meshfuser._base.symbols import always_equal
from meshfuser._core import DataType, Val
from meshfuser._ops.factories import Iota
from meshfuser._ops.foreign import Foreign
from meshfuser._ops.functions import add, clamp, div
from meshfuser._ops.views import Broadcast


def range_of(index: Val) -> tuple[Any, Any] | None:
    """Gives the lowest and the highest value of an index that has just been counted out, clamped or sorted."""
    if (expr := index.definition) is None or index.dtype is not DataType.Int:
        return None
    op = expr.call.op
    numbers: list[Any] = [val.value for val in expr.inputs]
    if isinstance(op, Broadcast) or (op == add and numbers[1] is not None and always_equal(numbers[1], 0)):
        return range_of(expr.inputs[0])
    if op == div and type(numbers[1]) is int and numbers[1] > 0 and is_never_negative(expr.inputs[0]):
        _, highest = range_of(expr.inputs[0]) or (0, 0)
        return 0, highest // numbers[1]
    if isinstance(op, Foreign) and op.title == "aten.sort" and index is expr.outputs[1] and index.ndim == 1:
        return 0, index.shape[0] - 1
    if isinstance(op, Iota) and None not in numbers and always_equal(numbers[1], 1):
        return numbers[0], numbers[0] + index.shape[0] - 1
    return (min(numbers[1:]), numbers[2]) if op == clamp and None not in numbers[1:] else None


def is_never_negative(x: object) -> bool:
    known = range_of(x) if isinstance(x, Val) else None
    return known is not None and type(known[0]) is int and known[0] >= 0
