"""Takes any of transformers' caches apart into its tensors and an outline of the rest, and puts it together again.

A compiled call takes the tensors as its arguments, and the outline as a constant. For a cache whose attributes are
`{"keys": [k0, k1], "window": 8}`, the leaves are k0 and k1. The outline has the class, the attributes' names, the list
of two leaves and the 8. So two caches that differ only in their tensors have equal outlines, and share a trace.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from meshfuser._frontends.pytorch.symints import is_varying
from meshfuser._frontends.pytorch.values import Untraceable

_PLAIN = {type(None), bool, int, float, str, torch.dtype, torch.device}
_LEAF, _VALUE, _SAME, _ITEMS, _ENTRIES, _ATTRIBUTES = range(6)
Node = tuple[Any, ...]  # one of those tags, and then what it needs


class _Same:
    """Holds an object that is no part of a cache's state, such as a config, and compares by its identity."""

    def __init__(self, x: object) -> None:
        self.x = x

    def __hash__(self) -> int:
        return id(self.x)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.x is self.x


def _is_record(x: object) -> bool:
    """Tells whether an object's attributes are all of its state."""
    kind = type(x)
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return kind.__new__ is object.__new__ and hasattr(x, "__dict__") and not has_slots


class _Reader:
    def __init__(self, leaves: list[Any], counters: Collection[str]) -> None:
        self._leaves, self._counters = leaves, counters
        self._places: dict[object, int] = {}
        self._seen: set[int] = set()

    def _leaf(self, key: object, x: object) -> Node:
        if key not in self._places:
            self._places[key] = len(self._leaves)
            self._leaves.append(x)
        return _LEAF, self._places[key]

    def read(self, x: Any, name: str) -> Node:
        """`name` is that of the innermost attribute that holds `x`."""
        kind = type(x)
        if kind is int and x > 1 and name in self._counters:  # sizes of 0 and 1 are never symbols
            return self._leaf((name, x), x)
        if kind in _PLAIN:
            return _VALUE, kind, x
        if isinstance(x, Tensor) or is_varying(x):
            return self._leaf(id(x), x)
        if kind in (tuple, torch.Size):
            return _ITEMS, kind, tuple([self.read(item, name) for item in x])
        if isinstance(x, PreTrainedConfig | nn.Module) or callable(x):
            return _SAME, _Same(x)
        if id(x) in self._seen:
            raise Untraceable(f"its cache holds one {kind.__name__} in two places")
        self._seen.add(id(x))
        if kind is list:
            return _ITEMS, kind, tuple([self.read(item, name) for item in x])
        if kind in (dict, defaultdict):
            children = tuple([self.read(item, name) for item in x.values()])
            return _ENTRIES, kind, tuple(x), children, getattr(x, "default_factory", None)
        if not _is_record(x):
            raise Untraceable(f"its cache holds a {kind.__name__}")
        return _ATTRIBUTES, kind, tuple(vars(x)), tuple([self.read(item, key) for key, item in vars(x).items()])


class _Writer:
    def __init__(self, leaves: Sequence[Any]) -> None:
        self._leaves = leaves
        self.changed: set[str] = set()

    def write(self, node: Node, old: Any, name: str) -> Any:
        tag = node[0]
        if tag in (_LEAF, _VALUE):
            new = self._leaves[node[1]] if tag == _LEAF else node[2]
            if type(old) is int and type(new) is int and old != new:
                self.changed.add(name)
            return new
        if tag == _SAME:
            return node[1].x
        kind = node[1]
        old = old if type(old) is kind else None
        if tag == _ITEMS:
            before = [*(old or ()), *[None] * len(node[2])]
            items = [self.write(child, x, name) for child, x in zip(node[2], before, strict=False)]
            if kind is not list or old is None:
                return kind(items)
            old[:] = items
            return old
        if old is None:
            old = object.__new__(kind) if tag == _ATTRIBUTES else defaultdict(node[4]) if kind is defaultdict else {}
        table = vars(old) if tag == _ATTRIBUTES else old
        entries = {
            key: self.write(child, table.get(key), key if tag == _ATTRIBUTES else name)
            for key, child in zip(node[2], node[3], strict=True)
        }
        table.clear()
        table.update(entries)
        return old


class Outline:
    """Describes all of a cache but its leaves: its tensors, and the integers that count something."""

    def __init__(self, cache: object, leaves: list[Any], counters: Collection[str] = ()) -> None:
        """Appends the leaves to the list. An integer is one if it is symbolic, or its attribute is among `counters`."""
        self._root = _Reader(leaves, counters).read(cache, "")
        self._hash = hash(self._root)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Outline) and self._root == other._root

    def filled(self, leaves: Sequence[Any], old: Any = None) -> tuple[Any, set[str]]:
        """Makes the cache, by changing the objects of an `old` one where it can.

        It also names the attributes whose integers that has changed.
        """
        writer = _Writer(leaves)
        return writer.write(self._root, old, ""), writer.changed
