"""Holds the rules for matmuls and attention."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from meshfuser._base.dtypes import Number
from meshfuser._core import DataType, Val
from meshfuser._frontends.pytorch import own_ops
from meshfuser._frontends.pytorch.aten.elementwise import scaled
from meshfuser._frontends.pytorch.aten.table import RULES, Context, data_type, rule
from meshfuser._frontends.pytorch.geometry import geometries_in
from meshfuser._frontends.pytorch.values import Untraceable
from meshfuser._ops.assembly import Pad
from meshfuser._ops.attention import Attention, AttentionBackward, SdpfaBwd, SdpfaFwd
from meshfuser._ops.attention_kernels import Efficient
from meshfuser._ops.decoding import CachedAttention
from meshfuser._ops.factories import Full
from meshfuser._ops.functions import where
from meshfuser._ops.grouped import GroupedMm
from meshfuser._ops.matmul import Linear, Matmul
from meshfuser._ops.pointwise import Cast
from meshfuser._ops.quantized import Dequantize, QuantizedLinear
from meshfuser._ops.reductions import Reduction
from meshfuser._ops.views import Broadcast, Expand, Permute, Reshape
from meshfuser._ops.writing import IndexCopy

_WIDE_ENOUGH = DataType.Double, DataType.Float, DataType.Half, DataType.BFloat16  # to hold a quantized weight


def _transposed(c: Context, x: Val) -> Val:
    is_transpose = x.definition and x.definition.call.op == Permute((1, 0))
    return x.definition.inputs[0] if x.definition and is_transpose else c.b.permute(x, [1, 0])


def dequantize(c: Context, packed: Val, depth: int, dtype: torch.dtype) -> Val:
    return c.b.apply(Dequantize(depth, data_type(dtype)), packed)


RULES[own_ops.dequantize] = dequantize


def _matrix_behind(y: Val) -> Val:
    """Gives the matrix that a stack only repeats, as `torch.matmul` makes of a weight that has no gradient."""
    source = y
    while source.definition and isinstance(op := source.definition.call.op, Expand | Broadcast | Reshape):
        source = source.definition.inputs[0]
        if source.shape[-2:] != y.shape[-2:] or (isinstance(op, Broadcast) and 1 in y.shape[-2:]):
            break
        if source.ndim == 2:
            return source
    return y


def _quantized_product(c: Context, x: Val, y: Val, *bias: Val) -> Val | None:
    """Multiplies by the packed weight, if `y` is one that has been dequantized, and perhaps transposed or cast."""
    is_transposed = False
    while y.ndim == 2 and (expr := y.definition):
        op = expr.call.op
        if expr.inputs:
            y = expr.inputs[0]
        if isinstance(op, Dequantize) and (is_transposed or not bias):
            return c.b.apply(QuantizedLinear(None if is_transposed else op.depth), x, y, *bias)
        if op == Permute((1, 0)):
            is_transposed = not is_transposed
        elif not (isinstance(op, Cast) and op.dtype in _WIDE_ENOUGH):
            break
    return None


@rule("mm bmm mv dot")
def matmul(c: Context, x: Val, y: Val, out_dtype: torch.dtype | None = None) -> Val:
    if y.ndim == 3:
        y = _matrix_behind(y)
    if out_dtype:
        x, y = c.b.cast(x, c.dtype), c.b.cast(y, c.dtype)
    return _quantized_product(c, x, y) or c.b.apply(Matmul(), x, y)


@rule("addmm baddbmm addmv")
def addmm(
    c: Context, bias: Val, x: Val, y: Val, out_dtype: torch.dtype | None = None, beta: Number = 1, alpha: Number = 1
) -> Val:
    if y.ndim == 2 and bias.shape == y.shape[1:] and (alpha, beta, out_dtype) == (1, 1, None):
        return _quantized_product(c, x, y, bias) or c.b.apply(Linear(), x, _transposed(c, y), bias)
    product = matmul(c, x, y, out_dtype)
    product = product if alpha == 1 else scaled(c, product, alpha)
    return product if beta == 0 else c.b.add(product, scaled(c, bias, beta))  # with no weight, even NaN is ignored


@rule("_grouped_mm")
def grouped_mm(
    c: Context, x: Val, y: Val, offs: Val | None = None, bias: Val | None = None, out_dtype: torch.dtype | None = None
) -> Val:
    if bias is not None or c.dtype is not x.dtype:
        return NotImplemented
    return c.b.apply(Matmul(), x, y) if offs is None else c.b.apply(GroupedMm(), x, y, offs)


def _repeated(c: Context, x: Val, heads: int) -> Val:
    """Repeats the heads of a key or a value until there is one for each query head."""
    batch, have, *rest = x.shape
    if have == heads:
        return x
    return c.b.reshape(c.b.expand(c.b.unsqueeze(x, [2]), [batch, have, heads // have, *rest]), [batch, heads, *rest])


def _operands(c: Context, query: Val, key: Val, value: Val) -> list[Val]:
    return [query, _repeated(c, key, query.shape[1]), _repeated(c, value, query.shape[1])]


def _gradients(c: Context, gradients: Any, key: Val) -> list[Val]:
    """Sums the gradients of the key and the value over the heads that `_repeated` made."""
    batch, have, *rest = key.shape
    heads = gradients[0].shape[1]
    if have == heads:
        return gradients
    grouped = (c.b.reshape(x, [batch, have, heads // have, rest[0], x.shape[-1]]) for x in gradients[1:])
    return [gradients[0], *(c.b.apply(Reduction("sum", (2,), key.dtype), x) for x in grouped)]


def _bias(c: Context, mask: Val | None) -> list[Val]:
    return [] if mask is None else [c.b.unsqueeze(mask, range(4 - mask.ndim))]


def _scale(query: Val, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


def _cache_behind(x: Val) -> Val | None:
    """Gives the key-value cache that `x` is, perhaps with its heads repeated, if rows were just written to that."""
    ops, source = [], x
    while source.definition and isinstance(source.definition.call.op, Reshape | Expand | Broadcast):
        ops.append(source.definition.call.op)
        source = source.definition.inputs[0]
    is_written = source.definition is not None and source.definition.call.op == IndexCopy(2) and source.ndim == 4
    if not is_written or not ops:
        return source if is_written else None
    batch, heads, *rest = source.shape
    spread = Expand((batch, heads, x.shape[1] // heads, *rest)), Broadcast((False, False, True, False, False))
    return source if ops == [Reshape((batch, x.shape[1], *rest)), *spread] else None


def _condition_behind(bias: Val) -> Val:
    """Gives the boolean mask that a bias of zeros and minus infinities was made from, or else the bias."""

    def number(val: Val) -> Any:
        while val.definition and isinstance(val.definition.call.op, Cast | Full):
            val = val.definition.inputs[0]
        return val.value

    expr = bias.definition
    is_choice = expr and expr.call.op == where and list(map(number, expr.inputs[1:])) == [0, -math.inf]
    return expr.inputs[0] if expr and is_choice else bias


def _over_cache(c: Context, query: Val, key: Val, value: Val, mask: Val, scale: float) -> Val:
    """Applies attention to a cache. The op reads only the rows that the mask allows, and each key head once."""
    b = c.b
    batch, heads, length, size = query.shape
    _, shared, capacity, _ = key.shape
    bias = b.reshape(b.expand(_condition_behind(mask), [batch, 1, length, capacity]), [batch, length, capacity])
    grouped = b.reshape(query, [batch, shared, heads // shared, length, size])
    return b.reshape(b.apply(CachedAttention(scale), grouped, key, value, bias), c.shape)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    c: Context,
    query: Val,
    key: Val,
    value: Val,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Val | None = None,
    scale: float | None = None,
) -> Sequence[Val]:
    cached = [_cache_behind(x) for x in (key, value)]
    is_for_all_heads = attn_mask is not None and (attn_mask.ndim < 3 or attn_mask.shape[-3] == 1)
    if cached[0] and cached[1] and attn_mask and is_for_all_heads and not (is_causal or torch.is_grad_enabled()):
        output = _over_cache(c, query, cached[0], cached[1], attn_mask, _scale(query, scale))
        return [output, c.b.full(c.shape[:-1], 0, output.dtype)]  # only a backward reads the second
    op = Attention(0, is_causal, _scale(query, scale))
    return c.b.apply_many(op, *_operands(c, query, key, value), *_bias(c, attn_mask))


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(c: Context, *args: Any, attn_mask: Val | None = None, scale: float | None = None) -> list[Val]:
    gradient, query, key, value, output, logsumexp, _, is_causal = args
    op, operands = AttentionBackward(0, is_causal, _scale(query, scale)), _operands(c, query, key, value)
    return _gradients(c, c.b.apply_many(op, gradient, *operands, output, logsumexp, *_bias(c, attn_mask)), key)


@rule("_scaled_dot_product_flash_attention")
def gpu_attention(
    c: Context,
    query: Val,
    key: Val,
    value: Val,
    dropout_p: float = 0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> list[Val]:
    output, logsumexp, *state = c.draw(SdpfaFwd(dropout_p, is_causal, scale), *_operands(c, query, key, value))
    debug = geometries_in(c.out)[-1]
    return [output, logsumexp, *state, c.b.full(debug.shape, 0, data_type(debug.dtype))]


@rule("_scaled_dot_product_flash_attention_backward")
def gpu_attention_backward(c: Context, *args: Any, scale: float | None = None) -> list[Val]:
    gradient, query, key, value, output, logsumexp, *_, dropout_p, is_causal, seed, offset = args
    operands = [gradient, *_operands(c, query, key, value), output, logsumexp]
    if dropout_p:
        operands += [seed, offset]
    return _gradients(c, c.b.apply_many(SdpfaBwd(dropout_p, is_causal, scale), *operands), key)


@rule("_scaled_dot_product_efficient_attention")
def efficient_attention(
    c: Context,
    query: Val,
    key: Val,
    value: Val,
    attn_bias: Val | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
) -> list[Val]:
    bias = _bias(c, attn_bias)
    op = SdpfaFwd(dropout_p, is_causal, scale, ("bias",) * len(bias), is_class_api=True)
    output, logsumexp, *state = c.draw(op, *_operands(c, query, key, value), *bias)
    length = query.shape[2]
    spare = -length % Efficient.ROWS if compute_log_sumexp else -length
    return [output, c.b.apply(Pad((0, spare)), logsumexp, math.inf), *state]


@rule("_scaled_dot_product_efficient_attention_backward")
def efficient_attention_backward(c: Context, *args: Any, scale: float | None = None) -> list[Val]:
    gradient, query, key, value, attn_bias, output, logsumexp, seed, offset, dropout_p, wanted, *is_causal = args
    if attn_bias is not None and wanted[3]:
        if dropout_p:
            raise Untraceable(
                f"{c.b.origin} has both dropout and a bias that requires grad. Use F.scaled_dot_product_attention"
            )
        return NotImplemented
    op = SdpfaBwd(dropout_p, any(is_causal), scale, attn_bias is not None)
    bias = _bias(c, attn_bias)
    operands = [gradient, *_operands(c, query, key, value), output, c.b.narrow(logsumexp, 2, 0, query.shape[2]), *bias]
    if dropout_p:
        operands += [seed, offset]
    return _gradients(c, c.b.apply_many(op, *operands), key)
