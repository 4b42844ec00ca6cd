"""Implements a transport on a backend of torch.distributed. Each is built directly, so the default group is free."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshfuser._base import _torch
from meshfuser._comm.stores import FOREVER, LOOPBACK, fresh_store, network
from meshfuser._comm.transport import (
    Counts,
    Group,
    Repeatable,
    Wait,
    all_reduce_by_exchange,
    reduce_scatter_by_exchange,
    repeatable,
)


def _bytes(tensor: Tensor) -> Tensor:
    """Views a tensor as bytes, since neither NCCL nor gloo knows every dtype. A single element may have any stride."""
    flat = tensor.as_strided([len(tensor)], [1])
    return flat.view(torch.uint8) if len(flat) else tensor.new_empty(0, dtype=torch.uint8)


class Distributed:
    def __init__(self, backend: Any, store: dist.Store) -> None:
        self._backend, self._position, self._size = backend, backend.rank(), backend.size()
        self._store = store  # its server must outlive the backend's first collective

    def _start(self, method: str, *arguments: object) -> Wait:
        return getattr(self._backend, method)(*arguments).wait

    def _sums_itself(self, source: Tensor) -> bool:
        """Tells whether the backend has this type, and sums it without loss."""
        return source.itemsize != 2

    def all_reduce(self, source: Tensor, result: Tensor, *, later: bool = False) -> Wait:
        if self._sums_itself(source):
            return self._start("allreduce", [result.copy_(source)])
        return all_reduce_by_exchange(self, source, result, self._position, self._size)

    def native_all_reduce(self, count: int, dtype: torch.dtype) -> None:
        return None

    def reduce_scatter(self, source: Tensor, result: Tensor, counts: Counts, *, later: bool = False) -> Wait:
        if len(set(counts)) == 1 and counts[0] and self._sums_itself(source):
            return self._start("_reduce_scatter_base", result, source)
        return reduce_scatter_by_exchange(self, source, result, counts)

    def all_gather(self, source: Tensor, result: Tensor, counts: Counts, *, later: bool = False) -> Wait:
        if len(set(counts)) == 1 and counts[0]:
            return self._start("_allgather_base", _bytes(result), _bytes(source))
        # One exchange is quicker than many broadcasts, but needs a copy of the source for each rank.
        if max(counts) * len(counts) < 2 * sum(counts):
            return self.all_to_all(source.repeat(len(counts)), result, [len(source)] * len(counts), counts)
        parts = result.split(list(counts))
        parts[self._position].copy_(source)
        waits = [self._broadcast(part, root) for root, part in enumerate(parts) if len(part)]
        return lambda: [wait() for wait in waits]

    def _broadcast(self, tensor: Tensor, root: int) -> Wait:
        options = dist.BroadcastOptions()
        options.rootRank = root
        return self._start("broadcast", [_bytes(tensor)], options)

    def gatherer(self, source: Tensor, result: Tensor) -> Repeatable:
        return repeatable(lambda: self._start("_allgather_base", result, source))

    def all_to_all(
        self, source: Tensor, result: Tensor, sent: Counts, received: Counts, *, later: bool = False
    ) -> Wait:
        sizes = [[count * source.itemsize for count in counts] for counts in (received, sent)]
        wait = self._start("alltoall_base", _bytes(result), _bytes(source), *sizes)
        return lambda: (wait(), source)  # keeps `source` alive, since it may be a temporary of ours


def gloo_backend(store: dist.Store, position: int, size: int) -> "dist.ProcessGroupGloo":
    """Connects `size` ranks over gloo. It has no time limit of its own, since the watch enforces one."""
    store.set(f"network of {position}", network())
    keys = [f"network of {peer}" for peer in range(size)]
    store.wait(keys, FOREVER)
    if len(set(map(store.get, keys))) > 1 or "GLOO_SOCKET_IFNAME" in os.environ:
        return dist.ProcessGroupGloo(store, position, size, FOREVER)
    return dist.ProcessGroupGloo(store, position, size, _torch.gloo_options(LOOPBACK, FOREVER))


def gloo(store: dist.Store, rank: int, group: Group, purpose: str) -> Distributed:
    position = group.index(rank)
    store = fresh_store(dist.PrefixStore(f"{purpose} {group}", store), position, len(group))
    return Distributed(gloo_backend(store, position, len(group)), store)
