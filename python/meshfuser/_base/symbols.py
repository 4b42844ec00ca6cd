"""Helps with numbers that may be symbolic.

A `Symbol` acts like an int or a float, and is annotated as one. Comparing it records a condition on the sizes that its
trace or plan serves, and taking its value out, as `range` and `str` do, allows only the current one. Both are always
right, but each condition may cost another plan. The functions here answer with no condition, or with a weak one.

A set or a dict tells symbols apart by how they were computed, so two keys may still be equal at some sizes.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from meshfuser._core import Layout, Operator, Symbol, Values, compute

T = TypeVar("T")


def is_symbolic(x: object) -> bool:
    return isinstance(x, Symbol) and isinstance(x.simplified, Symbol)


def current(x: Any) -> Any:
    """Gives the value that a number has now. Nothing that outlives the current sizes may depend on it."""
    return x.current if isinstance(x, Symbol) else x


def pinned(x: Any) -> Any:
    """Gives the value that a number has now, and makes that a condition."""
    return type(x.current)(x) if isinstance(x, Symbol) else x


def minimum(a: int, b: int) -> int:
    return compute(Operator.minimum, a, b)


def maximum(a: Any, b: Any) -> Any:
    return compute(Operator.maximum, a, b)


def typical(x: Any) -> float:
    """Gives a number to rank sizes by, where any order would be right and one is faster."""
    return x.typical if isinstance(x, Symbol) else x


def may_reach(x: float, threshold: float) -> bool:
    """Tells whether `x >= threshold`, taking a size that varies to be large."""
    return is_symbolic(x) or current(x) >= threshold


def always_equal(a: int, b: int) -> bool:
    """Tells whether two sizes are equal whatever the symbols are, and not just now."""
    difference = a - b
    return not isinstance(difference, Symbol) and difference == 0


def always_divides(divisor: int, multiple: int) -> bool:
    return always_equal(multiple % divisor, 0)


def common_divisor(a: int, b: int) -> int:
    """Gives the greatest common divisor of constants, and otherwise a divisor that holds whatever the symbols are."""
    if not (is_symbolic(a) or is_symbolic(b)):
        return math.gcd(a, b)
    if always_divides(a, b):
        return abs(a)
    return abs(b) if always_divides(b, a) else 1


_Maker = Callable[[Values], Any]


def _maker(x: Any) -> _Maker | None:
    """Gives a function that makes `x` for other values, or None if `x` holds no symbol."""
    if isinstance(x, Symbol):
        return lambda values: values[x]
    if isinstance(x, Layout):
        numbers = _maker(x.numbers)
        return numbers and (lambda values: x.with_numbers(numbers(values)))
    if type(x) in (tuple, list):
        return _collection_maker(list(x), type(x))
    if type(x) is dict:
        return _collection_maker(list(x.values()), lambda items: dict(zip(x, items, strict=True)))
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        names = [field.name for field in dataclasses.fields(x)]

        def rebuilt(items: list[Any]) -> Any:
            copy = object.__new__(type(x))
            vars(copy).update(zip(names, items, strict=True))
            return copy

        return _collection_maker([getattr(x, name) for name in names], rebuilt)
    return None


def _collection_maker(items: list[Any], build: Callable[[list[Any]], Any]) -> _Maker | None:
    makers = [(position, maker) for position, item in enumerate(items) if (maker := _maker(item))]
    if not makers:
        return None

    def make(values: Values) -> Any:
        fresh = items.copy()
        for position, maker in makers:
            fresh[position] = maker(values)
        return build(fresh)

    return make


class Template(Generic[T]):
    """Data with symbols inside its tuples, lists, dicts, layouts and dataclasses, ready to be made for other sizes."""

    def __init__(self, data: T) -> None:
        self.data, self._make = data, _maker(data)
        self.varies = self._make is not None

    def at(self, values: Values) -> T:
        return self._make(values) if self._make else self.data
