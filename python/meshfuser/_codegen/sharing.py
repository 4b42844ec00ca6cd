"""Shares compiling out among the ranks of a host, which mostly need the same kernels at the same moment.

They tell each other through locks on a file. Only speed depends on those: a rank with none does the work anyway.
"""

import fcntl
import os
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

PATIENCE_SECONDS = 10.0
_COUNTS = "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"  # of torchrun, Open MPI and MPICH


def ranks_on_host() -> int:
    return next((int(os.environ[name]) for name in _COUNTS if name in os.environ), 1)


def _has_locked(file: int, byte: int) -> bool:
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
    except (BlockingIOError, PermissionError):
        return False
    return True


def take_turns(folder: Path, tasks: Sequence[Callable[[], None]]) -> None:
    """Runs each task while no other rank runs the one of that number. It may leave some undone."""
    first = zlib.crc32(os.uname().nodename.encode())  # hosts may share the folder
    waiting = dict(enumerate(tasks, first))
    with suppress(OSError):
        file = os.open(folder / "compiling.lock", os.O_CREAT | os.O_WRONLY, 0o600)
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while waiting and time.monotonic() < deadline:
                if (byte := next((byte for byte in waiting if _has_locked(file, byte)), None)) is None:
                    time.sleep(0.01)
                    continue
                waiting.pop(byte)()
                fcntl.lockf(file, fcntl.LOCK_UN, 1, byte)
                deadline = time.monotonic() + PATIENCE_SECONDS
        finally:
            os.close(file)
