"""A compiled program, and what surrounds each run of it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshfuser import _claims, _profile, _torch
from meshfuser._core import Company, Program
from meshfuser._explicit import Rules
from meshfuser._plan import Arguments, make_plan
from meshfuser._replicas import replicas
from meshfuser._runtime import world
from meshfuser._runtime.agreement import Agreement, Checks, Claim
from meshfuser._runtime.assemble import assemble, load
from meshfuser._runtime.fingerprints import Fingerprints
from meshfuser._runtime.transport import Group
from meshfuser._runtime.watch import end_wait
from meshfuser._sharding.definition import Definition


class Runnable:
    """A definition, compiled for one kind of inputs. Making one involves no other rank."""

    def __init__(
        self,
        definition: Definition,
        arguments: Arguments,
        preparations: Mapping[int, Callable[[Tensor], Tensor]],
        group: Group,
    ) -> None:
        self.plan = plan = make_plan(definition, arguments)
        self.group, self._device, self._id = group, arguments.device, definition.id
        self._parts = plan._host, plan._generated, load(plan._generated, plan._spares, arguments.device)
        self._preparations = preparations
        self._agreement: Agreement | None = None
        self._program = None if group else self._assembled(None)
        if group:
            self._job = world.world()
            self._claim = Claim(lambda: list(_claims.facts(definition, arguments, plan._sharded)))
            self._definition, self._arguments = definition, arguments

    def _assembled(self, agreement: Agreement | None) -> Program:
        return assemble(*self._parts, self._device, self._preparations, agreement)

    def run(self, inputs: list[Any], rules: Rules | None, compile_seconds: float = 0) -> list[Tensor]:
        if rules:
            rules.enforce(self.plan._implicit_moves)
        if not self.group:
            return self._run(inputs, compile_seconds)
        self._job.take_turn(self.group)
        try:
            if self._program is None:
                self._connect(inputs)
            elif self._agreement:
                self._agreement.starter(self._claim)(inputs)  # the program settles it before it sends anything
            outputs = self._run(inputs, compile_seconds)
        except BaseException as error:
            self._break_off(error)
            raise
        self._job.turns.release()
        return outputs

    def _break_off(self, error: BaseException) -> None:
        try:
            self._agreement.break_off(error) if self._agreement else end_wait(error)
        finally:
            self._job.turns.release()

    def native_parts(self) -> tuple[Program, Company | None]:
        """What a later `run` comes to on the main thread, outside explicit mode, autocast and the profiler."""
        assert self._program is not None
        if not self.group:
            return self._program, None
        start: Callable[[list[Any]], object] = self._agreement.starter(self._claim) if self._agreement else len
        turns = self._job.turns
        return self._program, Company(turns.try_to_acquire, turns.release, start, self._break_off)

    def is_forked(self) -> Callable[[], bool]:
        """Gives a getter, with no Python in it, of whether this process may no longer run the program."""
        return partial(getattr, self._job.turns, "is_forked") if self.group else bool

    def _fingerprints(self, agreement: Agreement, inputs: list[Any]) -> Fingerprints:
        sharded, arguments = self.plan._sharded, self._arguments
        shared, _ = _claims.shared_part(self._definition, arguments, sharded)
        found = replicas(sharded, shared, arguments, everything=agreement.checks is Checks.ALL_VALUES)
        tensors = {position: x for position, x in enumerate(inputs) if isinstance(x, Tensor)}
        on_gpu = {position for position, x in tensors.items() if not x.is_cpu}
        contiguous = {position for position, x in tensors.items() if x.is_contiguous()}
        return Fingerprints(found, arguments.rank, on_gpu, contiguous, agreement.ballots)

    def _connect(self, inputs: list[Any]) -> None:
        """Connections are made together, so the first run's check comes before everything."""
        agreement = self._job.agreement(self.group)
        if agreement.checks > Checks.PLANS:
            self._claim.values = self._fingerprints(agreement, inputs)
        if agreement.checks:
            agreement.confirm(self._claim, inputs=inputs)
            self._agreement = agreement
        self._program = self._assembled(self._agreement)

    def _run(self, inputs: list[Any], compile_seconds: float) -> list[Tensor]:
        assert self._program is not None
        if _torch.is_any_autocast_enabled() and torch.is_autocast_enabled(self._device.type):
            with torch.autocast(self._device.type, enabled=False):  # it would change the dtypes of library calls
                return self._run(inputs, compile_seconds)
        if _profile.state.depth:
            return _profile.profiled(self._program, self.plan, self._device, inputs, self._id, compile_seconds)
        return self._program.run(inputs)
