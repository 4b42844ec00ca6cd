"""Converts between DTensors and layouts. torch.distributed.tensor is slow to import, so that waits for one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshfuser._base import _torch
from meshfuser._base.strides import dense_strides, memory_order
from meshfuser._core import Cut, DeviceMesh, Layout, Partial, Replicate
from meshfuser._ir.op import Placement
from meshfuser._sharding.dtensor_forms import meant_layout, split_factors


class ForeignPlacement(RuntimeError):
    """No layout says what a DTensor's placements do."""


@dataclass(frozen=True)
class OwnSpec:
    """Takes the place of torch's spec in one of our own DTensors, since torch's cannot describe every layout."""

    mesh: Any
    layout: Layout

    def wrap(self, local: Tensor) -> Tensor:
        raise NotImplementedError


def own_spec(x: Tensor) -> OwnSpec | None:
    return spec if isinstance(spec := _torch.dtensor_spec(x), OwnSpec) else None


def is_dtensor(x: object) -> bool:
    return isinstance(x, Tensor) and hasattr(x, "device_mesh")


def mesh_of(mesh: Any) -> DeviceMesh:
    with _torch.without_modes():
        ranks = mesh.mesh
        return DeviceMesh(ranks.flatten().tolist(), ranks.shape)


def ranks_among(items: Any) -> set[int]:
    """Gives the ranks that hold the DTensors in a list or a tuple. For anything else it gives none."""
    meshes = {x.device_mesh for x in items if is_dtensor(x)} if isinstance(items, list | tuple) else ()
    return {rank for mesh in meshes for rank in mesh_of(mesh).ranks}


def layout_for(title: str, shape: Sequence[int], mesh: DeviceMesh, placements: Sequence[Any]) -> Layout:
    from torch.distributed import tensor as theirs

    def placement(p: Any) -> Placement:
        if type(p) in (theirs.Shard, _torch.strided_shard()):
            if not -len(shape) <= p.dim < len(shape):
                raise RuntimeError(f"{title} has the shape {list(shape)}, so it cannot be placed as {p!r}")
            return Cut(p.dim % len(shape), cause=title)
        if type(p) is theirs.Partial and p.reduce_op in ("sum", "avg", "max", "min"):
            return Partial(p.reduce_op, title)
        if not isinstance(p, theirs.Placement):
            raise TypeError(f"{title} must be placed as Shard, Replicate or Partial, but got {p!r}")
        if type(p) is not theirs.Replicate:
            raise ForeignPlacement(f"{title} is placed as {p!r}. Redistribute it to Shard, Replicate or Partial")
        return Replicate()

    if len(placements) != mesh.ndim:
        raise RuntimeError(f"{title} needs a placement for each of {mesh.ndim} mesh axes, but got {tuple(placements)}")
    factors = [int(getattr(p, "split_factor", 1)) for p in placements]
    layout = meant_layout(shape, Layout(mesh, list(map(placement, placements))), factors)
    if layout is None:
        raise ForeignPlacement(
            f"{title} shares one axis of {list(shape)} unevenly among several mesh axes, as {tuple(placements)}. "
            "Flatten two of those into one"
        )
    return layout


def layout_of(title: str, x: Any, shape: Sequence[int] | None = None) -> Layout:
    """Gives how a DTensor lies, or would lie if it had that shape."""
    if spec := own_spec(x):
        return spec.layout
    return layout_for(title, x.shape if shape is None else shape, mesh_of(x.device_mesh), x.placements)


def placements_of(shape: Sequence[int], layout: Layout) -> tuple[Any, ...]:
    """Gives the DTensor placements for a layout, which must be one that a DTensor can have."""
    from torch.distributed import tensor as theirs

    def placement(p: Placement, factor: int) -> Any:
        if isinstance(p, Cut):
            return theirs.Shard(p.dim) if factor == 1 else _torch.strided_shard()(p.dim, split_factor=factor)
        return theirs.Partial(p.op) if isinstance(p, Partial) else theirs.Replicate()

    return tuple(map(placement, layout.placements, split_factors(shape, layout) or ()))


def wrap(local: Tensor, shape: Sequence[int], layout: Layout, like: Any) -> Tensor:
    """Makes a DTensor of a shard. It gets `like`'s mesh if that is the layout's, and otherwise its axis names."""
    from torch.distributed import tensor as theirs

    mesh = like.device_mesh
    if layout.mesh and layout.mesh != mesh_of(mesh):
        ranks = torch.tensor(layout.mesh.ranks).view(layout.mesh.shape)
        names = mesh.mesh_dim_names if ranks.ndim == mesh.ndim else None
        mesh = theirs.DeviceMesh(mesh.device_type, ranks, mesh_dim_names=names)
    strides = dense_strides(shape, memory_order(local.stride()) if local.ndim == len(shape) else None)
    placements = placements_of(shape, layout) or [theirs.Replicate()] * mesh.ndim
    return _torch.dtensor_maker(
        mesh, placements, torch.empty_strided(shape, strides, dtype=local.dtype, device="meta")
    )(local)
