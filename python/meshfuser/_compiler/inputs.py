"""Checks a call's inputs against the definition, and recovers their global shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshfuser._base.dtypes import DATA_TYPE, TORCH_DTYPE, Number, converted, kind, number_dtype
from meshfuser._base.strides import Strides
from meshfuser._compiler.pipeline import Arguments
from meshfuser._core import Layout, Val
from meshfuser._ir.definition import Definition
from meshfuser._ir.factors import DYNAMIC
from meshfuser._loops.builder import ON_HOST
from meshfuser._lowering.steps import CallWrapper


@dataclass(frozen=True)
class CallOptions:
    """What a call says besides its inputs."""

    global_shapes: tuple[tuple[int, ...] | None, ...] | None = None
    device: torch.device | None = None  # for when no input decides it
    arrivals: tuple[tuple[int, Layout], ...] = ()  # the position and layout of each DTensor
    for_dtensors: bool = False
    fuses: bool = True
    is_explicit: bool = False
    sizes_vary: bool = False  # then the kernels for other sizes are compiled as well
    wrapper: CallWrapper | None = None  # is put around each library call
    model_arguments: int | None = None  # as in Arguments


def _check_scalar(title: str, val: Val, given: Any) -> None:
    if isinstance(given, Tensor) or not isinstance(given, Number):
        raise RuntimeError(f"{title} is a scalar, but got a {type(given).__name__}. Pass a Python number")
    if kind(number_dtype(given)) > kind(val.dtype):
        raise RuntimeError(f"{title} is a scalar of type {val.dtype.name}, but got {given!r}")
    converted(given, val.dtype)


def _check_tensor(title: str, val: Val, given: Any) -> None:
    if not isinstance(given, Tensor):
        raise RuntimeError(f"{title} is a tensor, but got a {type(given).__name__}")
    if DATA_TYPE.get(given.dtype) is not val.dtype:
        raise RuntimeError(
            f"{title} is defined as {TORCH_DTYPE[val.dtype]}, but got {given.dtype}. "
            f"Convert it with .to({TORCH_DTYPE[val.dtype]}), or define it with the other dtype"
        )
    if given.numel() and not given.is_meta and not given.data_ptr():
        raise RuntimeError(f"{title} is a {type(given).__name__} with no memory of its own. Pass a plain tensor")
    if given.ndim != val.ndim:
        raise RuntimeError(f"{title} has {val.ndim} axes, but got a tensor of shape {list(given.shape)}")
    for dim, expanded in enumerate(val.broadcast):
        if expanded and val.shape[dim] != 1 and given.shape[dim] > 1 and given.stride(dim) and given.numel():
            raise RuntimeError(
                f"{title} is defined as expanded along axis {dim}, but has stride {given.stride(dim)} there. "
                "Pass an expanded tensor, or give that axis a contiguity other than None"
            )


def _global_shape(
    definition: Definition, val: Val, given: Tensor, stated: Sequence[int] | None, arrival: Layout | None, rank: int
) -> list[int]:
    title, mesh = definition.title(val), val.layout.mesh
    with definition.about(val):
        counts = val.domain.shard_counts(mesh)
    inferred = [
        n * count if n_defined == DYNAMIC else n_defined
        for n, count, n_defined in zip(given.shape, counts, val.shape, strict=True)
    ]
    shape = inferred if stated is None else list(stated)
    if len(shape) != val.ndim or any(n < 0 or was not in (n, DYNAMIC) for n, was in zip(shape, val.shape, strict=True)):
        raise RuntimeError(f"{title} cannot have the global shape {shape}")
    layout = arrival or definition.layout(val, shape)
    mesh = layout.mesh
    expected = layout.local_shape(shape, rank)
    if rank not in mesh or expected == list(given.shape):
        return shape
    if expected == shape and max(counts, default=1) == 1:
        raise RuntimeError(
            f"{title} is not sharded, so it must have its whole shape {shape}, but got {list(given.shape)}. "
            "To pass a shard, split and parallelize an axis of it"
        )
    uneven = ", and pass global_shapes= if the shards are uneven" if stated is None and DYNAMIC in val.shape else ""
    raise RuntimeError(
        f"{title} has shape {list(given.shape)} on rank {rank}, but its sharding {layout.describe(shape)} on {mesh} "
        f"gives that rank {expected}. Slice it with multidevice.shard_tensor(tensor, tv){uneven}"
    )


def _device(definition: Definition, inputs: Sequence[Any], requested: torch.device | None) -> torch.device:
    """That of the tensors. One without axes may stay on the CPU, like a number."""
    tensors = [(val, x) for val, x in zip(definition.fusion.inputs, inputs, strict=True) if isinstance(x, Tensor)]
    placed = [(val, x.device) for val, x in tensors if x.ndim or x.device.type != "cpu"]
    for val, device in placed:
        if device != placed[0][1]:
            raise RuntimeError(
                f"{definition.title(placed[0][0])} is on {placed[0][1]}, but {definition.title(val)} is on {device}. "
                "Move them to one device"
            )
    if placed:
        return placed[0][1]
    return torch.empty(0, device=requested).device if requested else torch.device("cpu")


def check_inputs(
    definition: Definition,
    inputs: Sequence[Any],
    options: CallOptions,
    rank: int,
    target: torch.device | None = None,
) -> Arguments:
    """`target` is planned for wherever the inputs are."""
    vals, global_shapes, arrivals = definition.fusion.inputs, options.global_shapes, dict(options.arrivals)
    if len(inputs) != len(vals):
        raise RuntimeError(f"the fusion takes {len(vals)} inputs, {vals}, but got {len(inputs)}")
    if global_shapes is not None and len(global_shapes) != len(vals):
        raise RuntimeError(
            f"global_shapes needs a shape or None for each of {len(vals)} inputs, but has {len(global_shapes)}"
        )
    shapes = []
    for position, (val, given) in enumerate(zip(vals, inputs, strict=True)):
        if position in arrivals and global_shapes and rank not in arrivals[position].mesh:
            shapes.append(list(global_shapes[position] or ()))  # this rank holds a placeholder
            continue
        (_check_scalar if val.is_scalar else _check_tensor)(definition.title(val), val, given)
        stated = global_shapes[position] if global_shapes else None
        shapes.append(
            [] if val.is_scalar else _global_shape(definition, val, given, stated, arrivals.get(position), rank)
        )
    device = target or _device(definition, inputs, options.device)

    def strides(x: Any) -> Strides:
        if not isinstance(x, Tensor):
            return ()
        if not x.ndim and x.device.type == "cpu" and device.type != "cpu":
            return ON_HOST
        return resolved(x).stride()

    scalars = {position: inputs[position] for position in definition.shaping_inputs()}
    misaligned = [position for position, x in enumerate(inputs) if isinstance(x, Tensor) and x.data_ptr() % 16]
    return Arguments(
        shapes,
        arrivals,
        options.for_dtensors,
        options.fuses,
        options.is_explicit,
        options.sizes_vary,
        options.model_arguments,
        scalars,
        definition.ranks(arrivals.values()),
        rank,
        device,
        [strides(x) for x in inputs],
        misaligned,
        options.wrapper,
    )


def needs_resolving(x: Any) -> bool:
    return isinstance(x, Tensor) and (x.requires_grad or x.is_neg() or x.is_conj() or type(x) is not Tensor)


def resolved(x: Tensor) -> Tensor:
    """`x` as plain memory, with no autograd and no pending negation."""
    return x.detach().resolve_conj().resolve_neg()
