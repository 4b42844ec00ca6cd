"""Holds this process's place among the ranks, and its connections to them."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import torch

from meshfuser._comm import nccl, stores
from meshfuser._comm.consistency import CHECK, Checks, ConsistencyCheck, Disagreement, Fingerprint, Turns
from meshfuser._comm.transport import Group, Staged, Transport, gather_text
from meshfuser._comm.watch import Waiting, ranks_text


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    connect: Callable[[Group, str], Transport] | None = None  # for CPU tensors, and for a purpose
    place: Callable[[], tuple[int, int]] = lambda: (0, 1)  # its number among its host's ranks, and their count
    is_one_host: bool = False  # the launcher has said so
    turns: Turns = field(default_factory=Turns)
    _transports: dict[tuple[Group, torch.device | None], Transport] = field(default_factory=dict)
    _checks: dict[Group, ConsistencyCheck] = field(default_factory=dict)

    @property
    def everyone(self) -> Group:
        return tuple(range(self.size))

    def group(self, ranks: Iterable[int]) -> Group:
        """Gives those of `ranks` that exist, if this rank is one of several among them, and otherwise no ranks."""
        group = tuple(sorted({rank for rank in ranks if rank < self.size}))
        return group if len(group) > 1 and self.rank in group else ()

    def transport(self, group: Group, device: torch.device | None = None) -> Transport:
        """Gives a group's transport for a device, or for the host. The first call waits for the group's other ranks."""
        device = device if device and nccl.serves(device) else None
        if (group, device) not in self._transports:
            assert self.connect is not None
            if device is None:
                with Waiting("making connections", group):
                    made = self.connect(group, "data")
            elif self.suits_nccl(group, device):
                made = nccl.Nccl(self.store(group)[0], group.index(self.rank), len(group))
            else:
                made = Staged(self.transport(group))
            self._transports[group, device] = made
        return self._transports[group, device]

    def check(self, group: Group) -> ConsistencyCheck:
        """Gives a group's consistency check. The first call for a group waits for its other ranks."""
        if group not in self._checks:
            assert self.connect is not None
            with Waiting(CHECK, group):
                self._checks[group] = ConsistencyCheck(self.connect(group, "checks"), group, self.rank)
        return self._checks[group]

    def suits_nccl(self, group: Group, device: torch.device) -> bool:
        """Tells whether NCCL can connect a group, and otherwise warns. Each rank must have a GPU of its own."""
        host = self.transport(group)
        with Waiting("making connections", group):
            cards = gather_text(host, len(group), nccl.card(device))
        shared = max(cards, key=cards.count)
        sharers = [rank for rank, card in zip(group, cards, strict=True) if card == shared]
        if len(sharers) > 1:
            cause = f"{ranks_text(sharers)} share {shared}. Call torch.cuda.set_device with another GPU on each"
        elif not torch.distributed.is_nccl_available():
            cause = "this build of torch has no NCCL. Install one that has"
        else:
            return True
        warnings.warn(f"meshfuser sends GPU tensors through the host, which is slow, since {cause}", stacklevel=1)
        return False

    def store(self, group: Group) -> tuple[torch.distributed.Store, bool]:
        """Makes a store for a group, and tells whether the group is local, which keeps NCCL's sockets on loopback.

        A group is local if it is on one host, and either it is the entire job or the entire job is on that host.
        """
        host = self.transport(group)
        with Waiting("making connections", group):
            store, is_one_host = stores.shared_store(host, group.index(self.rank), len(group))
        if is_local := is_one_host and (self.is_one_host or len(group) == self.size):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        return store, is_local

    def take_turn(self, group: Group) -> None:
        """Takes this thread's turn to talk to other ranks. A refusal is sent in place of the next consistency check."""
        if refusal := self.turns.acquire():
            try:
                if self.check(group).checks:
                    self.check(group).report_failure(refusal)
            finally:
                self.turns.release()
            raise refusal

    @contextmanager
    def turn(self, group: Group) -> Iterator[ConsistencyCheck]:
        self.take_turn(group)
        try:
            yield self.check(group)
        finally:
            self.turns.release()

    def confirm(self, ranks: Iterable[int], *sentences: str, waiting: Waiting | None = None) -> None:
        """Returns once all of `ranks` have given the same sentences. If those differ, it raises on every rank."""
        if group := self.group(ranks):
            with self.turn(group) as check:
                check.confirm(Fingerprint.of(*sentences), waiting)

    def compares_values(self, ranks: Iterable[int]) -> bool:
        group = self.group(ranks)
        return bool(group) and not self.turns.is_forked and self.check(group).checks > Checks.PLANS

    def barrier(self) -> None:
        self.confirm(self.everyone, "is at a barrier", waiting=Waiting("a barrier", self.everyone))

    def meet(self, where: str, limit: float | None) -> None:
        """Waits until all ranks have reached `where`. A rank that makes another call meanwhile gets an error there."""
        while True:
            with suppress(Disagreement):
                waiting = Waiting(where, self.everyone, limit)
                return self.confirm(self.everyone, f"has reached {where}", waiting=waiting)
