"""Implements `meshfuser.parallelize`."""

import functools
import gc
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh

from meshfuser._base import _torch
from meshfuser._base.strides import dense_strides
from meshfuser._comm import failures
from meshfuser._comm.world import world
from meshfuser._compiler import dtensors
from meshfuser._core import Layout
from meshfuser._frontends.pytorch.values import Untraceable
from meshfuser._models import adapters, checkpoints, hugging_face, quantizing, sequences, trainer, wrappers
from meshfuser._models.data_parallel.axes import Axes, named_axes
from meshfuser._models.forward import Forward, Options
from meshfuser._models.planning import (
    Pins,
    example_arguments,
    expert_pins,
    held_bytes,
    input_layouts,
    is_hugging_face,
    layouts_without_a_trace,
    read_pins,
    traced,
)
from meshfuser._models.sharded import as_sharded, shard_state
from meshfuser._models.spec import MARK, Spec, alike_on_all_ranks, from_first_rank, largest_of_all_ranks, spec_of
from meshfuser._ops.packing import bits_of_format
from meshfuser._runtime.memory import allocator
from meshfuser._search.choose import Pin
from meshfuser._search.costs import MACHINES
from meshfuser._sharding.propagate import cuts


def _replica_layouts(
    model: nn.Module,
    mesh: DeviceMesh,
    axes: Axes,
    pins: Mapping[int, Pin] | None,
    example_inputs: object,
    memory_limit: float | None,
) -> dict[int, Layout]:
    """Gives the parameters' layouts on one replica's mesh. With no `pins`, the user has asked for a search."""
    pinned = pins or {}
    fixed = {key: pin.layout for key, pin in pinned.items()}
    if (axes.data or axes.context) and all(axes.mesh.shape[a] == 1 or a in axes.context for a in axes.others):
        return fixed
    arguments = example_arguments(model, example_inputs)
    if arguments is None and (pins is None or memory_limit is not None or any(pin.open for pin in pinned.values())):
        raise RuntimeError(f"to shard a {type(model).__name__} automatically, pass example_inputs= as for a call of it")
    if arguments is None or mesh.size() == 1:
        return fixed
    try:
        trace = traced(model, arguments, axes.replica)
    except (Untraceable, NotImplementedError):  # its calls will run op by op, and say why
        return layouts_without_a_trace(model, axes.replica, pinned)
    limit = memory_limit and memory_limit * axes.replica_count
    machine = MACHINES[mesh.device_type]
    if world().is_one_host:
        machine = replace(machine, ranks_per_host=world().size)
    layouts = input_layouts(model, trace, axes.replica, machine, pinned, limit, axes.replica_context)
    return fixed | {id(x.captured): layout for x, layout in zip(trace.inputs, layouts, strict=True)}


def _layouts(
    model: nn.Module, mesh: DeviceMesh, axes: Axes, plan: Any, example_inputs: object, memory_limit: float | None
) -> dict[int, Layout]:
    """Gives the layouts that the parameters are stored in, by their ids."""
    if plan != "auto" and not isinstance(plan, Mapping):
        raise TypeError(f'plan must be "auto" or a dict from patterns of names to placements, but is {plan!r}')
    pins = Pins() if plan == "auto" else read_pins(model, axes, plan)
    layouts = _replica_layouts(
        model, mesh, axes, None if plan == "auto" else pins.replica, example_inputs, memory_limit
    )
    if axes.data:
        defaults = expert_pins(model, axes)
        layouts = {
            id(x): axes.stored(
                x.shape, layouts.get(id(x), Layout()), defaults.get(id(x), {}) | pins.data.get(id(x), {})
            )
            for x in model.parameters()
        }
    held = held_bytes(model.parameters(), layouts, axes.mesh.ranks[0])
    if memory_limit is not None and held > memory_limit:
        raise RuntimeError(
            f"no layout fits the memory limit of {memory_limit:,.0f} bytes: a rank would hold {held:,}. "
            "Raise the limit, pin fewer tensors, or use more ranks"
        )
    return layouts


def _shard_parameters(model: nn.Module, mesh: DeviceMesh, layouts: Mapping[int, Layout], axes: Axes) -> None:
    """Shards the parameters in place, so that ties, hooks and optimizers hold, with the first rank's values."""
    # The ranks may have been seeded differently. Comparing is faster than sending, except from a GPU.
    on_cpu = [x for x in model.parameters() if x.is_cpu]
    alike = {id(x) for x, is_alike in zip(on_cpu, alike_on_all_ranks(on_cpu, mesh), strict=True) if is_alike}
    for old in model.parameters():
        layout = layouts.get(id(old), Layout())
        spec = None
        if cuts(layout) and mesh.size() > 1:
            spec = Spec(mesh, layout, tuple(old.shape), is_data_parallel=axes.replica_count > 1)
        shape = spec.local_shape if spec else old.shape
        local = allocator(shape, dense_strides(shape), old.dtype, torch.device(mesh.device_type), lasts=True)()
        if not old.is_meta:  # a parameter on the meta device gets only memory
            whole = old.detach() if id(old) in alike else from_first_rank(old.detach(), mesh)
            local.copy_(spec.selected(whole) if spec else whole)
        new = nn.Parameter(spec.wrap(local) if spec else local, old.requires_grad)
        if old.grad is not None and not old.is_meta:
            new.grad = as_sharded(old.grad, spec) if spec else old.grad.to(local.device)
        _torch.replace_in_place(old, new)


def _shard_optimizer_state(model: nn.Module) -> None:
    """Finds the optimizers that were made before the model was sharded."""
    parameters = [x for x in model.parameters() if spec_of(x)]
    for found in gc.get_objects() if parameters else ():
        if issubclass(type(found), torch.optim.Optimizer):
            shard_state(found, parameters)


def _make_buffers(model: Any, mesh: DeviceMesh) -> None:
    """Puts the buffers on the mesh's device, with the first rank's values.

    A checkpoint lacks buffers that are computed, such as rotary frequencies. Hugging Face's models can make them.
    """
    stored, device = set(model.state_dict()), mesh.device_type
    for path, module in model.named_modules():
        buffers = dict(module.named_buffers(recurse=False))
        lost = [name for name, x in buffers.items() if x.is_meta and f"{path}.{name}".lstrip(".") not in stored]
        if lost and not is_hugging_face(model):
            raise RuntimeError(
                f"the buffer {path}.{lost[0]} is on the meta device and in no checkpoint. Make it on the CPU"
            )
        for name, x in buffers.items():
            placed = torch.zeros_like(x, device=device) if x.is_meta else from_first_rank(x, mesh).to(device)
            setattr(module, name, placed)
        if lost:
            hugging_face.initialize(model, module)  # the parameters are still on the meta device, so this costs nothing


def _replace_methods(model: Any, mesh: DeviceMesh, options: Options) -> None:
    """Gives a model its sharded `forward` and other methods, as attributes, so that its class stays the same."""
    methods: dict[str, Any] = {}
    if is_hugging_face(model):
        from meshfuser._models.generation import TransformersForward  # it imports transformers

        forward = methods["forward"] = TransformersForward(model, model.forward, mesh, options)
        methods["save_pretrained"] = functools.partial(checkpoints.save_pretrained, model)
        if model.can_generate():
            methods["generate"] = functools.partial(forward.generate, model.generate)
    else:
        methods["forward"] = Forward(model, model.forward, mesh, options)
    if not hasattr(model, "plan"):
        methods["plan"] = methods["forward"].plan
    if options.data_axes and not hasattr(model, "no_sync"):
        methods["no_sync"] = methods["forward"].no_sync
    vars(model).update(methods | {MARK: methods["forward"]})
    methods["forward"].note_parameters()
    trainer.install()
    adapters.install(_replace_methods)
    adapters.follow_unloading(model, methods["forward"], _replace_methods)


def _least(memory_limit: float | None, mesh: DeviceMesh) -> float:
    """Gives the lowest of the ranks' limits, since those of a replica must save memory in the same way."""
    limit = math.inf if memory_limit is None else float(memory_limit)
    if not world().group(dtensors.mesh_of(mesh).ranks):
        return limit
    return -largest_of_all_ranks(torch.tensor(-limit, dtype=torch.float64, device="cpu"), mesh).item()


def parallelize(
    model: nn.Module,
    mesh: DeviceMesh,
    plan: str | Mapping[str, Any] = "auto",
    *,
    data_parallel: str | Sequence[str] | None = None,
    context_parallel: str | Sequence[str] | None = None,
    quantize: str | None = None,
    example_inputs: Tensor | tuple[Any, ...] | Mapping[str, Any] | None = None,
    memory_limit: float | None = None,
    weights: str | os.PathLike[str] | None = None,
) -> Any:
    """Shards `model` over `mesh`, in place, compiles its forward, and returns it.

    Along the `data_parallel` axes, each rank passes a batch of its own, and gradients are averaged. Along
    the `context_parallel` axes, ranks pass the same batch and share out its sequences. With
    `quantize`, "int8" or "int4", the weights of linear layers, experts and embeddings are rounded to that and frozen.
    """
    if not isinstance(model, nn.Module) or not isinstance(mesh, DeviceMesh):
        raise TypeError(
            f"parallelize takes a module and a torch DeviceMesh, but got a {type(model).__name__} and {mesh!r}"
        )
    ranks = dtensors.mesh_of(mesh).ranks
    with ExitStack() as undoing, failures.together(ranks) as agreed:
        checkpoints.meeting.prepare(ranks)
        bits = None if quantize is None else bits_of_format(quantize)
        if any(map(dtensors.is_dtensor, model.parameters())) or MARK in vars(model):
            raise RuntimeError("this model is sharded already. Pass an unsharded one, or use meshfuser.compile")
        is_empty = any(x.is_meta for x in model.parameters())
        if is_empty and not (weights := weights or getattr(model, "name_or_path", None)):
            raise RuntimeError(
                "the model is on the meta device, so it has no values. Pass weights=, a folder or a hub name"
            )
        checkpoint = checkpoints.Checkpoint(weights, model) if weights else None
        if checkpoint:
            checkpoint.adapt(model)
        data, context = named_axes(mesh, data_parallel), named_axes(mesh, context_parallel, "context_parallel")
        if set(data) & set(context):
            raise RuntimeError(
                f"data_parallel={data_parallel!r} and context_parallel={context_parallel!r} share a mesh axis. "
                "Give each an axis of its own"
            )
        if context:
            sequences.require_tokens(model)
        axes = Axes(dtensors.mesh_of(mesh), data, world().rank, context)
        hugging_face.prefer_grouped_experts(model)
        floats = undoing.enter_context(quantizing.packing_weights(model, bits))
        layouts = _layouts(model, mesh, axes, plan, example_inputs, memory_limit)
        agreed += ["parallelizes a model", checkpoint.summary if checkpoint else "loads no weights"]
        agreed.append(f"has the data-parallel axes {list(data)} and the context-parallel axes {list(context)}")
        agreed += [
            f"has {name} as {x.dtype} {layouts.get(id(x), Layout()).describe(x.shape)}{', with no values' * x.is_meta}"
            for name, x in [*model.named_parameters(), *model.named_buffers()]
        ]
    _make_buffers(model, mesh)
    with torch.inference_mode(False):
        _shard_parameters(model, mesh, layouts, axes)
    _shard_optimizer_state(model)
    if checkpoint:
        floats.clear()
        with failures.together(ranks):
            checkpoint.fill(model)
    elif floats:
        with failures.together(ranks):
            quantizing.fill_from_floats(model, floats, mesh)
    _replace_methods(model, mesh, Options(data, context, _least(memory_limit, mesh)))
    wrappers.allow_wrapping(model)
    return model
