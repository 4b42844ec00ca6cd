"""The Python state that a trace may have read: closures, globals, and the attributes of modules and other objects."""

import sys
import sysconfig
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from meshfuser._core import unchanged
from meshfuser._frontends.pytorch.values import Traced, Untraceable

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_MAX_ITEMS = 4096  # a larger container is data, not settings
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MODULE_INTERNALS = vars(torch.nn.Module()).keys() - {"training"}


@dataclass(frozen=True)
class _Slot:
    name: str
    get: Callable[[], Any]
    set: Callable[[Any], None]


def _items(container: Any, keys: Iterable[Any]) -> list[_Slot]:
    get = container.get if isinstance(container, dict) else container.__getitem__
    return [_Slot(str(key), partial(get, key), partial(container.__setitem__, key)) for key in keys]


def _global_names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_global_names(x) for x in code.co_consts if isinstance(x, CodeType)))


def _is_filled(cell: Any) -> bool:
    return cell != type(cell)()


def _is_users(x: Any) -> bool:
    module = x.__module__ or ""
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return not path.startswith(_LIBRARY_FOLDERS) and module.partition(".")[0] not in ("meshfuser", "builtins")


def _parts(x: Any, is_thorough: bool) -> tuple[list[_Slot], list[Any]]:
    """The slots of `x`, and what else it leads to."""
    if isinstance(x, dict | list):
        return _items(x, x if isinstance(x, dict) else range(len(x))) if len(x) <= _MAX_ITEMS else [], []
    if isinstance(x, tuple):
        return [], list(x)
    if isinstance(x, torch.nn.Module):
        state = vars(x)
        tables = [state[name] for name in ("_parameters", "_buffers", "_modules", *_HOOKS)]
        return _items(state, state.keys() - _MODULE_INTERNALS), [*tables, type(x).forward]
    if isinstance(x, MethodType):
        return [], [x.__self__, x.__func__]
    if isinstance(x, partial):
        return [], [x.func, x.args, x.keywords]
    if isinstance(x, FunctionType) and _is_users(x):
        cells = [
            _Slot(name, partial(getattr, cell, "cell_contents"), partial(setattr, cell, "cell_contents"))
            for name, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True)
            if _is_filled(cell)
        ]
        return cells + _items(x.__globals__, _global_names(x.__code__) & x.__globals__.keys()), []
    if isinstance(x, Tensor | ModuleType | type) or not hasattr(x, "__dict__"):
        return [], []
    # Any other object of a library's is taken to be constant, unless it is one that holds settings.
    holds_settings = isinstance(x, SimpleNamespace | Namespace | torch.optim.Optimizer) or _is_users(type(x))
    return [], [vars(x) if is_thorough or holds_settings else vars(x).get("__wrapped__")]


def _walk(roots: Iterable[Any], is_thorough: bool = False) -> Iterator[tuple[Any, list[_Slot]]]:
    seen, stack = {}, list(roots)
    while stack:
        x = stack.pop()
        if id(x) not in seen:
            seen[id(x)] = x
            slots, others = _parts(x, is_thorough)
            stack += [*others, *(slot.get() for slot in slots)]
            yield x, slots


def reachable(roots: Iterable[Any]) -> list[Any]:
    return [x for x, _ in _walk(roots)]


def holds_traced(root: Any) -> bool:
    has_attributes = hasattr(root, "__dict__") and not isinstance(root, type | ModuleType)
    return has_attributes and any(isinstance(x, Traced) for x, _ in _walk([vars(root)], is_thorough=True))


class Guards:
    """Made before a trace, and settled after it."""

    def __init__(self, roots: Iterable[Any]) -> None:
        found = list(_walk(roots))
        self._containers = [x for x, _ in found if isinstance(x, dict | list)]
        self._slots = [slot for _, slots in found for slot in slots]
        self._take_note()

    def _take_note(self) -> None:
        self._getters = [slot.get for slot in self._slots]
        self._values, self._lengths = [get() for get in self._getters], list(map(len, self._containers))

    def settle(self) -> None:
        """What the function changed itself, such as a count of calls, is no longer watched."""
        kept, leaked = [], []
        for slot, before in zip(self._slots, self._values, strict=True):
            try:
                now = slot.get()
            except IndexError:
                continue
            if now is before:
                kept.append(slot)
            elif isinstance(now, Traced):
                slot.set(before)
                leaked.append(slot.name)
        if leaked:
            raise Untraceable(
                f"the function assigns a tensor to `{leaked[0]}`, which later calls would not do. "
                "Return the tensor, or write into the old one with .copy_()"
            )
        resized = {id(x) for x, length in zip(self._containers, self._lengths, strict=True) if len(x) != length}
        self._containers = [x for x in self._containers if id(x) not in resized]
        self._slots = kept
        self._take_note()

    def watch_gradients(self, captured: Sequence[Tensor]) -> None:
        """Those that the function read, as an optimizer does."""
        read = set(map(id, captured))
        owners = [x for x in captured if x.is_leaf and id(x.grad) in read]
        self._getters += [partial(getattr, x, "grad") for x in owners]
        self._values += [x.grad for x in owners]

    def conditions(self, *more: Callable[[], Any]) -> tuple[list[Any], ...]:
        """For `unchanged`. The getters in `more` must also go on giving what they give now."""
        return [*more, *self._getters], [*(get() for get in more), *self._values], self._containers, self._lengths

    def hold(self) -> bool:
        return unchanged((self._getters, self._values, self._containers, self._lengths))
