"""Defines the pointwise ops whose signatures say more than their operands."""

from collections.abc import Callable
from typing import Any

from meshfuser._core import DataType
from meshfuser._frontends.nvfuser import arguments
from meshfuser._frontends.nvfuser.values import TensorView, Val, apply, tensor
from meshfuser._ops import functions, pointwise, reductions, views

__all__ = ["add_alpha", "cast", "clamp", "segment_set", "set", "sub_alpha"]


def from_table(name: str) -> Callable[..., Any]:
    op = functions.FUNCTIONS[name]
    keywords = {"where": "cond a b", "lerp": "start end weight", "threshold": "x limit value", "addcmul": "x a b value"}
    parameters = keywords.get(name, "x" if op.function.arity == 1 else "a b").split()

    def function(*operands: Any, **named: Any) -> Any:
        if len(operands) + len(named) != len(parameters) or named.keys() - parameters[len(operands) :]:
            raise TypeError(
                f"{name} takes ({', '.join(parameters)}), but got {len(operands)} operands and {list(named)}"
            )
        return apply(op, *operands, *(named[parameter] for parameter in parameters[len(operands) :]))

    function.__name__ = function.__qualname__ = name
    return function


def cast(arg: Any, dtype: DataType) -> Any:
    return apply(pointwise.Cast(arguments.data_type(dtype)), arg)


def set(arg: Any) -> Any:
    """Makes a copy. Giving the copy a sharding of its own is the usual way to ask for a resharding."""
    return apply(views.Set(), arg) if isinstance(arg, TensorView) else arg


def segment_set(arg: TensorView) -> TensorView:
    """Makes a copy that also ends a kernel."""
    return apply(views.Set(ends_kernel=True), tensor(arg))


def clamp(x: Any, lo: Any = None, hi: Any = None) -> Any:
    dtype = arguments.instance(x, Val, "the operand").dtype()
    lo, hi = (reductions.identity(end, dtype) if bound is None else bound for bound, end in [(lo, "max"), (hi, "min")])
    return apply(functions.clamp, x, lo, hi)


def add_alpha(a: Any, b: Any, alpha: Any) -> Any:
    return apply(functions.add, a, apply(functions.mul, b, alpha))


def sub_alpha(a: Any, b: Any, alpha: Any) -> Any:
    return apply(functions.sub, a, apply(functions.mul, b, alpha))
