"""Defines the conditions on Python state under which a trace may be used again."""

import itertools
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import BuiltinMethodType, MethodType
from typing import Any, NamedTuple

import numpy
import torch

from meshfuser._core import first_change
from meshfuser._frontends.pytorch.state.holders import MISSING, Getter, Table

_BY_REPR = (float, complex, numpy.generic)  # 0.0 is not -0.0, and NaN is NaN
_BY_EQUALITY = (int, str, bytes, frozenset, range, slice, torch.device, MethodType, BuiltinMethodType)


class Conditions(NamedTuple):
    """Holds guards in the form that native code checks."""

    getters: list[Getter]
    values: list[Any]  # what each getter gave
    items: list[Any]  # in turn a dict, a key, and its value or MISSING
    missing: object
    entries: list[Any]  # for each dict that is watched whole: itself, its size, and its keys and values in turn
    is_same: Callable[[Any, Any], bool]
    changed_entry: Callable[[int], str | None]  # looks closer at such a dict, which is not what it was


def is_same(now: Any, before: Any) -> bool:
    """Tells whether no code could tell two values apart, short of asking for their identity."""
    kind = type(now)
    if now is before or kind is not type(before):
        return now is before
    if issubclass(kind, tuple):
        return len(now) == len(before) and all(map(is_same, now, before))
    if issubclass(kind, _BY_REPR):
        return repr(now) == repr(before)
    return issubclass(kind, _BY_EQUALITY) and bool(now == before)


class Guards:
    """Holds getters that must go on giving the same values, and dicts that must go on holding the same entries.

    A large model has thousands of dicts, so native code compares each with a flat copy. Python is asked only about one
    that differs, since the entry may be one that the function never read.
    """

    def __init__(self) -> None:
        self._names: list[str] = []
        self._getters: list[Getter] = []
        self._values: list[Any] = []
        self._tables: list[tuple[Table, dict[Any, Any], Callable[[Any], bool]]] = []
        self._items: list[Any] = []
        self._entries: list[Any] = []
        self._own = self._conditions(self._getters, self._values)

    def add(self, name: str, getter: Getter) -> None:
        self._names.append(name)
        self._getters.append(getter)
        self._values.append(getter())

    def add_item(self, items: dict[str, Any], key: str) -> None:
        self._items += [items, key, items.get(key, MISSING)]

    def add_table(self, table: Table, matters: Callable[[Any], bool]) -> None:
        """Watches the keys that `matters` picks, whether or not the table has them now."""
        entries = table.copy()
        self._tables.append((table, entries, matters))
        self._entries += [table.items, len(entries), *itertools.chain.from_iterable(entries.items())]
        if isinstance(table.items, OrderedDict) and len(entries) > 1:  # its order is not that of the dict beneath it
            self.add(table.name, partial(tuple, OrderedDict.keys(table.items)))

    def renewed(self) -> "Guards":
        """Gives guards on the same places, for the values that those have now."""
        guards = Guards()
        for name, getter in zip(self._names, self._getters, strict=True):
            guards.add(name, getter)
        for items, key in zip(self._items[::3], self._items[1::3], strict=True):
            guards.add_item(items, key)
        for table, _, matters in self._tables:
            guards.add_table(table, matters)
        return guards

    def _changed_entry(self, number: int) -> str | None:
        table, before, matters = self._tables[number]
        now = table.copy()
        for key in filter(matters, {**before, **now}):
            if not is_same(now.get(key, MISSING), before.get(key, MISSING)):
                return table.slot(key).name
        if not table.holds_attributes and not is_same(tuple(now), tuple(before)):
            return table.name
        return None

    def _conditions(self, getters: list[Getter], values: list[Any]) -> Conditions:
        return Conditions(getters, values, self._items, MISSING, self._entries, is_same, self._changed_entry)

    def conditions(self, *more: Getter) -> Conditions:
        """Gives the guards in the form that native code checks, with the getters in `more` first."""
        return self._conditions([*more, *self._getters], [*(get() for get in more), *self._values])

    def first_broken(self) -> str | None:
        """Names a value that has changed, if one has."""
        change = first_change(self._own)
        return self._names[change] if isinstance(change, int) else change
