"""Describes the parameters of a data-parallel model, and groups them into buckets by the layer that has them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh

from meshfuser._core import Layout
from meshfuser._frontends.pytorch.stores import Entry
from meshfuser._models.data_parallel.axes import Axes
from meshfuser._models.spec import Spec, shard_of, spec_of
from meshfuser._runtime.packing import Pieces
from meshfuser._sharding.propagate import cuts


def layers(model: nn.Module) -> dict[str, nn.Module]:
    """Finds, by path, the numbered modules that have parts, such as the blocks in a `ModuleList`."""
    named = model.named_modules()
    return {path: x for path, x in named if path.rpartition(".")[2].isdigit() and next(x.children(), None) is not None}


def bucket_of(name: str, paths: dict[str, nn.Module]) -> str:
    """Names a parameter's bucket after the innermost layer around it, or else after its own module."""
    owner = path = name.rpartition(".")[0]
    while path and path not in paths:
        path = path.rpartition(".")[0]
    return path or owner


def state_of(x: Tensor) -> tuple[object, ...]:
    """Gives all that a Member assumes of its parameter."""
    return spec_of(x), x.shape, x.dtype, x.device, x.requires_grad


@dataclass(eq=False)
class Member:
    """Describes one parameter, which is stored in parts and gathered into the tensor that a replica works on."""

    name: str
    parameter: Tensor
    number: int
    bucket: int
    axes: Axes
    replica_mesh: DeviceMesh

    def __post_init__(self) -> None:
        x = self.parameter
        self.state, self.spec, self.shape = state_of(x), spec_of(x), tuple(x.shape)
        self.stored = self.spec.layout if self.spec else Layout(self.axes.mesh)
        self.cut_axes, self.replicated_axes = self.axes.cut_and_replicated(self.stored)
        layout = self.axes.working(self.stored)
        is_cut = bool(cuts(layout)) and len(layout.mesh.ranks) > 1
        self.working = Spec(self.replica_mesh, layout, self.shape) if is_cut else None
        self.working_shape = tuple(self.working.local_shape) if self.working else self.shape
        is_routable = self.axes.stores_whole_matrices(self.shape, self.stored)
        self.entry = Entry(self.number, self.bucket, self.working, bool(self.cut_axes), is_routable)

    @cached_property
    def pieces(self) -> Pieces:
        """Gives the parts of the working tensor that the ranks along the cut axes store."""
        axes, gathered = self.axes, self.axes.gathered(self.stored)
        regions = [gathered.overlap(self.shape, axes.rank, self.stored, peer) for peer in axes.group(self.cut_axes)]
        return Pieces(regions, self.working_shape, self.parameter.device)

    @property
    def working_bytes(self) -> int:
        return math.prod(self.working_shape) * self.parameter.itemsize

    @property
    def shard(self) -> Tensor:
        return shard_of(self.parameter).detach()

    def zeros(self) -> Tensor:
        return torch.zeros(self.working_shape, dtype=self.parameter.dtype, device=self.parameter.device)

    def gradient(self) -> Tensor:
        """Gives this rank's part of the gradient, which the user may have assigned whole."""
        x: Any = self.parameter
        if self.spec and not spec_of(x.grad):
            x.grad = self.spec.wrap(self.spec.part_of(x.grad).clone())
        return shard_of(x.grad)

    def accumulate(self, piece: Tensor) -> None:
        """Adds to the gradient a tensor like this rank's shard, whose memory it may keep."""
        if self.parameter.grad is None:
            self.parameter.grad = self.spec.wrap(piece) if self.spec else piece
        else:
            self.gradient().add_(piece)
