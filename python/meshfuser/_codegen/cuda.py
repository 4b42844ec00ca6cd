"""The CUDA target: how a loop nest is spread over threads and blocks.

Nothing here depends on the card, so a plan needs no GPU and every card sums in the same order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from meshfuser._base.dtypes import itemsize
from meshfuser._base.symbols import maximum, minimum
from meshfuser._codegen.tiling import C_TYPE, Buffers, Tiling, most_kept, register_bytes, sweeps
from meshfuser._codegen.transposes import Transposition, transposition
from meshfuser._core import DataType, Val
from meshfuser._loops.columns import has_columns
from meshfuser._loops.matmuls import GPU_ROWS, MatmulProblem, Matrix, matmul_of
from meshfuser._loops.nest import Axis, Index, Nest, points
from meshfuser._ops.packing import GROUP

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
BAND_MEMBERS = 256  # with two such blocks resident, one can load while the other waits at a barrier
BANDS = 256  # as many as the largest cards then hold at once
MATMUL_COLUMNS = 4  # that share each load of the left operand, where the right one is contiguous along the depth


def _power_of_two_above(n: int) -> int:
    return 1 << maximum(n - 1, 0).bit_length()


def _width(nest: Nest, vector: Axis) -> int:
    """Gives enough lanes for a 16-byte access of the narrowest contiguous tensor, up to 32 bytes in registers."""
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
    """Gives the tiling of a transposition, in which a block does one tile."""
    staged_bytes = sum(max(4, itemsize(node.dtype)) for node in walk.staged)
    is_large = minimum(walk.first.extent, walk.second.extent) > WARP and 64 * 65 * staged_bytes <= SHARED_BYTES
    side = 64 if is_large else 32
    width = min(_width(nest, walk.first), _width(nest, walk.second), side * side // BLOCK)
    return Tiling(walk.second, width, _index_type(nest, buffers), members=BLOCK, transposition=walk, side=side)


def _access(matrix: Matrix, axis: int, lanes: int, buffers: Buffers) -> int:
    """Gives `lanes` if one access can move that many elements along an axis of a matrix, and otherwise 1."""
    is_aligned = matrix.val not in buffers.misaligned and matrix.offset % lanes == 0
    return lanes if is_aligned and matrix.strides[axis] == 1 and matrix.strides[1 - axis] % lanes == 0 else 1


def _around_matmul(nest: Nest, matmul: MatmulProblem, vector: Axis, buffers: Buffers) -> Tiling:
    """Gives the tiling of a matmul. A team does one vector of columns, and its members share the depth.

    It has at least one member for each row.
    """
    lanes, index_type = ACCESS_BYTES // itemsize(matmul.right.val.dtype), _index_type(nest, buffers)
    width = min(2 * ACCESS_BYTES // register_bytes(nest, vector), _power_of_two_above(vector.extent))
    if matmul.is_along_depth:
        width, lanes = min(width, MATMUL_COLUMNS), min(lanes, ACCESS_BYTES // itemsize(matmul.dtype))
        depths = _access(matmul.right, 0, lanes, buffers) if matmul.depth % lanes == 0 else 1
        widths = _access(matmul.left, 1, depths, buffers), depths
        wanted = max(WARP, _power_of_two_above(CARD_THREADS // 4 * width // vector.extent))
        members = min(wanted, _power_of_two_above(matmul.depth // depths), BLOCK)
    else:
        width = min(width, lanes)
        widths = 1, _access(matmul.right, 1, width, buffers)
        side_by_side = min(max(_power_of_two_above(vector.extent // width // BANDS), 2), 8)
        members = min(
            _power_of_two_above(matmul.depth // (GROUP if matmul.bits else STEPS_PER_THREAD)), BLOCK // side_by_side
        )
    members = max(members, GPU_ROWS)
    tiling = Tiling(vector, width, index_type, members=members, teams=BLOCK // members)
    return replace(tiling, matmul_task=(GPU_ROWS, width), matmul_widths=widths)


def _multiplier(matmul: MatmulProblem, tiling: Tiling) -> str:
    left, right = (f"Matrix<{C_TYPE[matmul.dtype]}, {_flag(width > 1)}>" for width in tiling.matmul_widths)
    if matmul.bits:
        right = f"Packed<{matmul.bits}, {_flag(tiling.matmul_widths[1] > 1)}>"
    depths = tiling.matmul_widths[1] if matmul.is_along_depth else 0
    team = "Team<Index, kMembers, kTeams, kAlongRows, kRagged>"
    rows = min(_power_of_two_above(tiling.matmul_rows), GPU_ROWS)
    return f"using Multiplier = Products<{team}, {left}, {right}, {rows}, W, {depths}>;"


def _flag(value: bool) -> str:
    return "true" if value else "false"


def _keeps(nest: Nest, tiling: Tiling, slots: int) -> bool:
    """Tells whether the values that later sweeps reuse fit in a thread's registers."""
    words = tiling.width * register_bytes(nest, tiling.vector) // 4
    kept = most_kept(sweeps(nest, keeps=True, keeps_loads=True)) * words * slots
    return not nest.chunk and slots <= MAX_SLOTS and 0 < kept <= KEPT_REGISTERS


@dataclass(frozen=True)
class Cuda:
    headers: Sequence[str] = ("types.h", "cuda/vector.h", "ops.h", "memory.h", "cuda/team.h", "cuda/product.h")

    def tile(self, nest: Nest, vector: Axis, buffers: Buffers) -> Tiling:
        if node := matmul_of(nest):
            return _around_matmul(nest, node.detail, vector, buffers)
        if walk := transposition(nest, vector):
            return _in_tiles(nest, walk, buffers)
        tiling = Tiling(vector, _width(nest, vector), _index_type(nest, buffers), keeps_loads=True)
        tasks, steps = tiling.iterations(nest.parallel), tiling.iterations(nest.reduced)
        steps = -(-steps // nest.chunk.extent) if nest.chunk else steps
        most = _power_of_two_above(steps)
        if has_columns(nest):
            # A block does one band. It has few slots, since the columns' totals take registers too.
            members = min(max(most, WARP), max(most // 2, BAND_MEMBERS), MAX_MEMBERS)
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
        is_thin = matmul.depth > 1 << 14 and matmul.depth > 64 * matmul.columns  # few blocks would have all the work
        is_ours = bool(matmul.bits) or (matmul.rows <= GPU_ROWS and not is_thin)
        return is_ours and matmul.dtype in (DataType.Float, DataType.Half, DataType.BFloat16)

    def chunks(self, nest: Nest, tiling: Tiling) -> int:
        if tiling.keeps:
            return 1
        threads = tiling.iterations(nest.parallel) * tiling.members
        return minimum(
            CARD_THREADS // threads,
            tiling.iterations(nest.reduced) // (2 * STEPS_PER_THREAD * tiling.members),
        )

    def bands(self, nest: Nest, tiling: Tiling) -> int:
        wanted = max(BANDS, BANDS * BAND_MEMBERS // tiling.members)
        return maximum(1, minimum(wanted, points(nest.parallel) // BAND_ROWS))

    def turns(self, nest: Nest, tiling: Tiling) -> bool:
        return False  # neighbouring threads already read neighbouring columns

    def is_aligned(self, val: Val, index: Index, tiling: Tiling, buffers: Buffers) -> bool:
        elements = min(tiling.width, ACCESS_BYTES // itemsize(val.dtype))
        jumps = [index.offset, *(step for atom, step in index.terms if atom is not tiling.vector)]
        return val not in buffers.misaligned and all(jump % elements == 0 for jump in jumps)

    def with_pointers(self, body: str, pointers: Mapping[str, str]) -> str:
        return "\n".join([*(f"  {declaration} = {value};" for declaration, value in pointers.items()), body])

    def declarations(self, nest: Nest, tiling: Tiling) -> Sequence[str]:
        walk, node = tiling.transposition, matmul_of(nest)
        along_rows = node.detail.is_along_depth if node else tiling.vector in nest.reduced
        lanes = 1 if tiling.vector in nest.reduced else tiling.width
        is_shared = tiling.members > 1 and not walk
        scratch = tiling.threads * lanes * register_bytes(nest, tiling.vector) if is_shared else 8
        is_ragged = any(axis.extent % tiling.width for axis in ([walk.first, walk.second] if walk else [tiling.vector]))
        resident = 2 if nest.band and tiling.members <= BAND_MEMBERS else 1
        return [
            f"constexpr int kMembers = {tiling.members}, kTeams = {tiling.teams};",
            f"constexpr int kScratchBytes = {scratch}, kResident = {resident};",
            f"constexpr bool kAlongRows = {_flag(along_rows)}, kRagged = {_flag(is_ragged)};",
            *([_multiplier(node.detail, tiling)] if node else []),
        ]
