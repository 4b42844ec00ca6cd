"""Library calls for which the CPU has a kernel that was written by hand, in csrc/kernels/cpu/decoding.h."""

import math
import struct
from collections.abc import Mapping, Sequence

from meshfuser._codegen.cpu import Cpu
from meshfuser._codegen.kernel import Generated, Launch, function
from meshfuser._codegen.printer import Word
from meshfuser._codegen.tiling import C_TYPE, Target, Tiling
from meshfuser._core import DataType, Expr, PatchKind, Val
from meshfuser._loops.nest import Axis
from meshfuser._ops.decoding import CachedAttention
from meshfuser._ops.writing import IndexCopy
from meshfuser._strides import Strides, same_strides

WIDEST_HEAD = 512
# Ours reads a key head again for each query of its group. From this many elements, the library does better.
MOST_REREAD = 1 << 19
_DTYPES = DataType.Float, DataType.Half, DataType.BFloat16


def _fit(strides: Mapping[Val, Strides], *tensors: Val) -> bool:
    """They are of one type, and each row is contiguous."""
    is_one_type = tensors[0].dtype in _DTYPES and len({val.dtype for val in tensors}) == 1
    return is_one_type and all(0 not in val.shape and strides[val][-1] == 1 for val in tensors)


def _launch(name: str, words: Sequence[Word], dtype: DataType, target: Cpu, tasks: int, work: int) -> Launch:
    body = f"  run_tasks<{name}<{C_TYPE[dtype]}, {target.vector_bytes // 4}>>(first_task, last_task, args);"
    return Launch(*function([], body, len(words)), words, Tiling(Axis(1), 1), tasks, work)


def _words(tensors: Sequence[Val], strides: Mapping[Val, Strides]) -> list[Word]:
    return [word for val in tensors for word in ((val, PatchKind.address), *(strides[val] or [0]))]


def _attention(expr: Expr, strides: Mapping[Val, Strides], target: Cpu) -> Generated | None:
    (query, key, value, bias, count), (result,) = expr.inputs, expr.outputs
    (batch, heads, group, length, size), (*_, capacity, width) = query.shape, value.shape
    expected = [batch, heads, capacity, size], [batch, heads, capacity, width], [batch, 1, capacity]
    is_plain = (key.shape, value.shape, bias.shape) == expected and count.dtype is DataType.Int and not count.is_scalar
    is_small = length == 1 and width <= WIDEST_HEAD and (group - 1) * capacity * size < MOST_REREAD
    if not (is_small and is_plain and _fit(strides, query, key, value, bias, result)):
        return None
    (scale,), tasks = struct.unpack("q", struct.pack("d", expr.call.op.scale)), batch * heads * group
    words = [*_words([*expr.inputs, result], strides), heads, group, capacity, size, width, scale]
    return Generated("attention", [_launch("Attention", words, query.dtype, target, tasks, tasks * capacity * size)])


def _cache_write(expr: Expr, strides: Mapping[Val, Strides], target: Cpu) -> Generated | None:
    (cache, positions, rows), (result,) = expr.inputs, expr.outputs
    is_plain = cache.ndim == 4 and rows.shape == [*cache.shape[:2], *positions.shape, cache.shape[3]]
    is_plain = is_plain and positions.ndim == 1 and positions.dtype is DataType.Int
    if not (is_plain and _fit(strides, cache, rows) and same_strides(cache.shape, strides[cache], strides[result])):
        return None
    words, tasks = [*_words(expr.inputs, strides), *rows.shape[1:]], math.prod(rows.shape[:2])
    launch = _launch("CacheWrite", words, cache.dtype, target, tasks, math.prod(rows.shape))
    return Generated("cache_write", [launch], in_place=True)


def routine(expr: Expr, strides: Mapping[Val, Strides], target: Target) -> Generated | None:
    match expr.call.op:
        case CachedAttention() if isinstance(target, Cpu):
            return _attention(expr, strides, target)
        case IndexCopy(dim=2, in_place=True) if isinstance(target, Cpu):
            return _cache_write(expr, strides, target)
    return None
