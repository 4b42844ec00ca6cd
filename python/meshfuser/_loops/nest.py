"""A loop nest: axes, and the expressions that are stored at each point of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

from meshfuser._base.dtypes import itemsize
from meshfuser._base.symbols import always_equal, may_reach, typical
from meshfuser._core import DataType, Val

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Axis:
    extent: int
    serial: int = field(default_factory=_serials.__next__)


@dataclass(frozen=True)
class Index:
    """An offset plus multiples of axes. A term may also be an integer node, which makes it a gather."""

    offset: int = 0
    terms: tuple[tuple[Axis | Node, int], ...] = ()

    @staticmethod
    def over(axes: Sequence[Axis]) -> Index:
        """Counts through `axes`, outermost first."""
        index = Index()
        for axis in axes:
            index = index * axis.extent + Index(0, ((axis, 1),))
        return index

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return Index(self.offset + other, self.terms)
        terms = dict(self.terms)
        for atom, step in other.terms:
            terms[atom] = terms.get(atom, 0) + step
        ordered = sorted((term for term in terms.items() if term[1]), key=lambda term: term[0].serial)
        return Index(self.offset + other.offset, tuple(ordered))

    def __mul__(self, factor: int) -> Index:
        return Index(self.offset * factor, tuple((atom, step * factor) for atom, step in self.terms if factor))

    def step(self, axis: Axis | None) -> int:
        return next((step for atom, step in self.terms if atom is axis), 0)

    @property
    def nodes(self) -> list[Node]:
        return [atom for atom, _ in self.terms if isinstance(atom, Node)]

    @property
    def axes(self) -> list[Axis]:
        """Lists the axes among the terms, largest step first."""
        return [atom for atom, _ in sorted(self.terms, key=lambda term: -typical(term[1])) if isinstance(atom, Axis)]

    @property
    def bounds(self) -> tuple[int, int] | None:
        """Gives the least and the greatest value, or None if they depend on data."""
        if self.nodes:
            return None
        reaches = [step * (atom.extent - 1) for atom, step in self.terms if isinstance(atom, Axis)]
        return self.offset + sum(r for r in reaches if r < 0), self.offset + sum(r for r in reaches if r > 0)

    def is_within(self, extent: int) -> bool | None:
        """Tells whether 0 <= index < extent, or gives None if that varies."""
        if bounds := self.bounds:
            if bounds[0] >= 0 and bounds[1] < extent:
                return True
            if bounds[1] < 0 or bounds[0] >= extent:
                return False
        return None

    def substituted(self, meaning: Callable[[Axis | Node], Index]) -> Index:
        return sum((meaning(atom) * step for atom, step in self.terms), Index(self.offset))


def index_of(atom: Axis | Node) -> Index:
    return Index(0, ((atom, 1),))


def address(index: Sequence[Index], strides: Sequence[int]) -> Index:
    return sum((i * stride for i, stride in zip(index, strides, strict=True)), Index())


class Form(Enum):
    CONSTANT = auto()  # `detail` is the kernel argument's word
    ARGUMENT = auto()  # `detail` is a scalar Val that is known only at run time
    POSITION = auto()  # the value of `index`
    LOAD = auto()  # `detail` is a tensor Val, read at `index`; an operand, if any, guards the read
    APPLY = auto()  # `detail` is a C expression of the operands
    MATMUL = auto()  # `detail` is a MatmulProblem; the operands are the positions of a row and a column of it
    REDUCE = auto()  # `detail` is an operator, which reduces the operand over the nest's reduced axes
    COLUMN = auto()  # likewise, but over its parallel axes


@dataclass(frozen=True, eq=False)
class Node:
    form: Form
    dtype: DataType
    detail: Any = None
    operands: tuple[Node, ...] = ()
    index: Index = field(default_factory=Index)
    serial: int = field(default_factory=_serials.__next__)  # rises from operands to their users

    @property
    def sources(self) -> list[Node]:
        return [*self.operands, *self.index.nodes]


class Nodes:
    """Makes each distinct node once, which removes common subexpressions."""

    def __init__(self) -> None:
        self._made: dict[tuple[object, ...], Node] = {}

    def make(
        self,
        form: Form,
        dtype: DataType,
        detail: object = None,
        operands: Iterable[Node] = (),
        index: Index | None = None,
    ) -> Node:
        key = (form, dtype, detail, tuple(operands), index or Index())
        if key not in self._made:
            self._made[key] = Node(*key)
        return self._made[key]

    def load(self, store: Store) -> Node:
        """Reads back what `store` wrote."""
        return self.make(Form.LOAD, store.node.dtype, store.val, index=store.index)


def reachable(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Lists `roots` and what they depend on, operands first. The sources of a `stop` node are not followed."""
    seen = set(roots)
    stack = list(seen)
    while stack:
        node = stack.pop()
        for source in () if stop(node) else node.sources:
            if source not in seen:
                seen.add(source)
                stack.append(source)
    return sorted(seen, key=lambda node: node.serial)


@dataclass(frozen=True)
class Store:
    val: Val
    index: Index
    node: Node


@dataclass(frozen=True)
class Nest:
    """Each point of `parallel` is a row, and each point of `reduced` is a column.

    A store covers the rows or every point, or else the columns if it needs a COLUMN's result. With a `chunk` axis,
    which is one of `parallel`, a row takes only its share of the columns. With a `band` axis, which is not, a COLUMN
    takes only its share of the rows.
    """

    parallel: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    stores: tuple[Store, ...]
    chunk: Axis | None = None
    band: Axis | None = None

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.parallel + self.reduced

    @cached_property
    def nodes(self) -> list[Node]:
        return reachable(store.node for store in self.stores)

    def loads(self) -> list[Node]:
        return [node for node in self.nodes if node.form is Form.LOAD]

    def reads(self) -> list[Val]:
        factors = [val for node in self.nodes if node.form is Form.MATMUL for val in node.detail.vals]
        return list(dict.fromkeys([*factors, *(n.detail for n in self.nodes if n.form in (Form.LOAD, Form.ARGUMENT))]))

    def accesses(self) -> Iterator[tuple[Val, Index]]:
        yield from ((store.val, store.index) for store in self.stores)
        yield from ((load.detail, load.index) for load in self.loads())

    def dependence(self) -> dict[Node, frozenset[Axis]]:
        """Gives the axes along which each node may change."""
        axes: dict[Node, frozenset[Axis]] = {}
        for node in self.nodes:
            axes[node] = frozenset(node.index.axes).union(*(axes[source] for source in node.sources))
            if node.form is Form.REDUCE:
                axes[node] = frozenset(self.parallel)
            elif node.form is Form.COLUMN:
                axes[node] = frozenset(self.reduced)
        return axes

    def passes(self) -> dict[Node, int]:
        """Counts, for each node, the sweeps over a row that must end before it is known."""
        count: dict[Node, int] = {}
        for node in self.nodes:
            count[node] = max((count[source] for source in node.sources), default=0) + (node.form is Form.REDUCE)
        return count


def points(axes: Iterable[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def fastest(nest: Nest) -> Axis:
    """Gives the axis along which most bytes are contiguous, preferring one that is long enough for a vector."""
    accesses = [(index, itemsize(val.dtype) * points(index.axes)) for val, index in nest.accesses()]

    def merit(axis: Axis) -> tuple[bool, float, float]:
        contiguous = sum(typical(size) for index, size in accesses if index.step(axis) == 1)
        return may_reach(axis.extent, 8), contiguous, typical(axis.extent)

    is_by_rows = any(node.form is Form.COLUMN for node in nest.nodes)
    candidates = nest.reduced if is_by_rows else [axis for axis in nest.axes if axis is not nest.chunk]
    return max(candidates or [Axis(1)], key=merit)


def rewritten(
    stores: Iterable[Store],
    axes: Mapping[Axis, Index],
    nodes: Nodes,
    override: Callable[[Node], Node | None] = lambda _: None,
    known: Mapping[Node, Node] | None = None,
) -> tuple[Store, ...]:
    """Gives the stores with `axes` and the `known` nodes substituted. `override` may replace each rewritten node."""
    stores = tuple(stores)
    new = dict(known or {})

    def meaning(atom: Axis | Node) -> Index:
        return index_of(new[atom]) if isinstance(atom, Node) else axes.get(atom, index_of(atom))

    for old in reachable((store.node for store in stores), new.__contains__):
        if old in new:
            continue
        operands = (new[operand] for operand in old.operands)
        node = nodes.make(old.form, old.dtype, old.detail, operands, old.index.substituted(meaning))
        new[old] = override(node) or node
    return tuple(replace(s, index=s.index.substituted(meaning), node=new[s.node]) for s in stores)


def coalesced(nest: Nest) -> Nest:
    """Merges the axes that every index steps through as one, as `3 * a + b` does if `b` has an extent of 3."""
    indices = [store.index for store in nest.stores] + [node.index for node in nest.nodes if node.index.terms]
    meanings: dict[Axis, Index] = {}

    def merge(axes: Sequence[Axis]) -> tuple[Axis, ...]:
        chains = [[axis] for axis in axes]
        for outer, inner in itertools.permutations(axes, 2):
            if all(always_equal(index.step(outer), index.step(inner) * inner.extent) for index in indices):
                above = next((chain for chain in chains if chain[-1] is outer), None)
                below = next((chain for chain in chains if chain[0] is inner), None)
                if above and below and above is not below:
                    above += below
                    chains.remove(below)
        merged = tuple(chain[0] if len(chain) == 1 else Axis(points(chain)) for chain in chains)
        for chain, axis in zip(chains, merged, strict=True):
            meanings.update(dict.fromkeys(chain, Index()) | {chain[-1]: index_of(axis)})
        return merged

    parallel, reduced = merge(nest.parallel), merge(nest.reduced)
    if parallel + reduced == nest.axes:
        return nest
    return Nest(parallel, reduced, rewritten(nest.stores, meanings, Nodes()))
