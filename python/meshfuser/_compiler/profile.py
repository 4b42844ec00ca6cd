"""Times each step of an execution, in the form of nvFuser's profiler."""

import itertools
import math
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from meshfuser._base.dtypes import itemsize
from meshfuser._compiler.pipeline import Lowered
from meshfuser._core import Program, Val
from meshfuser._lowering.localize import Exchange
from meshfuser._lowering.steps import Library, Step
from meshfuser._sharding.overlap import Phase


@dataclass(frozen=True)
class KernelProfile:
    """One kernel, library call or collective."""

    name: str
    segment_id: int
    time_ms: float
    scheduler: str
    input_bytes: int
    output_bytes: int


@dataclass(frozen=True)
class FusionProfile:
    """One execution."""

    fusion_id: int = -1
    kernel_profiles: list[KernelProfile] = field(default_factory=list)
    host_time_ms: float = 0
    compile_time_ms: float = 0
    input_bytes: int = 0
    output_bytes: int = 0

    @property
    def segments(self) -> int:
        return len(self.kernel_profiles)

    @property
    def kernel_time_ms(self) -> float:
        return sum(kernel.time_ms for kernel in self.kernel_profiles)


class _State(threading.local):
    depth = 0
    last = FusionProfile()


state = _State()


@contextmanager
def profiling() -> Iterator[None]:
    state.depth += 1
    try:
        yield
    finally:
        state.depth -= 1


def _bytes(vals: Iterable[Val]) -> int:
    return sum(math.prod(val.shape) * itemsize(val.dtype) for val in vals if not val.is_scalar)


def _segment(plan: Lowered, step: Step) -> tuple[str, str] | None:
    """A step's name and scheduler. Views, scalars and the start of a collective are no segments."""
    if step in plan.generated:
        return plan.generated[step].launches[0].name, plan.generated[step].kind
    if not isinstance(step, Library):
        return None
    op = step.expr.call.op
    if isinstance(op, Exchange) and op.communicates:
        return None if op.phase is Phase.START else (op.kind, "communication")
    return None if all(val.is_scalar for val in step.writes[:1]) else (op.name, "expr_eval")


def profiled(
    program: Program, plan: Lowered, device: torch.device, inputs: list[Any], fusion_id: int, compile_seconds: float
) -> list[torch.Tensor]:
    """On a GPU it waits after each step, so steps do not overlap as they otherwise would."""
    marks: list[float] = []

    def mark() -> None:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        marks.append(time.perf_counter() * 1e3)

    mark()
    results = program.run(inputs, mark)
    host, kernels = plan.host, list[KernelProfile]()
    for step, (start, end) in zip(host.steps, itertools.pairwise(marks), strict=True):
        if segment := _segment(plan, step):
            name, scheduler = segment
            kernels.append(
                KernelProfile(name, len(kernels), end - start, scheduler, _bytes(step.reads), _bytes(step.writes))
            )
    elapsed, sizes = time.perf_counter() * 1e3 - marks[0], (_bytes(host.inputs), _bytes(host.outputs))
    kernels = kernels or [KernelProfile("views", 0, elapsed, "expr_eval", *sizes)]
    state.last = FusionProfile(fusion_id, kernels, elapsed + compile_seconds * 1e3, compile_seconds * 1e3, *sizes)
    return results
