"""Memory orders and strides."""

from collections.abc import Sequence

Strides = tuple[int, ...]


def dense_strides(
    shape: Sequence[int], order: Sequence[int] | None = None, broadcast: Sequence[bool] | None = None
) -> Strides:
    """Gives strides with no gaps. `order` lists the axes outermost first; an expanded axis takes no memory."""
    strides = [0] * len(shape)
    step = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        if not (broadcast and broadcast[dim] and shape[dim] > 1):
            strides[dim] = step
            step *= max(shape[dim], 1)
    return tuple(strides)


def same_strides(shape: Sequence[int], a: Sequence[int], b: Sequence[int]) -> bool:
    return all(extent <= 1 or x == y for extent, x, y in zip(shape, a, b, strict=True))


def memory_order(strides: Sequence[int]) -> list[int]:
    """Lists the axes, outermost first. An axis of stride 0 stays at its own index."""
    order = sorted((dim for dim, stride in enumerate(strides) if stride), key=lambda dim: -strides[dim])
    for dim, stride in enumerate(strides):
        if not stride:
            order.insert(dim, dim)
    return order


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Counts the elements from a tensor's first to its last."""
    return sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=False))


def without_repeats(strides: Sequence[int]) -> tuple[slice, ...]:
    """Gives the index that keeps one element along each expanded axis."""
    return tuple(slice(None if stride else 1) for stride in strides)
