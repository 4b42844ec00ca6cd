"""Defines a rank's program as plain data: instructions over numbered slots, each of which names an action.

Only actions hold sizes, and equal ones are listed once. So a new size costs work for each kind of step, however often
a model repeats it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from meshfuser._base.dtypes import Number, itemsize
from meshfuser._base.strides import Strides
from meshfuser._codegen.kernel import Function
from meshfuser._core import DataType, PatchKind
from meshfuser._ir.op import Op
from meshfuser._lowering.localize import Exchange
from meshfuser._lowering.steps import Wrapper


@dataclass(frozen=True)
class TensorType:
    dtype: DataType
    shape: tuple[int, ...]
    strides: Strides

    @property
    def bytes(self) -> int:
        """Counts the memory that it takes if it has no gaps. An expanded axis takes none."""
        extents = (extent for extent, stride in zip(self.shape, self.strides, strict=True) if stride or not extent)
        return math.prod(extents) * itemsize(self.dtype)


@dataclass(frozen=True)
class Allocate:
    type: TensorType


@dataclass(frozen=True, eq=False)  # 1 equals 1.0, and 0.0 equals -0.0
class Constant:
    value: Number


@dataclass(frozen=True)
class Resolve:
    """Makes plain memory of an input that autograd follows, is lazily negated or conjugated, or is on the CPU."""


@dataclass(frozen=True)
class MakeView:
    shape: tuple[int, ...]
    strides: Strides
    offset: int


@dataclass(frozen=True)
class RunKernel:
    """Launches a generated function. Its operands are what it reads, and then what it writes."""

    name: str
    words: tuple[int, ...]
    patches: tuple[tuple[int, int, PatchKind], ...]  # a word, and the operand that it is taken from
    tasks: int
    points: int
    threads: int  # of a GPU's block
    teams: int  # the tasks in such a block
    spans: tuple[int, ...]  # for each operand, the bytes from its first element to the end of its last
    reads: int

    @property
    def blocks(self) -> int:
        return -(-self.tasks // self.teams)


@dataclass(frozen=True)
class RunOp:
    """Calls an op's function in PyTorch, or exchanges data with other ranks."""

    op: Op
    results: tuple[TensorType | None, ...]  # None for a number
    origin: str = ""  # keeps apart the ops that name their line when they raise
    moves_operands: bool = False  # some are on the CPU, though the op runs on a GPU
    wrapper: Wrapper | None = None


@dataclass(frozen=True)
class Sum:
    """Adds up the ranks' first operands into the second, natively if the transport can."""

    exchange: Exchange


@dataclass(frozen=True)
class WriteBack:
    """Copies its second operand into its first."""


@dataclass(frozen=True)
class Settle:
    """Ends the ranks' consistency check, before anything is sent or written."""


@dataclass(frozen=True)
class Segment:
    """Ends a step that a profile lists."""

    name: str
    scheduler: str
    input_bytes: int
    output_bytes: int
    origin: str = ""  # the user's op and line

    @property
    def is_collective(self) -> bool:
        return self.scheduler == "communication"

    @property
    def is_generated(self) -> bool:
        return self.scheduler not in ("communication", "expr_eval")

    @property
    def bytes(self) -> int:
        """Counts the larger buffer of a collective, or all that another step reads and writes."""
        sizes = self.input_bytes, self.output_bytes
        return max(sizes) if self.is_collective else sum(sizes)

    @property
    def title(self) -> str:
        return f"{self.scheduler} kernel" if self.is_generated else self.name


@dataclass(frozen=True)
class When:
    """Does an action only at the sizes for which `applies` is not 0."""

    applies: int
    action: Allocate | RunKernel | RunOp


Action = When | Allocate | Constant | Resolve | MakeView | RunKernel | RunOp | Sum | WriteBack | Settle | Segment


class Instruction(NamedTuple):
    action: int
    operands: tuple[int, ...]
    results: tuple[int, ...]
    frees: tuple[int, ...] = ()  # the slots that nothing reads afterwards
    cell: int | None = None  # where in the arena an allocation may go


@dataclass(frozen=True)
class Cell:
    """A stretch of the arena, which values that only native code touches use one after another."""

    bytes: int
    is_summed: bool  # its values need to be tensors after all if the transport has no native sum


@dataclass(frozen=True)
class Listing:
    """Holds one rank's whole program. Its inputs arrive in the first slots."""

    actions: tuple[Action, ...]
    instructions: tuple[Instruction, ...]
    slots: int
    inputs: int
    outputs: tuple[int, ...]
    cells: tuple[Cell, ...]
    functions: tuple[Function, ...]
    whole: Segment  # describes the program itself
