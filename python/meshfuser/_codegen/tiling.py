"""What a target decides about a loop nest, and the analysis that both targets decide from."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from meshfuser._base.dtypes import itemsize
from meshfuser._base.strides import Strides, dense_strides, span
from meshfuser._base.symbols import typical
from meshfuser._codegen.transposes import Transposition
from meshfuser._core import DataType, Val
from meshfuser._loops.matmuls import MatmulProblem, matmul_axes, matmul_of
from meshfuser._loops.nest import Axis, Form, Index, Nest, Node, fastest, points, reachable

T = TypeVar("T")
C_TYPE = {
    DataType.Double: "f64",
    DataType.Float: "f32",
    DataType.Half: "f16",
    DataType.BFloat16: "bf16",
    DataType.Int: "i64",
    DataType.Int32: "i32",
    DataType.Bool: "boolean",
    DataType.Short: "packed16",
}
KERNEL_DTYPES = frozenset(C_TYPE) - {DataType.Short}  # of those words, kernels only take the bits apart
_LONG_CHAIN = re.compile(r"\b(damped|normal_cdf|exp|expm1|log|log1p|erf|sin|cos|pow|a?(sin|cos|tan)h|philox)\(")


@dataclass(frozen=True)
class Buffers:
    """What is known of the memory that kernels touch."""

    strides: Mapping[Val, Strides]
    misaligned: Collection[Val]  # the inputs that do not start at a multiple of 16 bytes

    def span(self, val: Val) -> int:
        """Counts the elements from a tensor's first to its last."""
        return span(val.shape, self.strides.get(val) or dense_strides(val.shape))


@dataclass(frozen=True)
class Tiling:
    """A task is a row, or `width` rows side by side. A step is one iteration of a sweep over it."""

    vector: Axis  # the last of the parallel or of the reduced axes
    width: int
    index_type: str = "i64"
    slots: int = 0  # if not 0, a worker's steps fit in this many, each of which can hold values
    keeps: bool = False  # later sweeps reuse what earlier ones computed
    keeps_loads: bool = False
    groups: bool = False  # an iteration with long chains of instructions takes several vectors, and interleaves them
    looks_ahead: bool = False  # a row's sweeps share the job of prefetching the next row
    # A GPU block is `teams` tasks, each shared by `members` threads.
    members: int = 1
    teams: int = 1
    matmul_task: tuple[int, int] = (0, 0)  # around a matrix product, the most rows and columns of a task
    matmul_rows: int = 0  # the number that its method is chosen for
    matmul_widths: tuple[int, int] = (1, 1)  # on a GPU, the elements that one access moves of each operand
    # With this a task is a tile, of `side` by `side` points.
    transposition: Transposition | None = None
    side: int = 0

    @property
    def threads(self) -> int:
        return self.members * self.teams

    def iterations(self, axes: Sequence[Axis]) -> int:
        if axes and axes[-1] is self.vector:
            return points(axes[:-1]) * -(-self.vector.extent // self.width)
        return points(axes)

    def task_axes(self, nest: Nest) -> tuple[Axis, ...]:
        """Gives the axes that count through the tasks. For tiles, the last two are new ones."""
        if walk := self.transposition:
            tiled = walk.second, walk.first
            others = (axis for axis in nest.parallel if axis not in tiled)
            return *others, *(Axis(-(-axis.extent // self.side)) for axis in tiled)
        return (nest.band,) if nest.band else nest.parallel


class Target(Protocol):
    @property
    def headers(self) -> Sequence[str]:
        """Lists the headers in csrc/kernels that its kernels need, in order."""

    def tile(self, nest: Nest, vector: Axis, buffers: Buffers) -> Tiling: ...

    def multiplies(self, matmul: MatmulProblem) -> bool:
        """Tells whether the target has a kernel for this matmul that beats the library."""

    def chunks(self, nest: Nest, tiling: Tiling) -> int:
        """Gives the number of pieces into which each row's reduction is cut."""

    def bands(self, nest: Nest, tiling: Tiling) -> int:
        """Gives the number of bands into which the rows are cut, for a nest that also reduces its columns."""

    def turns(self, nest: Nest, tiling: Tiling) -> bool:
        """Tells whether the chunks of an outer reduction are better done as bands."""

    def is_aligned(self, val: Val, index: Index, tiling: Tiling, buffers: Buffers) -> bool:
        """Tells whether one access can move a whole vector."""

    def with_pointers(self, body: str, pointers: Mapping[str, str]) -> str:
        """Gives a kernel's body with these declarations, and their values, in scope."""

    def declarations(self, nest: Nest, tiling: Tiling) -> Sequence[str]:
        """Gives the declarations that the target's MF_KERNEL and MF_TEAM need in scope."""


def arranged(nest: Nest) -> tuple[Nest, Axis]:
    """Orders the loops as memory is ordered, and picks the axis along which most of it is contiguous."""
    if (matmul := matmul_of(nest)) and (axes := matmul_axes(nest, matmul)):
        return replace(nest, parallel=axes), axes[-1]
    accesses = [(index, itemsize(val.dtype) * points(index.axes)) for val, index in nest.accesses()]
    vector = fastest(nest)

    def place(axis: Axis) -> tuple[bool, bool, float]:
        return (
            axis is not nest.chunk,
            axis is vector,
            -sum(abs(typical(index.step(axis))) * typical(size) for index, size in accesses),
        )

    parallel = nest.parallel or (Axis(1) if nest.reduced else vector,)
    ordered = replace(nest, parallel=tuple(sorted(parallel, key=place)), reduced=tuple(sorted(nest.reduced, key=place)))
    return ordered, vector


def _long_chains(nodes: Sequence[Node]) -> int:
    return sum(bool(_LONG_CHAIN.search(node.detail)) for node in nodes if node.form is Form.APPLY)


def group_size(nodes: Sequence[Node]) -> int:
    """Gives the number of vectors to interleave. Each is another copy of the code, which takes time to compile."""
    count = _long_chains(nodes)
    if not count:
        return 4 if 0 < len(nodes) <= 16 else 1  # a group shares the loop's own work, and its prefetches
    return 4 if count <= 3 else 2 if count <= 8 else 1


def one_lane_nodes(nest: Nest, vector: Axis) -> set[Node]:
    """Gives the work on 64-bit integers that is the same in every lane, such as on a row's label. One lane does it."""
    dependence, found = nest.dependence(), set()
    for node in nest.nodes:
        dtypes = {node.dtype, *(operand.dtype for operand in node.operands)}
        is_uniform = vector not in dependence[node] and node.form not in (Form.REDUCE, Form.COLUMN)
        if is_uniform and DataType.Int in dtypes and DataType.Double not in dtypes:
            found.add(node)
    return found


def register_bytes(nest: Nest, *vectors: Axis) -> int:
    """Gives the size of the widest lane of the vectors along these axes."""
    narrowed = set.intersection(*(one_lane_nodes(nest, vector) for vector in vectors))
    return max([4, *(itemsize(node.dtype) for node in nest.nodes if node not in narrowed)])


@dataclass(frozen=True)
class Sweep:
    """One loop over a row's reduced axes."""

    computes: list[Node]
    reuses: list[Node]  # computed by an earlier sweep


def sweeps(nest: Nest, keeps: bool, keeps_loads: bool) -> list[Sweep]:
    """Plans the loops over a row. Sweep p feeds the reductions and makes the stores that need p earlier sweeps.

    A softmax takes three: one for the max, one for the sum of `exp(x - max)`, and one to store the quotients. If it
    `keeps` values, the third reuses the exponentials of the second, and otherwise it computes them again. Values that
    are only loaded are kept if it also `keeps_loads`.
    """
    passes, dependence = nest.passes(), nest.dependence()
    per_point = {node for node in nest.nodes if dependence[node] & set(nest.reduced)}
    sinks = [(passes[node] - 1, node.operands[0]) for node in nest.nodes if node.form is Form.REDUCE]
    stored = [store.node for store in nest.stores if set(store.index.axes) & set(nest.reduced)]
    sinks += [(passes[node], node.operands[0] if node.form is Form.COLUMN else node) for node in stored]
    kept: set[Node] = set()
    result = []
    for number in range(max((p for p, _ in sinks), default=-1) + 1):
        roots = [node for p, node in sinks if p == number]
        needed = [n for n in reachable(roots, lambda n: n in kept or n not in per_point) if n in per_point]
        result.append(Sweep([n for n in needed if n not in kept], [n for n in needed if n in kept]))
        if keeps:
            kept.update(node for node in needed if keeps_loads or not _only_loads(node))
    return result


def dealt(items: Sequence[T], plan: Sequence[Sweep]) -> list[list[T]]:
    """Shares items out among sweeps, in proportion to the time that each should take."""
    times = [2 + len(sweep.computes) + 10 * _long_chains(sweep.computes) for sweep in plan]
    hands: list[list[T]] = [[] for _ in plan]
    for item in items:
        neediest = max(range(len(plan)), key=lambda number: times[number] / (len(hands[number]) + 0.5))
        hands[neediest].append(item)
    return hands


def _only_loads(node: Node) -> bool:
    return _only_loads(node.operands[0]) if node.detail == "{0}" else node.form is Form.LOAD


def most_kept(plan: Sequence[Sweep]) -> int:
    """Counts the most values per point that are alive between two sweeps."""
    return max(
        (
            len({n for later in plan[at:] for n in later.reuses} & {n for s in plan[:at] for n in s.computes})
            for at in range(1, len(plan))
        ),
        default=0,
    )
