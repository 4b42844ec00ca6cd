"""Defines the ops that raise for the values that eager PyTorch refuses."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from meshfuser._base import _torch
from meshfuser._core import DataType, Val
from meshfuser._ir.factors import Factors, einsum
from meshfuser._ir.op import Op, Sample


class OutOfRange(IndexError, RuntimeError):
    """Reports a bad index as both error types, since eager raises IndexError for some ops, RuntimeError for others."""


@dataclass(frozen=True)
class InRange(Op):
    """Gives its indices back, and raises if one is outside `extent`. If it `wraps`, negatives count from the end."""

    extent: int
    wraps: bool
    title: str = field(default="", repr=False, compare=False)
    may_refuse = True

    def factors(self, *operands: Val) -> Factors:
        return einsum("... -> ...", operands)

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        return [DataType.Int]

    def is_capturable(self, dtype: DataType) -> bool:
        return True

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls(7, True), [torch.tensor([[-7, 0, 6], [3, -1, 2]])])]

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        index = operands[0].long()
        lowest = -self.extent if self.wraps else 0
        if index.is_cuda:  # raising would need a wait for the GPU
            _torch.assert_async(((index >= lowest) & (index < self.extent)).all(), f"{self.title}: index out of range")
        else:
            for end in map(int, index.aminmax()):
                if not lowest <= end < self.extent:
                    raise OutOfRange(
                        f"{self.title}: index {end} is out of range for an axis of {self.extent}. "
                        f"Keep every index or class from {lowest} to {self.extent - 1}"
                    )
        return index.remainder(self.extent)


@dataclass(frozen=True)
class Require(Op):
    """Raises unless its second operand is true for every element of its first. The result is that condition."""

    message: str = field(repr=False)  # the first value that fails takes the place of "{value}"
    may_refuse = True

    def factors(self, *operands: Val) -> Factors:
        return einsum("..., ... -> ...", operands)

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        return [DataType.Bool]

    def is_capturable(self, dtype: DataType) -> bool:
        return True

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls("got {value}"), [(5, 4), torch.ones(5, 4, dtype=torch.bool)])]

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        x, holds = operands
        if holds.is_cuda:  # raising would need a wait for the GPU
            _torch.assert_async(holds.all(), self.message.replace("{value}", "another value"))
        elif not holds.all():
            raise RuntimeError(self.message.replace("{value}", str(x[~holds][0].item())))
        return holds
