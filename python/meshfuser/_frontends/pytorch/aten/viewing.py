"""Holds the rules for views, and for the ops that put pieces together.

A view's value must lead back to its operand's through first operands, which is how `aliasing` replays it.
"""

from collections.abc import Sequence
from functools import reduce

from meshfuser._base.dtypes import Number
from meshfuser._base.strides import dense_strides, memory_order, same_strides
from meshfuser._core import Val
from meshfuser._frontends.pytorch.aliasing import with_slice
from meshfuser._frontends.pytorch.aten.table import Context, rule
from meshfuser._frontends.pytorch.geometry import geometries_in
from meshfuser._frontends.pytorch.inference import clamped
from meshfuser._frontends.pytorch.values import Untraceable
from meshfuser._ops.assembly import Cat, Pad
from meshfuser._ops.indexing import IndexSelect
from meshfuser._ops.views import Squeeze


@rule("alias detach")
def alias(c: Context, x: Val) -> Val:
    return x


@rule("view _unsafe_view _reshape_alias")
def view(c: Context, x: Val, *shape: object) -> Val:
    return c.b.reshape(x, c.shape) if c.dtype is x.dtype else NotImplemented


@rule("unsqueeze")
def unsqueeze(c: Context, x: Val, dim: int) -> Val:
    return c.b.unsqueeze(x, [dim % (x.ndim + 1)])


@rule("squeeze")
def squeeze(c: Context, x: Val, dims: int | Sequence[int] | None = None) -> Val:
    chosen = range(x.ndim) if dims is None or not x.ndim else [dims] if isinstance(dims, int) else dims
    ones = sorted(dim % x.ndim for dim in chosen if x.shape[dim] == 1)
    return c.b.apply(Squeeze(tuple(ones)), x) if ones else x


@rule("expand")
def expand(c: Context, x: Val, shape: Sequence[int], implicit: bool = False) -> Val:
    return c.b.expand(x, c.shape)


@rule("permute")
def permute(c: Context, x: Val, dims: Sequence[int]) -> Val:
    return c.b.permute(x, [dim % x.ndim for dim in dims])


@rule("t transpose")
def transpose(c: Context, x: Val, first: int = 0, second: int = -1) -> Val:
    dims = list(range(x.ndim))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return c.b.permute(x, dims)


def _rows(c: Context, x: Val, dim: int, chosen: range) -> Val:
    if chosen.step == 1 or len(chosen) < 2:
        return c.b.narrow(x, dim, chosen.start if chosen else 0, len(chosen))
    return c.b.apply(IndexSelect(dim), x, c.b.add(c.b.positions([len(chosen)], 0, chosen.step), chosen.start))


@rule("slice")
def slice_(c: Context, x: Val, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Val:
    if step != 1:
        return _rows(c, x, dim % x.ndim, range(x.shape[dim])[start:end:step])
    length = c.shape[dim]
    return c.b.narrow(x, dim % x.ndim, clamped(start, x.shape[dim], 0) if length else 0, length)


@rule("select")
def select(c: Context, x: Val, dim: int, index: int) -> Val:
    return squeeze(c, c.b.narrow(x, dim % x.ndim, index % x.shape[dim], 1), dim)


@rule("unbind")
def unbind(c: Context, x: Val, dim: int = 0) -> list[Val]:
    return [select(c, x, dim, index) for index in range(x.shape[dim])]


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def split(c: Context, x: Val, sizes: int | Sequence[int], dim: int = 0) -> list[Val]:
    lengths = [piece.shape[dim] for piece in geometries_in(c.out)]
    return [c.b.narrow(x, dim % x.ndim, sum(lengths[:i]), length) for i, length in enumerate(lengths)]


@rule("as_strided")
def as_strided(c: Context, x: Val, shape: Sequence[int], strides: Sequence[int], offset: int | None = None) -> Val:
    assert c.memory is not None
    b, base = c.b, c.memory.geometry
    order = memory_order(base.strides)
    if not same_strides(base.shape, base.strides, dense_strides(base.shape, order)):
        raise Untraceable(f"{b.origin} reads a tensor that has gaps in memory. Call .contiguous() first")
    steps = [b.positions(shape, dim, stride) for dim, stride in enumerate(strides)]
    index = reduce(b.add, steps, b.full([], c.out.offset, b.constant(0).dtype))
    return b.apply(IndexSelect(0), b.flatten(b.permute(c.memory.val, order)), index)


@rule("flip")
def flip(c: Context, x: Val, dims: Sequence[int]) -> Val:
    for dim in dims if x.ndim else []:
        if (extent := x.shape[dim]) > 1:
            x = c.b.apply(IndexSelect(dim % x.ndim), x, c.b.add(c.b.positions([extent], 0, -1), extent - 1))
    return x


@rule("repeat")
def repeat(c: Context, x: Val, counts: Sequence[int]) -> Val:
    x = c.b.unsqueeze(x, range(len(counts) - x.ndim))
    spread = [extent for pair in zip(counts, x.shape, strict=True) for extent in pair]
    return c.b.reshape(c.b.expand(c.b.unsqueeze(x, range(0, len(spread), 2)), spread), c.shape)


@rule("cat")
def cat(c: Context, pieces: Sequence[Val], dim: int = 0) -> Val:
    pieces = [c.b.cast(x, c.dtype) for x in pieces if 0 not in x.shape]
    if len(pieces) < 2:
        return pieces[0] if pieces else c.b.full(c.shape, 0, c.dtype)
    return c.b.apply(Cat(dim % c.ndim), *pieces)


@rule("constant_pad_nd")
def pad(c: Context, x: Val, widths: Sequence[int], value: Number = 0) -> Val:
    return c.b.apply(Pad(tuple(widths)), x, c.fitting(value) if any(width > 0 for width in widths) else value)


@rule("slice_scatter")
def slice_scatter(
    c: Context, x: Val, part: Val, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Val:
    starts = [0] * x.ndim
    starts[dim] = clamped(start, x.shape[dim], 0)
    return with_slice(c.b, x, starts, c.b.cast(part, x.dtype)) if step == 1 else NotImplemented


@rule("select_scatter")
def select_scatter(c: Context, x: Val, part: Val, dim: int, index: int) -> Val:
    chosen = c.b.eq(c.b.positions(x.shape, dim % x.ndim), index % x.shape[dim])
    return c.b.where(chosen, unsqueeze(c, c.b.cast(part, x.dtype), dim), x)
