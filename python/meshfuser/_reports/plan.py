"""Defines `Plan`, the public description of what a call does."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from meshfuser._codegen.kernel import translation_unit
from meshfuser._compiler.pipeline import Lowered
from meshfuser._core import Fusion, Val, mesh_axis_name
from meshfuser._ir.call import PlannedCall
from meshfuser._lowering.fetching import Errand, Fetch, Prefetch, Remotes, StoreOp, with_errands
from meshfuser._lowering.routing import Routes
from meshfuser._lowering.steps import Alias, Invocation, Library, Step
from meshfuser._reports.names import folded_text
from meshfuser._reports.page import page
from meshfuser._runtime.buffers import memory_by_step
from meshfuser._runtime.linearize import linearize
from meshfuser._sharding.joint import Joint, Message, messages, travelling_rows
from meshfuser._sharding.overlap import Phase, overlapped, sends
from meshfuser._sharding.propagate import cuts
from meshfuser._sharding.reshard import size_in_bytes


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


class Traffic(Protocol):
    """Describes what a data-parallel model's store sends."""

    axis_names: Mapping[str, str]  # the whole mesh's name for each axis of a replica's mesh
    data_axis_names: tuple[str, ...]

    def collectives(self, op: StoreOp) -> list[Collective]: ...


class Plan:
    """What one call will do. Collectives are those of all ranks; kernels are this rank's."""

    def __init__(self, lowered: Lowered, traffic: Traffic | None = None) -> None:
        self._lowered, self._traffic = lowered, traffic

    @property
    def collectives(self) -> list[Collective]:
        """Lists the collectives in the order in which they start."""
        found: list[Collective] = []
        names = self._traffic.axis_names if self._traffic else {}
        prefetched = None
        sharded, remotes = self._lowered.sharded, self._lowered.remotes
        for x in _collectives(sharded, {}, remotes, remotes.routes(sharded)):
            if isinstance(x, Message):
                axes = self._traffic.data_axis_names if self._traffic else ()
                found.append(Collective(x.kind, str(x.val), axes, x.bytes, "data_parallel"))
            elif isinstance(x, Collective):
                found.append(replace(x, mesh_axes=tuple(names.get(axis, axis) for axis in x.mesh_axes)))
            elif isinstance(x, Fetch) and x.numbers == prefetched:
                prefetched = None
            elif self._traffic:
                found += self._traffic.collectives(x)
                prefetched = x.numbers if isinstance(x, Prefetch) else prefetched
        return found

    @property
    def kernels(self) -> list[Kernel]:
        generated, target = self._lowered.generated, self._lowered.target
        described = {
            step: Kernel(kernel.launches[0].name, kernel.kind, translation_unit(target, kernel.launches))
            for step, kernel in generated.items()
        }
        return [described[step] for step in self._lowered.host.written_out() if step in described]

    def _describe(self, step: Step) -> str:
        results = ", ".join(map(str, step.writes))
        operands = ", ".join(val.name for val in step.reads)
        if isinstance(step, Alias):
            return f"{results} = {'view' if step.base else 'empty'}({operands})"
        if isinstance(step, Library) and step not in self._lowered.generated:
            return f"{results or 'nothing'} = {step.expr.call.describe(step.reads)}"
        return f"{results} = {self._lowered.generated[step].kind} kernel({operands})"

    def _programs(self) -> dict[str, Sequence[Step]]:
        """Gives this rank's steps, and then those of each body that they call, by title."""
        host = self._lowered.host
        programs: dict[str, Sequence[Step]] = {f"steps of rank {self._lowered.rank}": host.steps}
        bodies = {x.program: x.expr.call.op.title for x in host.steps if isinstance(x, Invocation)}
        for number, (body, title) in enumerate(bodies.items(), 1):
            name = f"steps within {title}"
            programs[f"{name} ({number})" if name in programs else name] = body.steps
        return programs

    def _kind(self, step: Step) -> str:
        if isinstance(step, Invocation):
            return "call"
        op = step.expr.call.op if isinstance(step, Library) else None
        if isinstance(op, StoreOp) or getattr(op, "communicates", False):
            return "collective"
        return "kernel" if step in self._lowered.generated else "library"

    def write_html(self, path: str | os.PathLike[str], *, title: str = "A meshfuser plan", summary: str = "") -> None:
        """Writes one self-contained page, which draws each rank's parts, and this rank's memory and steps."""
        lowered = self._lowered
        programs = {
            name: [(self._kind(step), self._describe(step)) for step in steps if not isinstance(step, Alias)]
            for name, steps in self._programs().items()
        }
        memory = memory_by_step(linearize(lowered.host, lowered.generated))
        Path(path).write_text(page(title, summary, lowered.sharded.inputs, memory, programs), encoding="utf-8")

    def __str__(self) -> str:
        sharded = self._lowered.sharded
        exprs = sharded.live_exprs()
        vals = sharded.inputs + [val for expr in exprs for val in expr.outputs]
        meshes = dict.fromkeys(str(val.layout.mesh) for val in vals if val.layout.mesh)
        sections = [(f"shardings on {', '.join(meshes) or 'no mesh'}", str(sharded).splitlines())]
        for op in dict.fromkeys(expr.call.op for expr in exprs if isinstance(expr.call.op, PlannedCall)):
            sections.append((f"shardings within {op.title}", str(op.body).splitlines()))
        sections.append(("collectives", list(map(str, self.collectives))))
        sections += [(title, list(map(self._describe, steps))) for title, steps in self._programs().items()]
        return "\n".join("\n  ".join([f"{title}:", *(folded_text(lines) or ["none"])]) for title, lines in sections)


def _collectives(
    sharded: Fusion, given: Mapping[Val, Val], remotes: Remotes, routes: Routes
) -> Iterator[Collective | StoreOp | Message]:
    """Yields the steps of a graph that communicate. A Message stands for rows that go to a store's experts.

    For the body of a call, `given` has the operand for each input, which is the one to name.
    """
    for step in filter(None, with_errands(sharded, overlapped(sharded), remotes)):
        if isinstance(step, Errand):
            yield step.op
            continue
        expr, phase = step
        op = expr.call.op
        if isinstance(op, PlannedCall):
            yield from _collectives(
                op.body, dict(zip(op.body.inputs, expr.inputs, strict=True)), Remotes(), routes.within(expr)
            )
        elif routes.takes(expr):
            yield from travelling_rows(expr, op)
        elif isinstance(op, Joint):
            for kind, val, size in messages(expr):
                yield Collective(kind, str(given.get(val, val)), tuple(map(mesh_axis_name, op.axes)), size, op.cause)
        elif sends(expr) and phase is not Phase.FINISH:
            tensor, cause = given.get(expr.inputs[0], expr.inputs[0]), op.cause
            for inner, outer in given.items():
                if cause.endswith(inner.name) and cause in (cut.cause for cut in cuts(inner.layout).values()):
                    cause = cause.removesuffix(inner.name) + outer.name
                    break
            yield Collective(op.kind, str(tensor), op.axis_names, size_in_bytes(expr), cause)
