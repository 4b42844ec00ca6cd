"""Extents as scalars."""

from collections.abc import Sequence
from dataclasses import dataclass

from meshfuser._core import DataType, Val
from meshfuser._ir.factors import Factors, own_factors
from meshfuser._ir.graph import Graph
from meshfuser._ir.op import Op


@dataclass(frozen=True)
class Size(Op):
    """The global extent of an axis."""

    dim: int

    def factors(self, *operands: Val) -> Factors:
        return Factors([own_factors(operands[0])], [[]])

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        return [DataType.Int]

    def gives_scalar(self, *operands: Val) -> bool:
        return True

    def expand(self, graph: Graph, *operands: Val) -> Sequence[Val]:
        return [graph.constant(operands[0].shape[self.dim])]
