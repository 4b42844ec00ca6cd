"""A compiled program, and what surrounds each run of it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshfuser._base import _torch
from meshfuser._comm import world
from meshfuser._comm.checksums import Checksums
from meshfuser._comm.consistency import Checks, ConsistencyCheck, Fingerprint
from meshfuser._comm.transport import Group
from meshfuser._comm.watch import end_wait
from meshfuser._compiler import facts, profile
from meshfuser._compiler.explicit import Rules
from meshfuser._compiler.pipeline import Arguments, lower
from meshfuser._compiler.replicas import replicas
from meshfuser._core import Company, Program
from meshfuser._ir.definition import Definition
from meshfuser._runtime.assemble import assemble, load


class Runnable:
    """A definition, compiled for one kind of inputs. Making one involves no other rank."""

    def __init__(
        self,
        definition: Definition,
        arguments: Arguments,
        preparations: Mapping[int, Callable[[Tensor], Tensor]],
        group: Group,
    ) -> None:
        self.plan = plan = lower(definition, arguments)
        self.group, self._device, self._id = group, arguments.device, definition.id
        self._parts = plan.host, plan.generated, load(plan.generated, plan.spares, arguments.device)
        self._preparations = preparations
        self._check: ConsistencyCheck | None = None
        self._program = None if group else self._assembled(None)
        if group:
            self._job = world.world()
            self._fingerprint = Fingerprint(lambda: list(facts.facts(definition, arguments, plan.sharded)))
            self._definition, self._arguments = definition, arguments

    def _assembled(self, check: ConsistencyCheck | None) -> Program:
        return assemble(*self._parts, self._device, self._preparations, check)

    def run(self, inputs: list[Any], rules: Rules | None, compile_seconds: float = 0) -> list[Tensor]:
        if rules:
            rules.enforce(self.plan.implicit_moves)
        if not self.group:
            return self._run(inputs, compile_seconds)
        self._job.take_turn(self.group)
        try:
            if self._program is None:
                self._connect(inputs)
            elif self._check:
                self._check.starter(self._fingerprint)(inputs)  # the program settles it before it sends anything
            outputs = self._run(inputs, compile_seconds)
        except BaseException as error:
            self._break_off(error)
            raise
        self._job.turns.release()
        return outputs

    def _break_off(self, error: BaseException) -> None:
        try:
            self._check.break_off(error) if self._check else end_wait(error)
        finally:
            self._job.turns.release()

    def native_parts(self) -> tuple[Program, Company | None]:
        """What a later `run` comes to on the main thread, outside explicit mode, autocast and the profiler."""
        assert self._program is not None
        if not self.group:
            return self._program, None
        start: Callable[[list[Any]], object] = self._check.starter(self._fingerprint) if self._check else len
        turns = self._job.turns
        return self._program, Company(turns.try_to_acquire, turns.release, start, self._break_off)

    def is_forked(self) -> Callable[[], bool]:
        """Gives a getter, with no Python in it, of whether this process may no longer run the program."""
        return partial(getattr, self._job.turns, "is_forked") if self.group else bool

    def _fingerprints(self, check: ConsistencyCheck, inputs: list[Any]) -> Checksums:
        sharded, arguments = self.plan.sharded, self._arguments
        shared, _ = facts.shared_part(self._definition, arguments, sharded)
        found = replicas(sharded, shared, arguments, everything=check.checks is Checks.ALL_VALUES)
        tensors = {position: x for position, x in enumerate(inputs) if isinstance(x, Tensor)}
        on_gpu = {position for position, x in tensors.items() if not x.is_cpu}
        contiguous = {position for position, x in tensors.items() if x.is_contiguous()}
        return Checksums(found, arguments.rank, on_gpu, contiguous, check.rounds)

    def _connect(self, inputs: list[Any]) -> None:
        """Connections are made together, so the first run's check comes before everything."""
        check = self._job.check(self.group)
        if check.checks > Checks.PLANS:
            self._fingerprint.values = self._fingerprints(check, inputs)
        if check.checks:
            check.confirm(self._fingerprint, inputs=inputs)
            self._check = check
        self._program = self._assembled(self._check)

    def _run(self, inputs: list[Any], compile_seconds: float) -> list[Tensor]:
        assert self._program is not None
        if _torch.is_any_autocast_enabled() and torch.is_autocast_enabled(self._device.type):
            with torch.autocast(self._device.type, enabled=False):  # it would change the dtypes of library calls
                return self._run(inputs, compile_seconds)
        if profile.state.depth:
            return profile.profiled(self._program, self.plan, self._device, inputs, self._id, compile_seconds)
        return self._program.run(inputs)
