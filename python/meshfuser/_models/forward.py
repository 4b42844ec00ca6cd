"""Runs a sharded model's forward: compiled where it can be traced, and otherwise as eager PyTorch runs it."""

import copy
import functools
import math
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh

from meshfuser._base import _torch
from meshfuser._comm import failures
from meshfuser._comm.checksums import checksum_of
from meshfuser._comm.world import world
from meshfuser._compiler import dtensors
from meshfuser._frontends.pytorch import dtensor_methods
from meshfuser._frontends.pytorch.calls import CompiledCall
from meshfuser._frontends.pytorch.compiled import Compiled
from meshfuser._frontends.pytorch.state.reach import reachable
from meshfuser._frontends.pytorch.trace import Outputs, Trace
from meshfuser._frontends.pytorch.values import Untraceable, first_sentence
from meshfuser._models.budget import Budget
from meshfuser._models.data_parallel.axes import Axes
from meshfuser._models.data_parallel.eager import is_data_parallel
from meshfuser._models.data_parallel.store import Store
from meshfuser._models.sequences import with_shared_sequences
from meshfuser._models.sharded import as_sharded, running_a_model
from meshfuser._models.spec import alike_on_all_ranks, from_first_rank, shard_of, spec_of
from meshfuser._reports.plan import Plan
from meshfuser._runtime.heap import HEAP
from meshfuser._runtime.memory import MAPPED_BYTES


def _summary(argument: object) -> str:
    """Describes a tensor or a number, which every rank must be given alike. A streamer may be one rank's own."""
    if isinstance(argument, Tensor) and not dtensors.is_dtensor(argument):
        return f"a tensor of shape {list(argument.shape)} with the checksum {checksum_of(argument):x}"
    return repr(argument) if isinstance(argument, int | float) else ""


def _as_argument(x: Any) -> Any:
    return x.full_tensor() if isinstance(x, Tensor) and is_data_parallel(x) else x  # type: ignore[attr-defined]


def _generators(mesh: DeviceMesh) -> list[ModuleType]:
    return [torch, torch.cuda] if mesh.device_type == "cuda" else [torch]


class Ranks:
    """Holds what the ranks of one replica of a model do together, besides its compiled calls."""

    def __init__(self, model: nn.Module, mesh: DeviceMesh, store: Store | None) -> None:
        self.store = store
        self._model, self.mesh, self.ranks = model, mesh, dtensors.mesh_of(mesh).ranks
        self._has_warned = False

    def compare(self, action: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Raises on all ranks unless they were given the same arguments."""
        with failures.together(self.ranks) as agreed:
            agreed.append(action)
            if world().compares_values(self.ranks):
                summaries = {name: _summary(x) for name, x in [*enumerate(args), *sorted(kwargs.items())]}
                agreed += [f"has for argument {name} {text}" for name, text in summaries.items() if text]

    def share_random_state(self) -> None:
        for generator in _generators(self.mesh):
            generator.set_rng_state(from_first_rank(generator.get_rng_state(), self.mesh))

    def warn_once(self, reason: str) -> None:
        if not self._has_warned and world().rank == min(self.ranks):
            warnings.warn(
                f"meshfuser runs some calls of this {type(self._model).__name__} op by op, which is slower and gives "
                f"the same results: {reason}",
                stacklevel=1,
            )
        self._has_warned = True

    def eagerly(self, reason: str, args: Sequence[Any], kwargs: dict[str, Any], call: Callable[[], Any]) -> Any:
        """Makes a call that is not compiled. Each op on a sharded parameter is then compiled by itself."""
        self.compare("runs a model op by op", args, kwargs)
        self.warn_once(reason)
        if torch.is_grad_enabled() and not self.store:
            self._keep_gradients_sharded()
        is_first = world().rank == min(self.ranks)
        devices = [None] if self.mesh.device_type == "cuda" else []  # None is the current GPU
        with torch.random.fork_rng(devices, enabled=not is_first), failures.together(self.ranks), running_a_model():
            self.share_random_state()  # for dropout
            result = call()
        if self.store and torch.is_grad_enabled():
            self.store.expect_backward(x for x in reachable([result], through_code=False) if isinstance(x, Tensor))
        return result

    def _keep_gradients_sharded(self) -> None:
        """Hooks each sharded parameter to shard its gradient, since eager ops give replicated ones."""
        for x in self._model.parameters():
            if spec_of(x) and x.requires_grad and "_shards_its_gradient" not in vars(x):
                vars(x)["_shards_its_gradient"] = x.register_post_accumulate_grad_hook(_shard_gradient)


def _shard_gradient(parameter: Tensor) -> None:
    if (spec := spec_of(parameter)) and parameter.grad is not None and not parameter.grad.requires_grad:
        parameter.grad = as_sharded(parameter.grad, spec)


class CompiledModel(Compiled):
    """Compiles a function of a sharded model, and gathers its results."""

    def __init__(self, function: Callable[..., Any], model: nn.Module, ranks: Ranks) -> None:
        super().__init__(function, Outputs(gathers=True, store=ranks.store), watched=[model])
        self._model, self._ranks = model, ranks

    def ranks(self, *arguments: Any) -> set[int]:
        return set(self._ranks.ranks) if self._ranks.store else super().ranks(*arguments)

    def _trace(self, *details: Any) -> Trace:
        with running_a_model():
            return super()._trace(*details)


class CompiledOrEager(CompiledModel):
    """Compiles a model's function, and falls back to eager mode for the kinds of call that cannot be traced."""

    def __init__(self, function: Callable[..., Any], model: nn.Module, ranks: Ranks, budget: Budget) -> None:
        super().__init__(function, model, ranks)
        self._budget = budget
        self._untraceable: dict[Hashable, str] = {}
        self.latest: CompiledCall | None = None  # of those that went through Python

    def prepare(self, args: Sequence[Any], kwargs: dict[str, Any], kept: Collection[int] = ()) -> Any:
        prepared = super().prepare(args, kwargs, kept)
        while revised := self._budget.revised(self._outputs, *prepared[:2]):
            self._outputs = revised
            self._forget()
            prepared = super().prepare(args, kwargs, kept)
        return prepared

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind = self._model.training, torch.is_grad_enabled(), len(args), tuple(kwargs)
        if (reason := self._untraceable.get(kind)) is None:
            try:
                prepared = self.prepare(args, kwargs)
                if isinstance(error := prepared[0].trace.backward.error, Untraceable | NotImplementedError):
                    raise error
            except (Untraceable, NotImplementedError) as error:
                reason = first_sentence(error)
            else:
                self.latest = prepared[0]
                return self._run(args, kwargs, *prepared)

        def call() -> Any:
            self._untraceable[kind] = reason  # only now that all ranks have found the same
            return self._function(*args, **kwargs)

        return self._ranks.eagerly(reason, args, kwargs, call)


@dataclass(frozen=True)
class Options:
    """Holds the arguments of `parallelize` that matter to a model's calls."""

    data_axes: tuple[int, ...] = ()
    context_axes: tuple[int, ...] = ()
    memory_limit: float = math.inf


class Forward:
    """Takes the place of a model's `forward`. A copy of the model gets one of its own."""

    def __init__(self, model: Any, function: Callable[..., Any], mesh: DeviceMesh, options: Options) -> None:
        self.model, self.function, self.mesh, self.options = model, function, mesh, options
        self._outermost = model
        self._known: set[int] = set()  # the ids of the parameters that the ranks have alike
        self._depth = 0
        functools.update_wrapper(self, function, updated=())  # Hugging Face reads its signature

    # While a copy is being made its model is still empty, so the rest waits for the first call.

    @functools.cached_property
    def _axes(self) -> Axes:
        return Axes(dtensors.mesh_of(self.mesh), self.options.data_axes, world().rank, self.options.context_axes)

    @functools.cached_property
    def ranks(self) -> Ranks:
        axes = self._axes
        if axes.replica_count == 1:
            return Ranks(self.model, self.mesh, None)
        replica = _torch.mesh_without_groups(self.mesh.device_type, axes.replica.ranks, axes.replica.shape)
        return Ranks(self.model, replica, Store(axes, replica))

    @functools.cached_property
    def whole(self) -> CompiledOrEager:
        return self._compiled(self.function)

    def _compiled(self, function: Callable[..., Any]) -> CompiledOrEager:
        budget = Budget(self.model, self._axes, self.options.memory_limit)
        if self._axes.context:
            function = functools.partial(with_shared_sequences, function, self.ranks.mesh, self._axes.replica_context)
        return CompiledOrEager(function, self.model, self.ranks, budget)

    @functools.cached_property
    def _bytes_on_cpu(self) -> int:
        return sum(shard_of(x).nbytes for x in self.model.parameters() if x.is_cpu)

    def note_parameters(self) -> None:
        """Takes a data-parallel model's parameters, as they are now, to be the same on every rank."""
        if self.ranks.store:
            self._known.update(map(id, self._outermost.parameters()))  # the store keeps them alive
            self.ranks.store.refresh(self._outermost)

    def adopt(self, wrapper: nn.Module) -> None:
        """Gives new plain parameters, such as an adapter's, the first rank's values. `wrapper` may hold the model."""
        new = [x for x in wrapper.parameters() if type(x) is nn.Parameter and id(x) not in self._known]
        if new:
            world().confirm(dtensors.mesh_of(self.mesh).ranks, *(f"has added a parameter {x.shape}" for x in new))
        for x, is_alike in zip(new, alike_on_all_ranks(new, self.mesh), strict=True):
            if not is_alike:
                x.data.copy_(from_first_rank(x.detach(), self.mesh))
        self._outermost = wrapper
        self.note_parameters()

    @contextmanager
    def calling(self, has_gradients: bool) -> Iterator[None]:
        """Goes around each use of the model, which may hold many calls."""
        store = self.ranks.store
        if store and dtensor_methods.active.methods:
            raise Untraceable("a data-parallel model is compiled already. Call it outside the compiled function")
        if store and not self._depth:
            if store.gathers or has_gradients:
                self.adopt(self._outermost)
            else:  # one rank may evaluate by itself
                store.refresh(self._outermost)
        if has_gradients and self._bytes_on_cpu > MAPPED_BYTES:
            HEAP.open()
        self._depth += 1
        try:
            with store.in_forward() if store else nullcontext():
                yield
        finally:
            self._depth -= 1

    def no_sync(self) -> AbstractContextManager[None]:
        """Leaves the gradients of replicated parameters unaveraged until a later backward, as DDP's does."""
        return self.ranks.store.no_sync() if self.ranks.store else nullcontext()

    @torch.compiler.disable  # `torch.compile` around the model has nothing to add
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.ranks.store and (dtensor_methods.active.methods or not torch.is_grad_enabled()):
            return self._call(args, kwargs)
        if self.ranks.store:  # a replica's program knows parameters only as parts of the model
            args, kwargs = tuple(map(_as_argument, args)), {name: _as_argument(x) for name, x in kwargs.items()}
        with self.calling(torch.is_grad_enabled()):
            return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.whole(*args, **kwargs)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        if self.ranks.store:
            self.ranks.store.refresh(self._outermost)
        return self.whole.plan(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.function, self.mesh, self.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Forward":
        model, function = copy.deepcopy((self.model, self.function), memo)
        twin = memo.setdefault(id(self), type(self)(model, function, self.mesh, self.options))
        twin._outermost = memo.get(id(self._outermost), model)
        return twin
