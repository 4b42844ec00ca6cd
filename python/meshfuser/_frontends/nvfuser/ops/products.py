"""Defines the ops for matmuls and attention."""

from typing import Any

from meshfuser._base.dtypes import Number
from meshfuser._core import DataType
from meshfuser._frontends.nvfuser import arguments
from meshfuser._frontends.nvfuser.values import Scalar, TensorView, apply, apply_many, setting, tensor
from meshfuser._ops import attention, quantized
from meshfuser._ops import matmul as products
from meshfuser._ops.grouped import GroupedMm
from meshfuser._ops.scaled_mm import ScaledMm

__all__ = ["dequantize", "grouped_mm", "linear", "matmul", "quantized_linear", "scaled_mm", "sdpfa_bwd", "sdpfa_fwd"]


def matmul(arg1: TensorView, arg2: TensorView) -> TensorView:
    return apply(products.Matmul(), tensor(arg1), tensor(arg2))


def linear(arg1: TensorView, arg2: TensorView, bias: TensorView | None = None) -> TensorView:
    return apply(products.Linear(), *(tensor(x) for x in (arg1, arg2, bias) if x is not None))


def quantized_linear(
    arg: TensorView, packed: TensorView, bias: TensorView | None = None, *, depth: int | None = None
) -> TensorView:
    """Computes `linear` with a weight from `meshfuser.quantize` or, given that weight's `depth`, `arg @ weight`."""
    return apply(quantized.QuantizedLinear(depth), *(tensor(x) for x in (arg, packed, bias) if x is not None))


def dequantize(packed: TensorView, depth: int, dtype: DataType = DataType.Float) -> TensorView:
    return apply(quantized.Dequantize(depth, dtype), tensor(packed))


def grouped_mm(mat1: TensorView, mat2: TensorView, offsets: TensorView) -> TensorView:
    return apply(GroupedMm(), tensor(mat1), tensor(mat2), tensor(offsets))


def scaled_mm(
    mat1: TensorView,
    mat2: TensorView,
    scale1: TensorView,
    scale2: TensorView,
    alpha: TensorView | Scalar | float | None = None,
    bias: TensorView | None = None,
    beta: TensorView | Scalar | float | None = None,
    dtype: DataType = DataType.BFloat16,
    output_block_scale_size: int = 0,
    output_block_scale_dtype: DataType = DataType.BFloat16,
    output_gamma: bool = False,
) -> tuple[TensorView, None, None]:
    """Computes `alpha * (mat1 @ mat2) * scale1 * scale2 + beta * bias` for fp8 matrices.

    The other two results are the scales of a block-scaled output, which is not supported.
    """
    arguments.instance(output_block_scale_dtype, DataType, "output_block_scale_dtype")
    if arguments.integer(output_block_scale_size, "output_block_scale_size") or output_gamma:
        raise RuntimeError(
            f"scaled_mm does not support a block-scaled output, but got output_block_scale_size="
            f"{output_block_scale_size} and output_gamma={output_gamma}. Leave both out"
        )
    required = {"mat1": mat1, "mat2": mat2, "scale1": scale1, "scale2": scale2}
    extras = {name: x for name, x in {"alpha": alpha, "bias": bias, "beta": beta}.items() if x is not None}
    op = ScaledMm(arguments.data_type(dtype), tuple(extras))
    return apply(op, *(tensor(x, name) for name, x in required.items()), *extras.values()), None, None


def sdpfa_fwd(
    query: TensorView, key: TensorView, value: TensorView, *args: Any, **kwargs: Any
) -> tuple[TensorView, ...]:
    """Computes attention.

    After `value` come bias, mask, dropout_p, is_causal and scale; in the class API, only the last three.
    """
    definition = tensor(query)._definition
    names = ["bias", "mask", "dropout_p", "is_causal", "scale"]
    is_class_api = definition.is_class_api or any(isinstance(x, Scalar | Number) for x in args[:2])
    positional = names[2:] if is_class_api and not any(isinstance(x, TensorView) for x in args) else names
    if len(args) > len(positional) or kwargs.keys() - names or kwargs.keys() & positional[: len(args)]:
        raise TypeError(f"after value, sdpfa_fwd takes {positional}, but got {len(args)} operands and {list(kwargs)}")
    given = dict(zip(positional, args, strict=False)) | kwargs
    extras = {name: tensor(given[name], name) for name in names[:2] if given.get(name) is not None}
    dropout_p, is_causal, scale = (setting(given.get(name), definition) for name in names[2:])
    op = attention.SdpfaFwd(dropout_p, is_causal, scale, tuple(extras), is_class_api)
    return apply_many(op, query, tensor(key), tensor(value), *extras.values())


def sdpfa_bwd(
    grad_output: TensorView,
    query: TensorView,
    key: TensorView,
    value: TensorView,
    output: TensorView,
    logsumexp: TensorView | None = None,
    dropout_p: Any = None,
    is_causal: Any = None,
    philox_seed: TensorView | None = None,
    philox_offset: TensorView | None = None,
    scale: Any = None,
    *,
    log_sumexp: TensorView | None = None,
) -> tuple[TensorView, ...]:
    definition = tensor(query)._definition
    op = attention.SdpfaBwd(*(setting(x, definition) for x in (dropout_p, is_causal, scale)))
    state = [x for x in (philox_seed, philox_offset) if x is not None]
    tensors = [grad_output, query, key, value, output, log_sumexp if logsumexp is None else logsumexp, *state]
    return apply_many(op, *map(tensor, tensors))
