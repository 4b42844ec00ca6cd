"""Runs a compiled program, with the ranks' check, the profiler and CUDA graphs around it."""

from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from meshfuser._base import _torch
from meshfuser._base.symbols import Template
from meshfuser._comm import world
from meshfuser._comm.checksums import Checksums
from meshfuser._comm.consistency import Checks, ConsistencyCheck, Fact, Fingerprint
from meshfuser._comm.transport import Group
from meshfuser._comm.watch import end_wait
from meshfuser._compiler import facts
from meshfuser._compiler.explicit import Rules
from meshfuser._compiler.pipeline import Arguments, Lowered, lower
from meshfuser._compiler.plans import CompiledPlan, Returned
from meshfuser._core import Company, Program, Values
from meshfuser._ir.definition import Definition
from meshfuser._runtime import profile, replay
from meshfuser._runtime.assemble import Assembler

Starter = Callable[[list[Any]], object]
_no_check: Starter = len  # does nothing, and runs no Python


def _sentences(source: Callable[[], tuple[Definition, Arguments]]) -> list[Fact]:
    definition, arguments = source()
    found = facts.facts(definition, arguments, lower(definition, arguments).sharded)
    return [(str(compared), sentence()) for compared, sentence in found]


class LoadedPlan:
    """Holds a plan whose kernels are compiled. Making one involves no other rank."""

    def __init__(
        self, plan: CompiledPlan, device: torch.device, ranks: Collection[int], fusion_id: int, written: Collection[int]
    ) -> None:
        self.plan, self.device, self.fusion_id, self.written = plan, device, fusion_id, written
        self.group: Group = world.world().group(ranks) if len(ranks) > 1 else ()
        self.assembler = Assembler(plan.listing, device)
        self.kinds, self.replicas = Template(plan.kinds), Template(plan.replicas)


class Runnable:
    """Runs a plan at one set of sizes. Making one involves no other rank."""

    def __init__(self, loaded: LoadedPlan, values: Values, source: Callable[[], tuple[Definition, Arguments]]) -> None:
        """`source` gives what the plan was made from, at these sizes."""
        self._loaded, self._values, self._source = loaded, values, source
        self.group, self._device = loaded.group, loaded.device
        self._check: ConsistencyCheck | None = None
        self._program: Program | None = None
        self._replayer: replay.Replayer | None = None
        if not self.group:
            self._assemble()
        else:
            assert loaded.plan.digest is not None
            self._job = world.world()
            self._fingerprint = Fingerprint(partial(_sentences, source), digest=loaded.plan.digest.at(values))

    def _assemble(self) -> None:
        assembler, values, check = self._loaded.assembler, self._values, self._check
        self._program = assembler.assemble(values, check)
        if assembler.graphs and replay.are_allowed() and (check or not self.group):
            written = self._loaded.written
            self._replayer = replay.Replayer(assembler.graphs, self._program, assembler, values, written, check)

    @cached_property
    def lowered(self) -> Lowered:
        """Lowers the definition again, for callers that need its graphs, which a plan does not keep."""
        return lower(*self._source())

    def returned(self) -> list[Returned]:
        kinds = self._loaded.kinds.at(self._values)
        return [kinds[number] for number in self._loaded.plan.returned]

    def run(
        self, inputs: list[Any], rules: Rules | None, compile_seconds: float = 0, may_start_again: bool = False
    ) -> list[Tensor]:
        if rules:
            rules.enforce(self.lowered.implicit_moves)
        if not self.group:
            return self._run(_no_check, inputs, compile_seconds)
        self._job.take_turn(self.group)
        try:
            if self._program is None:
                self._connect(inputs, may_start_again)
                outputs = self._run(_no_check, inputs, compile_seconds)
            else:
                outputs = self._run(self._starter(may_start_again), inputs, compile_seconds)
        except BaseException as error:
            self._break_off(error)
            raise
        self._job.turns.release()
        return outputs

    def _starter(self, may_start_again: bool) -> Starter:
        """Gives the start of a call's check. The program settles that before it sends anything."""
        if not self._check:
            return _no_check
        return self._check.starter(self._provisional if may_start_again else self._fingerprint)

    def _break_off(self, error: BaseException) -> None:
        try:
            if self._check:
                self._check.break_off(error)
            else:
                end_wait(error)
        finally:
            self._job.turns.release()

    def native_parts(self) -> tuple[object, Company | None]:
        """Gives the program, and the functions that go around it on several ranks, for native code to call.

        They do what a later `run` would on the main thread, outside explicit mode, autocast and the profiler.
        """
        program: object = self._program
        start = self._starter(may_start_again=True)
        if self._replayer:
            program, start = partial(self._replayer.run, start), _no_check
        if not self.group:
            return program, None
        turns = self._job.turns
        return program, Company(turns.try_to_acquire, turns.release, start, self._break_off)

    def is_forked(self) -> Callable[[], bool]:
        """Gives a getter, with no Python in it, of whether this process may no longer run the program."""
        return partial(getattr, self._job.turns, "is_forked") if self.group else bool

    def _fingerprints(self, check: ConsistencyCheck, inputs: list[Any]) -> Checksums:
        replicas = self._loaded.replicas
        if check.checks is Checks.ALL_VALUES:
            replicas = Template(self._loaded.plan.all_replicas)
        found = replicas.at(self._values)
        tensors = {x.position: inputs[x.position] for x in found if isinstance(inputs[x.position], Tensor)}
        on_gpu = {position for position, x in tensors.items() if not x.is_cpu}
        contiguous = {position for position, x in tensors.items() if x.is_contiguous()}
        return Checksums(found, self._job.rank, on_gpu, contiguous, check.rounds)

    def _connect(self, inputs: list[Any], may_start_again: bool) -> None:
        """Runs the first call's check, and only then assembles the program, since that connects to other ranks."""
        check = self._job.check(self.group)
        if check.checks > Checks.PLANS:
            self._fingerprint.values = self._fingerprints(check, inputs)
        self._provisional = self._fingerprint.provisional()
        if check.checks:
            check.confirm(self._provisional if may_start_again else self._fingerprint, inputs=inputs)
            self._check = check
        self._assemble()

    def _run(self, start_check: Starter, inputs: list[Any], compile_seconds: float) -> list[Tensor]:
        assert self._program is not None
        if _torch.is_any_autocast_enabled() and torch.is_autocast_enabled(self._device.type):
            with torch.autocast(self._device.type, enabled=False):  # it would change the dtypes of library calls
                return self._run(start_check, inputs, compile_seconds)
        if profile.state.depth or _torch.is_profiling():
            start_check(inputs)
            listing, number = self._loaded.plan.listing, self._loaded.fusion_id
            if not profile.state.depth:
                return profile.in_ranges(self._program, listing, self._values, inputs)
            return profile.profiled(self._program, listing, self._values, self._device, inputs, number, compile_seconds)
        if self._replayer:
            return self._replayer.run(start_check, inputs)
        start_check(inputs)
        return self._program.run(inputs)
