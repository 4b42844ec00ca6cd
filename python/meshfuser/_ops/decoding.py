"""Defines attention over a cache that is only partly filled."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from meshfuser._base.dtypes import Kind, kind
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
        return [
            (cls(0.5), [(2, 3, 2, 4, 8), (2, 3, 7, 8), (2, 3, 7, 8), (2, 4, 7), torch.tensor(5)]),
            (cls(0.5), [(2, 3, 2, 1, 19), (2, 3, 80, 19), (2, 3, 80, 21), (2, 1, 80), torch.tensor(71)]),
        ]

    def reference(self, *operands: Any) -> Any:
        query, key, value, bias, count = operands
        count = max(int(count), 1)
        key, value, bias = key.narrow(2, 0, count), value.narrow(2, 0, count), bias.narrow(2, 0, count).unsqueeze(1)
        if query.shape[3] == 1:  # a group's queries then pass for one head's, and read its keys once
            return F.scaled_dot_product_attention(query.squeeze(3), key, value, bias, scale=self.scale).unsqueeze(3)
        flat = F.scaled_dot_product_attention(query.flatten(1, 2), key, value, bias, scale=self.scale, enable_gqa=True)
        return flat.unflatten(1, query.shape[1:3])
