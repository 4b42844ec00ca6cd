"""Calls the compiler's passes in order, from a definition to generated source."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from meshfuser._base.collector import without_garbage_collection
from meshfuser._base.dtypes import Number
from meshfuser._base.strides import Strides
from meshfuser._codegen.kernel import Generated, generate
from meshfuser._codegen.routines import routine
from meshfuser._codegen.tiling import Buffers, Target
from meshfuser._core import Fusion, Layout, Val
from meshfuser._ir.definition import Definition
from meshfuser._lowering.fetching import Remotes
from meshfuser._lowering.localize import localize
from meshfuser._lowering.segment import segment
from meshfuser._lowering.steps import CallWrapper, Fused, HostProgram, Library, Step
from meshfuser._runtime.backend import backend
from meshfuser._sharding.bind import bind
from meshfuser._sharding.decompose import decompose
from meshfuser._sharding.implicit import ImplicitMove, implicit_moves
from meshfuser._sharding.propagate import propagate


@dataclass(frozen=True)
class Arguments:
    """Holds all that a plan depends on besides the definition. The fields before `rank` are alike on all ranks."""

    shapes: Sequence[Sequence[int]]  # global
    arrivals: Mapping[int, Layout]  # by position, the layouts of DTensors
    for_dtensors: bool  # outputs must lie as a DTensor can
    fuses: bool
    is_explicit: bool
    model_arguments: int | None  # for a model, all of whose plain inputs are replicated: how many are its arguments
    scalars: Mapping[int, Number]  # by position, those that decide a shape
    ranks: Collection[int]  # all that take part
    remotes: Remotes
    shards_sequences: bool
    rank: int
    device: torch.device
    strides: Sequence[Strides]
    misaligned: Sequence[int]  # the positions of inputs that do not start at a multiple of 16 bytes
    unresolved: Sequence[int]  # likewise, of those that are not plain memory
    copied: Sequence[int]  # and of those among them that are negated, conjugated or on another device
    ndims: Sequence[int]  # of the tensors that were given, which for a rank outside their mesh are placeholders
    are_apart: bool  # no input that is written shares its memory with another
    wrapper: CallWrapper | None = None


@dataclass(frozen=True)
class Lowered:
    """Holds what the passes have made of a definition, for one rank."""

    sharded: Fusion
    annotated: Sequence[Val]  # the values of `sharded` that lie as the user said
    remotes: Remotes
    rank: int
    host: HostProgram
    generated: Mapping[Step, Generated]
    target: Target

    @cached_property
    def implicit_moves(self) -> list[ImplicitMove]:
        return implicit_moves(self.sharded, self.annotated)

    def returned(self) -> list[Val]:
        pairs = zip(self.sharded.outputs, self.sharded.aliases, strict=True)
        return [val for val, alias in pairs if not alias]


@without_garbage_collection()
def lower(definition: Definition, arguments: Arguments) -> Lowered:
    """Lowers a definition for one rank, as far as its kernels' source. It compiles and runs nothing."""
    device = backend(arguments.device)
    bound = bind(definition, arguments.shapes, arguments.scalars, arguments.arrivals, arguments.is_explicit)
    sharded, annotated = decompose(propagate(bound, arguments.shards_sequences), arguments.for_dtensors)
    local = localize(sharded, arguments.rank, arguments.strides, len(arguments.ranks) > 1, arguments.remotes)
    target = device.target
    kernel_dtypes = device.kernel_dtypes if arguments.fuses else ()
    host = segment(
        local, arguments.strides, arguments.misaligned, kernel_dtypes, target.multiplies, arguments.are_apart
    )
    generated: dict[Step, Generated] = {}
    for program in (host, *host.bodies()):
        buffers = Buffers(program.strides, program.misaligned)
        for step in program.steps:
            if isinstance(step, Fused | Library) and step.nest:
                generated[step] = generate(step.nest, target, buffers)
            elif (
                isinstance(step, Library) and kernel_dtypes and (kernel := routine(step.expr, program.strides, target))
            ):
                generated[step] = kernel
    return Lowered(sharded, annotated, arguments.remotes, arguments.rank, host, generated, target)
