"""A contender as a job of its own, which sleeps on a socket while another is timed."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import Any

CORES = 2


def own_rank() -> int:
    return int(os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK", "0")))


def resident(field: str) -> int:
    """Gives the bytes of this process's memory: now, for "VmRSS", or at their peak, for "VmHWM"."""
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def serve(folder: str, answer: Callable[..., Any]) -> None:
    """Is called by each rank of a job, and answers requests until the job is closed."""
    with Client(f"{folder}/socket") as driver:
        for request in iter(driver.recv, None):
            driver.send(answer(*request))


class Job:
    """Starts this script again, with a folder and `arguments`, on ranks that share the cores."""

    def __init__(self, folder: str, listener: Listener, ranks: int, *arguments: str) -> None:
        settings = {"OMP_NUM_THREADS": str(CORES // ranks), "GLOO_SOCKET_IFNAME": "lo", "MESHFUSER_CACHE_DIR": folder}
        launcher = ["mpirun", "-n", str(ranks)] if ranks > 1 else []
        command = [*launcher, sys.executable, sys.argv[0], "--serve", folder, *arguments]
        self._process = subprocess.Popen(command, env=os.environ | settings)
        self._ranks = [listener.accept() for _ in range(ranks)]

    def ask(self, *request: Any) -> list[Any]:
        """Gives each rank's answer."""
        for rank in self._ranks:
            rank.send(request)
        return [rank.recv() for rank in self._ranks]

    def close(self) -> None:
        for rank in self._ranks:
            rank.send(None)
        self._process.wait()


@contextmanager
def starting_jobs() -> Iterator[Callable[..., Job]]:
    """Gives a function from a number of ranks and some arguments to a Job. The jobs share one new kernel cache."""
    with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/socket") as listener:
        yield lambda ranks, *arguments: Job(folder, listener, ranks, *arguments)


def run(work: Callable[..., None], main: Callable[..., None]) -> None:
    """Calls `work` in a job, and otherwise `main`, with the command's arguments."""
    if sys.argv[1:2] == ["--serve"]:
        work(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
