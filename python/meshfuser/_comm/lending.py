"""Lets one rank gather a tensor by itself, from ranks that are doing something else.

Every rank of a group lends its shard. A thread beside each tells the others, through a store, which loans this rank
may still collect and which it asks for now. It puts a shard there when one is asked for, and drops those that nobody
can ask for any more. This is far slower than a collective, and is meant for what is seldom read.
"""

import atexit
import json
import os
import threading
import time
import weakref
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from meshfuser._comm.transport import Group
from meshfuser._comm.watch import Waiting
from meshfuser._comm.world import world

POLL_SECONDS = 0.1
PARTING_SECONDS = 2.0  # at its end, a rank waits this long for the others to end too, and then leaves its shards behind
PIECE_BYTES = 4 << 20  # a store refuses values of twice this size


class Loan:
    """Stands for a tensor whose shards the ranks keep for as long as this object lives on any of them."""

    def __init__(self, number: int) -> None:
        self.number = number


class Lender:
    def __init__(self, group: Group) -> None:
        """All ranks of the group must make theirs together."""
        job = world()
        self._group, self._rank, self._pid = group, job.rank, os.getpid()
        self._store, _ = job.store(group)
        self._lock = threading.RLock()
        self._count = 0
        self._loans = weakref.WeakValueDictionary[int, Loan]()
        self._shards: dict[int, Tensor] = {}
        self._published: dict[int, list[str]] = {}  # the keys of each shard's pieces
        self._asked: int | None = None
        self._said = ""
        self._is_leaving = threading.Event()
        self._speak()
        job.confirm(group, "prepares to lend a tensor")
        self._thread = threading.Thread(target=self._serve, name="meshfuser lender", daemon=True)
        self._thread.start()
        atexit.register(self._leave)

    def lend(self, shard: Tensor) -> Loan:
        with self._lock:
            loan = self._loans[self._count] = Loan(self._count)
            self._shards[self._count] = shard
            self._count += 1
        return loan

    def collect(self, loan: Loan, sizes: dict[int, int]) -> dict[int, Tensor]:
        """Gives the bytes of some ranks' shards, whose sizes it is told."""
        keys = {rank: self._keys(loan.number, rank, size) for rank, size in sizes.items()}
        self._asked = loan.number
        try:
            with Waiting("the gathering of a tensor that was left sharded", self._group):
                while not self._has([key for own in keys.values() for key in own]):
                    time.sleep(POLL_SECONDS / 10)
                with self._lock:
                    contents = {rank: bytearray().join(map(self._store.get, own)) for rank, own in keys.items()}
        finally:
            self._asked = None
        return {rank: torch.frombuffer(content, dtype=torch.uint8) for rank, content in contents.items()}

    def _has(self, keys: list[str]) -> bool:
        with self._lock:
            self._attend()
            return self._store.check(keys)

    @staticmethod
    def _keys(number: int, rank: int, size: int) -> list[str]:
        return [f"shard {number} of {rank} from {start}" for start in range(0, size, PIECE_BYTES)]

    def _speak(self) -> None:
        kept = [] if self._is_leaving.is_set() else [ref.key for ref in self._loans.valuerefs() if ref()]
        if (text := json.dumps([self._count, kept, self._asked])) != self._said:
            self._store.set(f"state of {self._rank}", text)
            self._said = text

    def _publish(self, number: int) -> None:
        if number in self._shards and number not in self._published:
            content = self._shards[number].cpu().contiguous().view(-1).view(torch.uint8)
            self._published[number] = self._keys(number, self._rank, len(content))
            for key, piece in zip(self._published[number], content.split(PIECE_BYTES), strict=False):
                self._store.set(key, piece.numpy().tobytes())

    def _attend(self) -> None:
        """Posts this rank's state, publishes the shards that are asked for, and drops those that no rank keeps."""
        self._speak()
        states = list(map(json.loads, self._store.multi_get([f"state of {rank}" for rank in self._group])))
        for _, _, asked in states:
            self._publish(asked)
        for number in list(self._shards):
            if all(number < count and number not in kept for count, kept, _ in states):
                del self._shards[number]
                for key in self._published.pop(number, ()):
                    self._store.delete_key(key)

    def _serve(self) -> None:
        with suppress(RuntimeError):  # the rank that had the store has ended
            while not self._is_leaving.wait(POLL_SECONDS):
                if self._shards:
                    with self._lock:
                        self._attend()

    def _leave(self) -> None:
        if os.getpid() != self._pid:
            return
        self._is_leaving.set()
        self._thread.join()
        deadline = time.monotonic() + PARTING_SECONDS
        with suppress(RuntimeError):
            while self._shards and time.monotonic() < deadline:
                self._attend()
                time.sleep(POLL_SECONDS / 10)
            for number in self._shards:
                self._publish(number)


lender = cache(Lender)
