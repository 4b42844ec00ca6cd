"""Builds the loop nest of one value, by asking each op for one element of its result."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from meshfuser._base.dtypes import Kind, Number, converted, kind
from meshfuser._base.strides import Strides
from meshfuser._base.symbols import always_divides, common_divisor
from meshfuser._core import DataType, Operator, Symbol, Val, compute
from meshfuser._loops.matmuls import MatmulProblem
from meshfuser._loops.nest import Axis, Form, Index, Node, Nodes, address, index_of

Point = tuple[Index, ...]
# The expressions that guard a read. `pieces.py` takes them out again where it can.
WITHIN = "({0} >= 0) & ({0} < {1})"
BOTH = "{0} & {1}"
CHOICE = "select({0}, {1}, {2})"


@dataclass
class Stored:
    """The values that are in memory, and so are loaded instead of computed."""

    strides: dict[Val, Strides]
    views: dict[Val, tuple[Val, int]] = field(default_factory=dict)  # whose memory each shares, from which offset


class _Refine(Exception):
    """Asks `build_nest` to start again with `axis` split, which spares a division. `inner` is the inner extent."""

    def __init__(self, axis: Axis, inner: int) -> None:
        self.axis, self.inner = axis, inner


def word(value: Number, dtype: DataType) -> int:
    """Encodes a number as a kernel argument, which is an integer or the bits of a float or a double."""
    if isinstance(value, Symbol) and kind(dtype) is Kind.FLOAT:
        return compute(Operator.float64_bits if dtype is DataType.Double else Operator.float32_bits, value)
    if dtype is DataType.Double:
        return struct.unpack("q", struct.pack("d", value))[0]
    if kind(dtype) is Kind.FLOAT:
        return struct.unpack("i", struct.pack("f", value))[0]
    return value if isinstance(value, Symbol) else int(value.real)


class NestBuilder:
    """Makes the nodes of one nest. It loads the values in `memory`, and computes others where they are read."""

    def __init__(self, memory: Stored) -> None:
        self._memory = memory
        self._nodes = Nodes()
        self._reads: dict[tuple[Val, Point, Node | None], Node] = {}
        self._guard: Node | None = None

    def read(self, val: Val, point: Sequence[Index], dtype: DataType | None = None) -> Node:
        """Gives the element of `val` at `point`, converted to `dtype`."""
        dtype = dtype or val.dtype
        if val.value is not None:
            return self.constant(val.value, dtype)
        if val.is_scalar or self._memory.strides.get(val) == ON_HOST:
            # The executor widens a number itself, which keeps 64-bit lanes out of a 32-bit kernel.
            exact = val.dtype in (DataType.Double, DataType.Int) and kind(dtype) >= kind(val.dtype)
            return self.cast(self._nodes.make(Form.ARGUMENT, dtype if exact else val.dtype, val), dtype)
        if 0 in val.shape:
            return self.constant(0, dtype)
        point = tuple(Index() if flag else i for i, flag in zip(point, val.broadcast, strict=True))
        key = (val, point, self._guard)
        if key not in self._reads:
            self._reads[key] = self._load(val, point) if val in self._memory.strides else self.compute(point, val)
        return self.cast(self._reads[key], dtype)

    def _load(self, val: Val, point: Point) -> Node:
        guard = [self._guard] if self._guard else []
        base, offset = self._memory.views.get(val, (val, 0))
        return self._nodes.make(Form.LOAD, val.dtype, base, guard, address(point, self._memory.strides[val]) + offset)

    def compute(self, point: Point, val: Val) -> Node:
        expr = val.definition
        assert expr is not None
        return expr.call.op.element(self, expr, point)

    def constant(self, value: Number, dtype: DataType) -> Node:
        return self._nodes.make(Form.CONSTANT, dtype, word(converted(value, dtype), dtype))

    def apply(self, expression: str, dtype: DataType, *operands: Node) -> Node:
        """Applies a C expression, with `{0}`, `{1}`... for the operands, and converts its value to `dtype`."""
        return self._nodes.make(Form.APPLY, dtype, expression, operands)

    def cast(self, node: Node, dtype: DataType) -> Node:
        return node if node.dtype is dtype else self.apply("{0}", dtype, node)

    def reduce(self, operator: str, node: Node) -> Node:
        return self._nodes.make(Form.REDUCE, node.dtype, operator, [node])

    def matmul(self, problem: MatmulProblem, row: Index, column: Index) -> Node:
        return self._nodes.make(Form.MATMUL, DataType.Float, problem, map(self.position, (row, column)))

    def position(self, index: Index) -> Node:
        bounds = index.bounds
        narrow = bounds is not None and bounds[0] > -(2**31) and bounds[1] < 2**31
        return self._nodes.make(Form.POSITION, DataType.Int32 if narrow else DataType.Int, index=index)

    def within(self, index: Index, extent: int) -> Node | bool:
        """Gives the condition 0 <= index < extent, as a bool if it is the same at every point."""
        if (answer := index.is_within(extent)) is not None:
            return answer
        position = self.position(index)
        limit = self.constant(min(extent, 2**31 - 1) if position.dtype is DataType.Int32 else extent, position.dtype)
        return self.apply(WITHIN, DataType.Bool, position, limit)

    @contextmanager
    def _guarded(self, condition: Node) -> Iterator[None]:
        outer = self._guard
        self._guard = self.apply(BOTH, DataType.Bool, outer, condition) if outer else condition
        yield
        self._guard = outer

    def choose(self, condition: Node | bool, inside: Callable[[], Node], outside: Callable[[], Node]) -> Node:
        """Selects `inside()` where `condition` holds and `outside()` elsewhere. The loads of `inside` are masked."""
        if isinstance(condition, bool):
            return inside() if condition else outside()
        with self._guarded(condition):
            chosen = inside()
        return self.apply(CHOICE, chosen.dtype, condition, chosen, outside())

    def divmod(self, index: Index, divisor: int) -> tuple[Index, Index]:
        """Gives the quotient and the remainder of an index, with no division in the kernel if it can.

        For `4 * i + j` with j below 4, dividing by 4 gives `i` and `j`. For one axis of 12 it raises `_Refine`, which
        splits that into 3 and 4, and so leads to the first case. Only where no split helps does the kernel divide.
        """
        multiples = tuple((atom, step // divisor) for atom, step in index.terms if always_divides(divisor, step))
        whole = Index(index.offset // divisor, multiples)
        rest = index + whole * -divisor
        bounds = rest.bounds
        if bounds and bounds[0] >= 0 and bounds[1] < divisor:
            return whole, rest
        for axis in rest.axes:
            inner = common_divisor(axis.extent, divisor // common_divisor(divisor, rest.step(axis)))
            if 1 < inner < axis.extent:
                raise _Refine(axis, inner)
        position = self.position(index)
        if divisor >= 2**31:
            position = self.cast(position, DataType.Int)
        quotient = self.apply("{0} / {1}", position.dtype, position, self.constant(divisor, position.dtype))
        remainder = self.apply("{0} % {1}", position.dtype, position, self.constant(divisor, position.dtype))
        return index_of(quotient), index_of(remainder)


# In place of strides: a rank-0 CPU tensor that a GPU kernel takes by value.
ON_HOST: Strides = (-1,)


def build_nest(
    extents: Sequence[int], memory: Stored, element: Callable[[NestBuilder, Point], Node]
) -> tuple[list[list[Axis]], Node]:
    """Gives the axes that run over each of `extents`, and the node for the element at each point of them."""
    dims = [[Axis(extent)] if extent != 1 else [] for extent in extents]
    while True:
        try:
            return dims, element(NestBuilder(memory), tuple(Index.over(axes) for axes in dims))
        except _Refine as split:
            axes = next(axes for axes in dims if split.axis in axes)
            at = axes.index(split.axis)
            axes[at : at + 1] = Axis(split.axis.extent // split.inner), Axis(split.inner)
