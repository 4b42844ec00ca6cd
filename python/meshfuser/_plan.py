"""The one road through the compiler, and the plan that it ends in."""

import gc
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch

from meshfuser._codegen.kernel import Generated, Launch, generate, translation_unit
from meshfuser._codegen.routines import routine
from meshfuser._codegen.spares import FEW_AND_MANY_ROWS, spare_launches
from meshfuser._codegen.tiling import Buffers, Target
from meshfuser._core import Expr, Fusion, Layout, Val
from meshfuser._dtypes import Number
from meshfuser._lowering.localize import localize
from meshfuser._lowering.products import Chooser
from meshfuser._lowering.segment import segment
from meshfuser._lowering.steps import Alias, CallWrapper, Fused, HostProgram, Library, Step
from meshfuser._page import page
from meshfuser._runtime.backend import backend
from meshfuser._sharding.bind import bind
from meshfuser._sharding.decompose import decompose
from meshfuser._sharding.definition import Definition
from meshfuser._sharding.implicit import ImplicitMove, implicit_moves
from meshfuser._sharding.overlap import Phase, overlapped, sends
from meshfuser._sharding.propagate import propagate
from meshfuser._sharding.reshard import Reshard, size_in_bytes
from meshfuser._strides import Strides


@dataclass(frozen=True)
class Arguments:
    """All that a plan depends on besides the definition. What comes before `rank` is the same on every rank."""

    shapes: Sequence[Sequence[int]]  # global
    arrivals: Mapping[int, Layout]  # by position, the layouts of DTensors
    for_dtensors: bool  # outputs must lie as a DTensor can
    fuses: bool
    is_explicit: bool
    sizes_vary: bool
    model_arguments: int | None  # for a model, all of whose plain inputs are replicated: how many are its arguments
    scalars: Mapping[int, Number]  # by position, those that decide a shape
    ranks: Collection[int]  # all that take part
    rank: int
    device: torch.device
    strides: Sequence[Strides]
    misaligned: Sequence[int]  # the positions of inputs that do not start at a multiple of 16 bytes
    wrapper: CallWrapper | None = None


@dataclass(frozen=True)
class Collective:
    """One communication step. `bytes` is the size of the largest buffer that a rank sends or receives."""

    kind: str
    tensor: str
    mesh_axes: tuple[str, ...]
    bytes: int
    cause: str

    def __str__(self) -> str:
        along = f" along {', '.join(self.mesh_axes)}" if self.mesh_axes else ""
        cause = f"; from {self.cause}" if self.cause else ""
        return f"{self.kind} of {self.tensor}{along}, {self.bytes:,} bytes{cause}"


@dataclass(frozen=True)
class Kernel:
    """One generated kernel. `source` compiles by itself."""

    name: str
    kind: str
    source: str = field(repr=False)


class Plan:
    """What one call will do. Collectives are those of all ranks; kernels are this rank's."""

    def __init__(
        self,
        sharded: Fusion,
        annotated: Sequence[Val],
        rank: int,
        host: HostProgram,
        generated: Mapping[Step, Generated],
        target: Target,
        spares: Sequence[Launch],
    ) -> None:
        self._sharded, self._annotated, self._rank = sharded, annotated, rank
        self._host, self._generated, self._target, self._spares = host, generated, target, spares

    @cached_property
    def _implicit_moves(self) -> list[ImplicitMove]:
        return implicit_moves(self._sharded, self._annotated)

    @property
    def collectives(self) -> list[Collective]:
        """In the order in which they start."""
        started = [expr for expr, phase in overlapped(self._sharded) if phase is not Phase.FINISH]
        return [_collective(expr) for expr in started if sends(expr)]

    @property
    def kernels(self) -> list[Kernel]:
        return [
            Kernel(kernel.launches[0].name, kernel.kind, translation_unit(self._target, kernel.launches))
            for kernel in self._generated.values()
        ]

    def _returned(self) -> list[Val]:
        pairs = zip(self._sharded.outputs, self._sharded.aliases, strict=True)
        return [val for val, alias in pairs if not alias]

    def _describe(self, step: Step) -> str:
        results = ", ".join(map(str, step.writes))
        operands = ", ".join(val.name for val in step.reads)
        if isinstance(step, Alias):
            return f"{results} = {'view' if step.base else 'empty'}({operands})"
        if isinstance(step, Library) and step not in self._generated:
            return f"{results or 'nothing'} = {step.expr.call.describe(step.reads)}"
        return f"{results} = {self._generated[step].kind} kernel({operands})"

    def write_html(self, path: str | os.PathLike[str], *, title: str = "A meshfuser plan", summary: str = "") -> None:
        """One self-contained page that draws which rank holds which part, and this rank's steps."""

        def kind(step: Step) -> str:
            sends = isinstance(step, Library) and getattr(step.expr.call.op, "communicates", False)
            return "collective" if sends else "kernel" if step in self._generated else "library"

        steps = [(kind(step), self._describe(step)) for step in self._host.steps if not isinstance(step, Alias)]
        Path(path).write_text(page(title, summary, self._sharded.inputs, steps), encoding="utf-8")

    def __str__(self) -> str:
        vals = self._sharded.inputs + [val for expr in self._sharded.live_exprs() for val in expr.outputs]
        meshes = dict.fromkeys(str(val.layout.mesh) for val in vals if val.layout.mesh)
        sections = {
            f"shardings on {', '.join(meshes) or 'no mesh'}": str(self._sharded).splitlines(),
            "collectives": [str(collective) for collective in self.collectives],
            f"steps of rank {self._rank}": [self._describe(step) for step in self._host.steps],
        }
        return "\n".join("\n  ".join([f"{title}:", *(lines or ["none"])]) for title, lines in sections.items())


def _collective(expr: Expr) -> Collective:
    step: Reshard = expr.call.op
    return Collective(step.kind, str(expr.inputs[0]), step.axis_names, size_in_bytes(expr), step.cause)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """The passes make many objects and few cycles. Python's full collections would grow faster than the graph."""
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_garbage_collection()
def make_plan(definition: Definition, arguments: Arguments) -> Plan:
    """Generates source, but compiles and runs nothing."""
    device = backend(arguments.device)
    bound = propagate(bind(definition, arguments.shapes, arguments.scalars, arguments.arrivals, arguments.is_explicit))
    sharded, annotated = decompose(bound, arguments.for_dtensors)
    local, target = localize(sharded, arguments.rank, arguments.strides, len(arguments.ranks) > 1), device.target
    kernel_dtypes = device.kernel_dtypes if arguments.fuses else ()

    def lowered(is_ours: Chooser) -> tuple[HostProgram, Buffers]:
        host = segment(local, arguments.strides, kernel_dtypes, is_ours)
        return host, Buffers(host.strides, {host.inputs[position] for position in arguments.misaligned})

    host, buffers = lowered(target.multiplies)
    host.wrapper = arguments.wrapper
    generated: dict[Step, Generated] = {}
    for step in host.steps:
        if isinstance(step, Fused):
            generated[step] = generate(step.nest, target, buffers)
        elif isinstance(step, Library) and kernel_dtypes and (kernel := routine(step.expr, host.strides, target)):
            generated[step] = kernel
    # Other sizes may move a product between the library and a kernel, and with it what is fused.
    choosers = [lambda p, rows=rows: target.multiplies(replace(p, rows=rows)) for rows in FEW_AND_MANY_ROWS]
    others = map(lowered, choosers if arguments.sizes_vary else ())
    spares = spare_launches(((s.nest, b) for other, b in others for s in other.steps if isinstance(s, Fused)), target)
    return Plan(sharded, annotated, arguments.rank, host, generated, target, spares)
