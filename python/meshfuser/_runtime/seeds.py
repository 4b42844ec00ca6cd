"""Draws the seed of a call's random values. Kernels read it from memory, so that a CUDA graph can have a new one."""

import torch
from torch import Tensor

from meshfuser._comm import world
from meshfuser._comm.watch import Waiting
from meshfuser._ops.random import SEED_LIMIT, Seed
from meshfuser._runtime.backend import backend


class Seeds:
    """Gives all ranks the first one's seed, so that replicated values agree even if ranks were seeded apart."""

    def __init__(self, op: Seed, device: torch.device) -> None:
        self._op, self._device, self._graphs = op, device, backend(device).graphs
        self._group = op.group if len(op.group) > 1 and world.world().rank in op.group else ()

    def _first_ranks(self, mine: Tensor, device: torch.device | None = None) -> Tensor:
        if not self._group:
            return mine
        seeds = mine.new_empty(len(self._group))
        transport = world.world().transport(self._group, device)
        with Waiting("sharing a random seed", self._group):
            transport.all_gather(mine.view(1), seeds, [1] * len(self._group))()
        return seeds[0]

    def draw(self) -> int:
        """Takes a seed from the CPU's generator, so that every device gives the same values."""
        return int(self._first_ranks(self._op.reference()))

    def __call__(self) -> Tensor:
        if self._graphs and self._graphs.is_capturing():  # the user's graph would replay a number from the host
            return self._first_ranks(torch.randint(SEED_LIMIT, (), device=self._device), self._device)
        if self._device.type == "cpu":
            return self._first_ranks(self._op.reference())
        return torch.full((), self.draw(), dtype=torch.int64, device=self._device)
