"""Tells which ranks of a model's mesh share a batch, and gathers from those that do not."""

import math
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh

from meshfuser._comm.world import world
from meshfuser._models.spec import all_gathered, from_first_rank


class Replicas:
    """Sees a mesh as `count` replicas, each a group of ranks that are given the same batch. This rank's is `index`."""

    def __init__(self, mesh: DeviceMesh, data_axes: Sequence[int]) -> None:
        self.mesh = mesh
        self.count = math.prod(mesh.shape[axis] for axis in data_axes)
        others = [axis for axis in range(mesh.ndim) if axis not in data_axes]
        table = mesh.mesh.permute(*data_axes, *others).reshape(self.count, -1)
        self.index, position = (table == world().rank).nonzero()[0].tolist()
        self.leads = position == 0  # one rank of each replica does
        self.ranks: list[int] = table.flatten().tolist()
        self._peers: list[int] = table[:, position].tolist()

    def _exchange(self, mine: Tensor, counts: Sequence[int]) -> list[Tensor]:
        """Gathers a flat tensor of each replica, whose lengths are `counts`."""
        group = tuple(sorted(self._peers))
        lengths = [counts[self._peers.index(rank)] for rank in group]
        parts = all_gathered(mine, lengths, group, "a gather of Trainer's").split(lengths)
        return [parts[group.index(rank)] for rank in self._peers]

    def objects(self, mine: Any) -> list[Any]:
        """Gathers an object of each replica."""
        if self.count == 1:
            return [mine]
        data = torch.frombuffer(bytearray(pickle.dumps(mine)), dtype=torch.uint8)
        world().confirm(self.ranks, "gathers a value for Trainer")
        lengths = self._exchange(torch.tensor([len(data)], device="cpu"), [1] * self.count)
        return [pickle.loads(x.numpy().tobytes()) for x in self._exchange(data, list(map(int, lengths)))]

    def tensors(self, mine: Tensor) -> list[Tensor]:
        """Gathers a tensor of each replica. Their shapes may differ."""
        mine = mine.detach()
        if self.count == 1:
            return [mine]
        shapes, dtypes = zip(*self.objects((mine.shape, mine.dtype)), strict=True)
        if len(set(dtypes)) > 1:
            raise RuntimeError(f"data-parallel ranks gather tensors of different dtypes, {dtypes}. Cast them to one")
        if not any(counts := [shape.numel() for shape in shapes]):
            return [mine.new_empty(shape) for shape in shapes]
        parts = self._exchange(mine.contiguous().view(-1), counts)
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def mean(self, mine: Tensor) -> Tensor:
        return torch.stack(self.tensors(mine)).mean(0)

    def share_random_state(self) -> None:
        """Gives every rank the first one's CPU generator, from which samplers and collators draw."""
        world().confirm(self.ranks, "fetches batches")
        torch.set_rng_state(from_first_rank(torch.get_rng_state(), self.mesh))
