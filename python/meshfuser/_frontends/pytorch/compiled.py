"""Implements `meshfuser.compile`, and the cache of calls behind every torch frontend."""

import copy
import functools
import inspect
import operator
import sys
import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, Placement

from meshfuser._base import _torch
from meshfuser._base.callers import users_threads
from meshfuser._base.progress import progress
from meshfuser._comm import failures
from meshfuser._comm.consistency import PlannedApart
from meshfuser._compiler import dtensors, reasons
from meshfuser._compiler.cache import Recent, Variants
from meshfuser._compiler.explicit import Rules, current_rules
from meshfuser._core import Symbols, checks_started
from meshfuser._frontends.pytorch import dtensor_methods
from meshfuser._frontends.pytorch.arguments import form_and_sizes, symbolic_geometries
from meshfuser._frontends.pytorch.calls import CompiledCall, CompiledTrace, unwrapped, with_known_placements
from meshfuser._frontends.pytorch.layers.body import CallsDoNotSuit
from meshfuser._frontends.pytorch.pipelines import allow_sharded_stages
from meshfuser._frontends.pytorch.recording import ONE_AT_A_TIME, settings
from meshfuser._frontends.pytorch.state.reach import reachable
from meshfuser._frontends.pytorch.state.writes import Write
from meshfuser._frontends.pytorch.structures import Structure, flatten, rebuild
from meshfuser._frontends.pytorch.trace import IdentityMatters, Outputs, Trace
from meshfuser._frontends.pytorch.values import Unread
from meshfuser._reports.plan import Plan
from meshfuser._search.choose import Request, choose_layouts
from meshfuser._search.costs import MACHINES
from meshfuser._sharding.dtensor_forms import nearest_form

MAX_SIGNATURES = 256
MAX_STATES = 8  # of what a function reads besides its arguments, such as a module's `training`
TRACES_BEFORE_WARNING = 3  # in a row, each because the call before had changed what it reads


def _names(
    function: Callable[..., Any], watched: Sequence[object], args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[int, str]:
    """Gives, by id, the names of the tensors that are arguments or belong to the module."""
    named: dict[str, Any] = {}
    for owner in [getattr(function, "__self__", function), *watched]:
        if isinstance(owner, torch.nn.Module):
            named |= dict([*owner.named_parameters(), *owner.named_buffers()])
    with suppress(TypeError, ValueError):  # the call will say what is wrong
        named |= inspect.signature(getattr(function, "forward", function)).bind(*args, **kwargs).arguments
    return {id(x): name for name, x in (named | kwargs).items() if isinstance(x, Tensor)}


def _call_facts(names: dict[int, str], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, str]:
    """Describes a call for the log."""
    named = {names.get(id(x), f"argument {position}"): x for position, x in enumerate(args)} | kwargs
    titles = "grad mode", "the default dtype", "autocast", "the choice of attention kernels"
    facts = {name: reasons.described(x) for name, x in named.items()}
    return facts | {title: str(setting) for title, setting in zip(titles, settings(), strict=True)}


def _may_include_other_threads(trace: Trace, earlier: Trace | None) -> bool:
    """Tells whether a trace's appends and increments may include some that another thread made meanwhile.

    They are trusted once two traces agree on them.
    """

    def amounts(writes: Sequence[Write]) -> list[tuple[str, int]]:
        return [(write.name, write.amount) for write in writes if write.amount is not None]

    if not amounts(trace.writes) or len(users_threads()) == 1:
        return False
    return earlier is None or amounts(earlier.writes) != amounts(trace.writes)


class Compiled:
    """Wraps a function, which is traced for each form of arguments, and again with symbols if their sizes change."""

    def __init__(self, function: Callable[..., Any], outputs: Outputs, watched: Sequence[object] | None = ()) -> None:
        """`watched` has further objects whose state is guarded. With None, no Python state is guarded at all."""
        _torch.warn_if_untested()
        self._function, self._outputs, self._watched = function, outputs, watched
        self.__wrapped__ = function
        self._outdated = "", 0  # what has made the latest traces necessary, and how many in a row
        self._makes_calls = True
        self._identified: dict[Hashable, list[int]] = {}  # by key, the positions of arguments whose identity matters
        self._fixed_forms: set[Hashable] = set()  # those that could not be traced with symbols
        self._flat_forms: set[Hashable] = set()  # and those that could not be traced with calls
        self._is_starting_again = False
        self._reasons = reasons.Reasons()
        self._forget()

    @property
    def _title(self) -> str:
        owner = next((x for x in self._watched or () if isinstance(x, torch.nn.Module)), self._function)
        return getattr(owner, "__qualname__", type(owner).__name__)

    def _forget(self) -> None:
        self._traces = Variants[CompiledTrace]()
        self._calls = Recent[list[CompiledCall]](MAX_SIGNATURES)
        self._latest: tuple[object, list[CompiledCall]] = None, []
        self._bound: Callable[[tuple[Any, ...]], Any] | None = None  # the latest call's program

    def prepare(
        self, args: Sequence[Any], kwargs: dict[str, Any], kept: Collection[int] = ()
    ) -> tuple[CompiledCall, list[Tensor], list[Tensor], Rules | None]:
        """Gives a compiled call and the three arguments to run it with. It traces if no earlier trace fits.

        The tensors whose ids are `kept` count as constants, so the function gets those very objects.
        """
        tensors, structure, rules = list(args), None, current_rules()
        if kwargs or kept or not (found := unwrapped(args)):  # the usual call has tensors alone
            tensors = []
            structure = flatten((args, kwargs), tensors, lambda x: id(x) in kept)
            found = unwrapped(tensors)
        shards, key = found
        key = key, structure, rules is None, settings()
        latest_key, calls = self._latest
        if key != latest_key:  # comparing is several times as fast as hashing
            calls = self._calls.get(key) or []
            self._latest = key, calls
        for call in calls:
            if (captured := call.compiled.shards_if_valid(tensors)) is not None:
                self._outdated = "", 0
                return call, tensors, shards + captured, rules
        if key in self._identified:
            return self.prepare(args, kwargs, {*kept, *(id(tensors[position]) for position in self._identified[key])})
        structure = structure or flatten((args, kwargs), [])
        known = [x.read() if isinstance(x, Unread) else with_known_placements(x, rules) for x in tensors]
        if any(x is not y for x, y in zip(known, tensors, strict=True)):
            args, kwargs = rebuild(structure, iter(known))
            return self.prepare(args, kwargs, kept)
        form, sizes = form_and_sizes(tensors)
        form = form, *key[1:]
        for compiled, values in self._traces.fitting(form, sizes):
            if (captured := compiled.shards_if_valid(tensors)) is not None and compiled.trace.holds_at(sizes):
                call = CompiledCall(compiled, sizes, values)
                break
        else:
            if calls:
                self._warn_if_always_outdated(calls[0].trace)
            names = _names(self._function, self._watched or (), args, kwargs)
            if reasons.are_logged():
                broken = (x.trace.guards.first_broken() for x, _ in self._traces.fitting(form, sizes))
                changed = next(filter(None, broken), None)
                facts = _call_facts(names, args, kwargs) | {"explicit mode": str(rules is not None)}
                self._reasons.log(f"tracing {self._title}", facts, changed and f"`{changed}` has changed")
            try:
                with ONE_AT_A_TIME, progress(f"tracing {self._title}"):
                    trace = self._trace(form, sizes, structure, tensors, names, rules is None)
            except CallsDoNotSuit:
                reasons.logger.debug("a trace starts again, with each layer by itself", exc_info=True)
                self._flat_forms.add(form)
                return self.prepare(args, kwargs, kept)
            except IdentityMatters as matter:
                self._identified[key] = [position for position, x in enumerate(tensors) if id(x) in matter.ids]
                return self.prepare(args, kwargs, kept)
            compiled = CompiledTrace(trace, self._title, rules is not None, self._outputs.gathers, self._outputs.store)
            compiled.is_in_doubt = _may_include_other_threads(trace, calls[0].trace if calls else None)
            symbols = trace.symbols or Symbols(sizes)
            self._traces.add(form, sizes, symbols, compiled)
            call = CompiledCall(compiled, sizes, symbols.now())
            captured = unwrapped(compiled.captured)[0]
        self._latest = key, self._calls.put(key, [call, *calls][:MAX_STATES])
        return call, tensors, shards + captured, rules

    def _warn_if_always_outdated(self, latest: Trace) -> None:
        name = latest.guards.first_broken()
        earlier, count = self._outdated
        count = count + 1 if name == earlier else 1
        self._outdated = name or "", count
        is_self_made = any(write.name == name for write in latest.writes)
        if name and count == (TRACES_BEFORE_WARNING if is_self_made else MAX_STATES):
            cause = f"reads and changes `{name}`" if is_self_made else f"reads `{name}`, which keeps changing"
            warnings.warn(
                f"a compiled function {cause}, so every call is traced anew, which is slow. "
                "Keep it in a tensor that is written in place, or pass it as a tensor",
                stacklevel=1,
            )

    def _varying(self, form: Hashable, sizes: list[int], tensors: list[Tensor]) -> Collection[int]:
        """Gives the positions of the sizes that a new trace is to be symbolic in."""
        return self._traces.changed(form, sizes)

    def _trace(
        self,
        form: Hashable,
        sizes: list[int],
        structure: Structure,
        tensors: list[Tensor],
        names: dict[int, str],
        makes_calls: bool,
    ) -> Trace:
        for compiled in self._traces.values():
            compiled.release_resized()
        trace = functools.partial(
            Trace,
            self._function,
            structure,
            tensors,
            names,
            self._outputs,
            self._watched,
            makes_calls=makes_calls and self._makes_calls and form not in self._flat_forms,
        )
        changed = self._varying(form, sizes, tensors)
        if not changed or form in self._fixed_forms:
            return trace()
        try:
            symbols = Symbols(sizes)
            symbolic = trace(symbols, symbolic_geometries(tensors, symbols, changed))
            if symbolic.backward.error is None:
                return symbolic
            raise symbolic.backward.error
        except IdentityMatters:
            raise
        except Exception:  # parts of torch take only plain sizes. If the call itself is wrong, it will raise again
            reasons.logger.debug("a trace with symbolic sizes failed", exc_info=True)
        fixed = trace()
        self._fixed_forms.add(form)
        return fixed

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            if (bound := self._bound) and not kwargs and (result := bound(args)) is not None:
                return result
            if dtensor_methods.active.methods:  # within another trace, it is part of that one
                return self._function(*args, **kwargs)
            return self._call_together(args, kwargs)
        except PlannedApart:
            pass
        # Ranks that mean the same can still have traced it differently: one may have had a hook on a layer, or have
        # seen other sizes. So all trace it again in the plainest way, and only if they still differ is that an error.
        self._forget()
        self._makes_calls, self._is_starting_again = False, True
        try:
            return self._call_together(args, kwargs)
        finally:
            self._is_starting_again = False

    def _call_together(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        checks = checks_started()
        try:
            return self._call(args, kwargs)
        except Exception as error:
            failures.share_failure(error, checks, lambda: self.ranks(args, kwargs))
            raise

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._run(args, kwargs, *self.prepare(args, kwargs))

    def _run(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        call: CompiledCall,
        tensors: list[Tensor],
        shards: list[Tensor],
        rules: Rules | None,
    ) -> Any:
        result = call(tensors, shards, rules, may_start_again=not self._is_starting_again)
        is_flat = not kwargs and len(args) == len(tensors) and all(map(operator.is_, args, tensors))
        self._bound = call.bound(args) if is_flat else None
        return result

    def ranks(self, *arguments: object) -> set[int]:
        """Gives the ranks that take part in a call, as far as can be told without a trace."""
        groups = [call.group for calls in self._calls.values() for call in calls if call.group is not None]
        if groups:  # earlier calls have shown which of the DTensors within reach it uses
            return dtensors.ranks_among(list(reachable(arguments))).union(*groups)
        found = list(reachable([self._function, *(self._watched or ()), *arguments]))
        meshes = (dtensors.mesh_of(x) for x in found if isinstance(x, DeviceMesh))
        return dtensors.ranks_among(found) or {rank for mesh in meshes for rank in mesh.ranks}

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """Describes what a call's forward would do. It compiles and runs nothing."""
        call, _, shards, _ = self.prepare(args, kwargs)
        return Plan(call.plan(shards), self._outputs.store)

    def suggest_placements(
        self, mesh: DeviceMesh, *args: Any, memory_limit: float | None = None, **kwargs: Any
    ) -> list[tuple[Placement, ...]]:
        """Gives, for each tensor among the arguments, the placements on `mesh` that are expected to be fastest."""
        call, tensors, *_ = self.prepare(args, kwargs)
        definition = call.definition()
        shapes = [val.shape for val in definition.fusion.inputs]
        request = Request(dtensors.mesh_of(mesh), MACHINES[mesh.device_type], range(len(tensors)), {}, memory_limit)
        layouts = choose_layouts(definition, shapes, request)[: len(tensors)]
        return [dtensors.placements_of(n, nearest_form(n, x)) for n, x in zip(shapes, layouts, strict=False)]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """Binds the instance, so that `compile` can decorate a method."""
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


class _CompiledFunction(Compiled):
    """Wraps a function for `compile`. A deep copy of it compiles a copy of the function, such as a bound method."""

    def __init__(self, function: Callable[..., Any], out_placements: Sequence[Any] | None) -> None:
        super().__init__(function, Outputs(_each_output(out_placements)))
        self._out_placements = out_placements
        functools.update_wrapper(self, function, updated=())

    def __setattr__(self, name: str, value: Any) -> None:
        """Sets a user's attribute on the function itself, whose state is watched."""
        is_users = (
            not name.startswith("_") and not hasattr(type(self), name) and isinstance(self._function, FunctionType)
        )
        object.__setattr__(self._function if is_users else self, name, value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not isinstance(self._function, FunctionType):
            raise AttributeError(f"a compiled function has no attribute {name!r}")
        return getattr(self._function, name)

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        with suppress(AttributeError):
            if name and operator.attrgetter(name)(sys.modules.get(self.__module__)) is self:
                return name  # it has taken the function's place, as a decorator does
        return _CompiledFunction, (self._function, self._out_placements)


def _compiled_module(module: torch.nn.Module, out_placements: Sequence[Any] | None) -> torch.nn.Module:
    """Makes a module with the same parameters, attributes and hooks under the same names, behind a compiled call."""
    outputs = Outputs(_each_output(out_placements))
    called, forward = Compiled(module, outputs), Compiled(module.forward, outputs)
    methods: dict[str, Any] = {
        "__call__": called.__call__,
        "forward": forward.__call__,
        "plan": called.plan,
        "suggest_placements": called.suggest_placements,
        # A copy of this class's instance would still call the original.
        "__reduce_ex__": lambda protocol: (_compiled_module, (module, out_placements)),
        "__copy__": lambda _: _compiled_module(copy.copy(module), out_placements),
        "__deepcopy__": lambda memo: _compiled_module(copy.deepcopy(module, memo), out_placements),
    }
    members = {name: staticmethod(method) for name, method in methods.items()}
    kind = type(type(module).__name__, (type(module),), members | {"__module__": type(module).__module__})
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
    allow_sharded_stages()
    if isinstance(function, torch.nn.Module):
        return _compiled_module(function, out_placements)
    return _CompiledFunction(function, out_placements)
