"""Matrix products. They run in PyTorch's libraries."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from meshfuser._core import DataType, Val
from meshfuser._dtypes import Kind, kind
from meshfuser._ops.assembly import one_dtype
from meshfuser._ops.factors import Factors, einsum, match
from meshfuser._ops.op import Op


@dataclass(frozen=True)
class Product(Op):
    """Operands after the second are added to the product, once, however it is divided."""

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        if kind(operands[0].dtype) is Kind.BOOL:
            raise RuntimeError(f"cannot multiply {operands[0]}. Cast it first")
        return [one_dtype(operands)]


@dataclass(frozen=True)
class Matmul(Product):
    def factors(self, *operands: Val) -> Factors:
        a, b = operands
        left, m = ("... m k", "m") if a.ndim != 1 else ("k", "")
        right, n = ("... k n", "n") if b.ndim != 1 else ("k", "")
        return einsum(f"{left}, {right} -> ... {m} {n} k", operands, {"k": "sum"})

    def precedence(self, count: int) -> Sequence[int]:
        return 1, 0

    def reference(self, *operands: Any) -> Any:
        return torch.matmul(*operands)


@dataclass(frozen=True)
class Linear(Product):
    """A weight's extra leading axes, which are meant to be device axes, come first in the result."""

    def factors(self, *operands: Val) -> Factors:
        x, weight, *bias = operands
        if x.ndim < 1 or weight.ndim < 2 or any(not 1 <= b.ndim < weight.ndim for b in bias):
            raise RuntimeError(
                f"needs an input [..., k], a weight [..., n, k] and a bias [..., n], but got {list(operands)}"
            )
        rows, stack = range(x.ndim - 1), range(2 - weight.ndim, 0)
        labels = [[*rows, "k"], [*stack, "n", "k"], *([*stack, "n"][-b.ndim :] for b in bias)]
        return match(operands, labels, [[*stack, *rows, "n", "k"]], {"k": "sum"})

    def precedence(self, count: int) -> Sequence[int]:
        return (1, 2, 0) if count == 3 else (1, 0)

    def reference(self, *operands: Any) -> Any:
        x, weight, *bias = operands
        if weight.ndim == 2:
            return F.linear(x, weight, *bias)
        stack = weight.shape[:-2]
        flat = F.linear(x, weight.flatten(0, -2), *(b.expand(weight.shape[:-1]).flatten() for b in bias))
        stacked = flat.unflatten(-1, weight.shape[:-1])
        return stacked.movedim(tuple(range(x.ndim - 1, stacked.ndim - 1)), tuple(range(len(stack))))
