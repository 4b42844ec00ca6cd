"""The torch.distributed transports: NCCL and gloo. They are built directly, so the default group stays the user's."""

import os
import socket
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshfuser import _torch
from meshfuser._runtime.transport import Counts, Group, Transport, Wait, gather_text


def _bytes(tensor: Tensor) -> Tensor:
    """Neither library knows every dtype."""
    return tensor.view(torch.uint8) if tensor.numel() else tensor.new_empty(0, dtype=torch.uint8)


class Distributed:
    """NCCL works on a side stream of its own, so what is launched before the wait overlaps with it."""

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
        parts = result.new_empty(len(counts), len(result))
        wait = self.all_to_all(source, parts.view(-1), counts, [len(result)] * len(counts))
        return lambda: (wait(), torch.sum(parts, 0, out=result))

    def all_gather(self, source: Tensor, result: Tensor, counts: Counts, *, later: bool = False) -> Wait:
        if len(set(counts)) == 1 and counts[0]:
            return self._backend._allgather_base(_bytes(result), _bytes(source)).wait
        return self.all_to_all(source.repeat(len(counts)), result, [len(source)] * len(counts), counts)

    def all_to_all(
        self, source: Tensor, result: Tensor, sent: Counts, received: Counts, *, later: bool = False
    ) -> Wait:
        sizes = [[count * source.itemsize for count in counts] for counts in (received, sent)]
        work = self._backend.alltoall_base(_bytes(result), _bytes(source), *sizes)
        return lambda: (work.wait(), source)  # which may be a temporary of ours

    def close(self) -> None:
        self._backend.shutdown()


def launchers_store(rank: int, size: int) -> dist.Store:
    """The store of a job that torchrun started, or that has its environment variables."""
    address, port = (os.environ.get(f"NVFUSER_{name}") for name in ("MASTER_ADDR", "MASTER_PORT"))
    if address and port and "TORCHELASTIC_RUN_ID" not in os.environ:
        store: dist.Store = dist.TCPStore(address, int(port), size, is_master=rank == 0)
    else:
        store, _, _ = next(dist.rendezvous("env://", rank, size))
    # A restarted job finds its predecessor's keys in the store.
    return dist.PrefixStore(f"meshfuser/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)


def users_group() -> tuple[int, int, dist.Store] | None:
    """The rank, size and store of a job that the script put together itself, as with torch.multiprocessing."""
    if not dist.is_initialized() or dist.get_world_size() == 1 or dist.get_backend() == "fake":
        return None
    return dist.get_rank(), dist.get_world_size(), dist.PrefixStore("meshfuser", _torch.default_store())


def gloo(store: dist.Store, rank: int, group: Group) -> Distributed:
    store = dist.PrefixStore(str(group), store)
    return Distributed(dist.ProcessGroupGloo(store, group.index(rank), len(group), dist.default_pg_timeout), store)


def shared_store(host: Transport, position: int, size: int) -> dist.Store:
    """A new store for the ranks that `host` connects. The first one serves it, on a port that is free."""
    names = gather_text(host, size, socket.gethostname())
    one_host = len(set(names)) == 1
    address = "127.0.0.1" if one_host else os.environ.get("NVFUSER_MASTER_ADDR", names[0])
    if position:
        return dist.TCPStore(address, int(gather_text(host, size, "")[0]), size)
    listener = socket.create_server((address if one_host else "", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(address, port, size, True, wait_for_workers=False, master_listen_fd=listener.detach())
    gather_text(host, size, str(port))
    return store


def nccl(store: dist.Store, position: int, size: int) -> Distributed:
    backend = getattr(dist, "ProcessGroupNCCL")  # noqa: B009 (absent from CPU builds)
    return Distributed(backend(store, position, size, backend.Options()), store)
