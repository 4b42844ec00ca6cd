"""Matrix products. They run in PyTorch's libraries, unless the target has a better kernel."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F

from meshfuser._base.dtypes import Kind, kind
from meshfuser._core import DataType, Expr, Val
from meshfuser._ir.factors import DYNAMIC, Factors, einsum, match
from meshfuser._ir.op import ADDITIVE, Op, Sample
from meshfuser._ops.assembly import one_dtype


def without_stretching(factors: Factors, operands: Sequence[Val], weight: int | None = None) -> Factors:
    """Raises, as torch does, if a contracted axis or any axis of the `weight` would have to be stretched."""
    for port, dim in sorted(factors.stretched):
        val, factor = operands[port], factors.operands[port][dim]
        extents = val.shape[dim], factor.extent
        if (factor.reduced or port == weight) and DYNAMIC not in extents and extents[0] != extents[1]:
            raise RuntimeError(
                f"axis {dim} of {val} has extent {extents[0]}, but goes with an axis of extent {extents[1]}. "
                "A product does not stretch it: expand it first"
            )
    return factors


@dataclass(frozen=True)
class Contraction(Op):
    """Multiplies its first two operands."""

    # Within a stream loop it is a plain `aten::mm` into a given output, which users' profiles count.
    is_chunk: bool = field(default=False, repr=False, kw_only=True)

    def on(self, device: torch.device) -> Callable[..., Any]:
        def multiply(*operands: torch.Tensor) -> torch.Tensor:
            if operands[0].is_floating_point() or operands[0].is_complex():
                return self.reference(*operands)
            return self.reference(*(x.cpu() for x in operands)).to(device)  # cuBLAS has no integer products

        return self.reference if device.type == "cpu" else multiply

    def is_capturable(self, dtype: DataType) -> bool:
        return kind(dtype) >= Kind.FLOAT

    def passes_partial(self, operator: str, partial: Sequence[bool]) -> bool:
        return operator in ADDITIVE and list(partial) in ([True, False], [False, True])

    def localized(self, expr: Expr, shapes: Sequence[Sequence[int]], rank: int) -> Op:
        return replace(self, is_chunk=expr.outputs[0].layout.window is not None)

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        if kind(operands[0].dtype) is Kind.BOOL:
            raise RuntimeError(f"cannot multiply {operands[0]}. Cast it first")
        return [one_dtype(operands)]


@dataclass(frozen=True)
class Matmul(Contraction):
    def factors(self, *operands: Val) -> Factors:
        a, b = operands
        left, m = ("... m k", "m") if a.ndim != 1 else ("k", "")
        right, n = ("... k n", "n") if b.ndim != 1 else ("k", "")
        return without_stretching(einsum(f"{left}, {right} -> ... {m} {n} k", operands, {"k": "sum"}), operands)

    def precedence(self, count: int) -> Sequence[int]:
        return 1, 0

    def into(self) -> Callable[..., torch.Tensor]:
        return torch.matmul

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        a, b = operands
        return torch.matmul(
            a, b, out=a.new_empty(len(a), b.shape[1]) if self.is_chunk and a.ndim == b.ndim == 2 else None
        )

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        shapes: list[list[tuple[int, ...]]] = [
            [(4, 5), (5, 3)],
            [(2, 1, 4, 5), (3, 5, 2)],
            [(5,), (2, 5, 3)],
            [(4, 5), (5,)],
            [(4, 1), (1, 3)],
            [(6, 19), (19, 53)],
        ]
        return [(cls(), operands) for operands in shapes]


@dataclass(frozen=True)
class Linear(Contraction):
    """Computes `x @ weight.T + bias`, and adds the bias once however the matmul is divided.

    A weight's extra leading axes, which are meant to be device axes, come first in the result.
    """

    def factors(self, *operands: Val) -> Factors:
        x, weight, *bias = operands
        if x.ndim < 1 or weight.ndim < 2 or any(not 1 <= b.ndim < weight.ndim for b in bias):
            raise RuntimeError(
                f"needs an input [..., k], a weight [..., n, k] and a bias [..., n], but got {list(operands)}"
            )
        rows, stack = range(x.ndim - 1), range(2 - weight.ndim, 0)
        labels = [[*rows, "k"], [*stack, "n", "k"], *([*stack, "n"][-b.ndim :] for b in bias)]
        factors = match(operands, labels, [[*stack, *rows, "n", "k"]], {"k": "sum"})
        return without_stretching(factors, operands, weight=1)

    def precedence(self, count: int) -> Sequence[int]:
        return (1, 2, 0) if count == 3 else (1, 0)

    def into(self) -> Callable[..., torch.Tensor] | None:
        def multiply(x: torch.Tensor, weight: torch.Tensor, *bias: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
            if bias and x.ndim == weight.ndim == 2:
                return torch.addmm(bias[0], x, weight.t(), out=out)
            return self.reference(x, weight, *bias)

        return None if self.is_chunk else multiply

    def addend(self, count: int) -> int | None:
        return 2 if count == 3 else None

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        x, weight, *bias = operands
        if self.is_chunk and x.ndim == weight.ndim == 2:
            product = Matmul(is_chunk=True).reference(x, weight.t())
            return product.add_(*bias) if bias else product
        if weight.ndim == 2:
            return F.linear(x, weight, *bias)
        stack = weight.shape[:-2]
        flat = F.linear(x, weight.flatten(0, -2), *(b.expand(weight.shape[:-1]).flatten() for b in bias))
        stacked = flat.unflatten(-1, weight.shape[:-1])
        return stacked.movedim(tuple(range(x.ndim - 1, stacked.ndim - 1)), tuple(range(len(stack))))

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls(), [(2, 4, 5), (3, 5), (3,)]), (cls(), [(5,), (3, 5)]), (cls(), [(6, 19), (53, 19), (53,)])]
