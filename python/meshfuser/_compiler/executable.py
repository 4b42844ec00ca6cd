"""Runs a definition, and caches the plans and programs that are made of it."""

import threading
import time
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshfuser._base.collector import without_garbage_collection
from meshfuser._base.progress import progress
from meshfuser._comm import failures, world
from meshfuser._compiler import dtensors, reasons, storage
from meshfuser._compiler.cache import Recent, Variants
from meshfuser._compiler.explicit import current_rules
from meshfuser._compiler.inputs import CallOptions, check_inputs, check_kinds
from meshfuser._compiler.pipeline import Arguments, Lowered, lower
from meshfuser._compiler.plans import CompiledPlan, compiled_plan
from meshfuser._compiler.runnable import LoadedPlan, Runnable
from meshfuser._compiler.sizes import Row, form_and_sizes
from meshfuser._core import Signer, checks_started
from meshfuser._ir.definition import Definition
from meshfuser._ir.subgraphs import resized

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


def _share_memory(inputs: Sequence[object], written: Collection[int]) -> bool:
    """Tells whether the storage of an input at one of the `written` positions overlaps that of another."""
    storages = {i: x.untyped_storage() for i, x in enumerate(inputs) if written and isinstance(x, Tensor)}
    spans = {i: (x.data_ptr(), x.data_ptr() + x.nbytes()) for i, x in storages.items()}
    pairs = ((spans[i], other) for i in written if i in spans for j, other in spans.items() if i != j)
    return any(a[0] < b[1] and b[0] < a[1] for a, b in pairs)


def _at_fixed_sizes(
    definition: Definition, checked: Arguments, options: CallOptions, sizes: Sequence[int]
) -> tuple[Definition, Arguments]:
    return Row(sizes, None).read(definition, checked, options)


class Executable:
    def __init__(self, definition: Definition, title: str | None = None) -> None:
        """The log and the progress line call it by the `title`."""
        self.definition = definition
        self.title = title or f"fusion {definition.id}"
        self.latest: Runnable | None = None
        self._compiling = threading.RLock()
        self._reasons = reasons.Reasons()
        self._start_afresh(-1)

    def _start_afresh(self, version: int) -> None:
        self._shaping = self.definition.shaping_inputs() if version >= 0 else []
        self._written = [self.definition.input_positions[val] for val in self.definition.fusion.aliases if val]
        self._plans = Variants[tuple[LoadedPlan, Arguments]]()
        self._programs = Recent[Runnable](MAX_PROGRAMS)
        self._version = version

    def _rank(self, options: CallOptions) -> int:
        """Gives the rank to plan for. A fusion with no mesh is planned as rank 0, so it never joins the job."""
        return world.world().rank if options.arrivals or self.definition.meshes() else 0

    def definition_for(self, options: CallOptions) -> Definition:
        """Gives the definition with numbers in place of its symbols."""
        return resized(self.definition, options.symbol_values) if self.definition.symbols else self.definition

    def plan(
        self, inputs: Sequence[Any], options: CallOptions, target: torch.device | None = None, rank: int | None = None
    ) -> Lowered:
        """Lowers the definition for exactly these inputs. It compiles and keeps nothing."""
        inputs, options = _flattened(inputs, options)
        definition = self.definition_for(options)
        rank = self._rank(options) if rank is None else rank
        return lower(definition, check_inputs(definition, inputs, options, rank, target))

    def _signature(self, inputs: list[Any]) -> tuple[Hashable, ...]:
        if self._version != self.definition.version:
            self._start_afresh(self.definition.version)
        return _sign(inputs, self._shaping)

    def _key(self, inputs: list[Any], options: CallOptions) -> Hashable:
        try:
            key = self._signature(inputs), None if options is PLAIN else options
            hash(key)
        except (RuntimeError, IndexError, TypeError):
            return None  # the inputs are wrong, and checking them will say how
        return key

    def _checked(self, inputs: list[Any], options: CallOptions) -> Arguments:
        for val, mesh in self.definition.meshes():
            if max(mesh.ranks) >= (size := world.world().size):
                raise RuntimeError(
                    f"{self.definition.title(val)} is on {mesh}, but this job has only {size} rank{'s' * (size > 1)}. "
                    f"Launch it with `meshfuser run -n {max(mesh.ranks) + 1}`, or size the mesh from the Communicator"
                )
        return check_kinds(self.definition, inputs, options, self._rank(options))

    def _planned(
        self, checked: Arguments, options: CallOptions, sizes: Sequence[int], changed: Collection[int] | None
    ) -> CompiledPlan:
        row = Row(sizes, changed)
        definition, arguments = row.read(self.definition, checked, options)

        def make() -> CompiledPlan:
            plan = compiled_plan(definition, arguments, lower(definition, arguments), row.symbols)
            row.symbols.seal()
            return plan

        return storage.stored_or_made(definition, arguments, row.symbols, make)

    @without_garbage_collection()
    def _new_plan(self, checked: Arguments, options: CallOptions, form: Hashable, sizes: Sequence[int]) -> CompiledPlan:
        changed = self._plans.changed(form, sizes)
        if (changed or self.definition.symbols) and not (checked.copied or checked.wrapper):
            try:
                return self._planned(checked, options, sizes, changed)
            except Exception:  # if the call is wrong, planning it with plain numbers says why
                reasons.logger.debug("a plan with symbolic sizes failed", exc_info=True)
        return self._planned(checked, options, sizes, None)

    def _log_planning(self, inputs: list[Any], options: CallOptions) -> None:
        if reasons.are_logged():
            pairs = zip(self.definition.fusion.inputs, inputs, strict=False)
            facts = {val.name: reasons.described(x) for val, x in pairs if not val.is_scalar}
            facts |= {f"input {at}": reasons.described(inputs[at]) for at in self._shaping}
            facts["global_shapes"] = reasons.described(options.global_shapes)
            facts["the definition"] = f"at version {self.definition.version}"
            self._reasons.log(f"planning {self.title}", facts)

    def compile(self, inputs: list[Any], options: CallOptions) -> Runnable:
        """Makes a program for plain tensors and numbers, from an earlier plan if their sizes meet its conditions."""
        with self._compiling:
            if self._key(inputs, PLAIN) is None:
                self._checked(inputs, options)
            form, sizes = form_and_sizes(self._signature(inputs), options)
            if (found := next(self._plans.fitting(form, sizes), None)) is None:
                checked = self._checked(inputs, options)
                self._log_planning(inputs, options)
                with progress(f"planning {self.title}"):
                    plan = self._new_plan(checked, options, form, sizes)
                with progress(f"compiling {len(plan.listing.functions)} kernels"):
                    loaded = LoadedPlan(plan, checked.device, checked.ranks, self.definition.id, self._written)
                self._plans.add(form, sizes, plan.symbols, (loaded, checked))
                values = plan.symbols.evaluate(sizes)
                assert values is not None
            else:
                (loaded, checked), values = found
            return Runnable(loaded, values, partial(_at_fixed_sizes, self.definition, checked, options, sizes))

    def is_compiled(self, inputs: Sequence[Any]) -> bool:
        return self._key(*_flattened(inputs, PLAIN)) in self._programs

    def _found_or_compiled(self, inputs: list[Any], options: CallOptions) -> tuple[Runnable, float]:
        """Gives a program, and the seconds that compiling it took."""
        with self._compiling:
            key = self._key(inputs, options)
            if runnable := self._programs.get(key):
                return runnable, 0
            start = time.perf_counter()
            runnable = self.compile(inputs, options)
            if key is not None:
                self._programs.put(key, runnable)
            return runnable, time.perf_counter() - start

    def run(self, inputs: Sequence[Any], options: CallOptions = PLAIN) -> list[Tensor]:
        return self.run_and_tell(inputs, options)[0]

    def run_and_tell(self, inputs: Sequence[Any], options: CallOptions) -> tuple[list[Tensor], Runnable]:
        """Gives the outputs, and the program that made them."""
        checks = checks_started()
        try:
            flat, compile_seconds = list(inputs), 0.0
            key = self._key(flat, options)
            if self._written or (runnable := self._programs.get(key)) is None:
                flat, options = _flattened(flat, options)
                if _share_memory(flat, self._written):
                    options = replace(options, are_apart=False)
                runnable, compile_seconds = self._found_or_compiled(flat, options)
            self.latest = runnable
            return runnable.run(flat, current_rules(), compile_seconds), runnable
        except Exception as error:
            failures.share_failure(error, checks, lambda: self.definition.ranks() | dtensors.ranks_among(inputs))
            raise
