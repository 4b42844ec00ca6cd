"""Defines the sum, prod, max and min reductions."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch

from meshfuser._base.dtypes import TORCH_DTYPE, Kind, Number, kind, widened
from meshfuser._core import DataType, Val
from meshfuser._ir.factors import Factors, match
from meshfuser._ir.op import Op, Sample
from meshfuser._ops.pointwise import converted_operand


def identity(operator: str, dtype: DataType) -> Number:
    """Gives the identity of a reduction, which is what an empty shard contributes."""
    if operator in ("sum", "prod"):
        return int(operator == "prod")
    if kind(dtype) is Kind.FLOAT:
        return math.inf if operator == "min" else -math.inf
    if dtype is DataType.Bool:
        return operator == "min"
    limits = torch.iinfo(TORCH_DTYPE[dtype])
    return limits.max if operator == "min" else limits.min


def _product(x: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
    for dim in sorted(dims, reverse=True):
        x = x.prod(dim)
    return x


REDUCE: dict[str, Callable[[torch.Tensor, Sequence[int]], torch.Tensor]] = {
    "sum": torch.sum,  # type: ignore[dict-item]
    "prod": _product,
    "max": torch.amax,  # type: ignore[dict-item]
    "min": torch.amin,  # type: ignore[dict-item]
}


def reducing(x: Val, dims: Sequence[int], operator: str, results: int = 1) -> Factors:
    axes = range(x.ndim)
    return match([x], [axes], [axes] * results, dict.fromkeys(dims, operator))


@dataclass(frozen=True)
class Reduction(Op):
    """Converts its operand to `dtype`, and then reduces it along `dims`."""

    operator: str = field(repr=False)
    dims: tuple[int, ...]
    dtype: DataType

    @property
    def name(self) -> str:
        return self.operator

    @property
    def accumulator(self) -> DataType:
        return DataType.Int if self.dtype is DataType.Bool and self.operator == "sum" else widened(self.dtype)

    def factors(self, *operands: Val) -> Factors:
        (x,) = operands
        if self.operator in ("max", "min"):
            if kind(x.dtype) is Kind.COMPLEX:
                raise RuntimeError(f"complex numbers have no order, but got {x}")
            if any(x.shape[dim] == 0 for dim in self.dims):
                raise RuntimeError(f"{x} has no elements along the axes {list(self.dims)}")
        return reducing(x, self.dims, self.operator)

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        return [self.dtype]

    def reference(self, *operands: torch.Tensor | Number) -> torch.Tensor:
        x = converted_operand(converted_operand(operands[0], self.dtype), self.accumulator)
        if x.numel() == 0:
            shape = [extent for dim, extent in enumerate(x.shape) if dim not in self.dims]
            return x.new_full(shape, identity(self.operator, self.dtype), dtype=TORCH_DTYPE[self.dtype])
        return REDUCE[self.operator](x, self.dims).to(TORCH_DTYPE[self.dtype])

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls(operator, dims, dtype), [(3, 5, 2)]) for operator in REDUCE for dims in [(1,), (0, 2)]]

    def passes_partial(self, operator: str, partial: Sequence[bool]) -> bool:
        return operator == self.operator or (operator, self.operator) == ("avg", "sum")

    @property
    def fusible(self) -> bool:
        return True
