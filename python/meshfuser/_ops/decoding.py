"""Defines attention over a cache that is only partly filled."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from meshfuser._base.dtypes import TORCH_DTYPE, Kind, kind
from meshfuser._core import DataType, Val
from meshfuser._ir.factors import Factors, einsum
from meshfuser._ir.op import Op, Sample


@dataclass(frozen=True)
class CachedAttention(Op):
    """Computes attention over the filled rows of a cache.

    The operands are the queries, in groups that share a key head; the keys; the values; a bias; and the number of
    leading keys to read, after which the bias masks every key.
    """

    scale: float

    def factors(self, *operands: Val) -> Factors:
        return einsum("b h g l e, b h s e, b h s v, b l s, -> b h g l v", operands, whole="l s e v")

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        if kind(operands[0].dtype) is not Kind.FLOAT:
            raise RuntimeError(f"needs floating-point tensors, but got {operands[0]}")
        return [operands[0].dtype]

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        def bias(shape: tuple[int, ...], count: int) -> torch.Tensor:
            values = torch.linspace(-2, 2, math.prod(shape)).view(shape).sin()
            return values.masked_fill(torch.arange(shape[2]) >= count, -math.inf).to(TORCH_DTYPE[dtype])

        return [
            (cls(0.5), [(2, 3, 2, 4, 8), (2, 3, 7, 8), (2, 3, 7, 8), bias((2, 4, 7), 5), torch.tensor(5)]),
            (cls(0.5), [(2, 3, 2, 1, 19), (2, 3, 80, 19), (2, 3, 80, 21), bias((2, 1, 80), 71), torch.tensor(71)]),
        ]

    def is_capturable(self, dtype: DataType) -> bool:
        return True

    def reference(self, *operands: Any) -> Any:
        query, key, value, bias, count = operands
        if not count.is_cuda:  # reading it would wait for the GPU
            count = max(int(count), 1)
            key, value, bias = (x.narrow(2, 0, count) for x in (key, value, bias))
        bias, groups = bias.unsqueeze(1), query.shape[2]
        if query.shape[3] == 1:  # a group's queries then pass for one head's, and read its keys once
            return F.scaled_dot_product_attention(query.squeeze(3), key, value, bias, scale=self.scale).unsqueeze(3)
        if query.is_cuda:  # its kernels take either groups or a bias
            key, value = (x.unsqueeze(2).expand(-1, -1, groups, -1, -1).flatten(1, 2) for x in (key, value))
        flat = F.scaled_dot_product_attention(
            query.flatten(1, 2), key, value, bias, scale=self.scale, enable_gqa=not query.is_cuda
        )
        return flat.unflatten(1, query.shape[1:3])
