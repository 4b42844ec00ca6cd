"""Groups the names and the lines of a plan that differ only in the number of a layer."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from meshfuser._core import Val

MIN_REPEATS = 3
_LAYER = re.compile(r"(?:(?<=\.)|(?<![\w.\[:@]))\d+(?=\.[A-Za-z_])|(?<=\.)\d+(?=\.)")
_VALUE = re.compile(r"\b(tv|[a-z])\d+\b(?!\[)")  # as the compiler names them, unlike a type such as f32[3]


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


def folded(lines: Sequence[str]) -> Iterator[int | Fold]:
    """Yields the positions of the lines to show, and a Fold in place of each run of repeated layers."""
    keys = [_VALUE.sub(r"\1", pattern(line)) for line in lines]
    start = 0
    while start < len(lines):
        length, repeats = 1, 1
        if pattern(lines[start]) != lines[start]:
            length, repeats = _longest_run(keys, start)
        yield from range(start, start + length)
        if repeats > 1:
            yield Fold(length, repeats - 1)
        start += length * repeats


def _longest_run(keys: Sequence[str], start: int) -> tuple[int, int]:
    """Finds the block at `start` whose repeats cover the most lines. It gives its length and their number."""
    best = 1, 1
    for length in range(1, (len(keys) - start) // MIN_REPEATS + 1):
        if keys[start + length] == keys[start]:
            block, repeats = keys[start : start + length], 1
            while keys[start + repeats * length :][:length] == block:
                repeats += 1
            if repeats >= MIN_REPEATS and length * repeats > best[0] * best[1]:
                best = length, repeats
    return best


def folded_text(lines: Sequence[str]) -> list[str]:
    return [lines[x] if isinstance(x, int) else str(x) for x in folded(lines)]
