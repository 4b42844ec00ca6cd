"""Reuses the memory of large CPU tensors that their users have dropped.

The C library returns large blocks to the system, so a loop would fault in every result anew, which takes longer than
most kernels do. The pool keeps a reference to each storage that it gives out, and gives it out again once that is the
only one. The tensors are therefore ordinary ones, and forgetting a storage is always safe.
"""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from torch import UntypedStorage

from meshfuser._base import _torch

MAX_BYTES = 512 << 20
IDLE_SECONDS = 2.0  # a block that was not given out for one or two of these periods is forgotten


@dataclass(eq=False)
class _Block:
    storage: UntypedStorage
    size: int
    is_recent: bool = True

    def references(self) -> tuple[int, int]:
        """Counts the references of tensors to the storage, and those to its one shared Python object."""
        return _torch.storage_use_count(self.storage), sys.getrefcount(self.storage)

    def is_free(self) -> bool:
        if self.references() != _UNUSED:
            return False
        # Its last user may have resized it, shared it with another process, or pinned its size with .numpy().
        return self.storage.nbytes() == self.size and not self.storage.is_shared() and self.storage.resizable()


_UNUSED = _Block(UntypedStorage(0, device="cpu"), 0).references()


class Pool:
    def __init__(self) -> None:
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)
        atexit.register(self.clear)  # a daemon thread that frees memory while Python shuts down would abort

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()  # a finalizer may run a kernel
        self._blocks: list[_Block] = []  # the most recently given out is last
        self._is_watched = False

    def take(self, size: int, allocate: Callable[[], UntypedStorage]) -> UntypedStorage:
        """Gives a storage of `size` bytes that nothing else uses. `allocate` makes a new one."""
        with self._lock:
            block = next((block for block in reversed(self._blocks) if block.size == size and block.is_free()), None)
            if block:
                self._blocks.remove(block)
                block.is_recent = True
            else:
                self._make_room(size)
                block = _Block(allocate(), size)
            self._blocks.append(block)
            if not self._is_watched:
                self._is_watched = True
                threading.Thread(target=self._forget_idle_blocks, name="meshfuser pool", daemon=True).start()
            return block.storage

    def clear(self) -> None:
        with self._lock:
            self._blocks.clear()

    def _make_room(self, size: int) -> None:
        excess = size + sum(block.size for block in self._blocks) - MAX_BYTES
        while excess > 0 and self._blocks:
            excess -= self._blocks.pop(0).size

    def _forget_idle_blocks(self) -> None:
        is_needed = True
        while is_needed:
            time.sleep(IDLE_SECONDS)
            with self._lock:
                self._blocks = [block for block in self._blocks if block.is_recent]
                self._age()
                is_needed = self._is_watched = bool(self._blocks)

    def _age(self) -> None:
        for block in self._blocks:
            block.is_recent = False


POOL = Pool()
