"""Shows on a terminal that long work goes on."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tqdm import tqdm

QUIET_SECONDS = 2.0  # shorter work shows nothing
_REDRAW_SECONDS = 0.25
_RANK_VARIABLES = "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"


def launched_rank() -> int:
    """Gives the rank that the launcher has named. Unlike joining the job, it waits for no other."""
    return next((int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ), 0)


def _is_shown() -> bool:
    setting = os.environ.get("MESHFUSER_PROGRESS")
    is_wanted = setting != "0" if setting else sys.stderr is not None and sys.stderr.isatty()
    return is_wanted and launched_rank() == 0


class _Bar(tqdm):
    monitor_interval = 0  # a thread of tqdm's would pass for one of the user's
    _lock = threading.RLock()


@dataclass
class Count:
    done: int = 0


def _draw(doing: str, total: int | None, count: Count, ended: threading.Event) -> None:
    began = time.monotonic()
    if ended.wait(QUIET_SECONDS):
        return
    layout = "{desc}" if total is None else "{desc} {bar} {n}/{total}"
    with _Bar(desc=f"meshfuser: {doing}", total=total, leave=False, bar_format=layout) as bar:
        while not ended.wait(_REDRAW_SECONDS):
            bar.n = count.done
            bar.set_description_str(f"meshfuser: {doing}, {time.monotonic() - began:.0f} s")


@contextmanager
def progress(doing: str, total: int | None = None) -> Iterator[Count]:
    """Shows what the block is doing and, given a `total`, how much it has counted as done.

    Another thread draws, so that a trace does not take the drawing for the user's code.
    """
    count, ended = Count(), threading.Event()
    if not _is_shown():
        yield count
        return
    drawing = threading.Thread(target=_draw, args=(doing, total, count, ended), name="meshfuser progress", daemon=True)
    drawing.start()
    try:
        yield count
    finally:
        ended.set()
        drawing.join()
