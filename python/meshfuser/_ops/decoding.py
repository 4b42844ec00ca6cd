"""Defines attention over a cache that is only partly filled."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from meshfuser._base.dtypes import TORCH_DTYPE, Kind, kind
from meshfuser._base.strides import Strides
from meshfuser._core import DataType, Expr, Val
from meshfuser._ir.factors import Factors, einsum
from meshfuser._ir.op import Op, Sample


@dataclass(frozen=True)
class CachedAttention(Op):
    """Computes attention over the filled rows of a cache.

    The operands are the queries, in groups that share a key head; the keys; the values; and a mask or a bias. Keys that
    this hides from every query need not be read.
    """

    scale: float

    def factors(self, *operands: Val) -> Factors:
        return einsum("b h g l e, b h s e, b h s v, b l s -> b h g l v", operands, whole="l s e v")

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        if kind(operands[0].dtype) is not Kind.FLOAT:
            raise RuntimeError(f"needs floating-point tensors, but got {operands[0]}")
        return [operands[0].dtype]

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        def bias(shape: tuple[int, ...], count: int) -> torch.Tensor:
            values = torch.linspace(-2, 2, math.prod(shape)).view(shape).sin()
            return values.masked_fill(torch.arange(shape[2]) >= count, -math.inf).to(TORCH_DTYPE[dtype])

        def window(length: int, capacity: int) -> torch.Tensor:
            return torch.ones(1, length, capacity, dtype=torch.bool).tril(45).triu(33)

        return [
            (cls(0.5), [(2, 3, 2, 4, 8), (2, 3, 7, 8), (2, 3, 7, 8), bias((2, 4, 7), 5)]),
            (cls(0.5), [(2, 3, 2, 1, 19), (2, 3, 80, 19), (2, 3, 80, 21), bias((2, 1, 80), 71)]),
            (cls(0.25), [(1, 2, 3, 21, 19), (1, 2, 70, 19), (1, 2, 70, 5), window(21, 70)]),
            (cls(0.25), [(1, 2, 7, 1, 8), (1, 2, 70, 8), (1, 2, 70, 70), window(1, 70)]),
        ]

    def memory_orders(self, expr: Expr, strides: Mapping[Val, Strides]) -> Sequence[Sequence[int] | None]:
        return [(0, 3, 1, 2, 4)]  # each token's heads side by side, as the next linear layer takes them

    def is_capturable(self, dtype: DataType) -> bool:
        return True

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        query, key, value, bias = operands
        if not bias.is_cuda and bias.numel():  # reading it would wait for the GPU
            seen = (bias if bias.dtype is torch.bool else bias != -math.inf).flatten(0, 1).any(0).nonzero()
            first, last = map(int, seen.aminmax()) if len(seen) else (0, 0)
            key, value, bias = (x[:, :, first : last + 1] for x in (key, value, bias))
        bias, groups = bias.unsqueeze(1), query.shape[2]
        if query.shape[3] == 1:  # a group's queries then pass for one head's, and read its keys once
            return F.scaled_dot_product_attention(query.squeeze(3), key, value, bias, scale=self.scale).unsqueeze(3)
        if query.is_cuda:  # its kernels take either groups or a bias
            key, value = (x.unsqueeze(2).expand(-1, -1, groups, -1, -1).flatten(1, 2) for x in (key, value))
        flat = F.scaled_dot_product_attention(
            query.flatten(1, 2), key, value, bias, scale=self.scale, enable_gqa=not query.is_cuda
        )
        return flat.unflatten(1, query.shape[1:3])
