"""The CUDA target: how a loop nest is spread over threads and blocks.

Nothing here depends on the card, so a plan needs no GPU and every card sums in the same order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from meshfuser._base.dtypes import itemsize
from meshfuser._base.symbols import maximum, minimum
from meshfuser._codegen.tiling import Buffers, Tiling, most_kept, register_bytes, sweeps
from meshfuser._codegen.transposes import Transposition, transposition
from meshfuser._core import Val
from meshfuser._loops.columns import has_columns
from meshfuser._loops.matmuls import MatmulProblem
from meshfuser._loops.nest import Axis, Index, Nest, points

WARP = 32
BLOCK = 256
MAX_MEMBERS = 512  # leaves each thread 128 registers
MAX_SLOTS = 8
KEPT_REGISTERS = 64
STEPS_PER_THREAD = 4  # enough loads in flight to hide the latency of memory
CARD_THREADS = 1 << 18  # about what the largest cards hold at once
ACCESS_BYTES = 16
SHARED_BYTES = 40 << 10  # of the 48 KiB that every card gives a block
BAND_ROWS = 8  # the least, since each band writes a row of totals


def _power_of_two_above(n: int) -> int:
    return 1 << maximum(n - 1, 0).bit_length()


def _width(nest: Nest, vector: Axis) -> int:
    """Enough lanes for a 16-byte access of the narrowest contiguous tensor, within reason."""
    sizes = [itemsize(val.dtype) for val, index in nest.accesses() if index.step(vector) == 1]
    wanted = ACCESS_BYTES // min(sizes, default=ACCESS_BYTES)
    return min(wanted, 2 * ACCESS_BYTES // register_bytes(nest, vector), _power_of_two_above(vector.extent))


def _index_type(nest: Nest, buffers: Buffers) -> str:
    reaches = [points(nest.axes), *(buffers.span(val) for val, _ in nest.accesses())]
    indices = [node.index for node in nest.nodes] + [store.index for store in nest.stores]
    # Each sum on the way to an address must fit as well, and so must a thread's overshoot past the end.
    sums = (abs(i.offset) + sum(abs(i.step(axis)) * axis.extent for axis in i.axes) for i in indices)
    return "i32" if all(reach < 2**31 - 2**20 for reach in (*reaches, *sums)) else "i64"


def _in_tiles(nest: Nest, walk: Transposition, buffers: Buffers) -> Tiling:
    """A block does one tile."""
    staged_bytes = sum(max(4, itemsize(node.dtype)) for node in walk.staged)
    is_large = minimum(walk.first.extent, walk.second.extent) > WARP and 64 * 65 * staged_bytes <= SHARED_BYTES
    side = 64 if is_large else 32
    width = min(_width(nest, walk.first), _width(nest, walk.second), side * side // BLOCK)
    return Tiling(walk.second, width, _index_type(nest, buffers), members=BLOCK, transposition=walk, side=side)


def _keeps(nest: Nest, tiling: Tiling, slots: int) -> bool:
    """Tells whether the values that later sweeps reuse fit in a thread's registers."""
    words = tiling.width * register_bytes(nest, tiling.vector) // 4
    kept = most_kept(sweeps(nest, keeps=True, keeps_loads=True)) * words * slots
    return not nest.chunk and slots <= MAX_SLOTS and 0 < kept <= KEPT_REGISTERS


@dataclass(frozen=True)
class Cuda:
    headers: Sequence[str] = ("types.h", "cuda/vector.h", "ops.h", "memory.h", "cuda/team.h")

    def tile(self, nest: Nest, vector: Axis, buffers: Buffers) -> Tiling:
        if walk := transposition(nest, vector):
            return _in_tiles(nest, walk, buffers)
        tiling = Tiling(vector, _width(nest, vector), _index_type(nest, buffers), keeps_loads=True)
        tasks, steps = tiling.iterations(nest.parallel), tiling.iterations(nest.reduced)
        steps = -(-steps // nest.chunk.extent) if nest.chunk else steps
        most = _power_of_two_above(steps)
        if has_columns(nest):
            # A block does one band. It is as wide as it can be, since the columns' totals take registers too.
            members = min(max(most, WARP), MAX_MEMBERS)
            slots = -(-steps // members)
            return replace(tiling, members=members, slots=slots, keeps=_keeps(nest, tiling, slots))
        members = _power_of_two_above(-(-steps // STEPS_PER_THREAD))
        if vector in nest.reduced:
            # A team is at least a warp, to read whole cache lines, and grows while the card has room.
            members = min(max(members, WARP, _power_of_two_above(CARD_THREADS // 4 // tasks)), most, MAX_MEMBERS)
        else:
            side_by_side = min(WARP if tiling.iterations([vector]) >= 4096 else 8, _power_of_two_above(tasks))
            members = min(members, BLOCK // side_by_side)
        slots = -(-steps // members)
        keeps = _keeps(nest, tiling, slots)
        return replace(tiling, members=members, teams=max(1, BLOCK // members), slots=slots * keeps, keeps=keeps)

    def multiplies(self, matmul: MatmulProblem) -> bool:
        return False

    def chunks(self, nest: Nest, tiling: Tiling) -> int:
        if tiling.keeps:
            return 1
        threads = tiling.iterations(nest.parallel) * tiling.members
        return minimum(
            CARD_THREADS // threads,
            tiling.iterations(nest.reduced) // (2 * STEPS_PER_THREAD * tiling.members),
        )

    def bands(self, nest: Nest, tiling: Tiling) -> int:
        return maximum(1, minimum(CARD_THREADS // 2 // tiling.members, points(nest.parallel) // BAND_ROWS))

    def turns(self, nest: Nest, tiling: Tiling) -> bool:
        return False  # neighbouring threads already read neighbouring columns

    def is_aligned(self, val: Val, index: Index, tiling: Tiling, buffers: Buffers) -> bool:
        elements = min(tiling.width, ACCESS_BYTES // itemsize(val.dtype))
        jumps = [index.offset, *(step for atom, step in index.terms if atom is not tiling.vector)]
        return val not in buffers.misaligned and all(jump % elements == 0 for jump in jumps)

    def with_pointers(self, body: str, pointers: Mapping[str, str]) -> str:
        return "\n".join([*(f"  {declaration} = {value};" for declaration, value in pointers.items()), body])

    def declarations(self, nest: Nest, tiling: Tiling) -> Sequence[str]:
        walk = tiling.transposition
        along_rows = tiling.vector in nest.reduced
        lanes = 1 if along_rows else tiling.width
        is_shared = tiling.members > 1 and not walk
        scratch = tiling.threads * lanes * register_bytes(nest, tiling.vector) if is_shared else 8
        is_ragged = any(axis.extent % tiling.width for axis in ([walk.first, walk.second] if walk else [tiling.vector]))
        flags = f"kAlongRows = {along_rows}, kRagged = {is_ragged}"
        return [
            f"constexpr int kMembers = {tiling.members}, kTeams = {tiling.teams}, kScratchBytes = {scratch};",
            f"constexpr bool {flags.replace('True', 'true').replace('False', 'false')};",
        ]
