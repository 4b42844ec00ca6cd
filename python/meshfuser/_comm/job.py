"""This process's place among the ranks, and its connections to them."""

import atexit
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field

import torch

from meshfuser._comm import distributed, stores
from meshfuser._comm.consistency import CHECK, Checks, ConsistencyCheck, Disagreement, Fingerprint, Turns
from meshfuser._comm.transport import Group, Staged, Transport, gather_text
from meshfuser._comm.watch import Waiting

CPU = torch.device("cpu")


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    connect: Callable[[Group, str], Transport] | None = None  # for CPU tensors, and for a purpose
    turns: Turns = field(default_factory=Turns)
    _transports: dict[tuple[Group, torch.device], Transport] = field(default_factory=dict)
    _checks: dict[Group, ConsistencyCheck] = field(default_factory=dict)

    @property
    def everyone(self) -> Group:
        return tuple(range(self.size))

    def group(self, ranks: Iterable[int]) -> Group:
        """Those that exist, if this rank is one of several among them. Otherwise it has nobody to agree with."""
        group = tuple(sorted({rank for rank in ranks if rank < self.size}))
        return group if len(group) > 1 and self.rank in group else ()

    def transport(self, group: Group, device: torch.device = CPU) -> Transport:
        """The first call for a group and a device waits for the group's other ranks."""
        if (group, device) not in self._transports:
            assert self.connect is not None
            with Waiting("making connections", group) if device == CPU else nullcontext():
                made = self.connect(group, "data") if device == CPU else self._on_gpus(group, device)
            self._transports[group, device] = made
        return self._transports[group, device]

    def check(self, group: Group) -> ConsistencyCheck:
        """Likewise."""
        if group not in self._checks:
            assert self.connect is not None
            with Waiting(CHECK, group):
                self._checks[group] = ConsistencyCheck(self.connect(group, "checks"), group, self.rank)
        return self._checks[group]

    def has_a_gpu_each(self, group: Group, device: torch.device) -> bool:
        """Whether NCCL can connect them."""
        host, card = self.transport(group), str(torch.cuda.get_device_properties(device).uuid)
        with Waiting("making connections", group):
            cards = gather_text(host, len(group), card)
        return len(set(cards)) == len(group) and torch.distributed.is_nccl_available()

    def store(self, group: Group) -> tuple[torch.distributed.Store, bool]:
        """A new one for a group, and whether that is the whole job on one host. NCCL's sockets then stay there."""
        host = self.transport(group)
        with Waiting("making connections", group):
            store, is_one_host = stores.shared_store(host, group.index(self.rank), len(group))
        if is_local := is_one_host and self.size in (len(group), self.local_size):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        return store, is_local

    def _on_gpus(self, group: Group, device: torch.device) -> Transport:
        if not self.has_a_gpu_each(group, device):
            return Staged(self.transport(group))
        direct = distributed.nccl(self.store(group)[0], group.index(self.rank), len(group))
        atexit.register(direct.close)
        return direct

    def take_turn(self, group: Group) -> None:
        """If this thread may not talk to other ranks, they learn that in place of its next check."""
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
        """Returns once all of `ranks` have said the same. Otherwise it raises on each."""
        if group := self.group(ranks):
            with self.turn(group) as check:
                check.confirm(Fingerprint.of(*sentences), waiting)

    def compares_values(self, ranks: Iterable[int]) -> bool:
        group = self.group(ranks)
        return bool(group) and not self.turns.is_forked and self.check(group).checks > Checks.PLANS

    def barrier(self) -> None:
        self.confirm(self.everyone, "is at a barrier", waiting=Waiting("a barrier", self.everyone))

    def meet(self, where: str, limit: float | None) -> None:
        """A barrier that outlasts disagreements. Each call that another rank still makes raises there."""
        while True:
            with suppress(Disagreement):
                waiting = Waiting(where, self.everyone, limit)
                return self.confirm(self.everyone, f"has reached {where}", waiting=waiting)
