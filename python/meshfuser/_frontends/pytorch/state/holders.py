"""Gives attributes, dict entries, closure cells and the contents of containers one interface, the `Slot`."""

import array
import gc
import operator
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import CellType
from typing import Any

import numpy

MISSING: Any = type("Missing", (), {})()  # in place of the value of a key, an attribute or a cell that has none
MODULE_TABLES = ("_parameters", "_buffers", "_modules")  # their keys are a module's attributes to its user
Getter = Callable[[], Any]


@dataclass(frozen=True, eq=False)
class Slot:
    """Refers to a place that holds one value. Its getter is a C function where possible, since each call runs it."""

    name: str
    get: Getter
    put: Callable[[Any], None]


def _put_item(table: dict[Any, Any], key: Hashable, value: Any) -> None:
    base = OrderedDict if isinstance(table, OrderedDict) else dict  # a subclass's own methods have run already
    if value is not MISSING:
        base.__setitem__(table, key, value)
    elif dict.__contains__(table, key):
        base.__delitem__(table, key)


def _put_attribute(owner: Any, name: str, value: Any) -> None:
    base = type if isinstance(owner, type) else object
    if value is MISSING:
        base.__delattr__(owner, name)
    else:
        base.__setattr__(owner, name, value)


def attribute(owner: Any, name: str) -> Slot:
    """Gives the slot of an attribute that is not kept in a dict."""
    return Slot(name, partial(getattr, owner, name, MISSING), partial(_put_attribute, owner, name))


class Table:
    """Refers to a dict, which may hold an object's attributes, and keeps a copy from when it was first seen."""

    __slots__ = ("_class", "before", "holds_attributes", "items", "name")

    def __init__(self, items: dict[Any, Any], name: str, holds_attributes: bool, of_class: type | None = None) -> None:
        self.items, self.name, self.holds_attributes, self._class = items, name, holds_attributes, of_class
        self.before = self.copy()

    @classmethod
    def of_class(cls, kind: type) -> "Table":
        (items,) = gc.get_referents(vars(kind))  # the dict behind the proxy, which is only read
        return cls(items, kind.__name__, holds_attributes=True, of_class=kind)

    def copy(self) -> dict[Any, Any]:
        return dict(dict.items(self.items)) if dict.__len__(self.items) else {}

    def is_untouched(self) -> bool:
        """Tells quickly whether it has the very keys and values that it had, in the same order."""
        now, before = self.items, self.before
        if dict.__len__(now) != len(before):
            return False
        return not before or (
            all(map(operator.is_, dict.keys(now), before)) and all(map(operator.is_, dict.values(now), before.values()))
        )

    def slot(self, key: Any) -> Slot:
        put = partial(_put_attribute, self._class, key) if self._class else partial(_put_item, self.items, key)
        shown = repr(key) if isinstance(key, str | int) else "..."
        name = str(key) if self.holds_attributes or self.name in MODULE_TABLES else f"{self.name}[{shown}]"
        return Slot(name, partial(dict.get, self.items, key, MISSING), put)


def _cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def closure_variable(cell: CellType, name: str) -> Slot:
    slot = attribute(cell, "cell_contents")
    return Slot(name, partial(_cell_contents, cell) if _cell_contents(cell) is MISSING else slot.get, slot.put)


def _refill(container: Any, items: Any) -> None:
    if isinstance(container, set):
        set.clear(container)
        set.update(container, items)
    elif isinstance(container, deque):
        deque.clear(container)
        deque.extend(container, items)
    else:
        list.__setitem__(container, slice(None), items)


def _array_contents(x: numpy.ndarray) -> tuple[Any, ...]:
    return x.shape, x.dtype.str, x.tobytes()


def _fill_array(x: numpy.ndarray, contents: tuple[Any, ...]) -> None:
    x[...] = numpy.frombuffer(contents[2], x.dtype).reshape(contents[0])


def _fill_buffer(x: bytearray | array.array, contents: bytes) -> None:
    x[:] = array.array(x.typecode, contents) if isinstance(x, array.array) else contents  # type: ignore[assignment]


def contents(x: Any, name: str) -> Iterator[Slot]:
    """Gives the slot of all that a list, a set, an array or the like holds. Other objects have none."""
    kind = type(x)
    if issubclass(kind, list | deque | set):
        yield Slot(name, partial(tuple, x), partial(_refill, x))
    elif issubclass(kind, numpy.ndarray):
        yield Slot(name, partial(_array_contents, x), partial(_fill_array, x))
    elif issubclass(kind, bytearray | array.array):
        yield Slot(name, partial(bytes, x), partial(_fill_buffer, x))
    elif kind is ContextVar:
        yield Slot(name, partial(x.get, MISSING), lambda value: value is MISSING or x.set(value))  # type: ignore[arg-type]


def cached(function: Any) -> list[Any]:
    """Lists what a function of `functools.cache` holds: the function behind it, and its results."""
    held = [x for x in gc.get_referents(function) if x is not vars(function)]
    return [item for x in held for item in (list(x.values()) if type(x) is dict else [x])]


def generator_state(x: Any, name: str) -> Slot | None:
    """Gives the slot of the state of one of Python's or NumPy's random number generators."""
    kind = type(x)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return Slot(name, x.getstate, x.setstate)
    if issubclass(kind, numpy.random.RandomState):
        return Slot(name, partial(x.get_state, legacy=False), x.set_state)
    if issubclass(kind, numpy.random.Generator):
        return Slot(name, partial(getattr, x.bit_generator, "state"), partial(setattr, x.bit_generator, "state"))
    return None
