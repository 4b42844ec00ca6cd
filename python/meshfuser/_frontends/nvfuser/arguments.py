"""Checks what users pass. A wrong Python type is a TypeError, and a broken rule a RuntimeError."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from meshfuser._base.dtypes import TORCH_DTYPE
from meshfuser._core import DataType

T = TypeVar("T")
MAX_ENTRIES = 1 << 16  # as many as a mesh has ranks


def instance(value: object, expected: type[T], what: str) -> T:
    if not isinstance(value, expected):
        raise TypeError(f"{what} must be a {expected.__name__}, but got {type(value).__name__} {value!r}")
    return value


def integer(value: Any, what: str) -> int:
    try:
        result = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, but got {type(value).__name__} {value!r}") from None
    if not -(2**63) <= result < 2**63:
        raise TypeError(f"{what} must fit in 64 bits, but got {value}")
    return result


def sequence(values: object, what: str) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a list, but got {type(values).__name__} {values!r}")
    if len(entries := list(itertools.islice(values, MAX_ENTRIES + 1))) > MAX_ENTRIES:
        raise RuntimeError(f"{what} may have at most {MAX_ENTRIES:,} entries")
    return entries


def integers(values: object, what: str) -> list[int]:
    return [integer(value, f"each entry of {what}") for value in sequence(values, what)]


def axis(value: object, ndim: int, of: object) -> int:
    """Counts a negative axis from the end."""
    dim = integer(value, "an axis")
    if not -ndim <= dim < ndim:
        raise RuntimeError(f"axis {dim} is out of range for {of}, which has {ndim} axes")
    return dim % ndim


def axes(values: Any, ndim: int, of: object) -> tuple[int, ...]:
    dims = tuple(axis(value, ndim, of) for value in sequence(values, "axes"))
    if len(set(dims)) < len(dims):
        raise RuntimeError(f"{list(values)} names an axis of {of} twice")
    return dims


def order_of(stride_order: Sequence[int], ndim: int, of: object) -> list[int]:
    """Gives the axes, outermost first. `stride_order` has each axis's place in memory, 0 being innermost."""
    places = axes(stride_order, ndim, of)
    if len(places) != ndim:
        raise RuntimeError(f"the stride order {list(stride_order)} needs an entry for each of the {ndim} axes of {of}")
    return sorted(range(ndim), key=lambda dim: -places[dim])


def data_type(value: object) -> DataType:
    dtype = instance(value, DataType, "a dtype")
    if dtype is DataType.Index:
        dtype = DataType.Int
    if dtype not in TORCH_DTYPE:
        raise RuntimeError(f"no tensor or scalar can have the type {dtype.name}")
    return dtype
