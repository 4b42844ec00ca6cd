"""Gives the ranks that run a joint op together their collectives."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from meshfuser._comm import world
from meshfuser._comm.transport import Group
from meshfuser._comm.watch import Waiting


class Team:
    def __init__(self, group: Group, device: torch.device, title: str) -> None:
        self.size, self.position, self.device = len(group), group.index(world.world().rank), device
        self._transport, self._waiting = world.world().transport(group, device), Waiting(title, group)

    def gathered(self, numbers: Sequence[int]) -> Tensor:
        """Gives, on the CPU, a row of each rank's numbers."""
        mine = torch.tensor(numbers, dtype=torch.int64, device=self.device)
        everyones = mine.new_empty(self.size * len(numbers))
        with self._waiting:
            self._transport.all_gather(mine, everyones, [len(numbers)] * self.size)()
            return everyones.view(self.size, len(numbers)).cpu()

    def all_to_all(self, flat: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        result = flat.new_empty(sum(received))
        with self._waiting:
            self._transport.all_to_all(flat, result, sent, received)()
        return result

    def pass_on(self, x: Tensor, shape: Sequence[int]) -> Callable[[], Tensor]:
        """Starts to send a tensor to the next rank. It gives a function that waits for the previous rank's."""
        source, result = x.contiguous().view(-1), x.new_empty(shape)
        sent, received = [0] * self.size, [0] * self.size
        sent[(self.position + 1) % self.size], received[self.position - 1] = len(source), result.numel()
        with self._waiting:
            wait = self._transport.all_to_all(source, result.view(-1), sent, received, later=True)

        def arrival(kept_alive: Tensor = source) -> Tensor:
            with self._waiting:
                wait()
            return result

        return arrival
