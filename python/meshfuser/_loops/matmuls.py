"""A matrix product as a node of a loop nest. The product's own loops then run the nest."""

from dataclasses import dataclass

from meshfuser._core import DataType, Val
from meshfuser._loops.nest import Axis, Form, Index, Nest, Node


@dataclass(frozen=True)
class Matrix:
    val: Val  # whose memory it is in
    offset: int
    strides: tuple[int, int]


@dataclass(frozen=True)
class MatmulProblem:
    """The detail of a MATMUL node. One of the right operand's strides is 1."""

    left: Matrix
    right: Matrix
    rows: int
    columns: int
    depth: int

    @property
    def dtype(self) -> DataType:
        return self.left.val.dtype

    @property
    def vals(self) -> tuple[Val, Val]:
        return self.left.val, self.right.val


def matmul_of(nest: Nest) -> Node | None:
    return next((node for node in nest.nodes if node.form is Form.MATMUL), None)


def matmul_axes(nest: Nest, matmul: Node) -> tuple[Axis, ...] | None:
    """The axes that count through its rows and then its columns, if the nest is just those loops around it."""
    row, column = (position.index for position in matmul.operands)
    is_alone = not nest.reduced and sum(node.form is Form.MATMUL for node in nest.nodes) == 1
    counts = row == Index.over(row.axes) and column == Index.over(column.axes[:1])
    axes = (*row.axes, *column.axes)
    return axes if is_alone and counts and set(axes) == set(nest.parallel) else None
