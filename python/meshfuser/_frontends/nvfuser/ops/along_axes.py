"""Defines the ops for reductions, scans, sorting and indexing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from meshfuser._base.dtypes import Kind, kind
from meshfuser._core import DataType
from meshfuser._frontends.nvfuser import arguments
from meshfuser._frontends.nvfuser.ops.elementwise import cast
from meshfuser._frontends.nvfuser.ops.reshaping import broadcast, reshape, squeeze
from meshfuser._frontends.nvfuser.values import (
    TensorView,
    apply,
    apply_many,
    extent,
    setting,
    tensor,
)
from meshfuser._ir.op import Op
from meshfuser._ops import (
    functions,
    indexing,
    ordering,
    reductions,
    statistics,
    writing,
)

__all__ = [
    "argmax",
    "argmin",
    "argsort",
    "batch_norm",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "embedding_fwd",
    "gather",
    "index_put_accumulate",
    "index_select",
    "max",
    "min",
    "prod",
    "scatter",
    "select",
    "sum",
    "take_along_axis",
    "topk",
    "triu",
    "var",
    "var_mean",
    "welford",
]


def _reduced_axes(arg: TensorView, dims: Any, dim: Any = None) -> tuple[int, ...]:
    if dims is None:
        dims = dim
    if dims is None:
        return tuple(range(arg.ndim))
    chosen = arguments.axes([dims] if isinstance(dims, int) else dims, arg.ndim or 1, arg)
    if not arg.ndim:
        return ()
    if not chosen:
        raise RuntimeError(f"no axis of {arg} is named to reduce. Leave `dims` out to reduce all of them")
    return tuple(sorted(chosen))


def _keeping(result: TensorView, dims: Sequence[int], keepdim: bool) -> TensorView:
    return broadcast(result, [dim in dims for dim in range(result.ndim + len(dims))]) if keepdim and dims else result


def _reduction(operator: str) -> Callable[..., TensorView]:
    def reduction(
        arg: TensorView,
        dims: Any = None,
        keepdim: bool = False,
        dtype: DataType = DataType.Null,
        *,
        dim: Any = None,
    ) -> TensorView:
        if isinstance(dims, DataType):
            dims, dtype = None, dims
        chosen = _reduced_axes(tensor(arg), dims, dim)
        own = arg.dtype()
        if operator in ("max", "min") and dtype not in (DataType.Null, own):
            raise RuntimeError(f"{operator} keeps the type of {arg}. Cast it instead of passing a dtype")
        if dtype is DataType.Null:
            dtype = DataType.Int if operator in ("sum", "prod") and kind(own) < Kind.FLOAT else own
        # Reducing an axis of extent 1 that is a broadcast only drops it.
        dropped = [dim for dim in chosen if arg._val.broadcast[dim] and arg._val.shape[dim] == 1]
        rest = tuple(dim - len([d for d in dropped if d < dim]) for dim in chosen if dim not in dropped)
        result = squeeze(arg, dropped) if dropped else arg
        if rest:
            result = apply(reductions.Reduction(operator, rest, arguments.data_type(dtype)), result)
        elif dtype is not own or not dropped:
            result = cast(result, dtype)
        return _keeping(result, chosen, keepdim)

    reduction.__name__ = reduction.__qualname__ = operator
    return reduction


sum, prod, max, min = map(_reduction, ("sum", "prod", "max", "min"))


def var_mean(
    arg: TensorView, dims: Sequence[int], correction: int = 1, keepdim: bool = False
) -> tuple[TensorView, TensorView]:
    chosen = _reduced_axes(tensor(arg), dims)
    op = statistics.VarMean(chosen or (0,), arguments.integer(correction, "correction"))
    variance, mean = apply_many(op, _with_axis(arg))
    return _keeping(variance, chosen, keepdim), _keeping(mean, chosen, keepdim)


def var(arg: TensorView, dims: Sequence[int], correction: int = 1, keepdim: bool = False) -> TensorView:
    return var_mean(arg, dims, correction, keepdim)[0]


def welford(arg: TensorView, dims: Sequence[int]) -> tuple[TensorView, ...]:
    """Gives the mean, the sum of squared deviations from it, and the count."""
    return apply_many(statistics.Welford(_reduced_axes(tensor(arg), dims) or (0,)), _with_axis(arg))


def argmax(arg: TensorView, dim: int) -> TensorView:
    return apply(statistics.ArgExtreme("max", _axis(arg, dim)), _with_axis(arg))


def argmin(arg: TensorView, dim: int) -> TensorView:
    return apply(statistics.ArgExtreme("min", _axis(arg, dim)), _with_axis(arg))


def batch_norm(
    arg: Any,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    momentum: Any,
    eps: Any,
    training: bool,
    channels_last: bool = False,
) -> tuple[TensorView, TensorView, TensorView]:
    """Gives the output, mean and inverse standard deviation. Training updates the running inputs in place."""
    channel = arguments.axis(-1 if channels_last else 1, tensor(arg).ndim, arg)
    dims = [dim for dim in range(arg.ndim) if dim != channel]
    x = arg if arg.dtype() is DataType.Double else cast(arg, DataType.Float)
    mean: Any = running_mean
    variance: Any = running_var
    if training or running_mean is None:
        variance, mean = var_mean(x, dims, correction=0)
    if training and running_mean is not None:
        count: Any = cast(math.prod(arg.size(dim) for dim in dims), DataType.Double)
        for running, latest in [(running_mean, mean), (running_var, variance * (count / (count - 1)))]:
            updated = cast(running + (latest - running) * momentum, running.dtype())
            arg._definition.fusion.add_output(updated._val, running._val)

    def by_channel(values: TensorView) -> Any:
        return _keeping(values, dims, True)

    inverse = apply(functions.rsqrt, variance + eps)
    out = (x - by_channel(mean)) * by_channel(inverse)
    if weight is not None:
        out = out * by_channel(weight)
    if bias is not None:
        out = out + by_channel(bias)
    return out, mean, inverse


def _axis(arg: TensorView, dim: int) -> int:
    return arguments.axis(dim, tensor(arg).ndim or 1, arg)


def _with_axis(arg: TensorView) -> TensorView:
    """Gives a tensor with no axes one axis of extent 1, as torch does for an op along an axis."""
    return arg if tensor(arg).ndim else broadcast(arg, [True])


def _shaped_like(result: TensorView, arg: TensorView) -> TensorView:
    """Undoes `_with_axis`."""
    return result if arg.ndim else reshape(result, [])


def _scan(operator: str) -> Callable[..., TensorView]:
    def scan(arg: TensorView, dim: int, init: Any = None) -> TensorView:
        result = _shaped_like(apply(ordering.Scan(operator, _axis(arg, dim)), _with_axis(arg)), arg)
        return result if init is None else cast(apply(ordering.COMBINE[operator], result, init), arg.dtype())

    scan.__name__ = scan.__qualname__ = f"cum{operator}"
    return scan


cumsum, cumprod, cummax, cummin = map(_scan, ("sum", "prod", "max", "min"))


def topk(arg: TensorView, k: Any, dim: int = -1, largest: bool = True, sorted: bool = False) -> tuple[TensorView, ...]:
    op = ordering.Topk(extent(k, tensor(arg)._definition), _axis(arg, dim), bool(largest), bool(sorted))
    return tuple(_shaped_like(result, arg) for result in apply_many(op, _with_axis(arg)))


def argsort(arg: TensorView, dim: int, descending: bool = False, stable: bool = False) -> TensorView:
    op = ordering.Argsort(_axis(arg, dim), bool(descending), bool(stable))
    return _shaped_like(apply(op, _with_axis(arg)), arg)


def index_select(arg: TensorView, index: TensorView, dim: int) -> TensorView:
    return _shaped_like(apply(indexing.IndexSelect(_axis(arg, dim)), _with_axis(arg), _with_axis(index)), arg)


def _by_index(op: Callable[[int], Op]) -> Callable[..., TensorView]:
    def function(arg: Any = None, index: Any = None, dim: Any = None, *, arg1: Any = None) -> TensorView:
        if arg is None:
            arg = arg1  # the class API's name for it
        return _shaped_like(apply(op(_axis(arg, dim)), _with_axis(arg), _with_axis(index)), index)

    return function


take_along_axis, gather = _by_index(indexing.TakeAlongAxis), _by_index(indexing.Gather)


def select(arg: TensorView, index: Any, dim: int) -> TensorView:
    dim = arguments.axis(dim, tensor(arg).ndim, arg)
    if isinstance(index, TensorView) and not index.ndim:
        from_end = apply(functions.add, index, arg.size(dim))
        from_start = apply(functions.where, apply(functions.lt, index, 0), from_end, index)
        return squeeze(index_select(arg, from_start, dim), [dim])
    return apply(indexing.Select(extent(index, arg._definition), dim), arg)


def scatter(arg: TensorView, index: TensorView, src: Any, dim: int) -> TensorView:
    source = _with_axis(src) if isinstance(src, TensorView) else src
    return _shaped_like(apply(indexing.Scatter(_axis(arg, dim)), _with_axis(arg), _with_axis(index), source), arg)


def index_put_accumulate(acc: TensorView, index: TensorView, value: TensorView, dim: int = 0) -> TensorView:
    """Adds each row of `value` to the row of `acc` that `index` names, as the backward of a lookup does."""
    op = writing.IndexPutAccumulate(arguments.axis(dim, tensor(acc).ndim, acc))
    return apply(op, acc, tensor(index), tensor(value))


def embedding_fwd(
    input: TensorView,
    weight: TensorView,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: Any = None,
    scale_grad_by_freq: Any = None,
    sparse: Any = None,
) -> TensorView:
    """Looks up rows of `weight`. `padding_idx` and the last two arguments affect only gradients."""
    definition = tensor(input)._definition
    op = indexing.EmbeddingFwd(
        setting(max_norm, definition), setting(2.0 if norm_type is None else norm_type, definition)
    )
    return apply(op, input, tensor(weight))


def triu(arg: Any = None, diagonal: Any = 0, *, input: Any = None) -> TensorView:
    arg = tensor(input if arg is None else arg)  # the class API's name for it
    return apply(indexing.Triu(extent(diagonal, arg._definition)), arg)
