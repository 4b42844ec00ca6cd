"""How the ranks of a call confirm that they all do the same, and that none has failed.

Each sends a digest of its claim. Only if those differ do the claims themselves travel, for the error message.
"""

import hashlib
import itertools
import json
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from meshfuser._core import Ballot
from meshfuser._runtime.transport import Group, Transport, gather_text
from meshfuser._runtime.watch import Waiting, end_wait, ranks_text

# What must be the same on all ranks, and the same as a sentence that follows "rank 1".
Fact = tuple[str, str]
TOKEN_BYTES = 16
_FAILED, _SOUND = b"!", b"."
_CLAIMS_SHOWN = 3
_SHARED = "_meshfuser_told_the_other_ranks"
CHECK = "the check that starts a call"


class Disagreement(RuntimeError):
    """Another rank has failed, or does something else."""


def is_known_to_all(error: BaseException) -> bool:
    return isinstance(error, Disagreement) or _SHARED in vars(error)


def fact(sentence: str) -> Fact:
    return sentence, sentence


class Claim:
    """What a rank is about to do. `facts` is called again only to explain a disagreement."""

    def __init__(self, facts: Callable[[], Sequence[Fact]], has_failed: bool = False) -> None:
        self.facts, self._mark = facts, _FAILED if has_failed else _SOUND
        self._digest = hashlib.blake2b(json.dumps([compared for compared, _ in facts()]).encode()).digest()
        self._latest = "", b""

    @classmethod
    def of(cls, *sentences: str) -> "Claim":
        return cls(lambda: list(map(fact, sentences)))

    @classmethod
    def failure(cls, error: BaseException) -> "Claim":
        text = f"failed with {type(error).__name__}: {error}"[:4000]
        return cls(lambda: [fact(text)], has_failed=True)

    def token(self, thread: str) -> bytes:
        if self._latest[0] != thread or not self._latest[1]:
            digest = hashlib.blake2b(self._digest + thread.encode(errors="replace"), digest_size=TOKEN_BYTES - 1)
            self._latest = thread, self._mark + digest.digest()
        return self._latest[1]


_VALUES_ARE_SOUND = Claim.of("is in the middle of a call")


class _Caller(threading.local):
    """Ranks pair their calls by order, and threads have none. So each call also says which thread made it."""

    def __init__(self) -> None:
        self.thread = threading.current_thread()
        # Threads that Python did not start, such as autograd's, are numbered as they happen to come.
        self.name = "" if self.thread.name.startswith("Dummy-") else self.thread.name


caller = _Caller()


class Turns:
    """Lets one thread at a time talk to other ranks. Those that once overlapped may be paired wrongly ever after.

    The main thread is never refused, so for it `try_to_acquire` will do.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holder: threading.Thread | None = None
        self._racers = weakref.WeakSet[threading.Thread]()
        self.try_to_acquire, self.release = partial(self._lock.acquire, False), self._lock.release

    def acquire(self) -> RuntimeError | None:
        """The reason to refuse the call, if there is one. The turn is taken either way."""
        thread = caller.thread
        if not self.try_to_acquire():
            self._racers.update(filter(None, [thread, self._holder]))
            self._lock.acquire()
        self._holder = thread
        if thread is not threading.main_thread() and thread in self._racers:
            return RuntimeError(
                f"the thread {thread.name!r} made a call on several ranks while another thread was in one, so the "
                "ranks cannot tell which calls belong together. Make such calls from one thread"
            )
        return None


class Agreement:
    """The checks of one group. They have a connection of their own, so that none can be mistaken for data."""

    def __init__(self, transport: Transport, group: Group, rank: int) -> None:
        self._transport, self._group, self._rank = transport, group, rank
        self._mine, self._everyone = bytearray(TOKEN_BYTES), bytearray(TOKEN_BYTES * len(group))
        buffers = (torch.frombuffer(x, dtype=torch.uint8) for x in (self._mine, self._everyone))
        self._ballot = Ballot(
            self._mine,
            self._everyone,
            *transport.gatherer(*buffers),
            lambda claim: Disagreement(self._explanation(claim)),
        )
        self._ballot.waiting = self._usual = Waiting(CHECK, group)
        self.settle = self._ballot.settle  # ends a check that was started. It raises on every rank or on none
        wishes = gather_text(transport, len(group), os.environ.get("MESHFUSER_CHECK_RANKS", ""))
        self.is_wanted = any(wish != "0" for wish in wishes)

    def starter(self, claim: Claim) -> Callable[[], None]:
        """Starts a check, for the calling thread."""
        return partial(self._ballot.cast, claim.token(caller.name), claim)

    def _hold(self, claim: Claim, waiting: Waiting, end: Callable[[], object]) -> None:
        self._ballot.waiting = waiting
        try:
            self.starter(claim)()
            end()
        except BaseException as error:
            end_wait(error)
            raise
        finally:
            self._ballot.waiting = self._usual

    def confirm(self, claim: Claim, waiting: Waiting | None = None) -> None:
        self._hold(claim, waiting or self._usual, self.settle)

    def confess(self, error: BaseException) -> None:
        """Takes part as a rank that has failed. The caller then raises its own error."""
        vars(error)[_SHARED] = True
        summary = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        waiting = Waiting(f"{CHECK} (having failed with {summary})", self._group)
        self._hold(Claim.failure(error), waiting, self._ballot.count)

    def break_off(self, error: BaseException) -> None:
        """After an error in mid-run, it sees a started check through, for the others' sake."""
        end_wait(error)
        if isinstance(error, Exception):
            self._ballot.count()

    def confirm_values(self) -> None:
        """The check after ops that may refuse their operands' values."""
        self.settle()
        self.confirm(_VALUES_ARE_SOUND)

    def guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Such an op. Its failure takes the place of that check."""

        def call(*operands: Any) -> Any:
            try:
                return function(*operands)
            except Exception as error:
                self.settle()
                self.confess(error)
                raise

        return call

    def _explanation(self, claim: Claim) -> str:
        parties: dict[bytes, list[int]] = {}
        for position, rank in enumerate(self._group):
            parties.setdefault(bytes(self._everyone[position * TOKEN_BYTES :][:TOKEN_BYTES]), []).append(rank)
        failed = [token for token in parties if token.startswith(_FAILED)]
        # The largest party is taken to be right, so it comes first.
        shown = failed[:_CLAIMS_SHOWN] or sorted(parties, key=lambda token: -len(parties[token]))[:_CLAIMS_SHOWN]
        speaks = bytes(self._mine) in shown and parties[bytes(self._mine)][0] == self._rank
        thread = fact(f"calls from the thread {caller.name!r}, and threads are paired by name")
        with self._usual:
            texts = gather_text(
                self._transport, len(self._group), json.dumps([thread, *claim.facts()]) if speaks else ""
            )
        claims = {
            ranks_text(parties[token]): json.loads(texts[self._group.index(parties[token][0])]) for token in shown
        }
        if failed:
            others = [rank for token in failed[_CLAIMS_SHOWN:] for rank in parties[token]]
            lines = [f"{who} {failure}" for who, (_, (_, failure)) in claims.items()]
            return "\n".join([*lines, *[f"{ranks_text(others)} failed too"] * bool(others)])
        rows = itertools.zip_longest(*claims.values(), fillvalue=fact("does no more"))
        row = next(row for row in rows if len({compared for compared, _ in row}) > 1)
        lines = [f"  {who}: {sentence}" for who, (_, sentence) in zip(claims, row, strict=True)]
        advice = "Make the same calls in the same order on every rank, with the same global shapes and options"
        return "\n".join(["the ranks do not run the same plan:", *reversed(lines), advice])
