"""A matrix product as a node of a loop nest. The product's own loops then run the nest."""

from dataclasses import dataclass, replace

from meshfuser._base.symbols import is_symbolic, maximum, minimum
from meshfuser._core import DataType, Val
from meshfuser._loops.nest import Axis, Form, Index, Nest, Node

MEMORY_BOUND_ROWS = 4  # with so few, no instruction makes a matmul faster
GPU_ROWS = 8  # with more, a GPU needs its tensor cores to keep up with its memory
FEW_ROWS = 32  # with more, the library's float32 matmul pays for its packing
ROW_LIMITS = MEMORY_BOUND_ROWS, GPU_ROWS, FEW_ROWS  # a target's choices may change only just above these


@dataclass(frozen=True)
class Matrix:
    val: Val  # whose memory it is in
    offset: int
    strides: tuple[int, int]


@dataclass(frozen=True)
class MatmulProblem:
    """The detail of a MATMUL node. One of the right operand's strides is 1.

    If that is quantized to some `bits`, its other stride is that between two rows of words.
    """

    left: Matrix
    right: Matrix
    rows: int
    columns: int
    depth: int
    bits: int = 0

    @property
    def dtype(self) -> DataType:
        return self.left.val.dtype

    @property
    def is_along_depth(self) -> bool:
        """Tells whether the right operand is contiguous along the depth, as a linear layer's weight is."""
        return self.right.strides[0] == 1

    @property
    def vals(self) -> tuple[Val, Val]:
        return self.left.val, self.right.val


@dataclass(frozen=True)
class RowClass:
    """Stands for a range of row counts over which a target does a matmul in one way."""

    problem: MatmulProblem  # with a row count from the range
    applies: int  # 1 if the real count is in the range, and otherwise 0


def row_classes(problem: MatmulProblem) -> list[RowClass]:
    """Gives one class for a plain number of rows, and all for a symbolic one, so that one plan serves them all."""
    if not is_symbolic(problem.rows):
        return [RowClass(problem, 1)]
    above = [1, *(minimum(maximum(problem.rows - limit, 0), 1) for limit in ROW_LIMITS), 0]
    samples = (*ROW_LIMITS, 2**30)
    return [RowClass(replace(problem, rows=rows), above[i] - above[i + 1]) for i, rows in enumerate(samples)]


def matmul_of(nest: Nest) -> Node | None:
    return next((node for node in nest.nodes if node.form is Form.MATMUL), None)


def matmul_axes(nest: Nest, matmul: Node) -> tuple[Axis, ...] | None:
    """Gives the axes that count through a matmul's rows and then its columns, if the nest has no other loops."""
    row, column = (position.index for position in matmul.operands)
    is_alone = not nest.reduced and sum(node.form is Form.MATMUL for node in nest.nodes) == 1
    counts = row == Index.over(row.axes) and column == Index.over(column.axes[:1])
    axes = (*row.axes, *column.axes)
    return axes if is_alone and counts and set(axes) == set(nest.parallel) else None
