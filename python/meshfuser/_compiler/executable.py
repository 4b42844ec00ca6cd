"""A definition, and the programs compiled from it so far."""

import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from meshfuser._comm import failures, world
from meshfuser._compiler import dtensors
from meshfuser._compiler.explicit import current_rules
from meshfuser._compiler.inputs import CallOptions, check_inputs, needs_resolving, resolved
from meshfuser._compiler.pipeline import Lowered, lower
from meshfuser._compiler.runnable import Runnable
from meshfuser._core import Signer, checks_started
from meshfuser._ir.definition import Definition
from meshfuser._runtime.memory import release_holes

MAX_PROGRAMS = 256
PLAIN = CallOptions()
_sign = Signer(Tensor).sign


def _flattened(inputs: Sequence[Any], options: CallOptions) -> tuple[list[Any], CallOptions]:
    """Spreads out the vectors, and replaces each DTensor by its shard, its global shape and its layout."""
    flat = [x for item in inputs for x in (item if isinstance(item, list | tuple) else [item])]
    for position, x in enumerate(flat):
        if isinstance(x, Tensor) and (x.layout is not torch.strided or x.is_nested):
            raise RuntimeError(f"input {position} must be a dense tensor, but is {x.layout}. Call .to_dense()")
    layouts = {i: dtensors.layout_of(f"input {i}", x) for i, x in enumerate(flat) if dtensors.is_dtensor(x)}
    if layouts:
        stated = options.global_shapes or [None] * len(flat)
        shapes = tuple(tuple(flat[i].shape) if i in layouts else shape for i, shape in enumerate(stated))
        options = replace(options, global_shapes=shapes, arrivals=tuple(layouts.items()))
    local = [x.to_local() if i in layouts else x for i, x in enumerate(flat)]
    # The result of one of torch's own collectives has no memory until it is waited for.
    return [x.wait() if isinstance(x, Tensor) and hasattr(x, "wait") else x for x in local], options


class Executable:
    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.last_plan: Lowered | None = None
        self._version = -1
        self._shaping: list[int] = []
        self._programs = OrderedDict[Any, Runnable]()  # the most recently used is last
        self._compiling = threading.Lock()

    def _rank(self, options: CallOptions) -> int:
        """A fusion with no mesh never waits for other ranks."""
        return world.world().rank if options.arrivals or self.definition.meshes() else 0

    def plan(
        self, inputs: Sequence[Any], options: CallOptions, target: torch.device | None = None, rank: int | None = None
    ) -> Lowered:
        inputs, options = _flattened(inputs, options)
        return lower(
            self.definition,
            check_inputs(self.definition, inputs, options, self._rank(options) if rank is None else rank, target),
        )

    def _key(self, inputs: list[Any], options: CallOptions) -> Any:
        if self._version != self.definition.version:
            self._shaping, self._programs = self.definition.shaping_inputs(), OrderedDict()
            self._version = self.definition.version
        try:
            key = _sign(inputs, self._shaping), None if options is PLAIN else options
            hash(key)
        except (RuntimeError, IndexError, TypeError):
            return None  # the inputs are wrong, and checking them will say how
        return key

    def compile(self, inputs: list[Any], options: CallOptions) -> Runnable:
        """`inputs` are plain tensors and numbers."""
        for val, mesh in self.definition.meshes():
            if max(mesh.ranks) >= (size := world.world().size):
                raise RuntimeError(
                    f"{self.definition.title(val)} is on {mesh}, but this job has only {size} rank{'s' * (size > 1)}. "
                    f"Launch it with `meshfuser run -n {max(mesh.ranks) + 1}`, or size the mesh from the Communicator"
                )
        arguments = check_inputs(self.definition, inputs, options, self._rank(options))
        preparations = {position: resolved for position, x in enumerate(inputs) if needs_resolving(x)}
        group = world.world().group(arguments.ranks) if len(arguments.ranks) > 1 else ()
        release_holes()
        return Runnable(self.definition, arguments, preparations, group)

    def is_compiled(self, inputs: Sequence[Any]) -> bool:
        return self._key(*_flattened(inputs, PLAIN)) in self._programs

    def _found_or_compiled(self, inputs: list[Any], options: CallOptions) -> tuple[Runnable, float]:
        """With the seconds that compiling took."""
        with self._compiling:
            if compiled := self._programs.get(key := self._key(inputs, options)):
                self._programs.move_to_end(key)
                return compiled, 0
            start, compiled = time.perf_counter(), self.compile(inputs, options)
            if key is not None:
                self._programs[key] = compiled
            if len(self._programs) > MAX_PROGRAMS:
                self._programs.popitem(last=False)
            return compiled, time.perf_counter() - start

    def run(self, inputs: Sequence[Any], options: CallOptions = PLAIN) -> list[Tensor]:
        return self.run_with_plan(inputs, options)[0]

    def run_with_plan(self, inputs: Sequence[Any], options: CallOptions) -> tuple[list[Tensor], Lowered]:
        checks = checks_started()
        try:
            flat, compile_seconds = list(inputs), 0.0
            try:
                self._programs.move_to_end(key := self._key(flat, options))
                compiled = self._programs[key]
            except KeyError:
                compiled = None
            if compiled is None:
                flat, options = _flattened(flat, options)
                compiled, compile_seconds = self._found_or_compiled(flat, options)
            self.last_plan = compiled.plan
            return compiled.run(flat, current_rules(), compile_seconds), compiled.plan
        except Exception as error:
            failures.share_failure(error, checks, lambda: self.definition.ranks() | dtensors.ranks_among(inputs))
            raise
