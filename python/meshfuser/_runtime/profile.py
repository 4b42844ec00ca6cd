"""Shows each step of an execution to nvFuser's profiler and to torch's."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from meshfuser._base import _torch
from meshfuser._base.symbols import Template
from meshfuser._core import Program, Values
from meshfuser._runtime.instructions import Listing, Segment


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


def _range_name(step: Segment) -> str:
    symbol = f" {step.name}" if step.is_generated else ""  # as a GPU's own trace names it
    size = f"{step.bytes:,} bytes" if step.bytes else ""  # a prefetch's are counted at its fetch
    details = ", ".join(filter(None, [size, step.origin]))
    return f"meshfuser::{step.title}{symbol}" + (f" ({details})" if details else "")


def in_ranges(
    program: Program,
    listing: Listing,
    values: Values,
    inputs: list[Any],
    observe: Callable[[int], None] = lambda number: None,
) -> list[torch.Tensor]:
    """Runs a program with a range of torch's profiler around each step. Under `emit_nvtx`, those are NVTX ranges."""
    names = {n: _range_name(Template(x).at(values)) for n, x in enumerate(listing.actions) if isinstance(x, Segment)}
    coming = (names[x.action] for x in listing.instructions if x.action in names)
    with ExitStack() as current:

        def begin_next() -> None:
            current.close()
            if name := next(coming, None):
                current.enter_context(torch.profiler.record_function(name))

        def after(number: int) -> None:
            observe(number)
            if number in names:
                begin_next()

        begin_next()
        return program.run(inputs, after)


def profiled(
    program: Program,
    listing: Listing,
    values: Values,
    device: torch.device,
    inputs: list[Any],
    fusion_id: int,
    compile_seconds: float,
) -> list[torch.Tensor]:
    """Runs a program, and leaves its profile in `state`. On a GPU it waits after each step, so steps do not overlap."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() * 1e3

    ends: list[tuple[Segment, float]] = []

    def observe(number: int) -> None:
        if isinstance(action := listing.actions[number], Segment):
            ends.append((action, now()))

    start = previous = now()
    results = (
        in_ranges(program, listing, values, inputs, observe) if _torch.is_profiling() else program.run(inputs, observe)
    )
    finish, kernels = now(), list[KernelProfile]()
    for segment, end in ends or [(listing.whole, finish)]:
        x = Template(segment).at(values)
        kernels.append(KernelProfile(x.name, len(kernels), end - previous, x.scheduler, x.input_bytes, x.output_bytes))
        previous = end
    whole, compiling = Template(listing.whole).at(values), compile_seconds * 1e3
    elapsed = finish - start + compiling
    state.last = FusionProfile(fusion_id, kernels, elapsed, compiling, whole.input_bytes, whole.output_bytes)
    return results
