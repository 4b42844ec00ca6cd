"""Traces a model once, with no data, to choose the layouts of its parameters."""

import fnmatch
import inspect
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import Placement, Replicate, Shard

from meshfuser._compiler import dtensors
from meshfuser._core import DeviceMesh, Layout
from meshfuser._frontends.pytorch.layers.body import CallsDoNotSuit
from meshfuser._frontends.pytorch.structures import flatten
from meshfuser._frontends.pytorch.trace import Outputs, Trace
from meshfuser._models import hugging_face
from meshfuser._models.data_parallel.axes import Axes
from meshfuser._models.packed import Packing, packed_parameters
from meshfuser._search.choose import Pin, Request, choose_layouts
from meshfuser._search.costs import Machine

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
EXAMPLE_TOKENS = 16
EXAMPLE_SAMPLES = 16_000  # of a waveform: a second at the usual rate


def is_hugging_face(model: nn.Module) -> bool:
    return hasattr(model, "config") and hasattr(model, "main_input_name")


def takes(model: nn.Module, name: str) -> bool:
    """Tells whether a model's forward accepts that keyword."""
    parameters = inspect.signature(model.forward).parameters
    return name in parameters or any(x.kind is x.VAR_KEYWORD for x in parameters.values())


def longest(model: Any, tokens: int) -> int:
    """Gives as many of these tokens as a Hugging Face model has positions for."""
    most = getattr(model.config, "max_position_embeddings", None) or 0  # -1 also means that there is no limit
    return min(tokens, most) if most > 0 else tokens


def _stride(encoder: nn.Module) -> int:
    """Gives the number of a spectrogram's frames that an encoder's convolutions make one position of."""
    return math.prod(x.stride[0] for x in encoder.modules() if isinstance(x, nn.Conv1d))


def example_arguments(model: Any, given: object, tokens: int = EXAMPLE_TOKENS) -> Arguments | None:
    """Gives the arguments with which to trace a model, or None if there are none to be had.

    For a Hugging Face model, the default is one short sequence, one image or one piece of sound.
    """
    keeps_a_cache = is_hugging_face(model) and (model.can_generate() or getattr(model.config, "use_cache", False))
    cacheless = {"use_cache": False} if keeps_a_cache and takes(model, "use_cache") else {}
    if isinstance(given, Mapping):
        return (), cacheless | dict(given)
    if given is not None:
        return tuple(given) if isinstance(given, list | tuple) else (given,), cacheless
    if not is_hugging_face(model):
        return None
    config, name = model.config, model.main_input_name
    ids = torch.zeros(1, longest(model, tokens), dtype=torch.long)
    inputs: dict[str, Any] = {"decoder_input_ids": ids} if getattr(config, "is_encoder_decoder", False) else {}
    if name == "pixel_values":
        size = getattr(config, "image_size", 224)
        shape = (size, size) if isinstance(size, int) else size
        inputs[name] = torch.zeros(1, getattr(config, "num_channels", 3), *shape, dtype=model.dtype)
    elif name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        frames = config.max_source_positions * _stride(model.get_encoder())
        inputs[name] = torch.zeros(1, config.num_mel_bins, frames, dtype=model.dtype)
    elif name == "input_values":
        inputs[name] = torch.zeros(1, EXAMPLE_SAMPLES, dtype=model.dtype)
    elif name == "input_ids":
        inputs[name] = ids
    else:
        return None
    device = "cpu" if model.device.type == "meta" else model.device
    return (), cacheless | {key: x.to(device) for key, x in inputs.items()}


@dataclass(frozen=True)
class Pins:
    """Holds what a plan says, by the parameter's id."""

    replica: dict[int, Pin] = field(default_factory=dict)  # on the mesh of one replica
    data: dict[int, dict[int, int | None]] = field(default_factory=dict)  # for a data-parallel axis, the dim it cuts


def _for_packed(name: str, placement: Any, ndim: int, packing: Packing) -> Any:
    """Restates the placement of a weight with `ndim` axes for its packed form, [..., groups, words, n]."""
    if not isinstance(placement, Placement) or placement.is_replicate() or placement.is_partial():
        return placement
    if type(placement) is not Shard or not -ndim <= placement.dim < ndim:
        raise RuntimeError(f"{name} is quantized and has {ndim} axes, so it cannot be {placement!r}. Use a plain Shard")
    last_two = [ndim - 2, ndim] if packing.is_transposed else [ndim, ndim - 2]
    return Shard([*range(ndim - 2), *last_two][placement.dim])


def read_pins(model: nn.Module, axes: Axes, plan: Mapping[str, Any]) -> Pins:
    """Reads the `plan` argument of `parallelize`. Of the patterns that match a parameter, the last counts."""
    named, pins = dict(model.named_parameters(remove_duplicate=False)), Pins()
    packings = {name: packing for name, _, packing in packed_parameters(model)}
    for pattern, placements in plan.items():
        names = [pattern] if pattern in named else fnmatch.filter(named, pattern)
        if not names:
            raise RuntimeError(f"the pattern {pattern!r} matches no parameter. Their names are like {list(named)[:3]}")
        placements = placements if isinstance(placements, Sequence) else [placements]
        for name in names:
            x, given = named[name], [Replicate() if p is None else p for p in placements]
            if name in packings:
                given = [_for_packed(name, p, x.ndim - 1, packings[name]) for p in given]
            whole = dtensors.layout_for(name, x.shape, axes.mesh, given)
            layout = dtensors.layout_for(name, x.shape, axes.replica, [given[a] for a in axes.others] or [Replicate()])
            pins.replica[id(x)] = Pin(layout, frozenset(i for i, a in enumerate(axes.others) if placements[a] is None))
            pins.data[id(x)] = {a: getattr(whole.at(a), "dim", None) for a in axes.data if placements[a] is not None}
        if any(p.is_partial() for p in given):
            raise RuntimeError(f"the pattern {pattern!r} makes a parameter Partial. Use Shard or Replicate")
    return pins


def layouts_without_a_trace(model: nn.Module, mesh: DeviceMesh, pinned: Mapping[int, Pin]) -> dict[int, Layout]:
    """Cuts every matrix that is not pinned along its rows, or along its longest axis if it has too few."""
    layouts, packed = {}, {id(x) for _, x, _ in packed_parameters(model)}
    for name, x in model.named_parameters():
        pin = pinned.get(id(x), Pin(Layout(mesh), frozenset(range(mesh.ndim))))
        layouts[id(x)] = pin.layout
        if pin.open and x.ndim > 1:
            dim = 0 if len(x) >= len(mesh.ranks) else x.shape.index(max(x.shape))
            dim = x.ndim - 1 if id(x) in packed else dim
            placements = dtensors.placements_of(x.shape, pin.layout)
            chosen = [Shard(dim) if axis in pin.open else p for axis, p in enumerate(placements)]
            layouts[id(x)] = dtensors.layout_for(name, x.shape, mesh, chosen)
    return layouts


def held_bytes(parameters: Iterable[torch.Tensor], layouts: Mapping[int, Layout], rank: int) -> int:
    return sum(math.prod(layouts.get(id(x), Layout()).local_shape(x.shape, rank)) * x.itemsize for x in parameters)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _without_gathering_logits(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    from meshfuser._models.logits import leave_sharded  # it imports transformers

    output = model(*args, **kwargs)
    leave_sharded(output)
    return output


def traced_as_it_is(model: nn.Module, arguments: Arguments, outputs: Outputs) -> Trace:
    function: Any = model
    if is_hugging_face(model):
        from meshfuser._models import masks  # it imports transformers

        masks.allow_skipping()
        function = partial(_without_gathering_logits, model) if "labels" in arguments[1] and outputs.store else model
    tensors: list[torch.Tensor] = []
    structure = flatten(arguments, tensors)
    names = {id(x): name for name, x in [*arguments[1].items(), *model.named_parameters(), *model.named_buffers()]}
    try:
        return Trace(function, structure, tensors, names, outputs, [model])
    except CallsDoNotSuit:
        return Trace(function, structure, tensors, names, outputs, [model], makes_calls=False)


def traced(model: nn.Module, arguments: Arguments, mesh: DeviceMesh) -> Trace:
    """Traces the forward of a model that has not been sharded, for the search."""
    with _evaluating(model):
        return traced_as_it_is(model, arguments, Outputs(gathers=True, mesh=mesh))


def input_layouts(
    model: nn.Module,
    trace: Trace,
    mesh: DeviceMesh,
    machine: Machine,
    pinned: Mapping[int, Pin],
    memory_limit: float | None,
    reserved: Sequence[int] = (),
) -> list[Layout]:
    """Searches for the layouts of a trace's inputs. Only parameters are sharded."""
    parameters = set(map(id, model.parameters()))
    ids = {position: id(x.captured) for position, x in enumerate(trace.inputs) if id(x.captured) in parameters}
    free = [position for position, key in ids.items() if key not in pinned]
    fixed = {position: pinned[key] for position, key in ids.items() if key in pinned}
    request = Request(mesh, machine, free, fixed, memory_limit, reserved)
    return choose_layouts(trace.definition, [x.val.shape for x in trace.inputs], request)


def expert_pins(model: nn.Module, axes: Axes) -> dict[int, dict[int, int | None]]:
    """Stores whole experts on data-parallel ranks, even if they do not divide, so that tokens can travel to them."""
    stacks = [x for module in model.modules() if hugging_face.is_experts(module) for x in module.parameters(False)]
    return {id(x): dict.fromkeys(axes.data, 0) for x in stacks if x.ndim > 2 and len(x) >= axes.replica_count}
