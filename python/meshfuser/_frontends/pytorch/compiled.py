"""`meshfuser.compile`, and the cache of calls behind every torch frontend."""

import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, Placement

from meshfuser import _dtensors, _torch
from meshfuser._core import ballots_cast
from meshfuser._explicit import Rules, current_rules
from meshfuser._frontends.pytorch import dtensor_methods
from meshfuser._frontends.pytorch.calls import Call, unwrapped, with_known_placements
from meshfuser._frontends.pytorch.guards import reachable
from meshfuser._frontends.pytorch.structures import Structure, flatten, rebuild
from meshfuser._frontends.pytorch.trace import Outputs, Trace
from meshfuser._plan import Plan
from meshfuser._runtime import failures
from meshfuser._search.choose import Request, choose_layouts
from meshfuser._search.costs import MACHINES
from meshfuser._sharding.dtensor_forms import nearest_form

MAX_SIGNATURES = 64
MAX_STATES = 4  # of what a function reads besides its arguments, such as a module's `training`


def _settings() -> tuple[object, ...]:
    autocast = _torch.is_any_autocast_enabled() and tuple(
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda")
    )
    return torch.is_grad_enabled(), torch.get_default_dtype(), autocast


def _names(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[int, str]:
    """By id, the names of the tensors that are arguments or belong to the module."""
    owner = getattr(function, "__self__", function)
    named: dict[str, Any] = {}
    if isinstance(owner, torch.nn.Module):
        named = dict([*owner.named_parameters(), *owner.named_buffers()])
    try:
        named |= inspect.signature(getattr(function, "forward", function)).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):  # the call will say what is wrong
        named |= kwargs
    return {id(x): name for name, x in named.items() if isinstance(x, Tensor)}


class Compiled:
    """A function that is traced once for each kind of arguments."""

    def __init__(self, function: Callable[..., Any], outputs: Outputs, watched: Sequence[Any] = ()) -> None:
        _torch.warn_if_untested()
        self._function, self._outputs, self._watched = function, outputs, watched
        self._calls: dict[Hashable, list[Call]] = {}
        self.period: object = None  # while it stays one object, what the function reads from outside does not change
        self._latest: tuple[object, list[Call]] = None, []
        self._shortcut: Callable[[tuple[Any, ...]], Tensor | None] | None = None  # to the latest call
        self._shapes: dict[Hashable, set[Hashable]] = {}

    def prepare(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Call, list[Tensor], list[Tensor], Rules | None]:
        """Traces, if no earlier trace fits. Then come the call's own arguments."""
        tensors, structure, rules = list(args), None, current_rules()
        if kwargs or not (found := unwrapped(args)):  # the usual call has tensors alone, and needs no flattening
            structure = flatten((args, kwargs), tensors := [])
            found = unwrapped(tensors)
        shards, key = found
        key = key, structure, rules is None, _settings()
        latest_key, calls = self._latest
        if key != latest_key:  # comparing is several times as fast as hashing
            self._latest = key, (calls := self._calls.get(key, []))
        for call in calls:
            if (captured := call.captured_shards(self.period)) is not None:
                return call, tensors, shards + captured, rules
        structure = structure or flatten((args, kwargs), [])
        known = [with_known_placements(x, rules) for x in tensors]
        if any(x is not y for x, y in zip(known, tensors, strict=True)):
            return self.prepare(*rebuild(structure, iter(known)))
        call = self._trace(structure, tensors, _names(self._function, args, kwargs), rules)
        if len(self._calls) >= MAX_SIGNATURES:
            self._calls.pop(next(iter(self._calls)), None)
        self._calls[key] = [call, *calls][:MAX_STATES]
        self._latest = key, self._calls[key]
        captured = call.captured_shards(self.period)
        assert captured is not None
        return call, tensors, shards + captured, rules

    def _trace(self, structure: Structure, tensors: list[Tensor], names: dict[int, str], rules: Rules | None) -> Call:
        trace = Trace(self._function, structure, tensors, names, self._outputs, self._watched)
        seen = self._shapes.setdefault((tuple(x.dtype for x in tensors), _settings()), set())
        starts_to_vary = len(seen) == 1 and tuple(x.shape for x in tensors) not in seen
        if len(seen) < 2:
            seen.add(tuple(x.shape for x in tensors))
        return Call(trace, is_explicit=rules is not None, sizes_vary=starts_to_vary)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if dtensor_methods.active.methods:  # within another trace, it is part of that one
            return self._function(*args, **kwargs)
        checks = ballots_cast()
        try:
            if (shortcut := self._shortcut) and not kwargs and (result := shortcut(args)) is not None:
                return result
            call, tensors, shards, rules = self.prepare(args, kwargs)
            result = call(tensors, shards, rules)
            is_flat = not kwargs and len(args) == len(tensors) and all(map(operator.is_, args, tensors))
            self._shortcut = call.shortcut(args) if is_flat else None
            return result
        except Exception as error:
            failures.share_failure(error, checks, lambda: self.ranks(args, kwargs))
            raise

    def ranks(self, *arguments: Any) -> set[int]:
        """Those that a call concerns, as far as can be told without a trace."""
        groups = [call.group for calls in list(self._calls.values()) for call in calls if call.group is not None]
        if groups:  # earlier calls have shown which of the DTensors within reach it uses
            return _dtensors.ranks_among(reachable(arguments)).union(*groups)
        found = reachable([self._function, *self._watched, *arguments])
        meshes = (_dtensors.mesh_of(x) for x in found if isinstance(x, DeviceMesh))
        return _dtensors.ranks_among(found) or {rank for mesh in meshes for rank in mesh.ranks}

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """What a call's forward would do. It compiles and runs nothing."""
        call, _, shards, _ = self.prepare(args, kwargs)
        return call.plan(shards)

    def suggest_placements(self, mesh: Any, *args: Any, memory_limit: float | None = None, **kwargs: Any) -> list[Any]:
        """For each tensor among the arguments, in order, the placements on `mesh` that are expected to be fastest."""
        call, tensors, *_ = self.prepare(args, kwargs)
        shapes = [x.val.shape for x in call.trace.inputs]
        request = Request(_dtensors.mesh_of(mesh), MACHINES[mesh.device_type], range(len(tensors)), {}, memory_limit)
        layouts = choose_layouts(call.trace.definition, shapes, request)[: len(tensors)]
        return [_dtensors.placements_of(n, nearest_form(n, x)) for n, x in zip(shapes, layouts, strict=False)]

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """As a decorator of a method."""
        if instance is None:
            return self
        method: Any = functools.partial(self, instance)
        method.plan = functools.partial(self.plan, instance)
        return method


def _each_output(out_placements: Sequence[Any] | None) -> Callable[[int], Sequence[Any]]:
    if not isinstance(out_placements, list | tuple | None):
        raise TypeError(
            f"out_placements must be a list of placements, or one for each output, but got {out_placements!r}"
        )

    def for_count(count: int) -> Sequence[Any]:
        if not out_placements or isinstance(out_placements[0], Placement):
            return [out_placements or None] * count
        if len(out_placements) != count:
            raise RuntimeError(
                f"out_placements has {len(out_placements)} entries, but the function returns {count} tensors"
            )
        return out_placements

    return for_count


def _compiled_module(module: torch.nn.Module, outputs: Outputs) -> torch.nn.Module:
    """The same parameters, attributes and hooks under the same names, behind a compiled call."""
    called, forward = Compiled(module, outputs), Compiled(module.forward, outputs)
    methods: dict[str, Any] = {"__call__": called.__call__, "forward": forward.__call__, "plan": called.plan}
    methods["suggest_placements"] = called.suggest_placements
    kind = type(type(module).__name__, (type(module),), {name: staticmethod(f) for name, f in methods.items()})
    twin: torch.nn.Module = object.__new__(kind)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def compile(function: Any = None, *, out_placements: Sequence[Any] | None = None) -> Any:
    """Compiles a function or a module of torch ops. DTensors say how its inputs lie, and the rest is inferred.

    `out_placements` is a list of placements for every output, or has such a list, or None, for each.
    """
    if function is None:
        return functools.partial(compile, out_placements=out_placements)
    if not callable(function):
        raise TypeError(f"compile takes a function or a module, but got a {type(function).__name__}")
    outputs = Outputs(_each_output(out_placements))
    if isinstance(function, torch.nn.Module):
        return _compiled_module(function, outputs)
    return functools.update_wrapper(Compiled(function, outputs), function, updated=())
