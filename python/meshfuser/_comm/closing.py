"""Closes NCCL's communicators when the process exits.

Closing or aborting one waits for the host's other ranks with no time limit, and for every CUDA graph that has
captured it to be destroyed. So a rank that has failed closes none, and one that has finished does not wait for long.
"""

import atexit
import ctypes
import gc
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import torch

CLOSE_SECONDS = 5.0
_closers: list[Callable[[], object]] = []
_is_due = threading.Event()


def _close_when_due() -> None:
    _is_due.wait()
    for close in _closers:  # ranks make their communicators together, so all of them have this order
        with suppress(RuntimeError):  # another rank has gone, which no longer matters
            close()


@cache
def _closing_thread() -> threading.Thread:
    """Starts the thread ahead of time, since Python may start none once it is exiting."""
    thread = threading.Thread(target=_close_when_due, name="meshfuser closing", daemon=True)
    thread.start()
    return thread


def register(holder: object, close: Callable[[], object]) -> None:
    """Arranges for `close` to run after a clean end. The `holder` is never freed, since its destructor would abort."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))
    _closers.append(close)
    _closing_thread()


def close_all() -> None:
    if not _closers:
        return
    for graph in [x for x in gc.get_objects() if issubclass(type(x), torch.cuda.CUDAGraph)]:
        graph.reset()
    _is_due.set()
    _closing_thread().join(CLOSE_SECONDS)


def close_at_clean_exit() -> None:
    """Closes the communicators at exit unless an exception went uncaught, for jobs with no meeting at the end."""
    pid = os.getpid()

    def at_exit() -> None:
        if os.getpid() == pid and not hasattr(sys, "last_value"):  # an uncaught exception sets it
            close_all()

    atexit.register(at_exit)
