"""Defines scaled dot-product attention. Batch and head axes shard with no communication, a sequence jointly."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from meshfuser._base import _torch
from meshfuser._base.dtypes import Kind, kind, widened
from meshfuser._base.strides import Strides, memory_order
from meshfuser._core import Cut, DataType, Expr, Replicate, Val
from meshfuser._ir.factors import Factor, Factors, match
from meshfuser._ir.graph import Graph
from meshfuser._ir.op import Division, Op, Placement, Ref, Sample
from meshfuser._ops import attention_kernels as kernels
from meshfuser._ops.assembly import Cat, one_dtype
from meshfuser._ops.factories import Full
from meshfuser._ops.functions import ge, where
from meshfuser._ops.indexing import Select
from meshfuser._ops.placing import has_replicas
from meshfuser._ops.pointwise import Cast
from meshfuser._ops.random import Drawing, fraction, random_bits

# The last axes of each kind of tensor. Batch and head axes come before them.
_AXES = {"query": "l e", "key": "s e", "value": "s v", "output": "l v", "logsumexp": "l", "scores": "l s"}


def _factors(operands: Sequence[Val], roles: Sequence[str], results: Sequence[str]) -> Factors:
    rank = operands[0].ndim
    if rank < 4:
        raise RuntimeError(f"needs tensors of the form [..., batch, heads, length, size], but got {operands[0]}")

    def labels(role: str) -> list[Hashable]:
        return [*range(rank - 2), *_AXES[role].split()]

    for val, role in zip(operands, roles, strict=True):
        if val.ndim != len(labels(role)):
            raise RuntimeError(f"{val} must have {len(labels(role))} axes, to go with {operands[0]}")
    return match(operands, list(map(labels, roles)), list(map(labels, results)), whole=["l", "s", "e", "v"])


def _float_dtype(operands: Sequence[Val]) -> DataType:
    if kind(one_dtype(operands)) is not Kind.FLOAT:
        raise RuntimeError(f"needs floating-point tensors, but got {operands[0]}")
    return operands[0].dtype


def _order_like(val: Val, strides: Mapping[Val, Strides]) -> list[int] | None:
    return memory_order(strides[val]) if val in strides else None


def four_axes(x: Tensor, trailing: int = 3) -> Tensor:
    x = x.flatten(0, -trailing - 1)
    return x if x.stride(-1) == 1 else x.contiguous()


@dataclass(frozen=True)
class Attending(Op):
    """Holds what attention and its backward share. With dropout, the last operand says which scores are kept."""

    dropout_p: float
    is_causal: bool
    scale: float

    query_port: ClassVar[int]  # the key and the value follow it
    tensor_count: ClassVar[int]  # of the operands before the bias

    def divide(self, expr: Expr, port: int, cut: Cut) -> Division | None:
        """Cuts queries and keys alike along a sequence, which is a joint division. A bias keeps all its keys."""
        factors: Factors = expr.call.factors
        rows, keys, values = (factors.axes(self.query_port + i)[-2] for i in range(3))
        factor, count = factors.axes(port)[cut.dim], len(expr.inputs)
        extras = range(self.tensor_count, count)
        if rows is None or keys is None or values is None or rows.broadcast or keys.broadcast:
            return super().divide(expr, port, cut)
        if factor is not rows and (factor is not keys or port in extras):
            return super().divide(expr, port, cut)
        other = cut if rows.extent == keys.extent else Cut(0, [], None, cut.cause)

        def placement(at: int) -> Placement:
            axes = factors.axes(at)
            own = rows if rows in axes else keys if keys in axes and at not in extras else None
            return Replicate() if own is None else (cut if own is factor else other).on(axes.index(own))

        placements = tuple(map(placement, range(count + len(expr.outputs))))
        return Division(placements[:count], placements[count:], is_joint=True, is_optional=True)

    def joint_factors(self, factors: Factors) -> Factors:
        """Leaves the bias unstretched along the sequence, since a rank needs it for other ranks' keys and queries."""
        count, ndim = self.tensor_count, len(factors.operands[0])
        extras = [[*axes[:-2], *map(replace, axes[-2:])] for axes in factors.operands[count:]]
        stretched = {(port, dim) for port, dim in factors.stretched if port < count or dim < ndim - 2}
        return Factors([*factors.operands[:count], *extras], factors.results, stretched)

    def is_capturable(self, dtype: DataType) -> bool:
        return True

    def _kernel(self, query: Tensor, key: Tensor, value: Tensor, extras: Sequence[Tensor]) -> kernels.Kernel:
        bias = four_axes(extras[0]) if len(extras) > bool(self.dropout_p) else None
        keep = four_axes(extras[-1]) if self.dropout_p else None
        kind = kernels.chosen(query, key, value, self.is_causal, bias, keep is not None)
        return kind(self.is_causal, self.scale, bias, keep, self.dropout_p)


@dataclass(frozen=True)
class Attention(Attending):
    """Takes query, key, value and perhaps a bias, and gives the output and the logsumexp of the scores."""

    query_port, tensor_count = 0, 3

    def factors(self, *operands: Val) -> Factors:
        return _factors(
            operands, ["query", "key", "value", "scores", "scores"][: len(operands)], ["output", "logsumexp"]
        )

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        dtype = _float_dtype(operands[:3])
        return [dtype, widened(dtype)]

    def memory_orders(self, expr: Expr, strides: Mapping[Val, Strides]) -> Sequence[Sequence[int] | None]:
        return [_order_like(expr.inputs[0], strides), None]

    def reference(self, *operands: Tensor) -> tuple[Tensor, Tensor]:
        rows = operands[0].shape[:-1]
        query, key, value = map(four_axes, operands[:3])
        output, logsumexp = self._kernel(query, key, value, operands[3:]).forward(query, key, value)
        return output.reshape(*rows, value.shape[-1]), logsumexp.reshape(rows)


@dataclass(frozen=True)
class AttentionBackward(Attending):
    """Gives the gradients of query, key and value.

    The operands are the output's gradient, then query, key, value, output, logsumexp and perhaps a bias.
    """

    has_replicas: bool = field(default=False, repr=False)
    query_port, tensor_count = 1, 6

    def factors(self, *operands: Val) -> Factors:
        roles = ["output", "query", "key", "value", "output", "logsumexp", "scores", "scores"]
        return _factors(operands, roles[: len(operands)], ["query", "key", "value"])

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        return [_float_dtype(operands[:5])] * 3

    def memory_orders(self, expr: Expr, strides: Mapping[Val, Strides]) -> Sequence[Sequence[int] | None]:
        return [_order_like(val, strides) for val in expr.inputs[1:4]]

    def localized(self, expr: Expr, shapes: Sequence[Sequence[int]], rank: int) -> Op:
        return replace(self, has_replicas=has_replicas(expr.outputs[0].layout))

    def on(self, device: torch.device) -> Callable[..., Any]:
        is_at_risk = self.has_replicas and device.type == "cuda"
        return _torch.deterministic(self.reference, only_warns=False) if is_at_risk else self.reference

    def reference(self, *operands: Tensor) -> list[Tensor]:
        tensors, logsumexp = list(map(four_axes, operands[:5])), four_axes(operands[5], 2).contiguous()
        _, query, key, value, _ = tensors
        gradients = self._kernel(query, key, value, operands[6:]).backward(tensors, logsumexp)
        return [gradient.reshape(x.shape) for gradient, x in zip(gradients, operands[1:4], strict=True)]


@dataclass(frozen=True)
class _Sdpfa(Op):
    """Holds the three scalars of nvFuser's attention ops. They are part of a plan's key, even when they are inputs."""

    dropout_p: float | Ref | None
    is_causal: bool | Ref | None
    scale: float | Ref | None

    def _settings(self, query: Val) -> tuple[float, bool, float]:
        assert not isinstance(self.dropout_p, Ref) and not isinstance(self.scale, Ref)
        if not 0 <= (self.dropout_p or 0) <= 1:
            raise RuntimeError(f"{self.name}: dropout_p must be from 0 to 1, but is {self.dropout_p}")
        scale = max(query.shape[-1], 1) ** -0.5 if self.scale is None else self.scale
        return float(self.dropout_p or 0), bool(self.is_causal), float(scale)

    def _kept(self, graph: Graph, query: Val, key: Val, seed: Val, stream: Val) -> Val:
        bits = random_bits(graph, [*query.shape[:-1], key.shape[-2]], seed, stream)
        return graph.apply(ge, fraction(graph, bits, 0, 24, DataType.Float), self._settings(query)[0])


@dataclass(frozen=True)
class SdpfaFwd(_Sdpfa, Drawing):
    """Computes nvFuser's `sdpfa_fwd` from query, key, value and then the operands named in `extras`.

    The last two results are the random state. In the direct API that is [seed, stream] and an unused number; in the
    class API, the seed and the stream.
    """

    extras: tuple[str, ...] = field(default=(), repr=False)
    is_class_api: bool = field(default=False, repr=False)

    @property
    def needs_seed(self) -> bool:
        return bool(self.dropout_p) and not self.seeded

    def factors(self, *operands: Val) -> Factors:
        count = 3 + len(self.extras)
        factors = Attention(0, False, 1).factors(*operands[:count])
        state = [[] if self.is_class_api else [Factor(2, whole=True)], []]
        return Factors(
            [*factors.operands, *([] for _ in operands[count:])], [*factors.results, *state], factors.stretched
        )

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        for name, val in zip(self.extras, operands[3:], strict=False):
            if val.dtype is not (wanted := DataType.Bool if name == "mask" else operands[0].dtype):
                raise RuntimeError(f"the {name} must be {wanted.name}, but is {val}. Cast it")
        state = DataType.Int if self.is_class_api else DataType.UInt64
        return [_float_dtype(operands[:3]), DataType.Float, state, state]

    def expand(self, graph: Graph, *operands: Val) -> Sequence[Val]:
        query, key, _ = tensors = list(operands[:3])
        extras = dict(zip(self.extras, operands[3:], strict=False))
        if "mask" in extras:
            bias = extras.get("bias") or graph.constant(0, query.dtype)
            tensors.append(graph.apply(where, extras["mask"], bias, graph.constant(-math.inf, query.dtype)))
        elif extras:
            tensors.append(extras["bias"])
        seed, stream = operands[-2:] if self.seeded else [graph.constant(0)] * 2
        if self.dropout_p:
            tensors.append(self._kept(graph, query, key, seed, stream))
        output, logsumexp = graph.apply_many(Attention(*self._settings(query)), *tensors)
        results = (
            output,
            logsumexp if logsumexp.dtype is DataType.Float else graph.apply(Cast(DataType.Float), logsumexp),
        )
        if self.is_class_api:
            return [*results, *(graph.apply(Full((), DataType.Int), number) for number in (seed, stream))]
        both = graph.apply(Cat(0), *(graph.apply(Full((1,), DataType.Int), number) for number in (seed, stream)))
        return [
            *results,
            *(graph.apply(Cast(DataType.UInt64), x) for x in (both, graph.apply(Full((), DataType.Int), 0))),
        ]

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        q, k = (2, 3, 5, 8), (2, 3, 7, 8)
        yield cls(None, True, None, is_class_api=True), [q, q, q]
        yield cls(None, None, 0.5, ("bias",), is_class_api=True), [q, k, (2, 3, 7, 4), (2, 1, 5, 7)]

    def reference(self, *operands: Any) -> tuple[Tensor, ...]:
        query, key, value, *bias = (x.double() for x in operands)
        scale = query.shape[-1] ** -0.5 if self.scale is None else self.scale
        scores = sum(bias, query @ key.mT * scale)
        if self.is_causal:
            scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -math.inf)
        return (scores.softmax(-1) @ value).to(operands[0].dtype), scores.logsumexp(-1).float(), *torch.zeros(2).long()


@dataclass(frozen=True)
class SdpfaBwd(_Sdpfa):
    """Computes nvFuser's `sdpfa_bwd` from AttentionBackward's operands and perhaps the forward's random state."""

    has_bias: bool = field(default=False, repr=False)

    def factors(self, *operands: Val) -> Factors:
        count = 6 + self.has_bias
        factors = AttentionBackward(0, False, 1).factors(*operands[:count])
        state = [[Factor(extent, whole=True) for extent in val.shape] for val in operands[count:]]
        return Factors([*factors.operands, *state], factors.results, factors.stretched)

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        return AttentionBackward(0, False, 1).dtypes(*operands)

    def expand(self, graph: Graph, *operands: Val) -> Sequence[Val]:
        tensors, state = list(operands[: 6 + self.has_bias]), operands[6 + self.has_bias :]
        query, key = operands[1:3]
        if self.dropout_p:
            if len(state) < 2:
                raise RuntimeError("sdpfa_bwd: with dropout it needs the seed and the offset that sdpfa_fwd returned")
            seed, stream = (graph.apply(Cast(DataType.Int), val) for val in state)
            if seed.ndim:
                seed, stream = (graph.apply(Select(index, 0), seed) for index in range(2))
            tensors.append(self._kept(graph, query, key, seed, stream))
        return graph.apply_many(AttentionBackward(*self._settings(query)), *tensors)

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        q = (2, 3, 5, 8)
        yield cls(None, True, None), [q, q, q, q, q, torch.full(q[:-1], 6.0)]

    def reference(self, *operands: Any) -> list[Tensor]:
        grad, query, key, value, output, logsumexp = (x.double() for x in operands)
        scale = query.shape[-1] ** -0.5 if self.scale is None else self.scale
        weights = (query @ key.mT * scale - logsumexp[..., None]).exp()
        if self.is_causal:
            weights = weights.tril()
        of_scores = weights * (grad @ value.mT - (grad * output).sum(-1, keepdim=True)) * scale
        return [x.to(operands[0].dtype) for x in (of_scores @ key, of_scores.mT @ query, weights.mT @ grad)]
