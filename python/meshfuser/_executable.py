"""A definition, and the programs compiled from it so far."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from meshfuser import _dtensors, _profile, _torch
from meshfuser._core import Program, Signer
from meshfuser._explicit import Rules, current_rules
from meshfuser._inputs import Context, check_inputs, needs_resolving, resolved
from meshfuser._plan import Plan, make_plan
from meshfuser._runtime import world
from meshfuser._runtime.assemble import assemble
from meshfuser._sharding.definition import Definition

MAX_PROGRAMS = 256
PLAIN = Context()
_sign = Signer(Tensor).sign


@dataclass(frozen=True)
class Runnable:
    """A definition, compiled for one kind of inputs."""

    program: Program
    plan: Plan
    device: torch.device
    definition_id: int

    def run(self, inputs: list[Any], rules: Rules | None, compile_seconds: float = 0) -> list[Tensor]:
        if rules:
            rules.enforce(self.plan._implicit_moves)
        if _torch.is_any_autocast_enabled() and torch.is_autocast_enabled(self.device.type):
            with torch.autocast(self.device.type, enabled=False):  # it would change the dtypes of library calls
                return self.run(inputs, None, compile_seconds)
        if _profile.state.depth:
            return _profile.profiled(self.program, self.plan, self.device, inputs, self.definition_id, compile_seconds)
        return self.program.run(inputs)


def _flattened(inputs: Sequence[Any], context: Context) -> tuple[list[Any], Context]:
    """Spreads out the vectors, and replaces each DTensor by its shard, its global shape and its layout."""
    flat = [x for item in inputs for x in (item if isinstance(item, list | tuple) else [item])]
    for position, x in enumerate(flat):
        if isinstance(x, Tensor) and (x.layout is not torch.strided or x.is_nested):
            raise RuntimeError(f"input {position} must be a dense tensor, but is {x.layout}. Call .to_dense()")
    layouts = {i: _dtensors.layout_of(f"input {i}", x) for i, x in enumerate(flat) if _dtensors.is_dtensor(x)}
    if layouts:
        stated = context.global_shapes or [None] * len(flat)
        shapes = tuple(tuple(flat[i].shape) if i in layouts else shape for i, shape in enumerate(stated))
        context = replace(context, global_shapes=shapes, arrivals=tuple(layouts.items()))
    local = [x.to_local() if i in layouts else x for i, x in enumerate(flat)]
    # The result of one of torch's own collectives has no memory until it is waited for.
    return [x.wait() if isinstance(x, Tensor) and hasattr(x, "wait") else x for x in local], context


class Executable:
    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.last_plan: Plan | None = None
        self._version = -1
        self._shaping: list[int] = []
        self._programs: dict[Any, Runnable] = {}

    def _rank(self, context: Context) -> int:
        """A fusion with no mesh never waits for other ranks."""
        return world.world().rank if context.arrivals or self.definition.meshes() else 0

    def plan(
        self, inputs: Sequence[Any], context: Context, target: torch.device | None = None, rank: int | None = None
    ) -> Plan:
        inputs, context = _flattened(inputs, context)
        return make_plan(
            self.definition,
            check_inputs(self.definition, inputs, context, self._rank(context) if rank is None else rank, target),
        )

    def _key(self, inputs: list[Any], context: Context) -> Any:
        if self._version != self.definition.version:
            self._version, self._shaping, self._programs = self.definition.version, self.definition.shaping_inputs(), {}
        try:
            key = _sign(inputs, self._shaping), None if context is PLAIN else context
            hash(key)
        except (RuntimeError, IndexError, TypeError):
            return None  # the inputs are wrong, and checking them will say how
        return key

    def compile(self, inputs: list[Any], context: Context) -> Runnable:
        """`inputs` are plain tensors and numbers."""
        for val, mesh in self.definition.meshes():
            if max(mesh.ranks) >= (size := world.world().size):
                raise RuntimeError(
                    f"{self.definition.title(val)} is on {mesh}, but this job has only {size} rank{'s' * (size > 1)}. "
                    f"Launch it with `meshfuser run -n {max(mesh.ranks) + 1}`, or size the mesh from the Communicator"
                )
        arguments = check_inputs(self.definition, inputs, context, self._rank(context))
        plan = make_plan(self.definition, arguments)
        preparations = {position: resolved for position, x in enumerate(inputs) if needs_resolving(x)}
        program = assemble(plan._host, plan._generated, arguments.device, preparations, plan._spares)
        return Runnable(program, plan, arguments.device, self.definition.id)

    def is_compiled(self, inputs: Sequence[Any]) -> bool:
        return self._key(*_flattened(inputs, PLAIN)) in self._programs

    def run(self, inputs: Sequence[Any], context: Context = PLAIN) -> list[Tensor]:
        inputs = list(inputs)
        key = self._key(inputs, context)
        compiled, compile_seconds = self._programs.pop(key, None), 0.0
        if compiled is None:
            inputs, context = _flattened(inputs, context)
            key = self._key(inputs, context)
            compiled = self._programs.pop(key, None)
        if compiled is None:
            start = time.perf_counter()
            compiled = self.compile(inputs, context)
            compile_seconds = time.perf_counter() - start
            if len(self._programs) >= MAX_PROGRAMS:
                del self._programs[next(iter(self._programs))]
        if key is not None:
            self._programs[key] = compiled  # the most recently used is last
        self.last_plan = compiled.plan
        return compiled.run(inputs, current_rules(), compile_seconds)
