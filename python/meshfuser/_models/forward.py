"""A sharded model's forward: compiled where it can be traced, and otherwise run as eager PyTorch runs it."""

import copy
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh

from meshfuser._comm import failures
from meshfuser._comm.checksums import checksum_of
from meshfuser._comm.world import world
from meshfuser._compiler import dtensors
from meshfuser._frontends.pytorch.calls import CompiledCall
from meshfuser._frontends.pytorch.compiled import Compiled
from meshfuser._frontends.pytorch.trace import Outputs, Trace
from meshfuser._frontends.pytorch.values import Untraceable
from meshfuser._models.sharded import as_sharded, running_a_model
from meshfuser._models.spec import from_first_rank, spec_of


def _summary(argument: Any) -> str:
    """Describes a tensor or a number, which every rank must be given alike. A streamer may be one rank's own."""
    if isinstance(argument, Tensor) and not dtensors.is_dtensor(argument):
        return f"a tensor of shape {list(argument.shape)} with the checksum {checksum_of(argument):x}"
    return repr(argument) if isinstance(argument, int | float) else ""


def _generators(mesh: DeviceMesh) -> list[Any]:
    return [torch, torch.cuda] if mesh.device_type == "cuda" else [torch]


class Ranks:
    """What the ranks of one model do together, besides its compiled calls."""

    def __init__(self, model: nn.Module, mesh: DeviceMesh) -> None:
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

    @contextmanager
    def eagerly(self, reason: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[None]:
        """Goes around a call that is not compiled. Each op on a sharded parameter is then compiled by itself."""
        self.compare("runs a model op by op", args, kwargs)
        self.warn_once(reason)
        if torch.is_grad_enabled():
            self._keep_gradients_sharded()
        is_first, devices = world().rank == min(self.ranks), [None] * (self.mesh.device_type == "cuda")
        with torch.random.fork_rng(devices, enabled=not is_first), failures.together(self.ranks), running_a_model():
            self.share_random_state()  # for dropout
            yield

    def _keep_gradients_sharded(self) -> None:
        """Eager ops give whole gradients."""
        for x in self._model.parameters():
            if spec_of(x) and x.requires_grad and "_shards_its_gradient" not in vars(x):
                vars(x)["_shards_its_gradient"] = x.register_post_accumulate_grad_hook(_shard_gradient)


def _shard_gradient(parameter: Tensor) -> None:
    if (spec := spec_of(parameter)) and parameter.grad is not None and not parameter.grad.requires_grad:
        parameter.grad = as_sharded(parameter.grad, spec)


class CompiledModel(Compiled):
    """A function of a sharded model, whose results are whole."""

    def __init__(self, function: Callable[..., Any], model: nn.Module) -> None:
        super().__init__(function, Outputs(gathers=True), watched=[model])

    def _trace(self, *details: Any) -> Trace:
        with running_a_model():
            return super()._trace(*details)


class CompiledOrEager(CompiledModel):
    """One that falls back to eager mode for the kinds of call that cannot be traced."""

    def __init__(self, function: Callable[..., Any], model: nn.Module, ranks: Ranks) -> None:
        super().__init__(function, model)
        self._model, self._ranks = model, ranks
        self._untraceable: dict[Hashable, str] = {}
        self.latest: CompiledCall | None = None  # of those that went through Python

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind = self._model.training, torch.is_grad_enabled(), len(args), tuple(kwargs)
        if (reason := self._untraceable.get(kind)) is None:
            try:
                prepared = self.prepare(args, kwargs)
                if isinstance(error := prepared[0].trace.backward.error, Untraceable | NotImplementedError):
                    raise error
            except (Untraceable, NotImplementedError) as error:
                reason = str(error).splitlines()[0].partition(". ")[0]
            else:
                self.latest = prepared[0]
                return self._run(args, kwargs, *prepared)
        with self._ranks.eagerly(reason, args, kwargs):
            self._untraceable[kind] = reason  # only now that all ranks have found the same
            return self._function(*args, **kwargs)


class Forward:
    """Takes the place of a model's `forward`. A copy of the model gets one of its own."""

    def __init__(self, model: Any, function: Callable[..., Any], mesh: DeviceMesh) -> None:
        self.model, self.function, self.mesh = model, function, mesh
        functools.update_wrapper(self, function, updated=())  # Hugging Face reads its signature

    # While a copy is being made its model is still empty, so the rest waits for the first call.

    @functools.cached_property
    def ranks(self) -> Ranks:
        return Ranks(self.model, self.mesh)

    @functools.cached_property
    def whole(self) -> CompiledOrEager:
        return CompiledOrEager(self.function, self.model, self.ranks)

    @torch.compiler.disable  # `torch.compile` around the model has nothing to add
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.whole(*args, **kwargs)

    def plan(self, *args: Any, **kwargs: Any) -> Any:
        return self.whole.plan(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.function, self.mesh)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Forward":
        model, function = copy.deepcopy((self.model, self.function), memo)
        return memo.setdefault(id(self), type(self)(model, function, self.mesh))
