"""Counts the processor cores that this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def available_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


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
