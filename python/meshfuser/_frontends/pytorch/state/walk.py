"""Finds the state that some code can reach, and notes each value before that code can change it.

The walk starts at the function and its arguments. It enters every container, but follows only the attributes, globals
and closure variables whose names occur in code that has run. So with

    def forward(self, x):
        return x * self.config.scale

it notes `config` and `scale` of each object that it meets, present or not, and leaves `self.trainer` alone. Each
function that starts to run adds names, and the walk goes on from there. Code that computes a name, as in
`getattr(config, name)`, makes all attributes of the objects that it handles count.
"""

import argparse
import functools
import gc
import inspect
import io
import sys
import threading
import weakref
from builtins import id  # while a layer is watched, the builtin is replaced by a slower one
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, MappingProxyType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor

from meshfuser._frontends.pytorch.state import holders
from meshfuser._frontends.pytorch.state.holders import MISSING, MODULE_TABLES, Slot, Table
from meshfuser._frontends.pytorch.state.usage import Usage, is_infrastructure, is_installed, usage_of

_IMMUTABLE = (int, float, complex, str, bytes, type(None), type(MISSING), numpy.generic, torch.dtype, torch.device)
_MACHINERY = (*_IMMUTABLE, CodeType, FrameType, io.IOBase)
# Objects from these modules change by themselves or fill caches, and hold nothing that a result depends on.
_MACHINERY_MODULES = (
    *("logging", "threading", "queue", "asyncio", "concurrent", "multiprocessing", "importlib", "_frozen_importlib"),
    *("typing", "dataclasses", "torch.distributed", "torch._", "meshfuser"),
)
_VIEWS: tuple[type, ...] = (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_RECORDS = (SimpleNamespace, argparse.Namespace)
_LRU_CACHE = type(functools.cache(len))


def _is_infrastructure(module_name: object) -> bool:
    module = sys.modules.get(module_name) if isinstance(module_name, str) else None
    path = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return is_infrastructure(path) if path else module_name in sys.builtin_module_names


def _is_machinery(kind: type) -> bool:
    module = str(kind.__module__)
    return module.startswith(_MACHINERY_MODULES) and _is_infrastructure(module) and kind is not threading.Event


def _is_written_in_python(kind: type) -> bool:
    return isinstance(vars(kind).get("__module__"), str)


def _is_entered_by_pairs(module: ModuleType) -> bool:
    name = str(vars(module).get("__name__"))
    return name.partition(".")[0] in ("torch", "os") or _is_infrastructure(name)


def _attributes(x: object) -> dict[str, Any] | None:
    """Gives an object's dict, and runs none of its class's code."""
    try:
        found = vars(x) if issubclass(type(x), threading.local) else object.__getattribute__(x, "__dict__")
    except AttributeError:
        return None
    return found if isinstance(found, dict) else None


@dataclass(eq=False)
class Namespace:
    """Tracks the attributes of an object, a class or a module, or a function's globals."""

    table: Table
    names: set[str] = field(default_factory=set)  # those that count so far
    # Any name that is used anywhere counts, so a new attribute may matter. Otherwise `names` includes the absent ones.
    is_open: bool = True
    is_reflected: bool = False  # every name counts


class Walk:
    def __init__(self) -> None:
        self.usage = Usage()  # of all the code that has run
        self.watched_functions = 0
        self.dicts: list[Table] = []
        self.namespaces: dict[int, Namespace] = {}
        self.slots: dict[Slot, Any] = {}  # with their first values
        self.lists: dict[Slot, list[Any]] = {}  # those of them that are the contents of lists
        self.generators: dict[Slot, Any] = {}  # the first states of random number generators
        self.tensors: dict[int, tuple[Tensor, str]] = {}
        self.listed: dict[int, Tensor] = {}  # by id, the tensors whose values Python has taken
        self.caches: list[tuple[Any, str]] = []  # those of `functools`, with their names
        self.cached_code: set[int] = set()  # the ids of the code behind them
        self.names: dict[int, set[str]] = defaultdict(set)  # by an object's id, those under which it was met
        self.reflected: dict[int, Any] = {}  # by id, the objects whose attributes all count
        self._objects: dict[int, Any] = {}
        self._by_name: dict[str, list[Any]] = defaultdict(list)
        self._own_namespace: dict[int, Namespace] = {}
        self._reflected_names: set[str] = set()
        self._has_run: dict[int, CodeType] = {}
        self._tensor_attributes: dict[tuple[int, str], Slot] = {}
        self.gradients: set[Slot] = set()  # the slots that may hold another tensor at each call
        self.gradients_hidden_by: str | None = None  # a call that will change them, but has not been made yet
        self.used: set[str] = set()  # every name in the code that has run
        self._unfollowed: dict[str, list[Namespace]] = defaultdict(list)  # by a name in them that no code has used yet
        # What to do once a pair of names is used, or once the code with an id runs.
        self._waiting: dict[object, list[Callable[[], None]]] = defaultdict(list)
        self._stack: list[tuple[Any, str]] = []

    def has_met(self, x: object) -> bool:
        return id(x) in self._objects

    def numbered(self, kind: type) -> list[Any]:
        """Lists the objects of a class that were met under a number, as the layers of a `ModuleList` are."""
        found = (x for name, objects in self._by_name.items() if name.isdigit() for x in objects)
        return [x for x in found if type(x) is kind]

    def has_attribute_of_a_tensor(self) -> bool:
        return bool(self._tensor_attributes)

    def has_run(self, code: CodeType) -> bool:
        return id(code) in self._has_run

    def objects_named(self, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
        return ((name, x) for name in sorted(names) for x in self._by_name.get(name, ()))

    def start_at(self, roots: Iterable[tuple[object, str]]) -> None:
        self._stack += roots
        self._go_on()

    def add_code(self, code: CodeType, its_globals: dict[str, Any]) -> None:
        """Takes in a function that is about to run for the first time."""
        self._has_run[id(code)] = code
        self._release(id(code))
        if not is_infrastructure(code.co_filename):
            usage = usage_of(code)
            self.watched_functions += 1
            self.usage.loaded |= usage.loaded
            self.usage.stored |= usage.stored
            self.usage.accumulated |= usage.accumulated
            self.usage.compares_identities |= usage.compares_identities and not is_installed(code.co_filename)
            self.usage.tests_exact_types |= usage.tests_exact_types and not is_installed(code.co_filename)
            for name in usage.loaded | usage.stored | usage.accumulated | {code.co_name}:
                self._use(name)
            for pair in usage.pairs - self.usage.pairs:
                self.usage.pairs.add(pair)
                self._release(pair)
            namespace = self._namespace(its_globals, "globals", is_open=False)
            for name in usage.globals | (namespace.table.before.keys() if "globals" in usage.globals else set()):
                self._follow(namespace, name)
            for name in usage.imports:
                self._stack += [(sys.modules.get(part), part) for part in (name, name.partition(".")[0])]
        self._go_on()

    def add_tensor_attribute(self, x: Tensor, name: str) -> None:
        if (id(x), name) not in self._tensor_attributes:
            slot = self._tensor_attributes[id(x), name] = holders.attribute(x, name)
            self.slots[slot] = getattr(x, name)

    def replace_gradient(self, x: Tensor) -> bool:
        """Lets a tensor's `grad` change between calls, unless the code has set it or knows it by another way too."""
        slot = self._tensor_attributes[id(x), "grad"]
        gradient = slot.get()
        if gradient is None or gradient is not self.slots[slot]:
            return False
        if gradient.layout is torch.strided and not gradient.requires_grad and not self.has_met(gradient):
            self.gradients.add(slot)
        return slot in self.gradients

    def reflect_on(self, objects: Iterable[object], names: Iterable[str] = ()) -> None:
        """Makes all attributes count, of these objects and of any that is met under one of these names."""
        new_names = set(names) - self._reflected_names
        self._reflected_names |= new_names
        for x in [*objects, *(x for _, x in self.objects_named(new_names))]:
            self._reflect(x)
        self._go_on()

    def _reflect(self, x: Any) -> None:
        if id(x) in self.reflected or issubclass(type(x), _MACHINERY):
            return
        self.reflected[id(x)] = x
        if namespace := self._own_namespace.get(id(x)):
            namespace.is_reflected = True
            for name in namespace.table.before:
                self.usage.loaded.add(name)
                self._follow(namespace, name)
        if self.has_met(x) and not issubclass(type(x), Tensor):
            for base in x.__mro__[1:] if issubclass(type(x), type) else [type(x)]:
                self._reflect(base)

    def _use(self, name: str) -> None:
        if name not in self.used:
            self.used.add(name)
            for namespace in self._unfollowed.pop(name, ()):
                self._follow(namespace, name)

    def _release(self, event: object) -> None:
        for action in self._waiting.pop(event, ()):
            action()

    def _follow(self, namespace: Namespace, name: str) -> None:
        if name not in namespace.names:
            namespace.names.add(name)
            self._stack.append((namespace.table.before.get(name), name))

    def _namespace(self, items: dict[str, Any], name: str, is_open: bool) -> Namespace:
        if id(items) not in self.namespaces:
            self.namespaces[id(items)] = Namespace(Table(items, name, holds_attributes=True), is_open=is_open)
        self.namespaces[id(items)].is_open |= is_open
        return self.namespaces[id(items)]

    def _add_slot(self, slot: Slot) -> None:
        self.slots[slot] = value = slot.get()
        for item in value if type(value) is tuple else [value]:
            self._stack.append((item, slot.name))

    def _go_on(self) -> None:
        while self._stack:
            x, name = self._stack.pop()
            if type(x) in (dict, OrderedDict) and not x:  # most of what a model holds: a dozen for each module
                if id(x) not in self._objects:
                    self._objects[id(x)] = x
                    self.dicts.append(Table(x, str(name), holds_attributes=False))
                continue
            if x is None or issubclass(type(x), _MACHINERY) or x is sys.modules:
                continue
            is_new, name = id(x) not in self._objects, str(name)
            if name not in self.names[id(x)]:
                self.names[id(x)].add(name)
                self._by_name[name].append(x)
                if issubclass(type(x), ModuleType) and _is_entered_by_pairs(x):
                    self._enter_infrastructure(x, name)
            if is_new:
                self._objects[id(x)] = x
                self._enter(x, name)
            if name in self._reflected_names or (is_new and self.reflected.pop(id(x), MISSING) is x):
                self._reflect(x)

    def _enter_infrastructure(self, module: ModuleType, name: str) -> None:
        """Follows only what is spelled out, such as `os.environ`, or the walk would cover all of Python and torch."""
        namespace = self._namespace(vars(module), name, is_open=False)
        for key in namespace.table.before:
            if (name, key) in self.usage.pairs:
                self._follow(namespace, key)
            else:
                self._waiting[name, key].append(functools.partial(self._follow, namespace, key))

    def _enter(self, x: Any, name: str) -> None:
        kind = type(x)
        if issubclass(kind, ModuleType):
            if not _is_entered_by_pairs(x):
                self._open(x, self._namespace(vars(x), name, is_open=True))
        elif issubclass(kind, type):
            if _is_written_in_python(x) and not _is_infrastructure(vars(x)["__module__"]):
                self.namespaces[id(x)] = Namespace(Table.of_class(x))
                self._open(x, self.namespaces[id(x)])
            self._stack += [(base, base.__name__) for base in (*x.__bases__, type(x))]
        elif kind is FunctionType:
            self._enter_function(x, name)
        elif state := holders.generator_state(x, name):
            self.generators[state] = state.get()
        elif kind is _LRU_CACHE:
            # Its results may be objects that hold settings. That it remembers another one is no change.
            self.caches.append((x, name))
            self.cached_code.add(id(getattr(x.__wrapped__, "__code__", None)))
            self._stack += [(held, name) for held in holders.cached(x)]
        elif issubclass(kind, Tensor):
            self.tensors[id(x)] = x, name
            self._open(x, self._namespace(vars(x), name, is_open=True))
        elif kind in weakref.ProxyTypes:
            with suppress(ReferenceError):
                self._stack.append((x.__repr__.__self__, name))
        elif _is_machinery(kind):
            self._stack.append(((_attributes(x) or {}).get("__wrapped__"), name))
        else:
            self._enter_container(x, name)
            if kind is not OrderedDict:  # a module has a dozen, and each would be given a dict of attributes
                self._enter_object(x, name)

    def _enter_function(self, function: FunctionType, name: str) -> None:
        def enter() -> None:
            code = function.__code__
            for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                if id(cell) not in self._objects:
                    self._objects[id(cell)] = cell
                    self._add_slot(holders.closure_variable(cell, variable))
            if not is_infrastructure(code.co_filename):
                for part in ("__code__", "__defaults__", "__kwdefaults__"):
                    if getattr(function, part):
                        self._add_slot(holders.attribute(function, part))

        if id(function.__code__) in self._has_run:
            enter()
        else:
            self._waiting[id(function.__code__)].append(enter)
        path = function.__code__.co_filename
        if not is_infrastructure(path) and (not is_installed(path) or function.__dict__.keys() - {"__wrapped__"}):
            self._open(function, self._namespace(vars(function), name, is_open=True))

    def _enter_container(self, x: Any, name: str) -> None:
        kind = type(x)
        if issubclass(kind, dict):
            self.dicts.append(table := Table(x, name, holds_attributes=False))
            for key, value in table.before.items():
                self._stack += [(key, name), (value, key if name in MODULE_TABLES else name)]
        elif issubclass(kind, tuple | frozenset):
            self._stack += [(item, name) for item in x]
        elif kind in _VIEWS:
            self._stack += [(viewed, name) for viewed in gc.get_referents(x)]
        elif issubclass(kind, weakref.ref):
            self._stack.append((x(), name))
        elif issubclass(kind, numpy.ndarray) and x.dtype.hasobject:
            self._stack += [(item, name) for item in x.ravel().tolist()]
        for slot in holders.contents(x, name):
            self._add_slot(slot)
            if issubclass(kind, list):
                self.lists[slot] = x

    def _enter_object(self, x: Any, name: str) -> None:
        kind, attributes = type(x), _attributes(x)
        if _is_written_in_python(kind):
            self._stack.append((kind, kind.__name__))
            self.slots[Slot(name, functools.partial(type, x), holders.attribute(x, "__class__").put)] = kind
            for base in kind.__mro__:
                for key, member in vars(base).items() if "__slots__" in vars(base) else ():
                    if type(member) is MemberDescriptorType:
                        self._add_slot(holders.attribute(x, key))
        if attributes is not None:
            self.slots[holders.attribute(x, "__dict__")] = attributes
            self._open(x, self._namespace(attributes, name, is_open=True))
            if _is_infrastructure(kind.__module__) and kind not in _RECORDS:  # its methods add no names
                self._reflect(x)
        if inspect.isroutine(x) or isinstance(x, property | functools.partial) or kind.__module__ == "operator":
            self._enter_callable(x, name)

    def _enter_callable(self, x: Any, name: str) -> None:
        """Follows what a bound method, a partial or the like was made from."""
        owner = getattr(x, "__self__", None)
        if isinstance(owner, list) and x.__name__ in ("append", "extend"):
            self.usage.accumulated.add(f"the list of {name}")
            self._stack.append((owner, f"the list of {name}"))
        elif not isinstance(owner, ModuleType):
            self._stack.append((owner, name))
        for part in gc.get_referents(x):
            if type(x).__module__ == "operator":
                for word in str(part).replace(".", " ").replace("'", " ").split():
                    self._use(word)
            elif part is not owner and not isinstance(part, type | ModuleType) and part is not _attributes(x):
                self._stack.append((part, name))

    def _open(self, owner: object, namespace: Namespace) -> None:
        self._own_namespace[id(owner)] = namespace
        for name, value in namespace.table.before.items():
            # Python calls methods such as `__getitem__` with no name in the caller's code.
            is_implicit = str(name).startswith("__") and type(value) is FunctionType
            if name in self.used or is_implicit:
                self._follow(namespace, name)
            else:
                self._unfollowed[name].append(namespace)
