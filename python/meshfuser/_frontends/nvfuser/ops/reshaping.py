"""Defines the ops that read and change shapes."""

from collections.abc import Sequence
from typing import Any

from meshfuser._frontends.nvfuser import arguments
from meshfuser._frontends.nvfuser.ops.elementwise import set
from meshfuser._frontends.nvfuser.values import Scalar, TensorView, Vector, apply, extents, setting, tensor
from meshfuser._ops import assembly, views

__all__ = [
    "at",
    "broadcast",
    "broadcast_in_dim",
    "cat",
    "expand",
    "pad",
    "permute",
    "reshape",
    "shape",
    "size",
    "slice",
    "squeeze",
    "stride_order",
    "tensor_sizes",
]


Shape = Sequence[int | Scalar]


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
    """Makes a dense copy in which `stride_order` gives each axis's place in memory, 0 being innermost."""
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
    if strides and extents(strides, definition) != (1,) * arg.ndim:
        raise RuntimeError(f"slicing {arg} needs a stride of 1 for each axis, but got {list(strides)}")
    return apply(views.Slice(extents(start_indices, definition), extents(end_indices, definition)), arg)


def cat(tensors: Sequence[TensorView], dim: int = 0, manual_padding: bool = False) -> TensorView:
    pieces = [tensor(piece) for piece in arguments.sequence(tensors, "tensors")]
    if not pieces:
        raise RuntimeError("cat needs at least one tensor")
    return apply(assembly.Cat(arguments.axis(dim, pieces[0].ndim, pieces[0])), *pieces)


def pad(arg: TensorView, pad_widths: Shape, value: Any = None) -> TensorView:
    definition = tensor(arg)._definition
    setting(value, definition)
    return apply(assembly.Pad(extents(pad_widths, definition)), arg, 0 if value is None else value)


def at(vector: Sequence[Scalar], index: int) -> Scalar:
    return vector[arguments.axis(index, len(vector), "the vector")]


tensor_sizes = shape
