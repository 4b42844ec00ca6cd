"""`meshfuser.parallelize`."""

import copy
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh

from meshfuser import _dtensors
from meshfuser._core import Layout
from meshfuser._frontends.pytorch.compiled import Compiled
from meshfuser._frontends.pytorch.trace import Outputs
from meshfuser._models import checkpoints
from meshfuser._models.planning import example_arguments, input_layouts, is_hugging_face, pinned_layouts, traced
from meshfuser._models.sharded import Spec, from_first_rank
from meshfuser._runtime import failures
from meshfuser._runtime.memory import allocator
from meshfuser._sharding.propagate import cuts
from meshfuser._strides import dense_strides


def _layouts(
    model: nn.Module, mesh: DeviceMesh, plan: Any, example_inputs: Any, memory_limit: float | None
) -> dict[int, Layout]:
    """By the parameter's id."""
    if plan != "auto" and not isinstance(plan, Mapping):
        raise TypeError(f'plan must be "auto" or a dict from patterns of names to placements, but is {plan!r}')
    ours = _dtensors.mesh_of(mesh)
    pinned = {} if plan == "auto" else pinned_layouts(model, ours, plan)
    arguments = example_arguments(model, example_inputs)
    if arguments is None and (plan == "auto" or memory_limit is not None):
        raise RuntimeError(f"to shard a {type(model).__name__} automatically, pass example_inputs= as for a call of it")
    if arguments is None or (mesh.size() == 1 and memory_limit is None):
        return pinned
    trace = traced(model, arguments, ours)
    layouts = input_layouts(model, trace, ours, mesh.device_type, pinned, memory_limit)
    return {id(x.captured): layout for x, layout in zip(trace.inputs, layouts, strict=True)} | pinned


def _shard_parameters(model: nn.Module, mesh: DeviceMesh, layouts: Mapping[int, Layout]) -> None:
    """Tied parameters stay one. All ranks get the first one's values; a meta parameter gets only memory."""
    owners: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            owners.setdefault(parameter, []).append((module, name))
    while owners:
        old, places = owners.popitem()
        layout = layouts.get(id(old), Layout())
        spec = Spec(mesh, layout, tuple(old.shape)) if cuts(layout) and mesh.size() > 1 else None
        shape = spec.local_shape if spec else old.shape
        local = allocator(shape, dense_strides(shape), old.dtype, torch.device(mesh.device_type))()
        if not old.is_meta:
            whole = from_first_rank(old.detach(), mesh)  # the ranks may have been seeded differently
            local.copy_(spec.part_of(whole) if spec else whole)
        new = nn.Parameter(spec.wrap(local) if spec else local, old.requires_grad)
        for module, name in places:
            setattr(module, name, new)


def _make_buffers(model: Any, mesh: DeviceMesh) -> None:
    """A checkpoint lacks those that are computed, such as rotary frequencies. Hugging Face's models can make them."""
    stored, device = set(model.state_dict()), mesh.device_type
    for path, module in model.named_modules():
        buffers = dict(module.named_buffers(recurse=False))
        lost = [name for name, x in buffers.items() if x.is_meta and f"{path}.{name}".lstrip(".") not in stored]
        if lost and not is_hugging_face(model):
            raise RuntimeError(
                f"the buffer {path}.{lost[0]} is on the meta device and in no checkpoint. Make it on the CPU"
            )
        for name, x in buffers.items():
            setattr(
                module, name, torch.zeros_like(x, device=device) if x.is_meta else from_first_rank(x, mesh).to(device)
            )
        if lost:
            model._init_weights(module)  # the parameters are still on the meta device, so this costs nothing


def _wrapped(original: Callable[..., Any], replacement: Callable[..., Any]) -> Any:
    """Hugging Face reads a method's signature."""
    return functools.wraps(original)(lambda *args, **kwargs: replacement(*args, **kwargs))


def _compile_methods(model: Any, mesh: DeviceMesh) -> None:
    """They become attributes of the instance, whose class stays what it was."""
    forward: Any = Compiled(model.forward, Outputs(gathers=True))
    methods: dict[str, Any] = {"_meshfuser_mesh": lambda: mesh}
    if is_hugging_face(model):
        from meshfuser._models import generation  # it imports transformers

        methods["save_pretrained"] = functools.partial(checkpoints.save_pretrained, model)
        if model.can_generate():
            forward = generation.Decoder(model, model.forward, mesh)
            methods["generate"] = _wrapped(model.generate, forward.generate)

    def copied(memo: dict[int, Any]) -> Any:
        """Or the copy's methods would go on using this model's parameters."""
        twin = memo[id(model)] = object.__new__(type(model))
        vars(twin).update(copy.deepcopy({name: x for name, x in vars(model).items() if name not in methods}, memo))
        _compile_methods(twin, mesh)
        return twin

    methods |= {"forward": _wrapped(model.forward, forward), "__deepcopy__": copied}
    methods |= {} if hasattr(model, "plan") else {"plan": forward.plan}
    vars(model).update(methods)


def parallelize(
    model: nn.Module,
    mesh: DeviceMesh,
    plan: str | Mapping[str, Any] = "auto",
    *,
    example_inputs: Tensor | tuple[Any, ...] | Mapping[str, Any] | None = None,
    memory_limit: float | None = None,
    weights: str | os.PathLike[str] | None = None,
) -> Any:
    """Shards `model` over `mesh`, in place, compiles its forward, and returns it."""
    if not isinstance(model, nn.Module) or not isinstance(mesh, DeviceMesh):
        raise TypeError(
            f"parallelize takes a module and a torch DeviceMesh, but got a {type(model).__name__} and {mesh!r}"
        )
    ranks = _dtensors.mesh_of(mesh).ranks
    with failures.together(ranks) as agreed:
        if any(map(_dtensors.is_dtensor, model.parameters())) or "__deepcopy__" in vars(model):
            raise RuntimeError("this model is sharded already. Pass an unsharded one, or use meshfuser.compile")
        is_empty = any(x.is_meta for x in model.parameters())
        if is_empty and not (weights := weights or getattr(model, "name_or_path", None)):
            raise RuntimeError(
                "the model is on the meta device, so it has no values. Pass weights=, a folder or a hub name"
            )
        checkpoint = checkpoints.Checkpoint(weights, model) if weights else None
        if checkpoint:
            checkpoint.adapt(model)
        layouts = _layouts(model, mesh, plan, example_inputs, memory_limit)
        agreed += ["parallelizes a model", checkpoint.summary if checkpoint else "loads no weights"]
        agreed += [
            f"has {name} as {x.dtype} {layouts.get(id(x), Layout()).describe(x.shape)}{', with no values' * x.is_meta}"
            for name, x in [*model.named_parameters(), *model.named_buffers()]
        ]
    _make_buffers(model, mesh)
    _shard_parameters(model, mesh, layouts)
    if checkpoint:
        with failures.together(ranks):
            checkpoint.fill(model)
    _compile_methods(model, mesh)
    return model
