"""Caches traces and plans, each of which serves all the sizes that meet its conditions."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from meshfuser._core import Symbols, Values

T = TypeVar("T")

MAX_FORMS = 64
MAX_VARIANTS = 16  # of one form


class Recent(Generic[T]):
    """A mapping that forgets what was used least recently."""

    def __init__(self, limit: int) -> None:
        self._items, self._limit = OrderedDict[Hashable, T](), limit

    def get(self, key: Hashable) -> T | None:
        try:
            self._items.move_to_end(key)
            return self._items[key]
        except KeyError:  # also if another thread has just evicted it
            return None

    def put(self, key: Hashable, item: T) -> T:
        self._items[key] = item
        if len(self._items) > self._limit:
            self._items.popitem(last=False)
        return item

    def __contains__(self, key: Hashable) -> bool:
        return key in self._items

    def values(self) -> list[T]:
        return list(self._items.values())


@dataclass
class _Form(Generic[T]):
    first_sizes: Sequence[int]
    changed: set[int] = field(default_factory=set)
    variants: list[tuple[Symbols, T]] = field(default_factory=list)


class Variants(Generic[T]):
    """Holds what was made for calls, by their form: all that describes a call except its sizes.

    The first variant of a form has fixed sizes. Later ones are symbolic in those that have been seen to change.
    """

    def __init__(self) -> None:
        self._forms = Recent[_Form[T]](MAX_FORMS)

    def fitting(self, form: Hashable, sizes: Sequence[int]) -> Iterator[tuple[T, Values]]:
        """Yields the variants whose conditions hold, oldest first, so that given sizes keep their variant."""
        known = self._forms.get(form)
        for symbols, variant in list(known.variants) if known else ():
            if (values := symbols.evaluate(sizes)) is not None:
                yield variant, values

    def changed(self, form: Hashable, sizes: Sequence[int]) -> set[int]:
        """Gives the positions of the sizes that have differed between calls of a form, this one included."""
        known = self._forms.get(form)
        if known is None:
            return set()
        pairs = enumerate(zip(known.first_sizes, sizes, strict=True))
        return known.changed | {position for position, (first, size) in pairs if first != size}

    def values(self) -> list[T]:
        return [variant for known in self._forms.values() for _, variant in known.variants]

    def add(self, form: Hashable, sizes: Sequence[int], symbols: Symbols, variant: T) -> None:
        known = self._forms.get(form) or self._forms.put(form, _Form(sizes))
        known.changed = self.changed(form, sizes)
        known.variants = [*known.variants, (symbols, variant)][-MAX_VARIANTS:]
