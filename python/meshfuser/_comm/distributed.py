"""Implements the NCCL and gloo transports. They are built directly, so torch's default group stays the user's."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshfuser._base import _torch
from meshfuser._comm.stores import FOREVER, LOOPBACK, network, patience
from meshfuser._comm.transport import Counts, Group, Repeatable, Wait, reduce_scatter_by_exchange, repeatable


def _bytes(tensor: Tensor) -> Tensor:
    """Views a tensor as bytes, since neither NCCL nor gloo knows every dtype."""
    return tensor.view(torch.uint8) if tensor.numel() else tensor.new_empty(0, dtype=torch.uint8)


class Distributed:
    """Runs collectives on a torch.distributed backend.

    NCCL works on a side stream of its own, so what is launched before the wait overlaps with it.
    """

    def __init__(self, backend: Any, store: dist.Store) -> None:
        self._backend = backend
        self._store = store  # its server must outlive the backend's first collective

    def all_reduce(self, source: Tensor, result: Tensor, *, later: bool = False) -> Wait:
        return self._backend.allreduce([result.copy_(source)]).wait

    def native_all_reduce(self, count: int, dtype: torch.dtype) -> None:
        return None

    def reduce_scatter(self, source: Tensor, result: Tensor, counts: Counts, *, later: bool = False) -> Wait:
        if len(set(counts)) == 1 and counts[0]:
            return self._backend._reduce_scatter_base(result, source).wait
        return reduce_scatter_by_exchange(self, source, result, counts)

    def all_gather(self, source: Tensor, result: Tensor, counts: Counts, *, later: bool = False) -> Wait:
        if len(set(counts)) == 1 and counts[0]:
            return self._backend._allgather_base(_bytes(result), _bytes(source)).wait
        return self.all_to_all(source.repeat(len(counts)), result, [len(source)] * len(counts), counts)

    def gatherer(self, source: Tensor, result: Tensor) -> Repeatable:
        return repeatable(lambda: self._backend._allgather_base(result, source).wait)

    def all_to_all(
        self, source: Tensor, result: Tensor, sent: Counts, received: Counts, *, later: bool = False
    ) -> Wait:
        sizes = [[count * source.itemsize for count in counts] for counts in (received, sent)]
        work = self._backend.alltoall_base(_bytes(result), _bytes(source), *sizes)
        return lambda: (work.wait(), source)  # keeps `source` alive, since it may be a temporary of ours

    def close(self) -> None:
        self._backend.shutdown()


def gloo(store: dist.Store, rank: int, group: Group, purpose: str) -> Distributed:
    """Connects a group over gloo. The transport has no time limit of its own, since the watch enforces one."""
    store = dist.PrefixStore(f"{purpose} {group}", store)
    position = group.index(rank)
    store.set(f"network of {rank}", network())
    store.wait([f"network of {peer}" for peer in group], FOREVER)
    is_one_host = len({store.get(f"network of {peer}") for peer in group}) == 1
    if not is_one_host or "GLOO_SOCKET_IFNAME" in os.environ:
        return Distributed(dist.ProcessGroupGloo(store, position, len(group), FOREVER), store)
    return Distributed(
        dist.ProcessGroupGloo(store, position, len(group), _torch.gloo_options(LOOPBACK, FOREVER)), store
    )


def nccl(store: dist.Store, position: int, size: int) -> Distributed:
    backend = getattr(dist, "ProcessGroupNCCL")  # noqa: B009 (absent from CPU builds)
    return Distributed(backend(store, position, size, _torch.with_timeout(backend.Options(), patience())), store)
