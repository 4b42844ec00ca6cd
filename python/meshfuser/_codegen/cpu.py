"""The CPU target: how wide its vectors are, and how work is cut into tasks."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from meshfuser._base.symbols import maximum, may_reach, minimum, typical
from meshfuser._codegen.tiling import C_TYPE, Buffers, Tiling, most_kept, register_bytes, sweeps
from meshfuser._codegen.transposes import transposition
from meshfuser._core import DataType, Val
from meshfuser._loops.columns import MAX_COLUMNS
from meshfuser._loops.matmuls import FEW_ROWS, MEMORY_BOUND_ROWS, MatmulProblem, matmul_of
from meshfuser._loops.nest import Axis, Index, Nest, points

SLOTS = 1024  # at most 64 KiB of stack for each value that a normalization keeps
MAX_KEPT = 8
TILE_SIDE = 64
BAND_ROWS = 64  # a band's totals add a thirty-second to the traffic of one tensor
MIN_BANDS = 32
# The least work, in points, that is worth waking a thread for.
GRAIN = 1 << 15
WORTH_GROUPING = 1 << 17  # in points; for less, the time to compile the groups would not be won back
MATMUL_TASK = 288, 48  # rows and columns
# These mark AMD's CPUs with AVX-512. torch's library leaves it unused there, and ours is a quarter faster.
UNDERUSED = frozenset({"sse4a", "avx512bw"})
MANY_COLUMNS = 192  # with fewer, ours may spend that gain on padding
# With one of these, the library multiplies 16-bit floats as they are, which beats converting them.
HALF_INSTRUCTIONS = {
    DataType.BFloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    DataType.Half: ("avx512_fp16", "amx_fp16", "asimdhp"),
}
TILE_INSTRUCTIONS = ("amx_bf16", "amx_fp16")  # with these, it does so even for a few rows


@cache
def cpu_features() -> frozenset[str]:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return frozenset([platform.processor()])
    flags = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return frozenset(flags.partition(":")[2].split())


def _bands(rows: int, size: int) -> int:
    """Counts the bands for so many rows. They are shorter than `BAND_ROWS` where too few would leave threads idle."""
    return maximum(maximum(1, rows // BAND_ROWS), minimum(MIN_BANDS, minimum(rows // 8, size // GRAIN)))


@dataclass(frozen=True)
class Cpu:
    vector_bytes: int
    headers: Sequence[str] = (
        "types.h",
        "cpu/vector.h",
        "cpu/library.h",
        "cpu/math.h",
        "ops.h",
        "memory.h",
        "cpu/team.h",
        "cpu/transpose.h",
        "cpu/matrix.h",
        "cpu/tiles.h",
        "cpu/interleaved.h",
        "cpu/panels.h",
        "cpu/product.h",
        "cpu/quantized.h",
        "cpu/routines.h",
        "cpu/attention.h",
        "cpu/grouped.h",
    )

    @staticmethod
    def here() -> "Cpu":
        return Cpu(64 if "avx512bw" in cpu_features() else 32 if "avx2" in cpu_features() else 16)

    def tile(self, nest: Nest, vector: Axis, buffers: Buffers) -> Tiling:
        # The widest type fills one register: compilers take comparisons of larger vectors lane by lane.
        if walk := transposition(nest, vector):
            width = self.vector_bytes // register_bytes(nest, walk.first, walk.second)
            return Tiling(walk.second, width, transposition=walk, side=TILE_SIDE)
        width = self.vector_bytes // register_bytes(nest, vector)
        if matmul_of(nest):
            return Tiling(vector, width, matmul_task=MATMUL_TASK)
        steps = Tiling(vector, width).iterations(nest.reduced)
        keeps = not nest.chunk and 0 < most_kept(sweeps(nest, keeps=True, keeps_loads=False)) <= MAX_KEPT
        keeps = keeps and steps <= SLOTS  # last, since for a symbolic size it is a condition
        slots = -(-steps // SLOTS) * SLOTS if keeps or nest.band else 0
        groups = may_reach(points(nest.axes), WORTH_GROUPING) and vector is (nest.reduced or nest.parallel)[-1]
        is_short = typical(steps) <= SLOTS and not nest.chunk
        looks_ahead = is_short and vector in nest.reduced and may_reach(nest.parallel[-1].extent, 2)
        return Tiling(vector, width, slots=slots, keeps=keeps, groups=groups, looks_ahead=looks_ahead)

    def multiplies(self, matmul: MatmulProblem) -> bool:
        if matmul.dtype not in (DataType.Float, *HALF_INSTRUCTIONS):
            return False
        if matmul.bits:
            return True
        if matmul.dtype is DataType.Float:
            return matmul.rows <= FEW_ROWS or (cpu_features() >= UNDERUSED and may_reach(matmul.columns, MANY_COLUMNS))
        most = FEW_ROWS if cpu_features().isdisjoint(TILE_INSTRUCTIONS) else MEMORY_BOUND_ROWS
        return matmul.rows <= most or cpu_features().isdisjoint(HALF_INSTRUCTIONS[matmul.dtype])

    def chunks(self, nest: Nest, tiling: Tiling) -> int:
        """Counts a row's chunks from the shape alone, so that the thread count never changes a result."""
        length, tasks = points(nest.reduced), tiling.iterations(nest.parallel)
        if self.turns(nest, tiling):
            return _bands(length, points(nest.axes))
        if tiling.vector in nest.parallel and may_reach(tasks, 2):
            # Walking all the way down one narrow column defeats the prefetcher; short bands of rows do not.
            return length // 32 if may_reach(points(nest.axes), 8 * GRAIN + 1) else 1
        return minimum(-(-64 // tasks), points(nest.axes) // tasks // GRAIN)

    def bands(self, nest: Nest, tiling: Tiling) -> int:
        return _bands(points(nest.parallel), points(nest.axes))

    def turns(self, nest: Nest, tiling: Tiling) -> bool:
        is_wide = tiling.vector in nest.parallel and may_reach(tiling.vector.extent, 4 * tiling.width)
        is_tall = may_reach(points(nest.reduced), 4 * BAND_ROWS) and may_reach(points(nest.axes), 8 * GRAIN + 1)
        return is_wide and is_tall and points(nest.parallel) <= MAX_COLUMNS

    def is_aligned(self, val: Val, index: Index, tiling: Tiling, buffers: Buffers) -> bool:
        return True

    def with_pointers(self, body: str, pointers: Mapping[str, str]) -> str:
        """Wraps the body in a lambda that takes the pointers, since compilers heed `__restrict__` only on parameters.

        With it, they move a row's constants out of its loop.
        """
        parameters = ", ".join(["i64 first_task, i64 last_task, const i64* __restrict__ args", *pointers])
        arguments = ", ".join(["first_task, last_task, args", *pointers.values()])
        return f"[]({parameters}) __attribute__((noinline)) {{\n{body}\n}}({arguments});"

    def declarations(self, nest: Nest, tiling: Tiling) -> Sequence[str]:
        node = matmul_of(nest)
        if node is None:
            return []
        return [
            f"using Multiplier = Tiles<{C_TYPE[node.detail.dtype]}, {self.method(node.detail, tiling.matmul_rows)}>;"
        ]

    def method(self, matmul: MatmulProblem, rows: int) -> str:
        """Names the class that fills a tile of a matmul, if that has so many rows."""
        element, lanes = C_TYPE[matmul.dtype], self.vector_bytes // 4
        if matmul.bits:
            return f"Quantized{'Gradients' if matmul.is_along_depth else 'Products'}<{element}, {lanes}, {matmul.bits}>"
        if matmul.dtype is DataType.Float and rows > FEW_ROWS:
            return f"Panels<{lanes}>"
        return f"Products<{element}, {lanes}, {1 if rows == 1 else 4}, {str(matmul.is_along_depth).lower()}>"
