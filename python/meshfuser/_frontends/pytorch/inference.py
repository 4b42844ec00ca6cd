"""Works out the geometries of an op's results, mostly by running it on the meta device."""

import logging
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from meshfuser._base import _torch
from meshfuser._base.symbols import current, is_symbolic, maximum, minimum, pinned
from meshfuser._frontends.pytorch.geometry import Geometry, replaced
from meshfuser._frontends.pytorch.symints import ours, theirs

_logger = logging.getLogger("meshfuser")


def _view(x: Geometry, wanted: Sequence[int]) -> Geometry:
    """Gives the geometry of `x.view(wanted)`, or raises if no strides can describe it.

    Neighbouring axes that step evenly through memory form a stretch, and the new axes may regroup only within one. The
    shape [2, 3, 4] with strides [24, 4, 1] has stretches of 2 and 12 elements: it can become [2, 12], but not [6, 4].
    """
    known = math.prod(extent for extent in wanted if extent != -1)
    shape = tuple(x.count // known if extent == -1 else extent for extent in wanted)
    if math.prod(shape) != x.count or not x.count:
        raise RuntimeError("only torch knows what comes of this shape")
    old = [(extent, stride) for extent, stride in zip(x.shape, x.strides, strict=True) if extent != 1]
    strides, left, step = [], 1, 1  # `left` counts the elements of the stretch that no new axis covers yet
    for extent in reversed(shape):
        if left == 1 and old:
            left, step = old.pop()
            while old and old[-1][1] == left * step:
                left *= old.pop()[0]
        if left % extent:
            raise RuntimeError("the view spans two stretches")
        strides.append(step)
        left, step = left // extent, step * extent
    return Geometry(x.dtype, shape, tuple(reversed(strides)), x.offset)


def clamped(index: int | None, extent: int, default: int) -> int:
    """Gives the place that one end of a slice means."""
    if index is None:
        return default
    return maximum(index + extent, 0) if index < 0 else minimum(index, extent)


def _slice(x: Geometry, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Geometry:
    shape, strides = list(x.shape), list(x.strides)
    first, last = clamped(start, shape[dim], 0), clamped(end, shape[dim], shape[dim])
    shape[dim], strides[dim] = -(-maximum(last - first, 0) // step), strides[dim] * step
    return Geometry(x.dtype, tuple(shape), tuple(strides), x.offset + first * x.strides[dim])


def _split_with_sizes(x: Geometry, lengths: Sequence[int], dim: int = 0) -> list[Geometry]:
    if sum(lengths) != x.shape[dim] or any(length < 0 for length in lengths):
        raise RuntimeError("the pieces do not add up")
    return [_slice(x, dim, sum(lengths[:i]), sum(lengths[: i + 1])) for i in range(len(lengths))]


def _split(x: Geometry, length: int, dim: int = 0) -> list[Geometry]:
    count = max(1, -(-x.shape[dim] // length))
    return [_slice(x, dim, i * length, (i + 1) * length) for i in range(count)]


def _permute(x: Geometry, dims: Sequence[int]) -> Geometry:
    return replace(x, shape=tuple(x.shape[dim] for dim in dims), strides=tuple(x.strides[dim] for dim in dims))


def _transpose(x: Geometry, first: int = 0, second: int = -1) -> Geometry:
    dims = list(range(len(x.shape)))
    dims[first], dims[second] = dims[second], dims[first]
    return _permute(x, dims)


def _squeeze(x: Geometry, dims: int | Sequence[int] | None = None) -> Geometry:
    every = range(len(x.shape))
    chosen = every if dims is None else [every[dim] for dim in ([dims] if isinstance(dims, int) else dims)]
    return _permute(x, [dim for dim in every if dim not in chosen or x.shape[dim] != 1])


def _unsqueeze(x: Geometry, dim: int) -> Geometry:
    dim %= len(x.shape) + 1
    stride = x.shape[dim] * x.strides[dim] if dim < len(x.shape) else 1
    return replace(x, shape=(*x.shape[:dim], 1, *x.shape[dim:]), strides=(*x.strides[:dim], stride, *x.strides[dim:]))


def _expand(x: Geometry, shape: Sequence[int], implicit: bool = False) -> Geometry:
    while len(x.shape) < len(shape):
        x = _unsqueeze(x, 0)
    is_kept = [extent in (-1, old) for extent, old in zip(shape, x.shape, strict=True)]
    if any(not kept and (old != 1 or extent < 0) for kept, old, extent in zip(is_kept, x.shape, shape, strict=True)):
        raise RuntimeError("only an axis of 1 expands")
    extents = tuple(old if kept else extent for kept, old, extent in zip(is_kept, x.shape, shape, strict=True))
    return replace(
        x, shape=extents, strides=tuple(n if kept else 0 for kept, n in zip(is_kept, x.strides, strict=True))
    )


def _select(x: Geometry, dim: int, index: int) -> Geometry:
    if not -x.shape[dim] <= index < x.shape[dim]:
        raise RuntimeError("the index is out of range")
    others = [other for other in range(len(x.shape)) if other != dim % len(x.shape)]
    return replace(_permute(x, others), offset=x.offset + index % x.shape[dim] * x.strides[dim])


def _unbind(x: Geometry, dim: int = 0) -> list[Geometry]:
    return [_select(x, dim, index) for index in range(x.shape[dim])]


def _unfold(x: Geometry, dim: int, size: int, step: int) -> Geometry:
    shape, strides = list(x.shape), list(x.strides)
    if size > shape[dim]:
        raise RuntimeError("the window is longer than the axis")
    shape[dim], strides[dim] = (shape[dim] - size) // step + 1, strides[dim] * step
    return replace(x, shape=(*shape, size), strides=(*strides, x.strides[dim]))


# Most of torch's own meta kernels for views take only plain sizes. Ours raise for the sizes that torch would refuse,
# so that the conditions keep those away. They are tried only on arguments that torch has accepted.
_VIEWS: dict[str, Callable[..., Any]] = {
    "alias": lambda x: x,
    "detach": lambda x: x,
    "view": _view,
    "_unsafe_view": _view,
    "_reshape_alias": lambda x, shape, strides: replace(x, shape=tuple(shape), strides=tuple(strides)),
    "slice": _slice,
    "split": _split,
    "unsafe_split": _split,
    "split_with_sizes": _split_with_sizes,
    "permute": _permute,
    "transpose": _transpose,
    "t": _transpose,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "expand": _expand,
    "select": _select,
    "unbind": _unbind,
    "unfold": _unfold,
}


def _scaled_mm(a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Replaces torch's meta kernel, which demands the sizes and strides of cuBLAS even of tensors on the CPU."""
    dtype = args[4] if len(args) > 4 else kwargs.get("out_dtype")
    return torch.mm(a.float(), b.float()).to(dtype or a.dtype)


def _grouped_mm(
    a: Tensor, b: Tensor, offs: Any = None, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """Replaces torch's meta kernel, which takes only bfloat16."""
    stack = offs.shape if a.ndim == b.ndim == 2 else a.shape[:1] if a.ndim == b.ndim else ()
    return a.new_empty(*stack, a.shape[-2], b.shape[-1], dtype=out_dtype)


def _cpu_attention(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """Corrects torch 2.11's meta kernel, whose logsumexp is float32 even for doubles."""
    output, logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*args, **kwargs)
    return output, logsumexp.double() if output.dtype is torch.float64 else logsumexp


_META_KERNELS: dict[_torch.OpOverload, Callable[..., Any]] = {
    torch.ops.aten._scaled_mm.default: _scaled_mm,
    torch.ops.aten._grouped_mm.default: _grouped_mm,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default: _cpu_attention,
}


def _holds_symbols(x: object) -> bool:
    found: list[bool] = []
    replaced(x, lambda geometry: found.append(geometry.is_symbolic), lambda other: found.append(is_symbolic(other)))
    return any(found)


def _key(x: Any) -> Any:
    if type(x) is dict:
        return tuple(x), _key(list(x.values()))
    if type(x) is list:
        return tuple(map(_key, x))
    return x if type(x) is Geometry else (type(x), x)


class Inference:
    """Runs ops on the meta device. It remembers the results, since a model repeats the same few."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}

    def _run(self, op: _torch.OpOverload, arguments: list[Any]) -> Any:
        key = op, _key(arguments), torch.get_default_dtype()
        if key not in self._known:
            args, kwargs = replaced(arguments, Geometry.meta, theirs)
            results = _META_KERNELS.get(op, op)(*args, **kwargs)
            self._known[key] = replaced(results, id, lambda x: Geometry.of(x) if isinstance(x, Tensor) else ours(x))
        return self._known[key]

    def at_current_sizes(self, op: _torch.OpOverload, arguments: list[Any]) -> Any:
        """Gives the results' geometries for the values that the symbols have now. It records no condition."""
        return self._run(op, replaced(arguments, lambda x: x.mapped(current), current))

    def exact(self, op: _torch.OpOverload, arguments: list[Any]) -> Any:
        """Gives the results' geometries in terms of the symbols. If torch cannot, those keep their values."""
        outline = self.at_current_sizes(op, arguments)  # it raises as eager does
        if not _holds_symbols(arguments):
            return outline
        try:
            if view := _VIEWS.get(op.overloadpacket.__name__):
                return view(*arguments[0], **arguments[1])
            return self._run(op, arguments)
        except (RuntimeError, AttributeError, TypeError, ZeroDivisionError):
            _logger.debug("%s takes no symbolic sizes", op, exc_info=True)
            return self._run(op, replaced(arguments, lambda x: x.mapped(pinned), pinned))
