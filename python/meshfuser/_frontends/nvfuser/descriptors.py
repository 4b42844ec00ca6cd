"""Describes a tensor's memory as nvFuser does, with contiguity flags and a stride order."""

from collections.abc import Sequence

from meshfuser._base.strides import memory_order
from meshfuser._frontends.nvfuser import arguments


def compute_contiguity(sizes: Sequence[int], strides: Sequence[int]) -> list[bool | None]:
    """Tells for each axis, in the order given, whether it directly encloses the next. A broadcast axis gets None."""
    sizes, strides = arguments.integers(sizes, "sizes"), arguments.integers(strides, "strides")
    if len(sizes) != len(strides) or min(strides, default=0) < 0:
        raise RuntimeError(f"the sizes {sizes} need as many strides, none negative, but got {strides}")
    flags: list[bool | None] = []
    span = 1
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        if size == 1 or stride == 0:
            flags.append(None)
        else:
            flags.append(stride == span)
            span = stride * size
    return flags[::-1]


def compute_tensor_descriptor(sizes: Sequence[int], strides: Sequence[int]) -> tuple[list[bool | None], list[int]]:
    """Gives the contiguity flags, outermost in memory first, and each axis's place in memory, 0 being innermost."""
    compute_contiguity(sizes, strides)
    order = memory_order(strides)
    contiguity = compute_contiguity([sizes[dim] for dim in order], [strides[dim] for dim in order])
    return contiguity, [len(order) - 1 - order.index(dim) for dim in range(len(order))]
