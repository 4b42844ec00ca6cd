"""Defines nvFuser's classes for meshes, ranks and shardings."""

from collections.abc import Iterable
from enum import Enum
from typing import ClassVar

import torch

from meshfuser import _core
from meshfuser._comm import world
from meshfuser._frontends.nvfuser import arguments


class CommunicatorBackend(Enum):
    """Names nvFuser's communication backends. All three stand for the default transport."""

    nccl = 0
    ucc = 1
    cuda = 2


class Communicator:
    """Tells this process its place in the job."""

    _instance: ClassVar["Communicator | None"] = None

    @classmethod
    def instance(cls) -> "Communicator":
        world.world()
        cls._instance = cls._instance or cls()
        return cls._instance

    def size(self) -> int:
        return world.world().size

    def rank(self) -> int:
        return world.world().rank

    def local_size(self) -> int:
        return world.world().place()[1]

    def local_rank(self) -> int:
        return world.world().place()[0]

    def barrier(self) -> None:
        world.world().barrier()


class DeviceMesh:
    """Holds an array of distinct ranks. `mesh_x` is its last axis, `mesh_y` the one before, `mesh_z` the third."""

    def __init__(self, devices: Iterable[int] | torch.Tensor) -> None:
        if hasattr(devices, "shape"):
            ranks = torch.atleast_1d(torch.as_tensor(devices))
            self._mesh = _core.DeviceMesh(arguments.integers(ranks.flatten().tolist(), "devices"), ranks.shape)
        else:
            flat = arguments.integers(devices, "devices")
            self._mesh = _core.DeviceMesh(flat, [len(flat)])

    @staticmethod
    def _of(mesh: _core.DeviceMesh) -> "DeviceMesh":
        wrapper = object.__new__(DeviceMesh)
        wrapper._mesh = mesh
        return wrapper

    @property
    def size(self) -> int:
        return len(self._mesh.ranks)

    @property
    def shape(self) -> list[int]:
        return self._mesh.shape

    def shard_tensor(self, tensor: torch.Tensor, axis: int, device_id: int | None = None) -> torch.Tensor:
        """Gives this rank's block of `axis`, cut as `torch.chunk` cuts it. A rank outside the mesh gets the first."""
        arguments.instance(tensor, torch.Tensor, "tensor")
        dim = arguments.axis(axis, tensor.ndim, f"a tensor of shape {list(tensor.shape)}")
        line = _core.Layout(_core.DeviceMesh(self._mesh.ranks, [self.size]), [_core.Cut(dim)])
        rank = world.world().rank if device_id is None else arguments.integer(device_id, "device_id")
        return shard(tensor, line, rank).contiguous()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceMesh) and self._mesh == other._mesh

    def __hash__(self) -> int:
        return hash(self._mesh)

    def __repr__(self) -> str:
        return repr(self._mesh)


def shard(tensor: torch.Tensor, layout: _core.Layout, rank: int) -> torch.Tensor:
    for dim, runs in enumerate(layout.region(tensor.shape, rank if rank in layout.mesh else layout.mesh.ranks[0])):
        if len(runs) > 1:
            indices = torch.tensor([i for begin, end in runs for i in range(begin, end)], device=tensor.device)
            tensor = tensor.index_select(dim, indices)
        else:
            begin, end = runs[0] if runs else (0, 0)
            tensor = tensor.narrow(dim, begin, end - begin)
    return tensor


class Sharding:
    """Describes how an output is sharded, after propagation."""

    def __init__(self, layout: _core.Layout) -> None:
        self._layout = layout

    @property
    def mesh(self) -> DeviceMesh:
        return DeviceMesh._of(self._layout.mesh)

    def axis_sharded_on(self, parallel_type: _core.ParallelType) -> int:
        """Gives the axis of the tensor that is sharded on `parallel_type`, or -1 if none is."""
        axis = _core.mesh_axis(parallel_type)
        placement = self._layout.at(axis) if axis is not None and -axis <= self._layout.mesh.ndim else None
        return placement.dim if isinstance(placement, _core.Cut) else -1
