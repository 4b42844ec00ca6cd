"""Holds the activations and gradients of training on the CPU in one stretch of huge pages.

A step frees all that it has made, and the next makes it again, perhaps in other sizes. The pool would keep each size
apart. The C library would fault much of it in anew, and cannot fit a gradient into what activations have left. Here
neighbours join when they are freed, so a process holds little more than its tensors' peak.
"""

import bisect
import mmap
import os
import threading
import time
import weakref
from collections import deque
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

ALIGNMENT = 64
IDLE_SECONDS = 30.0  # after one or two such periods with no allocation, the free memory goes back to the system
_NO_RESERVE = 0x4000  # the addresses count against no limit until they are used


class Heap:
    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._free: list[tuple[int, int]] = []  # starts and ends, rising
        self._returned = deque[tuple[int, int]]()  # by any thread, at any moment
        self._taken: dict[int, weakref.ref[memoryview]] = {}
        self._is_idle = False
        self._new_lock()
        os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.Lock()

    @property
    def is_open(self) -> bool:
        return self._memory is not None

    def open(self) -> None:
        """Reserves as many addresses as the machine has memory, if the system allows that."""
        with suppress(OSError):
            if self._memory is None:
                size = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
                self._memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
                self._free = [(0, size)]
                threading.Thread(target=self._release_when_idle, name="meshfuser heap", daemon=True).start()
                self._memory.madvise(mmap.MADV_HUGEPAGE)

    def _give_back(self, start: int, end: int, reference: object) -> None:
        del self._taken[start]
        self._returned.append((start, end))

    def _join_returned(self) -> None:
        while self._returned:
            start, end = self._returned.popleft()
            at = bisect.bisect(self._free, (start, end))
            if at < len(self._free) and self._free[at][0] == end:
                end = self._free.pop(at)[1]
            if at and self._free[at - 1][1] == start:
                at -= 1
                start = self._free.pop(at)[0]
            self._free.insert(at, (start, end))

    def take(self, size: int, dtype: torch.dtype) -> Tensor | None:
        """Gives the lowest free stretch of `size` bytes, as a flat tensor, unless the heap is busy or full."""
        if self._memory is None or not self._lock.acquire(blocking=False):
            return None
        try:
            self._is_idle = False
            padded = -(-size // ALIGNMENT) * ALIGNMENT
            self._join_returned()
            at = next((at for at, (start, end) in enumerate(self._free) if end - start >= padded), None)
            if at is None:
                return None
            start, end = self._free[at]
            self._free[at : at + 1] = [(start + padded, end)] if end - start > padded else []
        finally:
            self._lock.release()
        view = memoryview(self._memory)[start : start + size]  # the storage keeps it alive
        self._taken[start] = weakref.ref(view, partial(self._give_back, start, start + padded))
        return torch.frombuffer(view, dtype=dtype)

    def release(self) -> None:
        """Gives the pages that hold no tensor back to the system."""
        with self._lock:
            self._join_returned()
            for start, end in self._free:
                first, last = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
                if self._memory is not None and first < last:
                    self._memory.madvise(mmap.MADV_DONTNEED, first, last - first)

    def _release_when_idle(self) -> None:
        while True:
            self._is_idle = True
            time.sleep(IDLE_SECONDS)
            if self._is_idle:
                self.release()


HEAP = Heap()
