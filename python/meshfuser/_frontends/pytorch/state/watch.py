"""Runs a function while its state is watched, and works out the guards and the writes of its trace.

Later calls do not run the function's Python, so they must check what it read and repeat what it wrote. For

    def forward(self, x):
        self.calls += 1
        self.last = x * self.scale

the guard is that `scale` keeps its value. The writes add 1 to `calls`, and store an output of the program in `last`.
Both are blind: the old value does not reach the rest of the code, so neither needs a guard.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from meshfuser._frontends.pytorch.state import holders, observer
from meshfuser._frontends.pytorch.state.guards import Guards, is_same
from meshfuser._frontends.pytorch.state.holders import MISSING, Slot, Table
from meshfuser._frontends.pytorch.state.reach import holds_symbols, holds_traced
from meshfuser._frontends.pytorch.state.walk import Walk
from meshfuser._frontends.pytorch.state.writes import Change, Write
from meshfuser._frontends.pytorch.structures import Structure, constants, flatten
from meshfuser._frontends.pytorch.values import TRACED, Traced, Untraceable

_describe = operator.attrgetter("shape", "dtype", "device", "requires_grad", "layout")


def _outline(x: Any, pinned: Collection[int]) -> Any:
    """Describes all that a trace can have seen of a value, if it has kept none of its parts but those in `pinned`."""
    if id(x) in pinned:
        return x
    if isinstance(x, Tensor):
        return _describe(x)
    if type(x) in (list, tuple):
        return type(x), *(_outline(item, pinned) for item in x)
    if type(x) is dict:
        return dict, tuple(x), *(_outline(item, pinned) for item in x.values())
    return x


def _frozen(state: Any) -> Any:
    """Makes a generator's state a value that guards can compare."""
    if isinstance(state, dict):
        return tuple(map(_frozen, state.items()))
    if isinstance(state, list | tuple):
        return tuple(map(_frozen, state))
    return state.tobytes() if isinstance(state, numpy.ndarray) else state


def _bytes(x: Tensor) -> bytes:
    return x.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()


def _still_holds(function: Any, results: Iterable[Any]) -> bool:
    return set(map(id, holders.cached(function))).issuperset(map(id, results))


def _matters(names: Collection[str] | None, written: Collection[Any], key: Any) -> bool:
    """Picks those `names` that were not written, or all such keys. Special methods need no name in the code."""
    return key not in written and (names is None or key in names or str(key).startswith("__"))


def _outline_of(slot: Slot, pinned: Collection[int]) -> Any:
    return _outline(slot.get(), pinned)


def _add(slot: Slot, amount: int) -> None:
    slot.put(slot.get() + amount)


class Watch:
    """Watches one run of a function. Its changes are undone after the trace, and repeated by every call."""

    def __init__(self, roots: Iterable[tuple[object, str]] | None) -> None:
        """`roots` has the objects to start from, each with a name for messages. With None, nothing is watched."""
        self._walk, self._is_on = Walk(), roots is not None
        self._walk.start_at(roots or ())
        self._observer = observer.Observer(self._walk)
        self._pinned: set[int] = set()  # the ids of the objects that writes and results refer to
        self._forward: dict[Any, Change] = {}
        self._forward_names: set[str] = set()
        self._forward_code = 0  # how many watched functions ran in the forward
        self._sequence: list[tuple[Any, Change]] = []  # the deferred calls, and the changes that came before each
        self._in_sequence: dict[Any, Change] = {}  # all the changes up to the latest of those calls
        self._patched: set[Table] = set()  # of the classes whose methods the tracer replaces meanwhile
        self.eventual_guards = Guards()  # empty until `guards` is called

    def running(self) -> AbstractContextManager[None]:
        """Gives the context manager within which the user's code is observed."""
        return self._observer.running() if self._is_on else nullcontext()

    def has_listed(self, x: Tensor | None) -> bool:
        """Tells whether the function has read a tensor's values into Python."""
        return id(x) in self._walk.listed

    def may_identify(self, x: Tensor) -> bool:
        """Tells whether the function may have asked if an argument is some tensor that it knows."""
        return self._walk.usage.compares_identities and (isinstance(x, nn.Parameter) or self._walk.has_met(x))

    def may_tell_symbols_apart(self) -> bool:
        """Tells whether the code may have asked `type(size) is int`, or caught an error that depends on sizes."""
        return self._walk.usage.tests_exact_types or self._observer.has_seen_an_error

    def has_run(self, function: Callable[..., object]) -> bool:
        return self._walk.has_run(function.__code__)

    def has_used(self, name: str) -> bool:
        return name in self._walk.used

    # What a layer that may repeat has done

    def numbered(self, kind: type) -> list[Any]:
        return self._walk.numbered(kind)

    def has_met(self, x: object) -> bool:
        return self._walk.has_met(x)

    def has_run_anything(self) -> bool:
        return bool(self._walk.watched_functions) or not self._observer.is_complete

    def has_other_names(self, x: Any) -> bool:
        """Tells whether an object was met in more places than one, such as in a list of special layers."""
        return len(self._walk.names.get(id(x), ())) > 1

    def tensors(self) -> list[Tensor]:
        return [x for x, _ in self._walk.tensors.values()]

    def is_reflected(self, key: int) -> bool:
        """Tells whether all attributes count of the object with that id."""
        return key in self._walk.reflected

    def reflect_on(self, objects: Iterable[object]) -> None:
        self._walk.reflect_on(objects)

    def impurity(self) -> str | None:
        """Says what the code has done besides reading Python values, if anything."""
        walk = self._walk
        if walk.usage.compares_identities:
            return "it may look at the identity of an object"
        if walk.listed or walk.has_attribute_of_a_tensor():
            return "it looks at a tensor's values or gradient"
        if not self._observer.is_complete:
            return "a debugger has taken over"
        return next((f"it changes `{change.slot.name}`" for change in self._changes().values()), None)

    # Writes

    def _tables(self) -> Iterator[tuple[Table, Iterable[Any] | None]]:
        """Yields each table, with the keys that may have been written, unless all may."""
        for table in self._walk.dicts:
            if table.before or dict.__len__(table.items):  # most are a module's hooks, of which there are none
                yield table, None
        for namespace in self._walk.namespaces.values():
            yield namespace.table, None if namespace.is_open else sorted(namespace.names)

    def _is_foreign(self, table: Table, key: Any) -> bool:
        """Tells whether an attribute can only have been written by another thread, since no code that ran names it."""
        namespace = self._walk.namespaces.get(id(table.items))
        is_reachable = namespace is None or namespace.is_reflected or namespace.table is not table
        return not is_reachable and key not in self._walk.used

    def _changes(self) -> dict[Any, Change]:
        """Gives the changes to the watched state so far, by slot, or by table and key."""
        walk = self._walk
        found: dict[Any, Change] = {}
        for table, keys in self._tables():
            if table.is_untouched():
                continue
            now = table.copy()
            for key in {**table.before, **now} if keys is None else keys:
                before, after = table.before.get(key, MISSING), now.get(key, MISSING)
                if before is not after and not is_same(after, before) and not self._is_foreign(table, key):
                    is_blind = table.holds_attributes and key not in walk.usage.loaded
                    found[table, key] = Change(table.slot(key), before, after, is_blind)
        for slot, before in walk.slots.items():
            if not is_same(after := slot.get(), before):
                names = walk.names[id(walk.lists[slot])] if slot in walk.lists else {slot.name}
                is_blind = names <= walk.usage.accumulated and names.isdisjoint(walk.usage.loaded)
                found[slot] = Change(slot, before, after, is_blind)
        for slot, before in walk.generators.items():
            if not is_same(_frozen(after := slot.get()), _frozen(before)):
                found[slot] = Change(slot, before, after)
        return found

    def _extend_sequence(self, changes: dict[Any, Change]) -> None:
        """Takes all the changes so far, and appends what is new in them."""
        for key, change in (changes | self._in_sequence).items():
            if key in self._in_sequence:
                after = changes[key].after if key in changes else change.before
                change = replace(change, before=change.after, after=after)
            if not is_same(change.after, change.before):
                self._sequence.append((key, change))
        self._in_sequence = changes

    def defer(self, name: str, function: Callable[..., None], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Adds a call to the writes, after those that have been made so far."""
        with observer.paused():
            changes = self._changes()
        patches = {key for key in changes if isinstance(key, tuple) and key[0] in self._patched}
        self._extend_sequence({key: change for key, change in changes.items() if key not in patches})
        slot = Slot(name, lambda: None, lambda given: function(*given[0], **given[1]))
        self._sequence.append((slot, Change(slot, None, (args, dict(kwargs)))))

    def expect_patches(self, kind: type) -> None:
        """Notes a class's methods before the tracer replaces some, which is then no write of the function's."""
        with observer.paused():
            self._walk.start_at([(kind, kind.__name__)])
        if namespace := self._walk.namespaces.get(id(kind)):
            self._patched.add(namespace.table)

    def hide_gradients(self, cause: str) -> None:
        """Makes it an error to read a tensor's `grad`, which a deferred call will change."""
        self._walk.gradients_hidden_by = cause

    def _is_new_holder(self, x: Any) -> bool:
        """Tells whether the function made an object, and put stand-ins into a dict that is all of its state."""
        is_plain = type(x).__new__ is object.__new__ and not any(vars(b).get("__slots__") for b in type(x).__mro__)
        is_plain = is_plain and hasattr(x, "__dict__") and not isinstance(x, nn.Module)
        return is_plain and not self._walk.has_met(x) and holds_traced(x)

    def _flatten(self, x: Any, tensors: list[Tensor], what: str, keeps_old: bool) -> Structure:
        def keeps(part: Any) -> bool:
            return keeps_old and (self._walk.has_met(part) or not holds_traced(part)) and not is_remade(part)

        def is_remade(part: Any) -> bool:
            return type(part) in (list, tuple, dict) and not self._walk.has_met(part)

        try:
            structure = flatten(x, tensors, keeps, self._is_new_holder)
        except RecursionError:
            raise Untraceable(f"{what} in an object that refers to itself. Use a tuple, list or dict") from None
        for constant in constants(structure):
            self._pinned.add(id(constant))
            if isinstance(constant, str) and TRACED in constant:
                raise Untraceable(f"{what} as text, but their values are not known yet. Format them outside it")
            if not self._walk.has_met(constant) and (holds_traced(constant) or holds_symbols(constant)):
                raise Untraceable(f"{what} in a {type(constant).__name__}. Use a tuple, list, dict or dataclass")
        return structure

    def result(self, returned: Any, tensors: list[Tensor]) -> Structure:
        """Flattens what the function returned."""
        return self._flatten(returned, tensors, "the function returns tensors", keeps_old=False)

    def writes(self, tensors: list[Tensor], arguments: Sequence[Tensor], results: Sequence[Tensor]) -> list[Write]:
        """Gives what the function has written, and appends the stand-ins within those values to `tensors`."""
        self._forward = self._changes()
        self._forward_names = set(self._walk.usage.loaded)
        self._forward_code = self._walk.watched_functions
        self._extend_sequence(self._forward)
        writes = []
        for key, change in self._sequence:
            slot, before, value = change.slot, change.before, change.after
            put, amount = slot.put, None
            is_accumulated = change.is_blind and slot.name not in self._walk.usage.stored
            if change.is_blind and slot in self._walk.lists and is_same(value[: len(before)], before):
                put, value = self._walk.lists[slot].extend, value[len(before) :]
                amount = len(value)
            elif is_accumulated and isinstance(before, int | float) and type(value) is type(before):
                put, value = partial(_add, slot), round(value - before)
                amount = value
            elif slot.name in self._walk.usage.accumulated and key in self._forward:
                self._forward[key].is_blind = False
            first = len(tensors)
            structure = self._flatten(value, tensors, f"the function gives `{slot.name}` tensors", keeps_old=True)
            if any(isinstance(x, nn.Parameter) and id(x) not in map(id, arguments) for x in tensors[first:]):
                raise Untraceable(f"the function makes the parameter `{slot.name}`. Call it once before compiling it")
            writes.append(Write(slot.name, put, structure, amount))
        for x in [*arguments, *results]:
            for name, value in x.users_attributes().items() if isinstance(x, Traced) else ():
                structure = self._flatten((x, name, value), tensors, f"`{name}` holds tensors", keeps_old=True)
                writes.append(Write(name, lambda triple: setattr(*triple), structure))
        return writes

    def written_since(self) -> list[str]:
        """Names what has been written since `writes` was called."""
        earlier = {key: change.after for key, change in self._forward.items()}
        changes = list(self._changes().items())
        if self._walk.watched_functions == self._forward_code:
            # No new code has run, so a checkpoint has repeated the forward and stored the same values again.
            accumulated = self._walk.usage.accumulated
            changes = [(key, x) for key, x in changes if key not in earlier or x.slot.name in accumulated]
        return [x.slot.name for key, x in changes if not is_same(_frozen(x.after), _frozen(earlier.get(key, x.before)))]

    def undo(self) -> None:
        for key, change in self._changes().items():
            value = change.before
            if key in self._walk.lists and change.is_blind:  # another thread may have appended since the forward
                later = change.after[len(self._forward.get(key, change).after) :]
                value += tuple(x for x in later if not holds_traced(x))
            change.slot.put(value)

    # Guards

    def _guard_written(self, guards: Guards, change: Change, pinned: Collection[int]) -> None:
        get, name = change.slot.get, change.slot.name
        if change.slot in self._walk.generators:
            guards.add(name, lambda: _frozen(get()))
        elif not change.is_blind:
            guards.add(name, partial(_outline_of, change.slot, pinned))

    def guards(self, captured: Collection[Tensor]) -> Guards:
        """Gives the conditions for another use of the trace. The function's changes must have been undone."""
        walk, guards, written = self._walk, self.eventual_guards, self._forward
        captured_ids = set(map(id, captured))
        pinned = frozenset({*self._pinned, *captured_ids, *walk.listed})
        for change in written.values():
            self._guard_written(guards, change, pinned)
        rewritten = defaultdict(set)
        for table, key in (place for place in written if isinstance(place, tuple)):
            rewritten[table].add(key)
        any_key = partial(_matters, None, ())
        for table in walk.dicts:
            guards.add_table(table, partial(_matters, None, rewritten[table]) if table in rewritten else any_key)
        for namespace in walk.namespaces.values():
            table = namespace.table
            if namespace.is_open:
                names = None if namespace.is_reflected else walk.used
                guards.add_table(table, partial(_matters, names, rewritten.get(table, ())))
            else:  # a script's globals change all the time
                for name in sorted(namespace.names.difference(rewritten.get(table, ()))):
                    guards.add_item(table.items, name)
        for slot in walk.slots:
            if slot not in written:
                guards.add(slot.name, partial(_outline_of, slot, pinned) if slot in walk.gradients else slot.get)
        for x, name in walk.tensors.values():
            if id(x) not in captured_ids and not x.is_nested and not nn.parameter.is_lazy(x):
                guards.add(name, partial(_describe, x))
        for x in walk.listed.values():
            guards.add("a tensor's values", partial(_bytes, x))
        for function, name in walk.caches:
            guards.add(name, partial(_still_holds, function, holders.cached(function)))
        if not self._observer.is_complete:
            guards.add("a debugger", object)
        return guards

    def read_by_backward_alone(self) -> list[Slot]:
        """Gives the slots that could still change the gradients after the forward has run."""
        walk = self._walk
        names = walk.usage.loaded - self._forward_names
        slots = [slot for slot in walk.slots if slot.name in names and slot not in self._forward]
        for namespace in walk.namespaces.values():
            table = namespace.table
            slots += [table.slot(x) for x in sorted(namespace.names & names) if (table, x) not in self._forward]
        return slots

    def release(self) -> None:
        """Drops the old values, such as a model's gradients. The collector would not come for them for long."""
        for held in (self._walk.slots, self._walk.tensors, self._forward, self._in_sequence, self._sequence):
            held.clear()
