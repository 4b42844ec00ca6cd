"""Lets torch's `fully_shard` and DDP go around a model that `parallelize` has sharded on other ranks.

FSDP keeps each parameter as a real DTensor on both meshes, and puts a gathered one in its place for a forward. Here
that gathered one is made what the model had before: a `Sharded`, or a plain tensor. FSDP's hooks cannot be traced, so
each module that it wraps inside the model is compiled by itself, and the code around those runs op by op.

The private names of FSDP and DDP are all in this file.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh, Replicate, Shard

from meshfuser._base import _torch
from meshfuser._compiler import dtensors
from meshfuser._core import Cut
from meshfuser._frontends.pytorch import dtensor_methods
from meshfuser._frontends.pytorch.pipelines import allow_sharded_stages
from meshfuser._frontends.pytorch.structures import constants, flatten
from meshfuser._frontends.pytorch.values import Untraceable
from meshfuser._models.forward import Forward, Options
from meshfuser._models.sharded import as_sharded
from meshfuser._models.spec import MARK, Spec, model_mesh, shard_of, spec_of

_IDENTITY = "_fsdp_orig_uid"  # the attribute by which FSDP finds a parameter that two of its groups share
_models = weakref.WeakSet[nn.Module]()


def allow_wrapping(model: nn.Module) -> None:
    """Lets FSDP, DDP and pipeline stages take a model that `parallelize` has sharded."""
    _adapt_torch()
    allow_sharded_stages()
    _models.add(model)


def _mesh_around(module: nn.Module) -> DeviceMesh | None:
    """Finds the mesh of the sharded model that a module is part of."""
    return next((model_mesh(model) for model in _models if any(x is module for x in model.modules())), None)


class _LayerForward(Forward):
    """Takes the place of the `forward` of a module that FSDP wraps within a sharded model."""

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs op by op if it is given an object such as a key-value cache, for which each call would be traced."""
        if any(hasattr(x, "__dict__") and not callable(x) for x in constants(flatten((args, kwargs), []))):
            return self.function(*args, **kwargs)
        return super()._call(args, kwargs)


def _as_dtensor(parameter: Tensor, mesh: DeviceMesh) -> tuple[nn.Parameter, Spec | None]:
    """Gives a real DTensor, and its spec unless it is replicated. A cut that is no `Shard` becomes one of that axis."""
    local, placements = parameter.detach(), [Replicate()] * mesh.ndim
    if spec := spec_of(parameter):
        placements = [Shard(p.dim) if isinstance(p, Cut) else Replicate() for p in spec.layout.placements]  # type: ignore[misc]
        layout = dtensors.layout_for("a parameter", spec.shape, spec.layout.mesh, placements)
        is_same = layout == spec.layout
        spec = Spec(mesh, layout, spec.shape)
        local = shard_of(local) if is_same else spec.part_of(local.full_tensor())  # type: ignore[attr-defined]
    return nn.Parameter(_torch.dtensor_maker(mesh, placements, parameter)(local), parameter.requires_grad), spec


def _require_other_ranks(models_mesh: DeviceMesh, fsdps_mesh: DeviceMesh) -> None:
    ours, theirs = (list(dtensors.mesh_of(x).ranks) for x in (models_mesh, fsdps_mesh))
    if len({*ours} & {*theirs}) > 1:
        raise RuntimeError(
            f"fully_shard is given the ranks {theirs}, but the model is already sharded over the ranks {ours}. "
            'Give each its own axis of one mesh, as in parallelize(model, mesh["tp"]) and '
            'fully_shard(model, mesh=mesh["dp"]), or use parallelize(model, mesh, data_parallel="dp") alone'
        )


# Each of the following stands in for the function of torch's that it is given first.


def _take_parameter(original: Callable[..., None], held: Any, parameter: Tensor, *args: Any, **kwargs: Any) -> None:
    spec = spec_of(parameter)
    mesh = spec.mesh if spec else _mesh_around(held._module_info.module)
    if mesh is None or mesh.size() == 1 or (spec is None and dtensors.is_dtensor(parameter)):
        return original(held, parameter, *args, **kwargs)
    mesh_info = getattr(held, "mesh_info", None) or args[-1]  # which one depends on torch's release
    _require_other_ranks(mesh, mesh_info.mesh)
    dtensor, held.meshfuser_spec = _as_dtensor(parameter, mesh)
    vars(dtensor).update({name: x for name, x in vars(parameter).items() if name == _IDENTITY})
    original(held, dtensor, *args, **kwargs)
    vars(parameter).update({name: x for name, x in vars(dtensor).items() if name == _IDENTITY})
    return None


def _make_gathered(original: Callable[..., None], held: Any) -> None:
    is_new = not hasattr(held, "_unsharded_param")
    original(held)
    if is_new and hasattr(held, "meshfuser_spec"):
        spec, local = held.meshfuser_spec, shard_of(held._unsharded_param).detach()
        held._unsharded_param = nn.Parameter(spec.wrap(local) if spec else local, held.sharded_param.requires_grad)


def _local_gradient(original: Callable[..., Tensor], held: Any, gradient: Tensor) -> Tensor:
    if not hasattr(held, "meshfuser_spec"):
        return original(held, gradient)
    return shard_of(as_sharded(gradient, held.meshfuser_spec)) if held.meshfuser_spec else gradient


def _wrap_modules(
    original: Callable[..., None], state: Any, modules: Sequence[nn.Module], *args: Any, **kwargs: Any
) -> None:
    original(state, modules, *args, **kwargs)
    for module in modules:
        if MARK not in vars(module) and (mesh := _mesh_around(module)) is not None:
            vars(module)["forward"] = _LayerForward(module, module.forward, mesh, Options())


def _before_forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Raises before FSDP changes any of its state, which a trace could not undo."""
    if dtensor_methods.active.methods:
        raise Untraceable(
            "fully_shard gathers parameters between layers, so only a module that it wraps can be compiled, and only "
            "if that is given no key-value cache. Call the model outside any compiled function"
        )
    return original(*args, **kwargs)


def _localize_for_ddp(original: Callable[..., None], module: nn.Module) -> None:
    """DDP would take each `Sharded` for a DTensor, and replace it. It needs no help to average those as they are."""
    if not any(map(spec_of, module.parameters())):
        original(module)


def _replace(owner: object, name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs)))


@functools.cache
def _adapt_torch() -> None:
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
    from torch.distributed.tensor.parallel import ddp

    _replace(FSDPParam, "_init_sharded_param", _take_parameter)
    _replace(FSDPParam, "init_unsharded_param", _make_gathered)
    _replace(FSDPParam, "_get_grad_inner_tensor", _local_gradient)
    _replace(FSDPState, "init", _wrap_modules)
    _replace(FSDPState, "_pre_forward", _before_forward)
    _replace(ddp, "_pre_dp_module_transform", _localize_for_ddp)
