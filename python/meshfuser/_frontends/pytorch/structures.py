"""Flattens nested arguments and results into a list of tensors and a hashable description of the rest."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor

from meshfuser._base import _torch
from meshfuser._core import Symbol, Values
from meshfuser._frontends.pytorch.symints import is_varying, ours, theirs

_BY_REPR = (bool, int, float, complex, slice, numpy.generic)  # 1, 1.0 and True are equal, and so are 0.0 and -0.0


@dataclass(frozen=True)
class Constant:
    key: object
    value: Any = field(compare=False)


@dataclass(frozen=True)
class Container:
    key: tuple[type, object]
    children: tuple["Structure", ...]
    build: Callable[[list[Any]], Any] = field(compare=False)


Structure = Container | Constant | None  # None stands for a tensor


def _constant(x: Any) -> Constant:
    if is_varying(x):
        return Constant(ours(x), ours(x))
    if isinstance(x, numpy.ndarray):
        raise TypeError("a compiled function cannot take or return a NumPy array. Convert it with torch.from_numpy")
    if isinstance(x, _BY_REPR):
        return Constant((type(x), repr(x)), x)
    try:
        hash(x)
    except TypeError:
        return Constant((type(x), id(x)), x)
    return Constant((type(x), x), x)


def _with_attributes(make: Callable[[], Any], names: Sequence[str], values: list[Any]) -> Any:
    result = make()
    for name, value in zip(names, values, strict=True):
        object.__setattr__(result, name, value)
    return result


def _parts(x: Any, opens: bool) -> tuple[Sequence[Any], object, Callable[[list[Any]], Any]] | None:
    """Takes a container apart into its children, the rest of its key, and a function that builds one like it."""
    kind = type(x)
    if kind in (tuple, list, torch.Size):
        return x, None, kind
    if node := _torch.PYTREE_NODES.get(kind):
        children, context = node.flatten_fn(x)
        return children, repr(context), lambda children: node.unflatten_fn(children, context)
    if isinstance(x, tuple) and hasattr(kind, "_make"):
        return x, None, kind._make
    if kind is SimpleNamespace or (dataclasses.is_dataclass(x) and not isinstance(x, type)):
        names = tuple(vars(x) if hasattr(x, "__dict__") else (f.name for f in dataclasses.fields(x)))
        make = partial(copy.copy, _with_attributes(partial(copy.copy, x), names, [None] * len(names)))
    elif opens:
        names, make = tuple(vars(x)), partial(object.__new__, kind)
    else:
        return None
    return [getattr(x, name) for name in names], repr(names), partial(_with_attributes, make, names)


def _never(x: Any) -> bool:
    return False


def flatten(
    x: Any, tensors: list[Tensor], keeps: Callable[[Any], bool] = _never, opens: Callable[[Any], bool] = _never
) -> Structure:
    """Appends the tensors within `x` to the list, and describes the rest.

    What it `keeps` stays that very object. What it `opens` is taken apart by its attributes, as a dataclass is.
    """
    if keeps(x):
        return Constant(id(x), x)
    if isinstance(x, Tensor):
        tensors.append(x)
        return None
    if is_varying(x) or (parts := _parts(x, opens(x))) is None:
        return _constant(x)
    children, key, build = parts
    return Container((type(x), key), tuple(flatten(child, tensors, keeps, opens) for child in children), build)


def rebuild(structure: Structure, tensors: Iterator[Any]) -> Any:
    if structure is None:
        return next(tensors)
    if isinstance(structure, Constant):
        return structure.value
    return structure.build([rebuild(child, tensors) for child in structure.children])


def _with_symbols_as(structure: Structure, number: Callable[[Symbol], Any]) -> Structure:
    if isinstance(structure, Container):
        return dataclasses.replace(structure, children=tuple(_with_symbols_as(x, number) for x in structure.children))
    if structure is not None and isinstance(structure.value, Symbol):
        return Constant(structure.key, number(structure.value))
    return structure


def at_sizes(structure: Structure, values: Values) -> Structure:
    """Gives the structure with numbers in place of its symbols."""
    return _with_symbols_as(structure, values.__getitem__)


def with_torchs_sizes(structure: Structure) -> Structure:
    """Gives the structure with symbols that traced code can use."""
    return _with_symbols_as(structure, theirs)


def constants(structure: Structure) -> list[Any]:
    if isinstance(structure, Container):
        return [value for child in structure.children for value in constants(child)]
    return [] if structure is None else [structure.value]


def classes(structure: Structure) -> list[type]:
    """Lists the types of the containers."""
    if not isinstance(structure, Container):
        return []
    return [structure.key[0], *(kind for child in structure.children for kind in classes(child))]


def mapped(function: Callable[[Tensor], Any], x: Any) -> Any:
    """Applies a function to each tensor in an ATen op's arguments or results. Tuples become lists."""
    if isinstance(x, Tensor):
        return function(x)
    if isinstance(x, dict):
        return {name: mapped(function, value) for name, value in x.items()}
    return [mapped(function, item) for item in x] if isinstance(x, list | tuple) else x


def tensors_in(x: Any) -> list[Any]:
    found: list[Tensor] = []
    mapped(found.append, x)
    return found
