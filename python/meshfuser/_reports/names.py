"""Groups the names and the lines of a plan that differ only in the number of a layer."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from meshfuser._core import Val

MIN_REPEATS = 3
_LAYER = re.compile(r"(?:(?<=\.)|(?<![\w.\[:@]))\d+(?=\.[A-Za-z_])|(?<=\.)\d+(?=\.)")
_VALUE = re.compile(r"\b(?:tv|[a-z])\d+\b(?!\[)")  # as the compiler names them, unlike a type such as f32[3]


def pattern(name: str) -> str:
    return _LAYER.sub("*", name)


def by_pattern(vals: Sequence[Val]) -> dict[str, Val]:
    """Gives one of each set of values that differ only in a layer's number, under a name such as "h.*.weight (12)"."""
    alike: dict[tuple[str, str], list[Val]] = {}
    for val in vals:
        alike.setdefault((pattern(val.name), val.type), []).append(val)
    return {f"{name} ({len(same)})" if len(same) > 1 else same[0].name: same[0] for (name, _), same in alike.items()}


class Fold(NamedTuple):
    """Stands for further layers, whose lines are like the ones before."""

    lines: int
    repeats: int

    def __str__(self) -> str:
        before = "line" if self.lines == 1 else f"{self.lines} lines"
        return f"... the {before} above, for {self.repeats} more layers"


class _Lines:
    """Tells whether two lines are the same but for their layer."""

    def __init__(self, lines: Sequence[str]) -> None:
        self.count = len(lines)
        self._forms = [_VALUE.sub("", pattern(line)) for line in lines]
        self._values = [_VALUE.findall(line) for line in lines]
        self._defined_at = {
            name: at
            for at, line in enumerate(lines)
            if " = " in line
            for name in _VALUE.findall(line.partition(" = ")[0])
        }

    def _corresponds(self, earlier: str, later: str, distance: int) -> bool:
        """Two layers use the same value, or each uses the one from the same place before it."""
        places = self._defined_at.get(earlier), self._defined_at.get(later)
        if places[0] is None or places[1] is None:
            return places[0] == places[1]
        return earlier == later or places[1] - places[0] == distance

    def is_repeated(self, at: int, distance: int) -> bool:
        if at + distance >= self.count or self._forms[at] != self._forms[at + distance]:
            return False
        pairs = zip(self._values[at], self._values[at + distance], strict=False)
        return all(self._corresponds(earlier, later, distance) for earlier, later in pairs)

    def longest_run(self, start: int) -> tuple[int, int]:
        """Finds the block at `start` whose repeats cover the most lines. It gives its length and their number."""
        best = 1, 1
        for length in range(1, (self.count - start) // MIN_REPEATS + 1):
            end = start
            while self.is_repeated(end, length):
                end += 1
            repeats = 1 + (end - start) // length
            if repeats >= MIN_REPEATS and length * repeats > best[0] * best[1]:
                best = length, repeats
        return best


def folded(lines: Sequence[str]) -> Iterator[int | Fold]:
    """Yields the positions of the lines to show, and a Fold in place of each run of repeated layers."""
    alike, start = _Lines(lines), 0
    while start < len(lines):
        names_a_layer = pattern(lines[start]) != lines[start]
        length, repeats = alike.longest_run(start) if names_a_layer else (1, 1)
        yield from range(start, start + length)
        if repeats > 1:
            yield Fold(length, repeats - 1)
        start += length * repeats


def folded_text(lines: Sequence[str]) -> list[str]:
    return [lines[x] if isinstance(x, int) else str(x) for x in folded(lines)]
