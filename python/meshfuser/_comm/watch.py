"""Ends the job when this rank has waited too long for others, and says for what and for whom.

A collective cannot be called off, so a rank that is stuck in one cannot raise. Threads beside it do the talking.
"""

import itertools
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Protocol

from meshfuser._base.callers import PACKAGE, callers_line, users_threads
from meshfuser._core import is_interrupted, mark_wait, marked_wait, notice_interrupts

DEFAULT_TIMEOUT = 600.0
_NO_LIMIT = 1e8
TICK = 0.25
ROLL_CALL_SECONDS = 1.5
INTERRUPT_SECONDS = 3.0  # for a collective to finish after Ctrl-C, so that the script may catch that
_stderr = 2


def timeout() -> float:
    """Gives the number of seconds for which a rank may wait for others."""
    text = os.environ.get("MESHFUSER_TIMEOUT") or str(DEFAULT_TIMEOUT)
    with suppress(ValueError):
        if float(text) >= 0:
            return min(float(text) or _NO_LIMIT, _NO_LIMIT)
    raise RuntimeError(f"MESHFUSER_TIMEOUT is {text!r}. Set it to a number of seconds, or to 0 for no limit")


def ranks_text(ranks: Iterable[int]) -> str:
    """Formats ranks for a message, as in "rank 1" or "ranks 0, 1, 4-7"."""
    ordered = sorted(ranks)
    parts = []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        parts += run if len(run) < 3 else [f"{run[0]}-{run[-1]}"]
    noun = "ranks" if len(ordered) > 1 else "rank"
    return f"{noun} {', '.join(parts)}"


@dataclass(frozen=True)
class Waiting:
    """Marks a block that waits for other ranks, so that the watch can time it and name it."""

    what: str
    group: tuple[int, ...]
    limit: float | None = None  # in seconds, in place of the usual one

    def __str__(self) -> str:
        return f"{self.what} among {ranks_text(self.group)}"

    def __enter__(self) -> None:
        mark_wait(self)

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        end_wait(error)


class Progress:
    """Counts the runs of some work that waits for other ranks on a GPU, where the host does not see it wait."""

    def __init__(self, waiting: Waiting, finished: Callable[[], int]) -> None:
        self.waiting, self.started, self.finished = waiting, 0, finished

    def watch(self) -> None:
        _on_gpus[id(self)] = weakref.ref(self, partial(_on_gpus.pop, id(self)))


_on_gpus: dict[int, "weakref.ref[Progress]"] = {}


def _current_wait() -> tuple[Waiting | None, object]:
    """Gives what the host or else a GPU waits for, and a mark that changes whenever a wait ends."""
    waiting, number = marked_wait()
    alive = list(filter(None, (reference() for reference in list(_on_gpus.values()))))
    behind = next((x for x in alive if x.finished() < x.started), None)
    if waiting or not behind:
        return waiting, number
    return behind.waiting, [x.finished() for x in alive]


def end_wait(error: BaseException | None) -> None:
    """Clears the marked wait. If a transport raised, this adds what was waited for, which its own error omits."""
    waiting, _ = marked_wait()
    mark_wait(None)
    if waiting and isinstance(error, RuntimeError):
        raise RuntimeError(f"{waiting} broke off, perhaps because one of them has ended: {error}") from None


def _waiting_line() -> str:
    """Gives the user's line in the thread that is inside meshfuser, or else in the main thread."""
    # Keeping this thread's own frame would make a cycle, which would hold the tensors of the call that waits.
    users = {thread.ident for thread in users_threads()}
    frames = {ident: frame for ident, frame in sys._current_frames().items() if ident in users}
    inside = (frame for frame in frames.values() if frame.f_code.co_filename.startswith(PACKAGE))
    return callers_line(next(inside, frames.get(threading.main_thread().ident or 0)))


class Roll(Protocol):
    """Reaches all ranks by a route that does not depend on the collective that is stuck."""

    def say(self, text: str) -> None: ...

    def heard(self) -> Mapping[int, str]:
        """Gives what the other ranks have said, by rank. It may leave out what an earlier call gave."""

    def end_job(self) -> None: ...


@dataclass(frozen=True)
class Process:
    """Identifies a process on this host. Its start time tells it from another that has the same pid."""

    pid: int
    started: str

    @staticmethod
    def _status(pid: int) -> list[str]:
        with suppress(OSError):
            return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
        return []

    @classmethod
    def this(cls) -> "Process":
        return cls(os.getpid(), "".join(cls._status(os.getpid())[19:20]))

    def state(self) -> str:
        status = self._status(self.pid)
        if status[19:20] != [self.started] or status[0] in "ZX":
            return "has died"
        return "is stopped" if status[0] in "Tt" else ""


class Watch:
    def __init__(self, rank: int, roll: Roll | None, neighbours: Mapping[int, Process]) -> None:
        self._rank = rank
        self._roll = roll
        self._timeout = timeout()
        # Those in another container cannot be seen.
        self._neighbours = {rank: process for rank, process in neighbours.items() if process.state() != "has died"}
        self._stuck_in = ""
        self._heard: dict[int, str] = {}
        self._is_over = False

    def start(self) -> None:
        threading.Thread(target=self._count, name="meshfuser watch", daemon=True).start()
        if self._roll is not None:
            # The roll has a thread of its own, because it may block on the very link that is cut.
            threading.Thread(target=self._answer, name="meshfuser watch", daemon=True).start()

    def _count(self) -> None:
        seen = None
        waited = deaf_for = 0.0
        while True:
            notice_interrupts()  # anew, since a script that restores Python's handler removes ours
            time.sleep(TICK)  # counting ticks leaves out the time for which a whole job was suspended
            waiting, number = _current_wait()
            waited = waited + TICK if number == seen else 0
            seen = number
            # A script with a handler of its own decides for itself what Ctrl-C means.
            is_deaf = waited and is_interrupted() and signal.getsignal(signal.SIGINT) is signal.default_int_handler
            deaf_for = deaf_for + TICK if is_deaf else 0
            with suppress(RuntimeError):  # a script may change it, as for a long evaluation on one rank
                self._timeout = timeout()
            if not waiting or waited < min(1, self._timeout):
                self._stuck_in = ""
                continue
            self._stuck_in = waiting.what if waiting.limit else f"{waiting}, at {_waiting_line()}"
            has_lost_one = any(self._state(rank) == "has died" for rank in waiting.group)
            if deaf_for >= INTERRUPT_SECONDS:
                self._end(waiting, waited, "Ending the job, since Ctrl-C cannot interrupt this wait.")
            if self._heard or has_lost_one or waited >= (waiting.limit or self._timeout):
                limit = f"MESHFUSER_TIMEOUT sets how long a rank may wait, now {self._timeout:g} s."
                self._end(waiting, waited, f"Ending the job. {limit}")

    def _answer(self) -> None:
        """Listens and answers in the roll call, but only while this rank is stuck. The ranks waited for stay silent."""
        assert self._roll is not None
        has_spoken = False
        with suppress(Exception):  # then the report does without the others' answers
            while True:
                time.sleep(TICK / 2)
                if self._stuck_in:
                    self._heard |= self._roll.heard()
                if self._is_over and not has_spoken:
                    self._roll.say(self._stuck_in)
                    has_spoken = True

    def _state(self, rank: int) -> str:
        return self._neighbours[rank].state() if rank in self._neighbours else ""

    def _end(self, waiting: Waiting, waited: float, verdict: str) -> None:
        self._is_over = True
        time.sleep(ROLL_CALL_SECONDS)
        heard = dict(self._heard)
        whereabouts: dict[str, list[int]] = {}
        for rank in sorted({*waiting.group, *heard} - {self._rank}):
            silent = self._state(rank) or "does not answer: it is at other work, stopped, dead or cut off"
            whereabouts.setdefault(f"waits in {heard[rank]}" if rank in heard else silent, []).append(rank)
        missing = [rank for rank in waiting.group if rank != self._rank and rank not in heard]
        for_whom = f" for {ranks_text(missing)}" if missing and (self._roll or len(missing) == 1) else ""
        lines = [f"\nmeshfuser: rank {self._rank} has waited {waited:g} s{for_whom} in {self._stuck_in}."]
        lines += [f"  {ranks_text(ranks)} {where}" for where, ranks in whereabouts.items()]
        lines += [verdict, ""]
        with suppress(OSError, ValueError):
            os.write(_stderr, "\n".join(lines).encode(errors="replace"))
            sys.stdout.flush()
        if self._roll:
            threading.Thread(target=self._roll.end_job, daemon=True).start()
        time.sleep(1)
        os._exit(1)


def report_to(descriptor: int) -> None:
    """Sends the report to another file descriptor.

    pytest, for one, diverts the standard error to a file that nobody would read once the job has been ended.
    """
    global _stderr
    _stderr = descriptor
