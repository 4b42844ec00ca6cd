"""Library calls for which the CPU has a kernel that was written by hand, in csrc/kernels/cpu."""

import math
import struct
from collections.abc import Mapping, Sequence

from meshfuser._base.dtypes import itemsize, widened
from meshfuser._base.strides import Strides, dense_strides, same_strides
from meshfuser._base.symbols import is_symbolic, pinned
from meshfuser._codegen.cpu import MATMUL_TASK, Cpu
from meshfuser._codegen.expressions import Word
from meshfuser._codegen.kernel import Generated, Launch, function
from meshfuser._codegen.tiling import C_TYPE, Target, Tiling
from meshfuser._core import DataType, Expr, PatchKind, Val
from meshfuser._ir.factors import Factor
from meshfuser._ir.graph import Graph
from meshfuser._loops.matmuls import FEW_ROWS, MatmulProblem, Matrix
from meshfuser._loops.nest import Axis
from meshfuser._ops.decoding import CachedAttention
from meshfuser._ops.grouped import GroupedProduct
from meshfuser._ops.packing import bits_of
from meshfuser._ops.writing import IndexAdd, IndexCopy

WIDEST_HEAD = 512
PROMPT_VECTORS = 3  # of queries in a task
_DTYPES = DataType.Float, DataType.Half, DataType.BFloat16


def _fit(strides: Mapping[Val, Strides], *tensors: Val) -> bool:
    """Tells whether the tensors have one float type that the routines take, some elements, and contiguous rows."""
    is_one_type = tensors[0].dtype in _DTYPES and len({val.dtype for val in tensors}) == 1
    return is_one_type and all(0 not in val.shape and strides[val][-1] == 1 for val in tensors)


def _launch(routine: str, words: Sequence[Word], tasks: int, work: int) -> Launch:
    body = f"  run_tasks<{routine}>(first_task, last_task, args);"
    return Launch(*function([], body, len(words)), words, Tiling(Axis(1), 1), tasks, work)


def _in_lanes(name: str, dtype: DataType, target: Cpu) -> str:
    return f"{name}<{C_TYPE[dtype]}, {target.vector_bytes // itemsize(widened(dtype))}>"


def _words(tensors: Sequence[Val], strides: Mapping[Val, Strides]) -> list[Word]:
    return [word for val in tensors for word in ((val, PatchKind.address), *(strides[val] or [0]))]


def _attention(expr: Expr, strides: Mapping[Val, Strides], target: Cpu) -> Generated | None:
    (query, key, value, mask), (result,) = expr.inputs, expr.outputs
    (batch, heads, group, length, size), (*_, capacity, width) = query.shape, value.shape
    expected = [batch, heads, capacity, size], [batch, heads, capacity, width], [batch, length, capacity]
    is_plain = (key.shape, value.shape, mask.shape) == expected and strides[mask][-1] == 1
    if not (is_plain and max(size, width) <= WIDEST_HEAD and _fit(strides, query, key, value, result)):
        return None
    lanes = target.vector_bytes // 4
    types = f"{C_TYPE[query.dtype]}, {C_TYPE[mask.dtype]}, {lanes}"
    if length == 1:
        tiles = -(-pinned(group) // (6 if lanes == 16 else 3))  # with more queries, their sums leave the registers
        name = f"TokenAttention<{types}, {-(-pinned(group) // tiles)}>"
    else:
        name, tiles = f"PromptAttention<{types}>", -(-group * length // (PROMPT_VECTORS * lanes))
    (scale,) = struct.unpack("q", struct.pack("d", expr.call.op.scale))
    words = [*_words([*expr.inputs, result], strides), heads, group, length, capacity, size, width, tiles, scale]
    work = batch * heads * group * length * capacity * size
    return Generated("attention", [_launch(name, words, batch * heads * tiles, work)])


def _cache_write(expr: Expr, strides: Mapping[Val, Strides], target: Cpu) -> Generated | None:
    (cache, positions, rows), (result,) = expr.inputs, expr.outputs
    is_plain = cache.ndim == 4 and rows.shape == [*cache.shape[:2], *positions.shape, cache.shape[3]]
    is_plain = is_plain and positions.ndim == 1 and positions.dtype is DataType.Int
    if not (is_plain and _fit(strides, cache, rows) and same_strides(cache.shape, strides[cache], strides[result])):
        return None
    words, tasks = [*_words(expr.inputs, strides), *rows.shape[1:]], math.prod(rows.shape[:2])
    launch = _launch(_in_lanes("CacheWrite", cache.dtype, target), words, tasks, math.prod(rows.shape))
    return Generated("cache_write", [launch], in_place=True)


def _index_add(expr: Expr, strides: Mapping[Val, Strides], target: Cpu) -> Generated | None:
    op, (source, index), (result,) = expr.call.op, expr.inputs, expr.outputs
    is_dense = all(same_strides(x.shape, strides[x], dense_strides(x.shape)) for x in (source, index, result))
    has_types = source.dtype in (*_DTYPES, DataType.Double) and index.dtype in (DataType.Int, DataType.Int32)
    if not (is_dense and has_types) or 0 in source.shape:
        return None
    count, width = math.prod(index.shape), math.prod(result.shape[op.dim + 1 :])
    scratch = Graph(prefix="workspace")
    lists = [scratch.tensor(DataType.Int, [Factor(size)]) for size in (op.rows, count)]

    def addresses(*tensors: Val) -> list[Word]:
        return [(val, PatchKind.address) for val in (*tensors, *lists)]

    linking = _launch(f"RowLists<{C_TYPE[index.dtype]}>", [*addresses(index), count, op.rows, op.first], 1, count)
    words = [*addresses(source, result), count, op.rows, width]
    tasks, work = math.prod(result.shape[: op.dim + 1]), math.prod(result.shape) + math.prod(source.shape)
    summing = _launch(_in_lanes("RowSums", source.dtype, target), words, tasks, work)
    return Generated("index_add", [linking, summing], lists)


def _grouped(expr: Expr, strides: Mapping[Val, Strides], target: Cpu) -> Generated | None:
    op, (rows, weights, bounds), (result,) = expr.call.op, expr.inputs, expr.outputs
    count, depth = rows.shape
    columns = result.shape[1]
    apart, *steps = strides[weights]
    if op.depth is None:
        right = own = (steps[1], steps[0]) if op.is_transposed else (steps[0], steps[1])
    elif steps[2] == 1 and steps[0] == steps[1] * weights.shape[2]:
        right = (steps[1], 1) if op.is_transposed else (1, steps[1])
        own = steps[1], 0
    else:
        return None
    if 0 in (*rows.shape, *weights.shape) or 1 not in right or depth < 2 or columns < 2 or any(result.broadcast[1:]):
        return None
    each = count // weights.shape[0] if not is_symbolic(count) else 2**30
    left = Matrix(rows, 0, (strides[rows][0], strides[rows][1]))
    bits = 0 if op.depth is None else bits_of(weights.shape)
    problem = MatmulProblem(left, Matrix(weights, 0, right), each, columns, depth, bits)
    if not target.multiplies(problem):
        return None
    most = FEW_ROWS + 1 if each > FEW_ROWS else FEW_ROWS  # each method adds to the time that compiling takes
    methods = ", ".join(target.method(problem, n) for n in (1, FEW_ROWS, most))
    name = f"GroupedProducts<{C_TYPE[rows.dtype]}, {target.vector_bytes // 4}, {methods}>"
    words: list[Word] = [
        *_words([rows], strides),
        (weights, PatchKind.address),
        *own,
        *_words([bounds, result], strides),
    ]
    words += [weights.shape[0], apart, op.first, count, columns, depth]
    body = f"  read_vector<{name}>(args).run(first_task, last_task);"
    tasks, work = -(-columns // MATMUL_TASK[1]), count * columns * depth
    return Generated(
        "grouped_matmul", [Launch(*function([], body, len(words)), words, Tiling(Axis(1), 1), tasks, work)]
    )


def routine(expr: Expr, strides: Mapping[Val, Strides], target: Target) -> Generated | None:
    if not isinstance(target, Cpu):
        return None
    match expr.call.op:
        case CachedAttention():
            return _attention(expr, strides, target)
        case IndexCopy(dim=2, in_place=True):
            return _cache_write(expr, strides, target)
        case GroupedProduct():
            return _grouped(expr, strides, target)
        case IndexAdd():
            return _index_add(expr, strides, target)
    return None
