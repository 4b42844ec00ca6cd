"""Between DTensors and layouts. torch.distributed.tensor is slow to import, so that waits until one is seen."""

from typing import Any

import torch
from torch import Tensor

from meshfuser._core import Cut, DeviceMesh, Layout, Partial, Replicate
from meshfuser._ops.op import Placement
from meshfuser._sharding.reshard import chunked_in_turn
from meshfuser._strides import dense_strides, memory_order


def is_dtensor(x: Any) -> bool:
    return isinstance(x, Tensor) and hasattr(x, "device_mesh")


def layout_of(position: int, x: Any) -> Layout:
    from torch.distributed import tensor as theirs

    def placement(p: Any) -> Placement:
        if type(p) is theirs.Shard:
            return Cut(p.dim % x.ndim, cause=f"input {position}, a DTensor")
        if type(p) is theirs.Partial and p.reduce_op in ("sum", "avg", "max", "min"):
            return Partial(p.reduce_op, f"input {position}, a DTensor")
        if type(p) is not theirs.Replicate:
            raise RuntimeError(f"input {position} is placed as {p}. Redistribute it to Shard, Replicate or Partial")
        return Replicate()

    ranks = x.device_mesh.mesh
    wanted = Layout(DeviceMesh(ranks.flatten().tolist(), ranks.shape), list(map(placement, x.placements)))
    layout = chunked_in_turn(x.shape, wanted)
    if [type(p) for p in layout.placements] != [type(p) for p in wanted.placements]:
        raise RuntimeError(
            f"input {position} shares one axis of {list(x.shape)} unevenly among three mesh axes, as {x.placements}. "
            "Flatten two of those into one"
        )
    return layout


def wrap(local: Tensor, shape: list[int], layout: Layout, like: Any) -> Tensor:
    """A DTensor with `like`'s mesh, if that has the layout's ranks, or else with its axis names."""
    from torch.distributed import tensor as theirs

    mesh = like.device_mesh
    ranks = torch.tensor(layout.mesh.ranks).view(layout.mesh.shape) if layout.mesh else mesh.mesh
    if ranks.tolist() != mesh.mesh.tolist():
        names = mesh.mesh_dim_names if ranks.ndim == mesh.ndim else None
        mesh = theirs.DeviceMesh(mesh.device_type, ranks, mesh_dim_names=names)
    placements = [theirs.Shard(p.dim) if isinstance(p, Cut) else theirs.Replicate() for p in layout.placements]
    strides = dense_strides(shape, memory_order(local.stride()) if local.ndim == len(shape) else None)
    return theirs.DTensor.from_local(local, mesh, placements or None, shape=torch.Size(shape), stride=strides)
