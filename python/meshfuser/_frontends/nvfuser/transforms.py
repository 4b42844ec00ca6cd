"""Reads the splits and merges of one tensor's loop domain, to repeat them on others or to print them.

A loop axis is known by its history. For `tv.outer_split(1, 4)`, the loop axes are

    Logical(0), Half(Split(Logical(1), 4, False), False), Half(Split(Logical(1), 4, False), True)

Another tensor's axes get histories in terms of the first one's logical axes, so those that correspond are equal.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from meshfuser import _core
from meshfuser._core import Expr, IterType, TensorDomain, Val
from meshfuser._ir.factors import DYNAMIC
from meshfuser._ops.views import Reshape


@dataclass(frozen=True)
class Logical:
    position: int  # negative for an axis that the reference lacks


@dataclass(frozen=True)
class Split:
    parent: History
    factor: int
    factor_is_inner: bool


@dataclass(frozen=True)
class Half:
    split: Split
    is_inner: bool


@dataclass(frozen=True)
class Merge:
    outer: History
    inner: History


History = Logical | Half | Merge
Positions = Mapping[int, int]  # for some logical axes of a tensor, the reference's that they correspond to


def history(axis: _core.IterDomain, positions: Positions | None = None) -> History:
    source = axis.source
    if isinstance(source, _core.SplitSource):
        return Half(Split(history(source.parent, positions), source.factor, source.factor_is_inner), source.is_inner)
    if isinstance(source, _core.MergeSource):
        return Merge(history(source.outer, positions), history(source.inner, positions))
    return Logical(source.position if positions is None else positions.get(source.position, -1 - source.position))


def _transforms(axis: History) -> Iterator[Split | Merge]:
    if isinstance(axis, Half):
        yield from (*_transforms(axis.split.parent), axis.split)
    elif isinstance(axis, Merge):
        yield from (*_transforms(axis.outer), *_transforms(axis.inner), axis)


def _can_merge(outer: _core.IterDomain, inner: _core.IterDomain) -> bool:
    return (outer.type is IterType.reduction) == (inner.type is IterType.reduction)


Call = tuple[str, tuple[object, ...]]  # a method of TensorView, and its arguments


def replay(axes: Sequence[History], domain: TensorDomain, positions: Positions | None = None) -> list[Call]:
    """Gives `domain` those of the `axes` whose sources it has, first and in that order. It lists the calls it made."""
    calls: list[Call] = []
    for transform in dict.fromkeys(x for axis in axes for x in _transforms(axis)):
        free = {
            history(axis, positions): at
            for at, axis in enumerate(domain.loop)
            if axis.parallel_type is _core.ParallelType.serial
        }
        if isinstance(transform, Split) and transform.parent in free:
            split = free[transform.parent], transform.factor, transform.factor_is_inner
            domain.split(*split)
            calls.append(("split", split))
        elif isinstance(transform, Merge) and transform.outer in free and transform.inner in free:
            pair = free[transform.outer], free[transform.inner]
            if _can_merge(*map(domain.axis, pair)):
                domain.merge(*pair)
                calls.append(("merge", pair))
    places = {history(axis, positions): at for at, axis in enumerate(domain.loop)}
    moves = {places[axis]: to for to, axis in enumerate(x for x in dict.fromkeys(axes) if x in places)}
    if any(at != to for at, to in moves.items()):
        domain.reorder(moves)
        calls.append(("reorder", (moves,)))
    return calls


def stored_positions(val: Val) -> list[int]:
    """Gives the place in the logical domain of each axis that takes memory."""
    return [at for at, axis in enumerate(val.domain.logical) if axis.type is not IterType.reduction]


def _labels(expr: Expr) -> Iterator[tuple[Val, dict[int, object]]]:
    """Yields each tensor of an op with a label for its logical axes. Those with the same label correspond."""
    if isinstance(expr.call.op, Reshape):
        yield from _reshape_labels(expr.inputs[0], expr.outputs[0])
        return
    factors = expr.call.factors
    for port, val in enumerate(expr.inputs[: len(factors.operands)]):
        if not val.is_scalar:
            yield val, {at: x for at, x in zip(stored_positions(val), factors.axes(port), strict=False) if x}
    for val, domain in zip(expr.outputs, factors.results, strict=False):
        if not val.is_scalar:
            yield val, dict(enumerate(domain))


def _reshape_labels(before: Val, after: Val) -> Iterator[tuple[Val, dict[int, object]]]:
    """Labels the axes that a reshape leaves alone at either end, which are the only ones that correspond."""
    count = min(before.ndim, after.ndim)

    def kept(dims: Iterable[int]) -> Iterator[int]:
        for dim in dims:
            if before.shape[dim] != after.shape[dim] or (before.shape[dim] == DYNAMIC and dim < 0):
                return
            yield dim

    leading = list(kept(range(count)))
    dims = [*leading, *kept(range(-1, len(leading) - count - 1, -1))]
    for val in (before, after):
        yield val, {stored_positions(val)[dim]: dim for dim in dims}


def correspondences(reference: Val) -> dict[Val, Positions]:
    """Finds, for each tensor that shares axes with `reference`, which of its logical axes are which of that one's.

    It follows the ops in both directions, and reaches each tensor by the path that keeps the most axes. For
    `y = permute(x, [1, 0])` with `x` as the reference, `y` gets {0: 1, 1: 0}.
    """
    found: dict[Val, Positions] = {}
    pending = [(0, reference.id, 0, reference, {at: at for at in range(len(reference.domain.logical))})]
    pushed = 0
    while pending:
        *_, val, positions = heapq.heappop(pending)
        if val in found:
            continue
        found[val] = positions
        for expr in filter(None, [val.definition, *val.uses]):
            labelled = list(_labels(expr))
            own = next((labels for x, labels in labelled if x is val), {})
            known = {own[at]: position for at, position in positions.items() if at in own}
            for other, labels in labelled:
                theirs = {at: known[label] for at, label in labels.items() if label in known}
                if theirs and other not in found:
                    pushed += 1
                    heapq.heappush(pending, (-len(theirs), other.id, pushed, other, theirs))
    del found[reference]
    return found
