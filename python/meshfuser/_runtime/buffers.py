"""Plans a program's memory: when each value dies, which values share the arena, and the most that is held."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from meshfuser._runtime.instructions import (
    Action,
    Allocate,
    Cell,
    Instruction,
    Listing,
    MakeView,
    RunKernel,
    RunOp,
    Segment,
    Sum,
    When,
)

MAX_CELL_BYTES = 128 << 10  # beside the work on a larger value, making a tensor takes no time
ALIGNMENT = 64


def tensor_slots(instructions: Sequence[Instruction], actions: Sequence[Action]) -> set[int]:
    """Gives the slots that something other than a kernel reads."""
    kernels = {n for n, action in enumerate(actions) if isinstance(getattr(action, "action", action), RunKernel)}
    return {slot for x in instructions if x.action not in kernels for slot in x.operands}


def with_buffers(
    instructions: Sequence[Instruction], actions: Sequence[Action], outputs: Collection[int]
) -> tuple[tuple[Instruction, ...], tuple[Cell, ...]]:
    """Frees each slot at its last use, and gives a cell to each value that only native code touches.

    A cell is reused only for values whose sizes are the same expression, so that this holds at all sizes. In a
    chain of kernels `a -> b -> c` of one size, `a` is freed by the kernel that writes `b`, so `c` takes the cell of `a`
    and two cells serve a chain of any length.
    """
    last_use = {slot: at for at, x in enumerate(instructions) for slot in (*x.operands, *x.results)}
    summed = {slot for x in instructions if isinstance(actions[x.action], Sum) for slot in x.operands}
    tensors = tensor_slots([x for x in instructions if not isinstance(actions[x.action], Sum)], actions).union(outputs)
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


@dataclass
class Block:
    bytes: int
    users: int = 0


class Ledger:
    """Counts the memory that listings with plain sizes hold, as one runs after another."""

    def __init__(self, outside: Callable[[Action], int] = lambda action: 0) -> None:
        """`outside` is shown each action, and gives the bytes that are then held apart from the listing."""
        self._outside = outside
        self._held = self.peak = 0

    def release(self, blocks: Iterable[Block | None]) -> None:
        for block in filter(None, blocks):
            block.users -= 1
            self._held -= 0 if block.users else block.bytes

    def run(self, listing: Listing, inputs: Sequence[Block | None] = ()) -> list[Block | None]:
        """Takes over the memory of some inputs, and gives that of the outputs."""
        blocks: dict[int, Block | None] = dict(enumerate(inputs))
        for number, operands, results, frees, _ in listing.instructions:
            action = listing.actions[number]
            if isinstance(action, When) and action.applies:
                action = action.action
            if isinstance(action, Allocate | RunOp):
                types = [action.type] if isinstance(action, Allocate) else action.results
                blocks.update((slot, Block(x.bytes, 1)) for slot, x in zip(results, types, strict=True) if x)
                self._held += sum(x.bytes for x in types if x)
            elif isinstance(action, MakeView) and (base := blocks.get(operands[0])):
                blocks[results[0]] = base
                base.users += 1
            outside = self._outside(action)
            self.peak = max(self.peak, self._held + outside)
            self.release([blocks.pop(slot, None) for slot in frees])
        return [blocks.pop(slot, None) for slot in listing.outputs]


def memory_by_step(listing: Listing) -> list[tuple[Segment, int]]:
    """Gives each step of a listing with plain sizes, and the most that is held during it, besides the inputs."""
    steps: list[tuple[Segment, int]] = []

    def note(action: Action) -> int:
        if isinstance(action, Segment):
            steps.append((action, ledger.peak))
            ledger.peak = 0
        return 0

    ledger = Ledger(note)
    ledger.run(listing)
    return steps


def peak_bytes(listing: Listing) -> int:
    """Gives the most that a listing with plain sizes holds at once, besides its inputs."""
    ledger = Ledger()
    ledger.run(listing)
    return ledger.peak
