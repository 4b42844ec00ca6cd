"""`fd.ops`: nvFuser's signatures for the ops. Several names here shadow Python's built-ins."""

from collections.abc import Sequence
from typing import Any

from meshfuser._core import DataType
from meshfuser._dtypes import Kind, kind
from meshfuser._frontends.nvfuser import arguments
from meshfuser._frontends.nvfuser.values import (
    Scalar,
    TensorView,
    Vector,
    apply,
    apply_many,
    extents,
    pointwise_function,
    tensor,
)
from meshfuser._ops import assembly, pointwise, reductions, views
from meshfuser._ops import matmul as products

Shape = Sequence[int | Scalar]

globals().update({name: pointwise_function(name) for name in pointwise.FUNCTIONS})


def cast(arg: Any, dtype: DataType) -> Any:
    return apply(pointwise.Cast(arguments.data_type(dtype)), arg)


def set(arg: Any) -> Any:
    """A copy. With a sharding of its own, it is the usual way to ask for a resharding."""
    return apply(views.Set(), arg) if isinstance(arg, TensorView) else arg


def segment_set(arg: TensorView) -> TensorView:
    """A copy that also ends a kernel."""
    return apply(views.Set(ends_kernel=True), tensor(arg))


# Reductions


def _reduced_axes(arg: TensorView, dims: Any, dim: Any = None) -> tuple[int, ...]:
    dims = dim if dims is None else dims
    if dims is None:
        return tuple(range(arg.ndim))
    chosen = arguments.axes([dims] if isinstance(dims, int) else dims, arg.ndim, arg)
    if not chosen and arg.ndim:
        raise RuntimeError(f"no axis of {arg} is named to reduce. Leave `dims` out to reduce all of them")
    return tuple(sorted(chosen))


def _keeping(result: TensorView, dims: Sequence[int], keepdim: bool) -> TensorView:
    return broadcast(result, [dim in dims for dim in range(result.ndim + len(dims))]) if keepdim and dims else result


def _reduction(operator: str) -> Any:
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
        chosen, own = _reduced_axes(tensor(arg), dims, dim), arg.dtype()
        if operator in ("max", "min") and dtype not in (DataType.Null, own):
            raise RuntimeError(f"{operator} keeps the type of {arg}. Cast it instead of passing a dtype")
        if dtype is DataType.Null:
            dtype = DataType.Int if operator in ("sum", "prod") and kind(own) < Kind.FLOAT else own
        if not chosen:
            return cast(arg, dtype)
        result = apply(reductions.Reduction(operator, chosen, arguments.data_type(dtype)), arg)
        return _keeping(result, chosen, keepdim)

    reduction.__name__ = reduction.__qualname__ = operator
    return reduction


sum, prod, max, min = map(_reduction, ("sum", "prod", "max", "min"))


def var_mean(
    arg: TensorView, dims: Sequence[int], correction: int = 1, keepdim: bool = False
) -> tuple[TensorView, TensorView]:
    chosen = _reduced_axes(tensor(arg), dims)
    variance, mean = apply_many(reductions.VarMean(chosen, arguments.integer(correction, "correction")), arg)
    return _keeping(variance, chosen, keepdim), _keeping(mean, chosen, keepdim)


def var(arg: TensorView, dims: Sequence[int], correction: int = 1, keepdim: bool = False) -> TensorView:
    return var_mean(arg, dims, correction, keepdim)[0]


# Shapes


def shape(arg: TensorView) -> Vector:
    return tensor(arg).shape()


def size(arg: TensorView, dim: int) -> Scalar:
    return tensor(arg).size(dim)


def broadcast(arg: TensorView, is_broadcast_dim: Sequence[bool]) -> TensorView:
    flags = [arguments.instance(flag, bool, "each flag") for flag in arguments.sequence(is_broadcast_dim, "flags")]
    return apply(views.Broadcast(tuple(flags)), tensor(arg))


def expand(arg: TensorView, shape: Shape) -> TensorView:
    target = extents(shape, tensor(arg)._definition)
    if len(target) > arg.ndim:
        arg = broadcast(arg, [dim < len(target) - arg.ndim for dim in range(len(target))])
    return apply(views.Expand(target), arg)


def broadcast_in_dim(arg: TensorView, shape: Shape, broadcast_dims: Sequence[int]) -> TensorView:
    shape = arguments.sequence(shape, "shape")
    places = arguments.axes(broadcast_dims, len(shape), f"the shape {shape}")
    if len(places) != tensor(arg).ndim or list(places) != sorted(places):
        raise RuntimeError(f"broadcast_dims must give each axis of {arg} a place, in order, but is {list(places)}")
    if len(shape) > arg.ndim:
        arg = broadcast(arg, [dim not in places for dim in range(len(shape))])
    return expand(arg, shape)


def reshape(arg: TensorView, new_shape: Shape) -> TensorView:
    return apply(views.Reshape(extents(new_shape, tensor(arg)._definition)), arg)


def permute(arg: TensorView, dims: Sequence[int]) -> TensorView:
    return apply(views.Permute(arguments.axes(dims, tensor(arg).ndim, arg)), arg)


def squeeze(arg: TensorView, dims: Sequence[int], squeeze_expanded: bool = False) -> TensorView:
    return apply(views.Squeeze(arguments.axes(dims, tensor(arg).ndim, arg), squeeze_expanded or None), arg)


def stride_order(arg: TensorView, stride_order: Sequence[int]) -> TensorView:
    """A copy with that dense layout: each axis's place in memory, 0 being innermost."""
    if not arguments.sequence(stride_order, "stride_order"):
        return set(arg)
    return apply(views.Set(tuple(arguments.order_of(stride_order, tensor(arg).ndim, arg))), arg)


def slice(
    arg: TensorView,
    start_indices: Shape,
    end_indices: Shape,
    strides: Sequence[int] | None = None,
    manual_normalization: bool = False,
) -> TensorView:
    definition = tensor(arg)._definition
    if strides is not None and extents(strides, definition) != (1,) * arg.ndim:
        raise RuntimeError(f"slicing {arg} needs a stride of 1 for each axis, but got {list(strides)}")
    return apply(views.Slice(extents(start_indices, definition), extents(end_indices, definition)), arg)


def cat(tensors: Sequence[TensorView], dim: int = 0, manual_padding: bool = False) -> TensorView:
    pieces = [tensor(piece) for piece in arguments.sequence(tensors, "tensors")]
    if not pieces:
        raise RuntimeError("cat needs at least one tensor")
    return apply(assembly.Cat(arguments.axis(dim, pieces[0].ndim, pieces[0])), *pieces)


# Products


def matmul(arg1: TensorView, arg2: TensorView) -> TensorView:
    return apply(products.Matmul(), tensor(arg1), tensor(arg2))


def linear(arg1: TensorView, arg2: TensorView, bias: TensorView | None = None) -> TensorView:
    return apply(products.Linear(), *(tensor(x) for x in (arg1, arg2, bias) if x is not None))


__all__ = sorted(
    name
    for name, value in dict(globals()).items()
    if not name.startswith("_") and (name in pointwise.FUNCTIONS or getattr(value, "__module__", None) == __name__)
)
