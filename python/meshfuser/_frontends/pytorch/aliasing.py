"""Functionalizes in-place ops: a write becomes a new value of the whole allocation, and views are replayed on that.

A definition has no mutation, yet a write through one view must show in all others. Take

    a = x.t()
    b = x.flatten()
    a[:1].zero_()

`write` undoes the views of the target, last first: it puts the zeros into a copy of `a`, and transposes that back. The
result is the new value of `x`'s memory. When `b` is next used, `read` sees that this memory has changed, and applies
the reshape again to the new value.
"""

import math
from dataclasses import replace

from meshfuser._core import DataType, Expr, Val
from meshfuser._frontends.pytorch.builder import Builder
from meshfuser._frontends.pytorch.values import Traced, Untraceable
from meshfuser._ops.assembly import Pad
from meshfuser._ops.factories import is_zeros
from meshfuser._ops.foreign import Foreign, Labels
from meshfuser._ops.placing import Relabel
from meshfuser._ops.views import Broadcast, Permute, Reshape, Set, Slice, Squeeze
from meshfuser._ops.writing import IndexCopy


def _views(x: Traced) -> list[Expr]:
    """Lists the ops that lead from `x`'s memory to `x`, last first. Each views its first operand."""
    exprs, val = [], x.val
    while val is not x.base:
        assert val.definition is not None
        exprs.append(val.definition)
        val = val.definition.inputs[0]
    return exprs


def read(b: Builder, x: Traced) -> Val:
    if x.base is not x.memory.val:
        val = x.memory.val
        for expr in reversed(_views(x)):
            val = b.apply(expr.call.op, val, *expr.inputs[1:])
        x.val, x.base = val, x.memory.val
    return x.val


def write(b: Builder, x: Traced, val: Val) -> None:
    read(b, x)
    for expr in _views(x):
        val = _source_after(b, expr, val)
    x.memory.val = val


def with_slice(b: Builder, whole: Val, starts: list[int], part: Val) -> Val:
    """Gives `whole` with `part` put in from `starts` on. The ops are chosen so that it keeps its sharding."""
    widths: list[int] = []
    for start, extent, length in zip(starts, whole.shape, part.shape, strict=True):
        widths = [start, extent - start - length, *widths]
    result = b.apply(Pad(tuple(widths)), part, 0) if any(widths) else part
    if is_zeros(whole):  # as in the gradient of a slice
        return result
    for dim, (start, length) in enumerate(zip(starts, part.shape, strict=True)):
        if length != whole.shape[dim]:
            position = b.positions(whole.shape, dim)
            result = b.where(b.logical_or(b.lt(position, start), b.ge(position, start + length)), whole, result)
    return result


def _source_after(b: Builder, view: Expr, written: Val) -> Val:
    """Gives the value of a view's operand after `written` has been stored through the view."""
    op, (source, *others) = view.call.op, view.inputs
    match op:
        case Relabel():
            assert op.layout is not None
            return b.apply(Relabel(layout=op.becomes, shape=tuple(source.shape), becomes=op.layout), written)
        case Set():
            return written
        case Reshape() | Broadcast() | Squeeze():
            return b.reshape(written, source.shape)
        case Permute(dims):
            return b.unpermute(written, dims)
        case Slice():
            return with_slice(b, source, list(op.start_indices), written)  # type: ignore[arg-type]
    if written.dtype is not source.dtype:
        raise Untraceable(f"{b.origin} writes through a view of another dtype. Write to a clone of it instead")
    # Any other view is undone by seeing where it takes each element's index.
    if isinstance(op, Foreign):
        return _after_library_view(b, op, source, others, written)
    index = b.apply(op, b.numbered(source.shape), *others)
    return b.reshape(b.apply(IndexCopy(0), b.flatten(source), index, written), source.shape)


def _after_library_view(b: Builder, op: Foreign, source: Val, others: list[Val], written: Val) -> Val:
    """Undoes a view such as a diagonal by the indices within one sample, so that its batch axes stay sharded."""
    before, after = op.labels[0], op.labels[-1]
    batch = [label for label in before if label is not None]

    def batch_first(labels: Labels) -> list[int]:
        return [*map(labels.index, batch), *(dim for dim, label in enumerate(labels) if label is None)]

    def one_sample(val: Val, labels: Labels) -> tuple[int, ...]:
        return tuple(extent if label is None else 1 for extent, label in zip(val.shape, labels, strict=True))

    op = replace(op, results=((DataType.Int, one_sample(written, after)),))
    index = b.apply(op, b.numbered(one_sample(source, before)), *others)
    whole, rows = b.permute(source, batch_first(before)), b.permute(written, batch_first(after))
    flat = b.reshape(whole, [*whole.shape[: len(batch)], math.prod(whole.shape[len(batch) :])])
    flat = b.apply(IndexCopy(len(batch)), flat, b.reshape(index, rows.shape[len(batch) :]), rows)
    return b.unpermute(b.reshape(flat, whole.shape), batch_first(before))
