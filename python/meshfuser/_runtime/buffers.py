"""The one pass over a program's memory: when each value dies, which share the arena, and the most that is held."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from meshfuser._runtime.instructions import (
    Action,
    Allocate,
    Cell,
    Instruction,
    Listing,
    MakeView,
    RunKernel,
    RunOp,
    Sum,
)

MAX_CELL_BYTES = 128 << 10  # beside the work on a larger value, making a tensor takes no time
ALIGNMENT = 64


def with_buffers(
    instructions: Sequence[Instruction], actions: Sequence[Action], outputs: Collection[int]
) -> tuple[tuple[Instruction, ...], tuple[Cell, ...]]:
    """Frees each slot at its last use, and gives a cell to each value that only native code touches.

    A cell is reused only for values whose sizes are the same expression, so that this holds at all sizes.
    """
    last_use: dict[int, int] = {}
    tensors, summed = set(outputs), set[int]()
    for at, (number, operands, results, _, _) in enumerate(instructions):
        for slot in (*operands, *results):
            last_use[slot] = at
        if isinstance(actions[number], Sum):
            summed.update(operands)
        elif not isinstance(getattr(actions[number], "action", actions[number]), RunKernel):
            tensors.update(operands)
    dying: dict[int, list[int]] = defaultdict(list)
    for slot in sorted(last_use.keys() - set(outputs)):
        dying[last_use[slot]].append(slot)

    sizes = {number: action.type.bytes for number, action in enumerate(actions) if isinstance(action, Allocate)}
    cells: list[Cell] = []
    unused: dict[Cell, list[int]] = defaultdict(list)
    held: dict[int, int] = {}  # by slot
    placed = []
    for at, (number, operands, results, _, _) in enumerate(instructions):
        cell = None
        if number in sizes and results[0] not in tensors:
            kind = Cell(sizes[number], results[0] in summed)
            if not unused[kind]:
                unused[kind].append(len(cells))
                cells.append(kind)
            cell = held[results[0]] = unused[kind].pop()
        frees = tuple(dying.get(at, ()))
        for slot in frees:
            if slot in held:
                unused[cells[held[slot]]].append(held[slot])
        placed.append(Instruction(number, operands, results, frees, cell))
    return tuple(placed), tuple(cells)


def arena(cells: Sequence[Cell], has_native_sums: bool) -> tuple[list[int | None], int]:
    """Gives the offset of each cell that is worth using at its present size, and the bytes that they take."""
    offsets: list[int | None] = []
    end = 0
    for cell in cells:
        if cell.bytes > MAX_CELL_BYTES or (cell.is_summed and not has_native_sums):
            offsets.append(None)
        else:
            offsets.append(end)
            end += -(-cell.bytes // ALIGNMENT) * ALIGNMENT
    return offsets, end


def peak_bytes(listing: Listing) -> int:
    """Gives the most that a listing with plain sizes holds at once, besides its inputs."""
    sizes: dict[int, int] = {}  # by the slot that owns the memory
    owners: dict[int, int] = {}  # by each slot that keeps some alive
    users: dict[int, int] = defaultdict(int)
    held = peak = 0
    for number, operands, results, frees, _ in listing.instructions:
        action = listing.actions[number]
        if isinstance(action, Allocate | RunOp):
            types = [action.type] if isinstance(action, Allocate) else action.results
            for slot, kind in zip(results, types, strict=True):
                sizes[slot], owners[slot], users[slot] = kind.bytes if kind else 0, slot, 1
                held += sizes[slot]
        elif isinstance(action, MakeView) and operands[0] in owners:
            owners[results[0]] = owners[operands[0]]
            users[owners[operands[0]]] += 1
        peak = max(peak, held)
        for owner in (owners[slot] for slot in frees if slot in owners):
            users[owner] -= 1
            if not users[owner]:
                held -= sizes[owner]
    return peak
