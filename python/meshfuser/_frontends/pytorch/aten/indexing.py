"""Holds the rules for ops that read or write at indices."""

import math
from collections.abc import Sequence

from meshfuser._base.dtypes import Number
from meshfuser._core import DataType, Val
from meshfuser._frontends.pytorch.aten.elementwise import factor_of, scaled
from meshfuser._frontends.pytorch.aten.ranges import range_of
from meshfuser._frontends.pytorch.aten.table import Context, Operand, rule
from meshfuser._ops.checks import InRange
from meshfuser._ops.factories import positions
from meshfuser._ops.indexing import Gather, IndexSelect
from meshfuser._ops.views import Set
from meshfuser._ops.writing import IndexAdd, IndexCopy, IndexPutAccumulate


def _checked(c: Context, index: Val, extent: int, wraps: bool = False) -> Val:
    """Checks an index, which takes a library call, unless it is known to be in range."""
    bounds = range_of(index)
    if bounds and bounds[0] >= 0 and bounds[1] < extent:
        return index
    return c.b.apply(InRange(extent, wraps, c.b.origin), index)


@rule("embedding")
def embedding(c: Context, table: Val, index: Val, *options: object) -> Val:
    return c.b.apply(IndexSelect(0), table, _checked(c, index, table.shape[0]))


@rule("embedding_dense_backward")
def embedding_backward(c: Context, gradient: Val, index: Val, rows: int, padding: int, by_frequency: bool) -> Val:
    if by_frequency:
        return NotImplemented
    if padding >= 0:
        gradient = c.b.where(c.b.unsqueeze(c.b.eq(index, padding), [index.ndim]), 0, gradient)
    dense = c.b.apply(Set(tuple(range(index.ndim)), copies=False), index)  # as our kernel needs
    return c.b.apply(IndexAdd(0, rows), gradient, dense)


@rule("index_select")
def index_select(c: Context, x: Val, dim: int, index: Val) -> Val:
    if not x.ndim:
        return NotImplemented
    return c.b.apply(IndexSelect(dim % x.ndim), x, _checked(c, c.b.flatten(index), x.shape[dim]))


@rule("gather")
def gather(c: Context, x: Val, dim: int, index: Val, sparse_grad: bool = False) -> Val:
    if not x.ndim or x.ndim != index.ndim or 0 in index.shape:
        return NotImplemented
    return c.b.apply(Gather(dim % x.ndim), x, _checked(c, index, x.shape[dim]))


@rule("scatter")
def scatter(c: Context, x: Val, dim: int, index: Val, source: Operand, reduce: str | None = None) -> Val:
    """Turns a scatter of one element per row, as in a loss's gradient, into a `where`. Others are library calls."""
    one_each = [1 if axis == dim % x.ndim else extent for axis, extent in enumerate(x.shape)]
    if not x.ndim or reduce == "multiply" or index.shape != one_each or getattr(source, "shape", one_each) != one_each:
        return NotImplemented
    dtype = DataType.Int32 if x.shape[dim] < 2**31 else DataType.Int  # wider lanes would halve a kernel's vectors
    index = c.b.cast(_checked(c, index, x.shape[dim]), dtype)
    chosen = c.b.eq(positions(c.b, x.shape, dim % x.ndim, dtype=dtype), index)
    source = source if isinstance(source, Val) else c.b.full([], c.fitting(source), x.dtype)
    return c.b.where(chosen, c.b.add(x, source) if reduce else source, x)


rule("scatter_add")(lambda c, x, dim, index, source: scatter(c, x, dim, index, source, "add"))


def _put(c: Context, x: Val, dim: int, index: Val, rows: Val, accumulates: bool) -> Val:
    rows = c.b.expand(c.b.cast(rows, x.dtype), [*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]])
    return c.b.apply(IndexPutAccumulate(dim) if accumulates else IndexCopy(dim), x, index, rows)


@rule("index_copy")
def index_copy(c: Context, x: Val, dim: int, index: Val, rows: Val, accumulates: bool = False) -> Val:
    if not x.ndim or rows.ndim != x.ndim:
        return NotImplemented
    return _put(c, x, dim % x.ndim, _checked(c, c.b.flatten(index), x.shape[dim]), rows, accumulates)


@rule("index_add")
def index_add(c: Context, x: Val, dim: int, index: Val, rows: Val, alpha: Number = 1) -> Val:
    return index_copy(c, x, dim, index, scaled(c, rows, factor_of(c, alpha)), accumulates=True)


def _as_one_axis(c: Context, x: Val, indices: Sequence[Val | None]) -> tuple[list[int], Val, int, Val]:
    """Reduces advanced indexing to indexing along one axis.

    It gives an order of the axes that has the indexed ones together, `x` in that order with those merged, the merged
    axis, and the index into it. So `x[:, i, j]`, for `x` of [2, 3, 4], becomes `x.reshape(2, 12)[:, i * 4 + j]`.
    """
    b = c.b
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    dims, others = list(given), [dim for dim in range(x.ndim) if dim not in given]
    at = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    order = [*others[:at], *dims, *others[at:]]
    shape = [x.shape[dim] for dim in others]
    flat = _checked(c, given[dims[0]], x.shape[dims[0]], wraps=True)
    for dim in dims[1:]:
        flat = b.add(b.mul(flat, x.shape[dim]), _checked(c, given[dim], x.shape[dim], wraps=True))
    shape.insert(at, math.prod(x.shape[dim] for dim in dims))
    return order, b.reshape(b.permute(x, order), shape), at, flat


@rule("index _unsafe_index")
def index(c: Context, x: Val, indices: Sequence[Val | None]) -> Val:
    _, merged, dim, flat = _as_one_axis(c, x, indices)
    return c.b.apply(IndexSelect(dim), merged, flat)


@rule("index_put _unsafe_index_put")
def index_put(c: Context, x: Val, indices: Sequence[Val | None], values: Val, accumulate: bool = False) -> Val:
    b = c.b
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if any(index.dtype in (DataType.Bool, DataType.Byte) for _, index in given):
        (dim, mask), *more = given
        if more or math.prod(values.shape) != 1:
            return NotImplemented
        mask = b.unsqueeze(b.cast(mask, DataType.Bool), range(mask.ndim, x.ndim - dim))
        value = b.cast(b.reshape(values, []), x.dtype)
        return b.where(mask, b.add(x, value) if accumulate else value, x)
    order, merged, dim, flat = _as_one_axis(c, x, indices)
    values = b.reshape(values, values.shape[max(values.ndim - (merged.ndim - 1 + flat.ndim), 0) :])
    written = _put(c, merged, dim, flat, values, accumulate)
    return b.unpermute(b.reshape(written, [x.shape[axis] for axis in order]), order)
