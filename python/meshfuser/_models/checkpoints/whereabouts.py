"""Lets a rank find out, with no collective, that another one waits for it or has ended.

A collective cannot be called off, so a rank must know before it starts one that the others will join. Each rank has a
thread that writes to torch.distributed's store for as long as the main thread stays in one wait.
"""

import atexit
import json
import os
import sys
import threading
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from types import FrameType

import torch.distributed as dist

from meshfuser._base import _torch
from meshfuser._comm.consistency import CHECK
from meshfuser._comm.transport import Group
from meshfuser._comm.watch import TICK, Waiting
from meshfuser._comm.world import world
from meshfuser._core import marked_wait

_QUIET_TICKS = 2  # shorter waits are not reported
_STUCK_TICKS = 6  # a collective that one rank has left ends within this time on the others
_ENDED = "ended"


class Board:
    """Holds texts that all ranks can read and write at any time. One that nobody has written is empty."""

    def __init__(self) -> None:
        self._store: dist.Store | None = None

    def is_open(self) -> bool:
        """Tells whether there is a store. The latest one is kept, since a script may destroy its process group."""
        if dist.is_initialized() and dist.get_backend() != "fake":
            self._store = dist.PrefixStore("meshfuser board", _torch.default_store())
        return self._store is not None

    def __getitem__(self, key: str) -> str:
        assert self._store is not None
        return self._store.get(key).decode() if self._store.check([key]) else ""

    def __setitem__(self, key: str, text: str) -> None:
        assert self._store is not None
        self._store.set(key, text)


BOARD = Board()


@dataclass(frozen=True)
class _Wait:
    what: str
    ranks: list[int]
    is_rooted: bool  # as in a gather, one of the ranks may have left it while another has yet to come
    began: int = 0
    tick: int = 0


def _torch_collective() -> FrameType | None:
    """Gives the frame of torch.distributed's function that the main thread is in."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    is_torchs = frame and frame.f_globals is vars(dist.distributed_c10d) and "group" in frame.f_code.co_varnames
    return frame if is_torchs else None


def _own_wait(waiting: Waiting) -> _Wait:
    return _Wait(waiting.what, list(waiting.group), is_rooted=waiting.what not in (CHECK, "a barrier"))


def _torchs_wait(frame: FrameType) -> _Wait:
    name, arguments = frame.f_code.co_name, frame.f_locals
    peer = arguments.get({"send": "dst", "recv": "src"}.get(name, ""))
    ranks = dist.get_process_group_ranks(arguments.get("group") or dist.group.WORLD) if peer is None else [peer]
    return _Wait(f"torch.distributed.{name}", ranks, is_rooted=not name.startswith(("all_", "barrier")))


def _report_waits(key: str, is_over: threading.Event) -> None:
    seen: object = None
    began = tick = 0
    while not is_over.wait(TICK):
        tick += 1
        waiting, number = marked_wait()
        frame = _torch_collective()
        if (number, frame) != seen:
            seen = number, frame
            began = tick
        elif tick - began >= _QUIET_TICKS:
            with suppress(RuntimeError, ValueError, LookupError):  # the group or the store is gone
                if wait := _own_wait(waiting) if waiting else frame and _torchs_wait(frame):
                    BOARD[key] = json.dumps(asdict(replace(wait, began=began, tick=tick)))


_reported: set[Group] = set()


def is_reported(group: Group) -> bool:
    return group in _reported


def report(ranks: Iterable[int]) -> None:
    """Tells the others from now on where this rank waits, and when it ends. All of `ranks` call it."""
    if not (group := world().group(ranks)) or not BOARD.is_open():
        return
    is_first = not _reported
    _reported.add(group)
    if not is_first:
        return
    key, pid, is_over = f"whereabouts {world().rank}", os.getpid(), threading.Event()
    BOARD[key] = ""  # torchrun's store outlives a restart
    thread = threading.Thread(target=_report_waits, args=(key, is_over), name="meshfuser whereabouts", daemon=True)
    thread.start()

    @atexit.register
    def report_the_end() -> None:
        if os.getpid() == pid:
            is_over.set()
            thread.join(1)
            with suppress(RuntimeError):
                BOARD[key] = _ENDED


class Lookout:
    """Follows other ranks' reports. A report stays after its wait has ended, so only one that is renewed counts."""

    def __init__(self) -> None:
        self._first_seen: dict[int, _Wait] = {}

    def _stuck_in(self, rank: int) -> _Wait | None:
        text = BOARD[f"whereabouts {rank}"]
        if text in ("", _ENDED):
            return None
        wait = _Wait(**json.loads(text))
        first = self._first_seen.get(rank)
        if first is None or first.began != wait.began:
            first = self._first_seen[rank] = wait
        return wait if wait.tick - first.tick >= _STUCK_TICKS else None

    def why_not_coming(self, rank: int, present: Collection[int]) -> str:
        """Says why a rank cannot come while the `present` ones wait for it. For one that still may, it is empty."""
        if BOARD[f"whereabouts {rank}"] == _ENDED:
            return f"rank {rank} has ended"
        wait = self._stuck_in(rank)
        if wait is None or set(wait.ranks).isdisjoint(present):
            return ""
        others = [self._stuck_in(other) for other in wait.ranks if wait.is_rooted and other not in present]
        return f"rank {rank} waits in {wait.what}" if all(others) else ""
