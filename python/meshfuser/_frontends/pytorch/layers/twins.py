"""Tells whether one layer would do just what another has done, from the attributes that the other's code read."""

import sys
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

from torch import Tensor, nn

from meshfuser._frontends.pytorch.state.guards import is_same
from meshfuser._frontends.pytorch.state.holders import MISSING, MODULE_TABLES
from meshfuser._frontends.pytorch.state.usage import is_infrastructure, is_ours
from meshfuser._frontends.pytorch.symints import Node, as_int, is_varying

_id = id
_EVERYTHING = "__dict__"
_MODULE_FILE = nn.modules.module.__file__


@dataclass(frozen=True)
class Reads:
    """Holds the attributes of modules that a layer's code has read. `values` and `integers` go by a module's id."""

    operands: set[int]  # the ids of its parameters and buffers, which are the only tensors that a twin may replace
    values: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))  # the names of attributes
    integers: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))  # those were perhaps just passed on
    identified: set[int] = field(default_factory=set)  # the ids that it took, of any object


class _Watched(Node):
    """Stands for an integer attribute, and reports when its value is used."""

    def __init__(self, name: str, value: int, on_use: Callable[[], None]) -> None:
        self.name, self.value, self._on_use = name, value, on_use

    @property
    def number(self) -> int:
        self._on_use()
        return self.value


def peek(x: Any, name: str) -> Any:
    """Gives a number, without counting it as used if it is the attribute `name`, which a twin has its own of."""
    is_watched = is_varying(x) and isinstance(x.node, _Watched) and x.node.name == name
    return x.node.value if is_watched else int(x)


def _differing_integers(layer: nn.Module, other: nn.Module) -> set[tuple[int, str]]:
    pairs = zip(layer.modules(), other.modules(), strict=False)
    return {(id(a), name) for a, b in pairs for name, x in vars(a).items() if type(x) is int and vars(b).get(name) != x}


@contextmanager
def noting_reads(layer: nn.Module, sibling: nn.Module) -> Iterator[Reads]:
    """Notes the attributes of modules that this thread really reads. A layer's number is often named but not used."""
    reads = Reads({id(x) for x in (*layer.parameters(), *layer.buffers())})
    thread = threading.get_ident()
    numbers = _differing_integers(layer, sibling)

    def read(module: nn.Module, name: str) -> Any:
        reader = sys._getframe(1).f_code
        looks_in_tables = reader.co_filename == _MODULE_FILE and reader.co_name == "__getattr__"
        if threading.get_ident() != thread or looks_in_tables or is_ours(reader.co_filename):
            return object.__getattribute__(module, name)
        note = partial(reads.values[id(module)].add, name)
        if (id(module), name) in numbers and type(value := object.__getattribute__(module, name)) is int:
            reads.integers[id(module)].add(name)
            return as_int(_Watched(name, value, note))
        note()
        return object.__getattribute__(module, name)

    def identify(x: object) -> int:
        if not is_infrastructure(sys._getframe(1).f_code.co_filename):
            reads.identified.add(_id(x))
        return _id(x)

    with mock.patch.object(nn.Module, "__getattribute__", read, create=True), mock.patch("builtins.id", identify):
        yield reads


class Twin:
    """Pairs the modules and tensors of a `layer` with those of a `model` layer, whose code made these `reads`."""

    def __init__(self, model: nn.Module, layer: nn.Module, reads: Reads) -> None:
        self._reads = reads
        self.parts: dict[int, Any] = {}  # the layer's, by the ids of the model's
        self._taken: set[int] = set()
        self.matches = self._is_alike(model, layer)

    def _is_alike(self, a: Any, b: Any) -> bool:
        if type(a) is not type(b):
            return False
        if a is MISSING:
            return True
        if type(a) in (list, tuple):
            return len(a) == len(b) and all(map(self._is_alike, a, b))
        if type(a) in (dict, OrderedDict):
            return len(a) == len(b) and (not a or self._is_alike(list(a.items()), list(b.items())))
        if isinstance(a, nn.Module | Tensor):
            return self._pair(a, b)
        if type(a) is partial:  # such as an activation with an option
            return self._is_alike((a.func, a.args, a.keywords), (b.func, b.args, b.keywords))
        return is_same(b, a)

    def _pair(self, a: nn.Module | Tensor, b: Any) -> bool:
        if id(a) in self.parts:
            return self.parts[id(a)] is b
        is_fixed = id(a) in self._reads.identified or (isinstance(a, Tensor) and id(a) not in self._reads.operands)
        if id(b) in self._taken or (is_fixed and a is not b):
            return False
        self.parts[id(a)] = b
        self._taken.add(id(b))
        mine, theirs = vars(a), vars(b)
        if isinstance(a, Tensor):
            names = {name for name in (*mine, *theirs) if not name.startswith("_")}
        else:
            if any(type(theirs.get(name)) is not int for name in self._reads.integers.get(id(a), ())):
                return False
            names = self._reads.values.get(id(a), set())
            names = {*mine, *theirs} if _EVERYTHING in names else {*names, *MODULE_TABLES}
        return all(self._is_alike(mine.get(name, MISSING), theirs.get(name, MISSING)) for name in names)
