"""Describes which part of a sharded tensor each rank holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh, Placement, Replicate, Shard

from meshfuser._base import _torch
from meshfuser._comm.checksums import checksum_of
from meshfuser._comm.watch import Waiting
from meshfuser._comm.world import world
from meshfuser._compiler import dtensors
from meshfuser._core import Cut, Layout
from meshfuser._runtime.packing import Pieces, selection
from meshfuser._sharding.dtensor_forms import split_factors

MARK = "_meshfuser_forward"  # the attribute of a model that `parallelize` has sharded


@dataclass(frozen=True)
class Spec(dtensors.OwnSpec):
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = field(default=None, compare=False)  # only those of a transpose
    is_data_parallel: bool = field(default=False, compare=False)  # its ranks have batches of their own
    tensor_class: ClassVar[type[Tensor]]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @cached_property
    def placements(self) -> tuple[Placement, ...]:
        """Gives the layout as DTensor placements.

        Some layouts, such as 9 heads on 2 ranks, have no DTensor placement. Then these give only the sharded axes.
        """
        if split_factors(self.shape, self.layout) is not None:
            return dtensors.placements_of(self.shape, self.layout)
        return tuple(Shard(p.dim) if isinstance(p, Cut) else Replicate() for p in self.layout.placements)

    @cached_property
    def region(self) -> list[list[tuple[int, int]]]:
        """Lists, for each axis, the runs of indices that this rank holds."""
        return self.layout.region(self.shape, self.mesh.get_rank())

    @property
    def local_shape(self) -> list[int]:
        return [sum(end - begin for begin, end in runs) for runs in self.region]

    def part_of(self, whole: Tensor) -> Tensor:
        return Pieces([self.region], self.shape, whole.device).pack(whole).view(self.local_shape)

    def selected(self, whole: Tensor) -> Tensor:
        """Gives this rank's part, as a view if one can say it."""
        return whole[selection(self.region, whole.device)] if all(self.local_shape) else self.part_of(whole)

    def spread(self, local: Tensor) -> Tensor:
        """Gives a tensor of the global shape in which only this rank's part has values."""
        return Pieces([self.region], self.shape, local.device).unpack(local.flatten().clone())

    def wrap(self, local: Tensor) -> Tensor:
        x = _torch.make_wrapper(self.tensor_class, self.shape, self.strides, dtype=local.dtype, device=local.device)
        _torch.fill_dtensor(x, local, self)
        return x

    def transposed(self, strides: Sequence[int]) -> Self:
        """Gives the spec of the transpose of a matrix that has these strides."""
        placements = [p.on(1 - p.dim) if isinstance(p, Cut) else p for p in self.layout.placements]
        layout = Layout(self.layout.mesh, placements)
        return replace(self, layout=layout, shape=self.shape[::-1], strides=tuple(strides[::-1]))

    def resized(self, shape: Sequence[int]) -> Self:
        """Gives the spec of a tensor of another shape. It is sharded along the same axes, where it has them."""
        if tuple(shape) == self.shape:
            return self
        cuts = [p for p in self.layout.placements if isinstance(p, Cut)]
        if all(cut.dim < len(shape) and shape[cut.dim] == self.shape[cut.dim] for cut in cuts):
            return replace(self, shape=tuple(shape))
        kept = [
            Shard(min(p.dim, len(shape) - 1)) if isinstance(p, Cut) and shape else Replicate()
            for p in self.layout.placements
        ]
        layout = dtensors.layout_for("a resized parameter", shape, self.layout.mesh, kept)
        return replace(self, layout=layout, shape=tuple(shape))


def spec_of(x: Tensor) -> Spec | None:
    return spec if type(spec := _torch.dtensor_spec(x)) is Spec else None


def shard_of(x: Tensor) -> Tensor:
    return _torch.local_tensor(x) if dtensors.is_dtensor(x) else x


def model_mesh(model: nn.Module) -> DeviceMesh | None:
    """Finds the mesh that `parallelize` was given for this model, or for one inside it."""
    return next((vars(x)[MARK].mesh for x in model.modules() if MARK in vars(x)), None)


def all_gathered(mine: Tensor, counts: Sequence[int], group: tuple[int, ...], what: str) -> Tensor:
    """Joins a flat tensor from each rank of a group. `what` names the wait in a report of a hang."""
    job = world()
    result = mine.new_empty(sum(counts))
    with job.turn(group):
        transport = job.transport(group, mine.device)
        with Waiting(what, group):
            transport.all_gather(mine, result, counts)()
    return result


def from_first_rank(x: Tensor, mesh: DeviceMesh) -> Tensor:
    group = tuple(sorted(dtensors.mesh_of(mesh).ranks))
    if len(group) == 1 or not x.numel():
        return x
    mine = x.reshape(-1).contiguous() if world().rank == group[0] else x.new_empty(0)
    return all_gathered(mine, [x.numel()] + [0] * (len(group) - 1), group, "a broadcast").view(x.shape)


def alike_on_all_ranks(tensors: Sequence[Tensor], mesh: DeviceMesh) -> list[bool]:
    """Tells, by their checksums, which tensors have the same values on every rank."""
    group = tuple(sorted(dtensors.mesh_of(mesh).ranks))
    if len(group) == 1 or not tensors:
        return [True] * len(tensors)
    mine = torch.tensor(list(map(checksum_of, tensors)), dtype=torch.uint64, device="cpu").view(torch.int64)
    everyones = all_gathered(mine, [len(mine)] * len(group), group, "a comparison of parameters").view(len(group), -1)
    return (everyones == mine).all(0).tolist()


def largest_of_all_ranks(x: Tensor, mesh: DeviceMesh) -> Tensor:
    group = tuple(sorted(dtensors.mesh_of(mesh).ranks))
    everyones = all_gathered(
        x.reshape(-1).contiguous(), [x.numel()] * len(group), group, "the search for infinite gradients"
    )
    return torch.amax(everyones.view(len(group), *x.shape), 0)
