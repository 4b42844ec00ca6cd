"""Finds the processor cores that this process may use, and shares them among a host's ranks by NUMA node.

`meshfuser run` starts each rank through this file, as a script, so that the rank is bound before it has any threads or
memory. Importing meshfuser would take seconds and start threads, so this file uses only the standard library.
"""

import math
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
PROCESS = Path("/proc/self")
SYSTEM = Path("/sys/devices/system")
# The variables in which Open MPI and MPICH give a rank its place on its host, and the number of ranks there.
_PLACES = [("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"), ("MPI_LOCALRANKID", "MPI_LOCALNRANKS")]
_THREAD_BINDINGS = ("OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def available_cores() -> set[int]:
    """Gives the numbers of the CPUs that this process may run on. With SMT, a core has several."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def physical_cores(cpus: Collection[int]) -> int:
    """Counts the cores that these CPUs belong to. A second thread on a core would only compete for its vector units."""
    try:
        return len({(SYSTEM / f"cpu/cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in cpus})
    except OSError:
        return len(cpus)


def _quotas() -> Iterator[float]:
    """Yields the cores' worth of time that each control group around this process allows, in either version."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        path = Path(group.lstrip("/"))
        for folder in (path, *path.parents):
            with suppress(OSError, ValueError):  # with no limit, there is no file or no number in it
                text = " ".join((CGROUPS / controllers / folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota / period


def threads_for_each(cores: int, sharers: int, ranks: int) -> int:
    """Gives a rank its part of the `cores` that `sharers` ranks are bound to, and of the quota of a host's `ranks`."""
    quota = min(_quotas(), default=math.inf)
    return max(1, int(min(cores / sharers, quota / ranks)))


def _numbers(text: str) -> list[int]:
    """Reads a list in the kernel's format, such as "0-3,8"."""
    ranges = [part.split("-") for part in text.strip().split(",") if part]
    return [number for ends in ranges for number in range(int(ends[0]), int(ends[-1]) + 1)]


def _nodes_with_memory() -> set[int]:
    """Gives the NUMA nodes that have memory which this process's cgroup may use."""
    nodes = set(_numbers((SYSTEM / "node/has_memory").read_text()))
    for line in (PROCESS / "status").read_text().splitlines():
        if line.startswith("Mems_allowed_list:"):
            nodes.intersection_update(_numbers(line.partition(":")[2]))
    return nodes


def numa_nodes(cpus: set[int]) -> list[set[int]]:
    """Groups CPUs by the NUMA node whose memory they get: their own, or the nearest that has any.

    Where the system does not say, they are one group.
    """
    groups: dict[int, set[int]] = {}
    try:
        online = _numbers((SYSTEM / "node/online").read_text())
        with_memory = _nodes_with_memory()
        for node in online:
            folder = SYSTEM / f"node/node{node}"
            if own := cpus.intersection(_numbers((folder / "cpulist").read_text())):
                distances = zip(map(int, (folder / "distance").read_text().split()), online, strict=True)
                _, nearest = min((distance, other) for distance, other in distances if other in with_memory)
                groups.setdefault(node if node in with_memory else nearest, set()).update(own)
    except (OSError, ValueError):
        return [cpus]
    return [groups[node] for node in sorted(groups)] if sum(map(len, groups.values())) == len(cpus) else [cpus]


@dataclass(frozen=True)
class Share:
    """The CPUs that a rank may run on, and the number of threads that it should start."""

    cpus: set[int]
    threads: int


def shares(nodes: Sequence[set[int]], ranks: int) -> list[Share]:
    """Divides NUMA nodes among a host's ranks, so that neighbouring ranks are near each other.

    Each rank gets one node, which it may share. With fewer ranks than nodes, each gets several whole nodes, so that no
    core is idle. If that would leave a rank less than half of an even share, all ranks get all nodes.
    """
    count = min(ranks, len(nodes))
    groups = [set[int]().union(*nodes[i * len(nodes) // count : (i + 1) * len(nodes) // count]) for i in range(count)]
    cores = list(map(physical_cores, groups))
    if ranks < len(nodes) and 2 * min(cores) * ranks < sum(cores):
        return shares([set[int]().union(*nodes)], ranks)
    sharers = [int(ranks < len(nodes))] * count
    while sum(sharers) < ranks:  # all wait for the slowest rank, so each goes where it gets the most cores
        sharers[max(range(count), key=lambda i: cores[i] / (sharers[i] + 1))] += 1
    return [
        Share(groups[i], threads_for_each(cores[i], sharers[i], ranks)) for i in range(count) for _ in range(sharers[i])
    ]


def suggested_ranks(nodes: Sequence[set[int]]) -> int:
    """Gives one rank for each NUMA node, as far as the quota has a core for each."""
    return threads_for_each(len(nodes), 1, 1)


def reason_not_to_bind() -> str | None:
    """Names the setting by which the user has taken charge of where threads or memory go, if there is one."""
    if os.environ.get("MESHFUSER_BIND") == "0":
        return "MESHFUSER_BIND is 0"
    if name := next(filter(os.environ.get, _THREAD_BINDINGS), None):
        return f"{name} is set"
    with suppress(OSError, IndexError), (PROCESS / "numa_maps").open(errors="replace") as maps:
        if (policy := maps.readline().split()[1]) not in ("default", "local"):
            return f"the memory policy is {policy}"
    return None


def _is_bound_by(launcher: int) -> bool:
    """Tells whether the process that started this rank has given it other CPUs than its own."""
    with suppress(OSError, AttributeError):
        return os.sched_getaffinity(launcher) != available_cores()
    return False


def take_share(ranks: int, launcher: int) -> None:
    """Binds this process, one of a job's `ranks`, to its share of its host, and sets its number of threads.

    Memory follows, since Linux takes a page from the node of the thread that first touches it. A strict memory binding
    would add only that a rank is killed when its node is full.
    """
    if _is_bound_by(launcher):
        return  # only once MPI has started can the ranks tell which of them share cores
    cpus = available_cores()
    places = [[int(os.environ[name]) for name in names] for names in _PLACES if os.environ.keys() >= set(names)]
    place, local_ranks = places[0] if places else (0, ranks)
    share = shares(numa_nodes(cpus) if places and not reason_not_to_bind() else [cpus], local_ranks)[place]
    threads = os.environ.setdefault("OMP_NUM_THREADS", str(share.threads))
    wants_more = threads.isdecimal() and int(threads) > len(share.cpus)
    if share.cpus != cpus and not wants_more:
        with suppress(OSError):  # a sandbox may forbid it, and it matters only to speed
            os.sched_setaffinity(0, share.cpus)


if __name__ == "__main__":
    take_share(launcher=int(sys.argv[1]), ranks=int(sys.argv[2]))
    os.execv(sys.executable, [sys.executable, *sys.argv[3:]])
