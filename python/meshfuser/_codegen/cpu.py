"""The CPU target: how wide its vectors are, and how work is cut into tasks."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from meshfuser._codegen.tiling import Buffers, Tiling, most_kept, register_bytes, sweeps
from meshfuser._core import Val
from meshfuser._loops.nest import Axis, Index, Nest, points

SLOTS = 1024  # at most 64 KiB of stack for each value that a normalization keeps
MAX_KEPT = 8
# The least work, in points, that is worth waking a thread for.
GRAIN = 1 << 15


@cache
def cpu_features() -> frozenset[str]:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return frozenset([platform.processor()])
    flags = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return frozenset(flags.partition(":")[2].split())


@dataclass(frozen=True)
class Cpu:
    vector_bytes: int
    headers: Sequence[str] = ("types.h", "cpu/vector.h", "cpu/math.h", "ops.h", "memory.h", "cpu/team.h")

    @staticmethod
    def here() -> "Cpu":
        return Cpu(64 if "avx512bw" in cpu_features() else 32 if "avx2" in cpu_features() else 16)

    def tile(self, nest: Nest, vector: Axis, buffers: Buffers) -> Tiling:
        # The widest type fills one register: compilers take comparisons of larger vectors lane by lane.
        width = self.vector_bytes // register_bytes(nest)
        fits = Tiling(vector, width).iterations(nest.reduced) <= SLOTS and not nest.chunk
        keeps = fits and 0 < most_kept(sweeps(nest, keeps=True, keeps_loads=False)) <= MAX_KEPT
        return Tiling(vector, width, slots=SLOTS if keeps else 0)

    def chunks(self, nest: Nest, tiling: Tiling) -> int:
        """This follows from the shape alone, so that the thread count never changes a result."""
        length, tasks = points(nest.reduced), tiling.iterations(nest.parallel)
        if tiling.vector in nest.parallel and tasks > 1:
            # Walking all the way down one narrow column defeats the prefetcher; short bands of rows do not.
            return length // 32 if points(nest.axes) > 8 * GRAIN else 1
        return min(-(-64 // tasks), points(nest.axes) // tasks // GRAIN)

    def is_aligned(self, val: Val, index: Index, tiling: Tiling, buffers: Buffers) -> bool:
        return True

    def declarations(self, nest: Nest, tiling: Tiling) -> Sequence[str]:
        return []
