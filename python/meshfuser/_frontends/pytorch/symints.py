"""Shows our symbols to torch as its `SymInt`s, and to the user's code as ordinary numbers.

Torch keeps a tensor's symbolic sizes as nodes, and asks those for all arithmetic. Ours answer from a `Symbol`, so
torch's own branches on sizes become conditions of the trace, just as the user's do.
"""

import inspect
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import SymBool, SymFloat, SymInt, Tensor

from meshfuser._base.symbols import current, is_symbolic, maximum, minimum, pinned
from meshfuser._core import Symbol


class Node:
    """Implements the `SymNode` interface, through which torch's C++ computes with a symbolic number."""

    shape_env = None

    def __init__(self, number: Any) -> None:
        self.number = number

    def is_int(self) -> bool:
        return type(current(self.number)) is int

    def is_float(self) -> bool:
        return type(current(self.number)) is float

    def is_bool(self) -> bool:
        return False

    is_nested_int = is_bool

    def has_hint(self) -> bool:
        return True

    def is_symbolic(self) -> bool:
        return is_symbolic(self.number)

    def is_constant(self) -> bool:
        return self.is_int() and not self.is_symbolic()

    def maybe_as_int(self) -> int | None:
        return current(self.number) if self.is_constant() else None

    def guard_int(self, *place: object) -> Any:
        return pinned(self.number)

    guard_float = int_ = guard_int

    def str(self) -> str:
        return repr(current(self.number))

    _graph_repr = str

    def wrap_int(self, number: float) -> "Node":
        return Node(number)

    wrap_float = wrap_int

    def wrap_bool(self, truth: bool) -> "Truth":
        return Truth(lambda: truth)

    def clone(self) -> "Node":
        return self

    def sym_float(self) -> "Node":
        return Node(self.number * 1.0)

    def _is_dense(self, sizes: Sequence["Node"], strides: Sequence["Node"], order: Sequence[int]) -> bool:
        """Tells whether a tensor fills its memory with its axes in that order, innermost first."""
        if any(size.number == 0 for size in sizes):
            return True
        step = 1
        for dim in order:
            if sizes[dim].number != 1 and strides[dim].number != step:
                return False
            step *= sizes[dim].number
        return True

    def is_contiguous(self, sizes: Sequence["Node"], strides: Sequence["Node"]) -> "Truth":
        return Truth(lambda: self._is_dense(sizes, strides, range(len(sizes))[::-1]))

    def is_channels_last_contiguous_2d(self, sizes: Sequence["Node"], strides: Sequence["Node"]) -> "Truth":
        return Truth(lambda: self._is_dense(sizes, strides, [1, *range(len(sizes) - 1, 1, -1), 0]))

    is_channels_last_contiguous_3d = is_channels_last_contiguous_2d

    def is_non_overlapping_and_dense(self, sizes: Sequence["Node"], strides: Sequence["Node"]) -> "Truth":
        order = sorted(range(len(sizes)), key=lambda dim: current(strides[dim].number))
        return Truth(lambda: self._is_dense(sizes, strides, order))


class Truth(Node):
    """Holds a comparison, which becomes a condition only if torch goes on to ask for its answer."""

    def __init__(self, answer: Callable[[], bool]) -> None:
        self._answer = answer

    def is_int(self) -> bool:
        return False

    is_float = is_symbolic = is_int

    def is_bool(self) -> bool:
        return True

    is_constant = is_bool

    def guard_bool(self, *place: object) -> bool:
        return self._answer()

    bool_ = expect_true = guard_size_oblivious = guard_or_false = guard_or_true = statically_known_true = guard_bool

    def str(self) -> str:
        return "a comparison of sizes"

    _graph_repr = str

    def sym_and(self, other: "Truth") -> "Truth":
        return Truth(lambda: self._answer() and other._answer())

    def sym_or(self, other: "Truth") -> "Truth":
        return Truth(lambda: self._answer() or other._answer())

    def sym_not(self) -> "Truth":
        return Truth(lambda: not self._answer())


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_NODE_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "mod", "floordiv", "truediv", "pow", "neg")},
    **dict.fromkeys(["float_truediv", "int_truediv"], operator.truediv),
    **dict.fromkeys(["float_pow", "pow_by_natural"], operator.pow),
    "int_floordiv": operator.floordiv,
    "sym_min": minimum,
    "sym_max": maximum,
    "floor": math.floor,
    "ceil": math.ceil,
}


def _node_method(function: Callable[..., Any]) -> Callable[..., Node]:
    return lambda *nodes: Node(function(*(node.number for node in nodes)))


def _node_comparison(function: Callable[[Any, Any], bool]) -> Callable[[Node, Node], Truth]:
    return lambda a, b: Truth(lambda: function(a.number, b.number))


for _name, _function in _NODE_ARITHMETIC.items():
    setattr(Node, _name, _node_method(_function))
for _name in _COMPARISONS:
    setattr(Node, _name, _node_comparison(getattr(operator, _name)))


class Varying:
    """Lets a symbolic number pass for an int or a float. Whatever takes its value makes that a condition."""

    node: Node

    def __hash__(self) -> int:
        return hash(pinned(self.node.number))

    def __sym_max__(self, other: float) -> Any:
        return theirs(maximum(self.node.number, ours(other)))

    def __sym_min__(self, other: int) -> Any:
        return theirs(minimum(self.node.number, ours(other)))

    def __sym_float__(self) -> Any:
        return theirs(self.node.number * 1.0)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__class__, (pinned(self.node.number),)

    def __getattr__(self, name: str) -> Any:
        return getattr(pinned(self.node.number) if hasattr(self.__class__, name) else None, name)


# Torch's class comes first, or an object could not be changed from that class to ours.
class _Int(SymInt, Varying):
    __class__ = int  # type: ignore[assignment]  # for `isinstance`


class _Float(SymFloat, Varying):
    __class__ = float  # type: ignore[assignment]


for _name, _method in inspect.getmembers(Varying, inspect.isfunction):
    for _kind in (_Int, _Float):
        setattr(_kind, _name, _method)


def _operator(name: str) -> Callable[..., Any]:
    def apply(self: Varying, *others: Any) -> Any:
        if any(isinstance(other, Tensor) for other in others):
            return NotImplemented
        number = self.node.number
        symbol = number if isinstance(number, Symbol) and hasattr(number, name) else pinned(number)
        operands = ours(others) if isinstance(symbol, Symbol) else [pinned(ours(other)) for other in others]
        if type(symbol) is int and any(isinstance(other, float) for other in operands):
            symbol = float(symbol)
        return theirs(getattr(symbol, name)(*operands))

    return apply


_BINARY = ["add", "sub", "mul", "floordiv", "truediv", "mod", "divmod", "pow", "lshift", "rshift", "and", "or", "xor"]
_UNARY = [
    "neg",
    "pos",
    "abs",
    "invert",
    "floor",
    "ceil",
    "trunc",
    "round",
    "bool",
    "int",
    "index",
    "float",
    "format",
    "repr",
]
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_COMPARISONS, *_UNARY):
    for _kind, _plain in ((_Int, int), (_Float, float)):
        if hasattr(_plain, f"__{_name}__"):
            setattr(_kind, f"__{_name}__", _operator(f"__{_name}__"))


_SYMBOLIC_TYPES = SymInt, SymFloat


def is_varying(x: Any) -> bool:
    return issubclass(type(x), _SYMBOLIC_TYPES) and isinstance(x.node, Node)


def as_int(node: Node) -> Any:
    return _Int(node)


def ours(x: Any) -> Any:
    """Replaces torch's symbolic numbers by ours, also within lists, tuples and dicts."""
    kind = type(x)
    if kind is not int and is_varying(x):
        number = x.node.number
        return number.simplified if isinstance(number, Symbol) else number
    if kind is SymBool:
        return bool(x)
    if kind is dict:
        return {name: ours(value) for name, value in x.items()}
    if kind in (list, tuple, torch.Size):
        items = list(map(ours, x))
        return items if kind is list else tuple(items)
    return x


def theirs(x: Any) -> Any:
    """Replaces our symbols by torch's, also within lists and tuples."""
    if type(x) in (list, tuple):
        return type(x)(map(theirs, x))
    if not isinstance(x, Symbol):
        return x
    if not is_symbolic(x):
        return x.current
    return (_Int if type(x.current) is int else _Float)(Node(x))


@contextmanager
def as_numbers() -> Iterator[None]:
    """Makes the symbolic numbers that torch's C++ hands to Python act like plain ones, if they are ours."""
    set_class = vars(object)["__class__"].__set__

    def initializer(kind: type) -> Callable[[Any, Any], None]:
        def initialize(self: Any, node: Any) -> None:
            self.node = node
            if type(node) is Node:
                set_class(self, kind)

        return initialize

    with (
        mock.patch.object(SymInt, "__init__", initializer(_Int)),
        mock.patch.object(SymFloat, "__init__", initializer(_Float)),
    ):
        yield
