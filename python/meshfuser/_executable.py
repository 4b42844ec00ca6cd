"""A definition, and the programs compiled from it so far."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshfuser._core import Program, signature
from meshfuser._inputs import GlobalShapes, check_inputs, needs_resolving, resolved
from meshfuser._plan import Plan, make_plan
from meshfuser._runtime import world
from meshfuser._runtime.assemble import assemble
from meshfuser._sharding.definition import Definition

MAX_PROGRAMS = 256


def _is_dtensor(x: Any) -> bool:
    return isinstance(x, Tensor) and hasattr(x, "device_mesh")


def _flattened(inputs: Sequence[Any], global_shapes: GlobalShapes) -> tuple[list[Any], GlobalShapes]:
    """Spreads out the vectors, and replaces each DTensor by its shard and its global shape."""
    flat = [x for item in inputs for x in (item if isinstance(item, list | tuple) else [item])]
    for position, x in enumerate(flat):
        if isinstance(x, Tensor) and (x.layout is not torch.strided or x.is_nested):
            raise RuntimeError(f"input {position} must be a dense tensor, but is {x.layout}. Call .to_dense()")
    if any(map(_is_dtensor, flat)):
        stated = global_shapes or [None] * len(flat)
        global_shapes = [x.shape if _is_dtensor(x) else shape for x, shape in zip(flat, stated, strict=True)]
    return [x.to_local() if _is_dtensor(x) else x for x in flat], global_shapes


class Executable:
    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.last_plan: Plan | None = None
        self._version = -1
        self._shaping: list[int] = []
        self._programs: dict[Any, tuple[Program, Plan, str]] = {}

    def _rank(self) -> int:
        """A fusion with no mesh never waits for other ranks."""
        return world.world().rank if self.definition.meshes() else 0

    def plan(self, inputs: Sequence[Any], global_shapes: GlobalShapes, target: torch.device | None) -> Plan:
        inputs, global_shapes = _flattened(inputs, global_shapes)
        arguments = check_inputs(self.definition, inputs, global_shapes, self._rank(), target=target)
        return make_plan(self.definition, arguments)

    def _key(self, inputs: list[Any], global_shapes: GlobalShapes, device: torch.device | None) -> Any:
        if self._version != self.definition.version:
            self._version, self._shaping, self._programs = (
                self.definition.version,
                self.definition.shaping_inputs(),
                {},
            )
        try:
            shapes = global_shapes and tuple(shape and tuple(shape) for shape in global_shapes)
            key = signature(inputs, Tensor, self._shaping), shapes, device
            hash(key)
        except (RuntimeError, IndexError, TypeError):
            return None  # the inputs are wrong, and checking them will say how
        return key

    def _compile(
        self, inputs: list[Any], global_shapes: GlobalShapes, device: torch.device | None
    ) -> tuple[Program, Plan, str]:
        for val, mesh in self.definition.meshes():
            if max(mesh.ranks) >= (size := world.world().size):
                raise RuntimeError(
                    f"{self.definition.title(val)} is on {mesh}, but this job has only {size} rank{'s' * (size > 1)}. "
                    f"Launch it with `meshfuser run -n {max(mesh.ranks) + 1}`, or size the mesh from the Communicator"
                )
        arguments = check_inputs(self.definition, inputs, global_shapes, self._rank(), device)
        plan = make_plan(self.definition, arguments)
        preparations = {position: resolved for position, x in enumerate(inputs) if needs_resolving(x)}
        program = assemble(
            plan._host,
            plan._generated,
            arguments.device,
            lambda group: world.world().transport(group, arguments.device),
            preparations,
        )
        return program, plan, arguments.device.type

    def is_compiled(self, inputs: Sequence[Any]) -> bool:
        return self._key(*_flattened(inputs, None), None) in self._programs

    def run(
        self, inputs: Sequence[Any], global_shapes: GlobalShapes = None, device: torch.device | None = None
    ) -> list[Tensor]:
        inputs = list(inputs)
        key = self._key(inputs, global_shapes, device)
        entry = self._programs.pop(key, None)
        if entry is None:
            inputs, global_shapes = _flattened(inputs, global_shapes)
            key = self._key(inputs, global_shapes, device)
            entry = self._programs.pop(key, None) or self._compile(inputs, global_shapes, device)
            if len(self._programs) >= MAX_PROGRAMS:
                del self._programs[next(iter(self._programs))]
        if key is not None:
            self._programs[key] = entry  # the most recently used is last
        program, self.last_plan, device_type = entry
        if torch.is_autocast_enabled(device_type):  # it would change the dtypes of library calls
            with torch.autocast(device_type, enabled=False):
                return program.run(inputs)
        return program.run(inputs)
