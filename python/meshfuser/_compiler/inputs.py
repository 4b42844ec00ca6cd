"""Checks a call's inputs against the definition, and recovers their global shapes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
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
from meshfuser._lowering.fetching import Remotes
from meshfuser._lowering.steps import CallWrapper
from meshfuser._runtime.assemble import resolved


@dataclass(frozen=True)
class CallOptions:
    """Holds what a call says besides its inputs."""

    global_shapes: tuple[tuple[int, ...] | None, ...] | None = None
    device: torch.device | None = None  # for when no input decides it
    arrivals: tuple[tuple[int, Layout], ...] = ()  # the position and layout of each DTensor
    for_dtensors: bool = False
    fuses: bool = True
    is_explicit: bool = False
    symbol_values: tuple[int, ...] = ()  # the inputs of the definition's symbols
    wrapper: CallWrapper | None = None  # is put around each library call
    model_arguments: int | None = None  # as in Arguments
    are_apart: bool = True  # likewise
    shards_sequences: bool = False
    remotes: Remotes = Remotes()  # noqa: RUF009 (it is frozen)


def _check_scalar(title: str, val: Val, given: object) -> None:
    if isinstance(given, Tensor) or not isinstance(given, Number):
        raise RuntimeError(f"{title} is a scalar, but got a {type(given).__name__}. Pass a Python number")
    if kind(number_dtype(given)) > kind(val.dtype):
        raise RuntimeError(f"{title} is a scalar of type {val.dtype.name}, but got {given!r}")
    converted(given, val.dtype)


def _check_tensor(title: str, val: Val, given: object) -> None:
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


def global_shape(
    definition: Definition,
    val: Val,
    given: Sequence[int],
    stated: Sequence[int] | None,
    arrival: Layout | None,
    rank: int,
) -> list[int]:
    """Gives an input's global shape, and raises unless this rank's part of that has the `given` shape."""
    if arrival and rank not in arrival.mesh:  # this rank holds a placeholder
        return list(val.shape if stated is None else stated)
    title, mesh = definition.title(val), val.layout.mesh
    with definition.about(val):
        counts = val.domain.shard_counts(mesh)
    inferred = [
        n * count if n_defined == DYNAMIC else n_defined
        for n, count, n_defined in zip(given, counts, val.shape, strict=True)
    ]
    shape = inferred if stated is None else list(stated)
    if len(shape) != val.ndim or any(n < 0 or was not in (n, DYNAMIC) for n, was in zip(shape, val.shape, strict=True)):
        raise RuntimeError(f"{title} cannot have the global shape {shape}")
    layout = arrival or definition.layout(val, shape)
    mesh = layout.mesh
    expected = layout.local_shape(shape, rank)
    if rank not in mesh or expected == list(given):
        return shape
    if expected == shape and max(counts, default=1) == 1:
        raise RuntimeError(
            f"{title} is not sharded, so it must have its whole shape {shape}, but got {list(given)}. "
            "To pass a shard, split and parallelize an axis of it"
        )
    uneven = ", and pass global_shapes= if the shards are uneven" if stated is None and DYNAMIC in val.shape else ""
    raise RuntimeError(
        f"{title} has shape {list(given)} on rank {rank}, but its sharding {layout.describe(shape)} on {mesh} "
        f"gives that rank {expected}. Slice it with multidevice.shard_tensor(tensor, tv){uneven}"
    )


def _device(definition: Definition, inputs: Sequence[object], requested: torch.device | None) -> torch.device:
    """Gives the device of a call's tensors. One without axes may stay on the CPU, like a number.

    A traced function may also read larger ones from there, which it would have moved itself.
    """
    tensors = [(val, x) for val, x in zip(definition.fusion.inputs, inputs, strict=True) if isinstance(x, Tensor)]
    moves = definition.is_from_torch and requested is not None and requested.type != "cpu"
    placed = [(val, x.device) for val, x in tensors if not x.is_cpu or (x.ndim and not moves)]
    for val, device in placed:
        if device != placed[0][1]:
            raise RuntimeError(
                f"{definition.title(placed[0][0])} is on {placed[0][1]}, but {definition.title(val)} is on {device}. "
                "Move them to one device"
            )
    device = placed[0][1] if placed else torch.empty(0, device=requested or "cpu").device
    for val, x in tensors:
        if x.is_cpu and device.type != "cpu" and val in definition.fusion.aliases and x.ndim:
            raise RuntimeError(f"{definition.title(val)} is written to, so it must be on {device}, but is on the CPU")
    return device


def check_kinds(
    definition: Definition, inputs: Sequence[Any], options: CallOptions, rank: int, target: torch.device | None = None
) -> Arguments:
    """Checks all but the inputs' sizes, and so leaves `shapes` empty.

    With a `target`, the plan is for that device, wherever the inputs are.
    """
    vals, global_shapes, arrivals = definition.fusion.inputs, options.global_shapes, dict(options.arrivals)
    if len(inputs) != len(vals):
        raise RuntimeError(f"the fusion takes {len(vals)} inputs, {vals}, but got {len(inputs)}")
    if global_shapes is not None and len(global_shapes) != len(vals):
        raise RuntimeError(
            f"global_shapes needs a shape or None for each of {len(vals)} inputs, but has {len(global_shapes)}"
        )
    for position, (val, given) in enumerate(zip(vals, inputs, strict=True)):
        if val.is_scalar:
            _check_scalar(definition.title(val), val, given)
        elif position not in arrivals or rank in arrivals[position].mesh:
            _check_tensor(definition.title(val), val, given)
    device = target or _device(definition, inputs, options.device)

    tensors = {position: x for position, x in enumerate(inputs) if isinstance(x, Tensor)}
    strays = [i for i, x in tensors.items() if x.is_cpu and x.ndim and device.type != "cpu" and not target]
    copied = [position for position, x in tensors.items() if x.is_neg() or x.is_conj() or position in strays]

    def strides(position: int) -> Strides:
        if (x := tensors.get(position)) is None:
            return ()
        if not x.ndim and x.is_cpu and device.type != "cpu":
            return ON_HOST
        return (resolved(x, x.device if target else device) if position in copied else x).stride()

    scalars = {position: inputs[position] for position in definition.shaping_inputs()}
    return Arguments(
        shapes=(),
        arrivals=arrivals,
        for_dtensors=options.for_dtensors,
        fuses=options.fuses,
        is_explicit=options.is_explicit,
        model_arguments=options.model_arguments,
        scalars=scalars,
        ranks=definition.ranks(arrivals.values()),
        remotes=options.remotes,
        shards_sequences=options.shards_sequences,
        rank=rank,
        device=device,
        strides=list(map(strides, range(len(inputs)))),
        misaligned=[position for position, x in tensors.items() if x.data_ptr() % 16],
        unresolved=[i for i, x in tensors.items() if x.requires_grad or type(x) is not Tensor or i in copied],
        copied=copied,
        ndims=[x.ndim if isinstance(x, Tensor) else 0 for x in inputs],
        are_apart=options.are_apart,
        wrapper=options.wrapper,
    )


def check_inputs(
    definition: Definition, inputs: Sequence[Any], options: CallOptions, rank: int, target: torch.device | None = None
) -> Arguments:
    checked = check_kinds(definition, inputs, options, rank, target)
    vals, shapes = definition.fusion.inputs, list[Sequence[int]]()
    for position, (val, given) in enumerate(zip(vals, inputs, strict=True)):
        stated = options.global_shapes[position] if options.global_shapes else None
        arrival = checked.arrivals.get(position)
        shapes.append([] if val.is_scalar else global_shape(definition, val, given.shape, stated, arrival, rank))
    return replace(checked, shapes=shapes)
