"""Makes a loop nest of a matrix product, where the target does better than the library."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

from meshfuser._base.strides import Strides, dense_strides
from meshfuser._core import DataType, Expr, Val
from meshfuser._loops.builder import NestBuilder, Point, Stored, build_nest
from meshfuser._loops.matmuls import MatmulProblem, Matrix, row_classes
from meshfuser._loops.nest import Index, Nest, Node, Store, address, coalesced
from meshfuser._lowering.steps import Fused, Library, Step
from meshfuser._ops.matmul import Linear, Matmul
from meshfuser._ops.packing import bits_of
from meshfuser._ops.quantized import QuantizedLinear

Chooser = Callable[[MatmulProblem], bool]


def _matrix(val: Val, memory: Stored) -> Matrix | None:
    """Gives a tensor as a matrix whose rows are all its axes but the last, if one stride steps through those."""
    (*extents, _), (*strides, last) = val.shape, memory.strides[val]
    leading = [(extent, stride) for extent, stride in zip(extents, strides, strict=True) if extent > 1]
    if any(outer != extent * inner for (_, outer), (extent, inner) in itertools.pairwise(leading)):
        return None
    base, offset = memory.views.get(val, (val, 0))
    return Matrix(base, offset, (leading[-1][1] if leading else 0, last))


def _packed(val: Val, memory: Stored) -> Matrix | None:
    """Gives a quantized weight's words as a matrix [n, k], if its rows are contiguous and evenly spaced."""
    words = _matrix(val, memory)
    return replace(words, strides=(1, words.strides[0])) if words and words.strides[1] == 1 else None


def _problem(expr: Expr, memory: Stored) -> MatmulProblem | None:
    op, (x, weight, *_), (val,) = expr.call.op, expr.inputs, expr.outputs
    if isinstance(op, QuantizedLinear):
        right, bits, is_turned = _packed(weight, memory), bits_of(weight.shape), op.depth is None
    elif isinstance(op, Linear | Matmul) and not op.is_chunk and weight.ndim == 2:
        right, bits, is_turned = _matrix(weight, memory), 0, isinstance(op, Linear)
    else:
        return None
    is_expanded = any(flag and extent > 1 for flag, extent in zip(val.broadcast, val.shape, strict=True))
    is_thin = any(val.broadcast[-1:]) or x.shape[-1] < 2 or val.shape[-1] < 2
    left = _matrix(x, memory)
    if left is None or right is None or 1 not in right.strides or is_expanded or is_thin:
        return None
    if is_turned:
        right = replace(right, strides=(right.strides[1], right.strides[0]))
    return MatmulProblem(left, right, math.prod(x.shape[:-1]), val.shape[-1], x.shape[-1], bits)


def matmul_step(expr: Expr, memory: Stored, strides: Strides, is_ours: Chooser) -> Step:
    """Gives a kernel, a library call, or both if the choice depends on a symbolic number of rows."""
    bias, (val,) = expr.inputs[2:], expr.outputs
    if (problem := _problem(expr, memory)) is None:
        return Library(expr)
    choices = [is_ours(rows.problem) for rows in row_classes(problem)]
    if not any(choices):
        return Library(expr)

    def element(builder: NestBuilder, point: Point) -> Node:
        node = builder.matmul(problem, address(point[:-1], dense_strides(val.shape[:-1])), point[-1])
        for addend in bias:
            node = builder.apply("{0} + {1}", DataType.Float, node, builder.read(addend, point[-1:], DataType.Float))
        return builder.cast(node, val.dtype)

    dims, node = build_nest(val.shape, memory, element)
    store = Store(val, address([Index.over(axes) for axes in dims], strides), node)
    nest = coalesced(Nest(tuple(axis for axes in dims for axis in axes), (), (store,)))
    return Fused(nest) if all(choices) else Library(expr, nest)
