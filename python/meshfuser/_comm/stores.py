"""Makes the stores at which torch.distributed's transports meet. Those for one host listen on loopback only."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from pathlib import Path

import torch.distributed as dist

from meshfuser._base import _torch
from meshfuser._comm import watch
from meshfuser._comm.transport import Transport, gather_text

LOOPBACK = "127.0.0.1"
FOREVER = timedelta(days=20)  # about the most that a count of milliseconds in 32 bits allows


def patience() -> timedelta:
    """Gives the limit for torch's own timeouts. They expire after ours, because their reports say less."""
    return min(timedelta(seconds=watch.timeout() + 10), FOREVER)


def network() -> str:
    """Gives an id shared by processes that can reach each other over loopback. Containers may share a host's name."""
    with suppress(OSError):
        return (
            Path("/proc/sys/kernel/random/boot_id").read_text()
            + os.readlink("/proc/self/ns/net")
            + socket.gethostname()
        )
    return socket.gethostname()


def _is_loopback(address: str) -> bool:
    return address in ("localhost", LOOPBACK)


def _served(address: str, port: int, size: int) -> dist.TCPStore:
    """Serves a store on our own socket, since torch would listen on every interface.

    A user's process group that names the same port shares the server.
    """
    if _is_loopback(address) or not socket.has_dualstack_ipv6():
        listener = socket.create_server((LOOPBACK if _is_loopback(address) else "", port))
    else:
        listener = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return dist.TCPStore(
        LOOPBACK,
        listener.getsockname()[1],
        size,
        is_master=True,
        timeout=patience(),
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


def _master(name: str) -> str:
    return os.environ.get(f"NVFUSER_MASTER_{name}") or os.environ.get(f"MASTER_{name}", "")


def launchers_store(rank: int, size: int) -> dist.Store:
    """Gives the store of a job that torchrun started, or that has torchrun's environment variables."""
    address, port = _master("ADDR"), _master("PORT")
    store: dist.Store | None = None
    if "TORCHELASTIC_RUN_ID" in os.environ or not (address and port):
        store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=patience()))
    elif rank == 0:
        try:
            store = _served(address, int(port), size)
        except OSError:
            if not dist.is_initialized():  # otherwise the user's process group may be serving that port
                raise
    store = store or dist.TCPStore(address, int(port), size, timeout=patience())
    return dist.PrefixStore("meshfuser", store)


def fresh_store(store: dist.Store, position: int, size: int) -> dist.Store:
    """Gives `size` ranks a part of a store that no earlier attempt at the job has used.

    torchrun's store outlives restarts, and each host counts those for itself. So every rank asks the first one for
    the part's name, under a number that nobody has had before.
    """
    if position:
        answer = f"answer {store.add('questions', 1)}"
        store.wait([answer], FOREVER)
        fresh = dist.PrefixStore(store.get(answer).decode(), store)
        fresh.add("arrivals", 1)
        return fresh
    name = f"attempt {store.add('attempts', 1)}"
    answered = 0
    fresh = dist.PrefixStore(name, store)
    while fresh.add("arrivals", 0) < size - 1:
        asked = store.add("questions", 0)
        for number in range(answered + 1, asked + 1):
            store.set(f"answer {number}", name)
        answered = asked
        time.sleep(0.002)
    return fresh


def place_on_host(store: dist.Store, rank: int, size: int) -> Callable[[], tuple[int, int]]:
    """Gives a function that finds this rank's number on its host, and the count of those, once all have come here."""
    store.set(f"network of {rank}", network())

    @cache
    def place() -> tuple[int, int]:
        neighbours = [peer for peer in range(size) if store.get(f"network of {peer}").decode() == network()]
        return neighbours.index(rank), len(neighbours)

    return place


def users_group() -> tuple[int, int, dist.Store] | None:
    """Gives the rank, size and store of a job that the script put together itself, as with torch.multiprocessing."""
    if not dist.is_initialized() or dist.get_world_size() == 1 or dist.get_backend() == "fake":
        return None
    return dist.get_rank(), dist.get_world_size(), dist.PrefixStore("meshfuser", _torch.default_store())


def _own_address() -> str:
    """Gives the address of the interface that leads to the master, or else this host's name.

    Connecting a UDP socket sends nothing.
    """
    if master := _master("ADDR"):
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((master, 1))
            if not (address := probe.getsockname()[0]).startswith("127."):
                return address
    return socket.gethostname()


def shared_store(host: Transport, position: int, size: int) -> tuple[dist.Store, bool]:
    """Makes a store for the ranks that `host` connects, and tells whether they share a loopback.

    The first of them serves it.
    """
    is_one_host = len(set(gather_text(host, size, network()))) == 1
    if position:
        address, port = gather_text(host, size, "")[0].split()
        return dist.TCPStore(address, int(port), size, timeout=patience()), is_one_host
    address = LOOPBACK if is_one_host else _own_address()
    store = _served(LOOPBACK if is_one_host else "", 0, size)
    gather_text(host, size, f"{address} {store.port}")
    return store, is_one_host


class Roll:
    """Keeps what ranks say as a numbered log. The entries that it already has are from earlier attempts at the job."""

    def __init__(self, store: dist.Store, rank: int) -> None:
        self._store, self._rank = dist.PrefixStore("roll", store), rank
        self._read = self._store.add("entries", 0)

    def say(self, text: str) -> None:
        self._store.set(str(self._store.add("entries", 1)), f"{self._rank} {text}")

    def heard(self) -> dict[int, str]:
        found = {}
        while self._store.check([key := str(self._read + 1)]):
            speaker, _, text = self._store.get(key).decode().partition(" ")
            found[int(speaker)] = text
            self._read += 1
        found.pop(self._rank, None)
        return found

    def end_job(self) -> None:
        """Does nothing, since the launcher ends the job once this rank has exited."""
