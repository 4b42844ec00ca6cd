"""Finds the objects that can be reached from another, without calling its methods."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

from meshfuser._frontends.pytorch.state.usage import is_infrastructure, is_installed
from meshfuser._frontends.pytorch.symints import is_varying
from meshfuser._frontends.pytorch.values import Traced


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _variables(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            yield cell.cell_contents
    path = function.__code__.co_filename
    if not is_installed(path) and not is_infrastructure(path):
        yield from (function.__globals__.get(name) for name in _names(function.__code__))


def _parts(x: Any, through_code: bool) -> list[Any]:
    if isinstance(x, Tensor | ModuleType | type):
        return []
    if isinstance(x, FunctionType):
        return list(_variables(x)) if through_code else []
    if isinstance(x, MethodType):
        return [x.__self__, x.__func__]
    if isinstance(x, partial):
        return [x.func, x.args, x.keywords]
    attributes = getattr(x, "__dict__", {})
    if type(x).__module__.startswith(("meshfuser", "logging", "torch.distributed")):
        return [attributes.get("__wrapped__")]
    parts = [*attributes.values(), getattr(type(x), "forward", None)]
    if isinstance(x, dict):
        parts += dict.values(x)
    elif isinstance(x, list | tuple | set | frozenset | deque):
        parts += x
    return parts


def reachable(roots: Iterable[object], through_code: bool = True) -> Iterator[Any]:
    """Yields all that containers and attributes lead to and, `through_code`, the variables of functions."""
    seen, stack = {}, list(roots)
    while stack:
        x = stack.pop()
        if id(x) not in seen:
            seen[id(x)] = x
            stack += _parts(x, through_code)
            yield x


def holds_traced(root: object) -> bool:
    """Tells whether a stand-in for a tensor or for a size is within an object."""
    return any(isinstance(x, Traced) or is_varying(x) for x in reachable([root], through_code=False))


def holds_symbols(root: object) -> bool:
    """Tells whether a symbolic size is within an object, or among the variables of a function there."""
    return any(map(is_varying, reachable([root])))
