"""Finds the pointwise nests whose tensors are contiguous along different axes, which are best done tile by tile.

In `y[i, j] = x[j, i] + b[i, j]`, a vector along either axis has a strided access. So each square tile is walked twice:
along i to load `x` into fast memory, and then along j to add `b` and store `y`.
"""

import itertools
from dataclasses import dataclass

from meshfuser._base.dtypes import itemsize
from meshfuser._base.symbols import may_reach, typical
from meshfuser._loops.matmuls import matmul_of
from meshfuser._loops.nest import Axis, Form, Index, Nest, Node, Store, points, reachable

MIN_EXTENT = 16
MAX_STAGED = 4


@dataclass(frozen=True)
class Transposition:
    """A tile is first walked along `first`, which makes the `early` stores and leaves the `staged` values in fast
    memory. It is then walked along `second`, which makes the `late` stores."""

    first: Axis
    second: Axis
    staged: tuple[Node, ...]
    early: tuple[Store, ...]
    late: tuple[Store, ...]
    strided_bytes: float  # what is still read or written lane by lane


def _strided_bytes(index: Index, node: Node, vector: Axis) -> float:
    return 0 if index.step(vector) in (0, 1) else itemsize(node.dtype) * typical(points(index.axes))


def _favours(index: Index, axis: Axis, other: Axis) -> bool:
    return index.step(axis) == 1 and index.step(other) not in (0, 1)


def _fed_by(nest: Nest, axis: Axis, other: Axis) -> set[Node]:
    """Gives the nodes that depend on a load which is contiguous along `axis` alone."""
    found: set[Node] = set()
    for node in nest.nodes:
        if (node.form is Form.LOAD and _favours(node.index, axis, other)) or not found.isdisjoint(node.sources):
            found.add(node)
    return found


def _walked(nest: Nest, first: Axis, second: Axis) -> Transposition:
    only_early = _fed_by(nest, first, second) - _fed_by(nest, second, first)
    early = [s for s in nest.stores if s.node in only_early and _favours(s.index, first, second)]
    late = [s for s in nest.stores if s not in early]
    after = reachable((s.node for s in late), only_early.__contains__)
    staged = [node for node in after if node in only_early]
    before = reachable([*staged, *(s.node for s in early)])
    strided = 0.0
    for vector, nodes, stores in [(first, before, early), (second, [n for n in after if n not in staged], late)]:
        strided += sum(_strided_bytes(node.index, node, vector) for node in nodes if node.form is Form.LOAD)
        strided += sum(_strided_bytes(store.index, store.node, vector) for store in stores)
    return Transposition(first, second, tuple(staged), tuple(early), tuple(late), strided)


def transposition(nest: Nest, vector: Axis) -> Transposition | None:
    """Gives the best way to walk tiles, if that has fewer strided accesses than one walk along `vector`."""
    if nest.reduced or matmul_of(nest):
        return None
    accesses = [(s.index, s.node) for s in nest.stores] + [(load.index, load) for load in nest.loads()]
    strided = sum(_strided_bytes(index, node, vector) for index, node in accesses)
    axes = [
        a for a in nest.parallel if may_reach(a.extent, MIN_EXTENT) and any(index.step(a) == 1 for index, _ in accesses)
    ]
    walks = [_walked(nest, *pair) for pair in itertools.permutations(axes, 2)] if strided else []
    better = [walk for walk in walks if 0 < len(walk.staged) <= MAX_STAGED and walk.strided_bytes < strided]
    return min(better, key=lambda walk: (walk.strided_bytes, len(walk.staged)), default=None)
