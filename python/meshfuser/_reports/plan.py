"""The public description of what a call does."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from meshfuser._codegen.kernel import translation_unit
from meshfuser._compiler.pipeline import Lowered
from meshfuser._core import Expr
from meshfuser._lowering.steps import Alias, Library, Step
from meshfuser._reports.page import page
from meshfuser._sharding.overlap import Phase, overlapped, sends
from meshfuser._sharding.reshard import Reshard, size_in_bytes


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

    def __init__(self, lowered: Lowered) -> None:
        self._lowered = lowered

    @property
    def collectives(self) -> list[Collective]:
        """In the order in which they start."""
        started = [expr for expr, phase in overlapped(self._lowered.sharded) if phase is not Phase.FINISH]
        return [_collective(expr) for expr in started if sends(expr)]

    @property
    def kernels(self) -> list[Kernel]:
        return [
            Kernel(kernel.launches[0].name, kernel.kind, translation_unit(self._lowered.target, kernel.launches))
            for kernel in self._lowered.generated.values()
        ]

    def _describe(self, step: Step) -> str:
        results = ", ".join(map(str, step.writes))
        operands = ", ".join(val.name for val in step.reads)
        if isinstance(step, Alias):
            return f"{results} = {'view' if step.base else 'empty'}({operands})"
        if isinstance(step, Library) and step not in self._lowered.generated:
            return f"{results or 'nothing'} = {step.expr.call.describe(step.reads)}"
        return f"{results} = {self._lowered.generated[step].kind} kernel({operands})"

    def write_html(self, path: str | os.PathLike[str], *, title: str = "A meshfuser plan", summary: str = "") -> None:
        """One self-contained page that draws which rank holds which part, and this rank's steps."""

        def kind(step: Step) -> str:
            sends = isinstance(step, Library) and getattr(step.expr.call.op, "communicates", False)
            return "collective" if sends else "kernel" if step in self._lowered.generated else "library"

        steps = [(kind(step), self._describe(step)) for step in self._lowered.host.steps if not isinstance(step, Alias)]
        Path(path).write_text(page(title, summary, self._lowered.sharded.inputs, steps), encoding="utf-8")

    def __str__(self) -> str:
        vals = self._lowered.sharded.inputs + [
            val for expr in self._lowered.sharded.live_exprs() for val in expr.outputs
        ]
        meshes = dict.fromkeys(str(val.layout.mesh) for val in vals if val.layout.mesh)
        sections = {
            f"shardings on {', '.join(meshes) or 'no mesh'}": str(self._lowered.sharded).splitlines(),
            "collectives": [str(collective) for collective in self.collectives],
            f"steps of rank {self._lowered.rank}": [self._describe(step) for step in self._lowered.host.steps],
        }
        return "\n".join("\n  ".join([f"{title}:", *(lines or ["none"])]) for title, lines in sections.items())


def _collective(expr: Expr) -> Collective:
    step: Reshard = expr.call.op
    return Collective(step.kind, str(expr.inputs[0]), step.axis_names, size_in_bytes(expr), step.cause)
