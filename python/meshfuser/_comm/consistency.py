"""Lets the ranks of a call confirm that they all do the same, and that none has failed.

Each sends a digest of its fingerprint, which is a list of facts about the call. Only if the digests differ do the facts
themselves travel, for the error message. With the digest go a checksum of the replicated inputs (see checksums.py) and
a *wish*, which is a number that lets ranks agree on a choice with no further collective.
"""

import copy
import hashlib
import itertools
import json
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from typing import Any

import torch

from meshfuser._comm.checksums import Checksums
from meshfuser._comm.transport import Group, Transport, gather_text
from meshfuser._comm.watch import Waiting, end_wait, ranks_text
from meshfuser._core import CheckRound

# A text that must be the same on all ranks, and a sentence that says it after the words "rank 1".
Fact = tuple[str, str]
TOKEN_BYTES = 16
_VOTE_BYTES = TOKEN_BYTES + 16  # with the checksum and the wish
_FAILED, _SOUND, _PROVISIONAL = b"!", b".", b"?"
_PARTIES_SHOWN = 3
_SHARED = "_meshfuser_told_the_other_ranks"
CHECK = "the check that starts a call"


class Checks(IntEnum):
    """Says how much the ranks compare at each call."""

    NOTHING = 0
    PLANS = 1
    SMALL_VALUES = 2
    ALL_VALUES = 3


_SETTINGS = {"0": Checks.NOTHING, "plans": Checks.PLANS, "all": Checks.ALL_VALUES}


class Disagreement(RuntimeError):
    """Another rank has failed, or does something else."""


class PlannedApart(Disagreement):
    """The ranks' plans differ, and every one of them has said that it can plan its call again."""


def is_known_to_all(error: BaseException) -> bool:
    return isinstance(error, Disagreement) or _SHARED in vars(error)


def fact(sentence: str) -> Fact:
    return sentence, sentence


class Fingerprint:
    """Describes what a rank is about to do. Given their `digest`, it lists the `facts` only for an error."""

    def __init__(
        self, facts: Callable[[], Sequence[Fact]], has_failed: bool = False, digest: bytes | None = None
    ) -> None:
        self.facts = facts
        self._mark = _FAILED if has_failed else _SOUND
        self._digest = digest or hashlib.blake2b(json.dumps([compared for compared, _ in facts()]).encode()).digest()
        self._latest = "", b""
        self.values: Checksums | None = None

    @classmethod
    def of(cls, *sentences: str) -> "Fingerprint":
        return cls(lambda: list(map(fact, sentences)))

    @classmethod
    def failure(cls, error: BaseException) -> "Fingerprint":
        text = f"failed with {type(error).__name__}: {error}"[:4000]
        return cls(lambda: [fact(text)], has_failed=True)

    def provisional(self) -> "Fingerprint":
        """Gives a copy which also says that this rank will plan again if the others differ."""
        twin = copy.copy(self)
        twin._mark = _PROVISIONAL
        twin._latest = "", b""
        return twin

    def token(self, thread: str) -> bytes:
        if self._latest[0] != thread or not self._latest[1]:
            digest = hashlib.blake2b(self._digest + thread.encode(errors="replace"), digest_size=TOKEN_BYTES - 1)
            self._latest = thread, self._mark + digest.digest()
        return self._latest[1]


_VALUES_ARE_SOUND = Fingerprint.of("is in the middle of a call")


class _Caller(threading.local):
    """Names the calling thread for the check. Ranks pair their calls by order, and threads have no fixed order."""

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
        self.is_forked = False
        os.register_at_fork(after_in_child=partial(setattr, self, "is_forked", True))

    def acquire(self) -> RuntimeError | None:
        """Takes the turn, and gives the reason to refuse the call if there is one. In a forked process it raises."""
        if self.is_forked:
            raise RuntimeError(
                "this process is a fork of a rank, so its messages would be taken for that rank's. Make calls on "
                "several ranks in the process that the launcher started, and not in a data loader's worker, say"
            )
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


class ConsistencyCheck:
    """Runs the checks of one group, on a connection of their own, so that none can be mistaken for data."""

    def __init__(self, transport: Transport, group: Group, rank: int) -> None:
        self._transport, self.group, self._rank = transport, group, rank
        self._mine, self._everyone = bytearray(_VOTE_BYTES), bytearray(_VOTE_BYTES * len(group))
        buffers = (torch.frombuffer(x, dtype=torch.uint8) for x in (self._mine, self._everyone))
        self._round = CheckRound(
            self._mine,
            self._everyone,
            *transport.gatherer(*buffers),
            self._verdict,
        )
        self._round.waiting = self._usual = Waiting(CHECK, group)
        self.settle = self._round.settle  # ends a check that was started. It raises on every rank or on none
        wishes = gather_text(transport, len(group), os.environ.get("MESHFUSER_CHECK_RANKS", ""))
        self.checks = max(_SETTINGS.get(wish.lower(), Checks.SMALL_VALUES) for wish in wishes)

    def rounds(self) -> int:
        return self._round.number

    def wish(self, number: int) -> None:
        """Adds a number to the next check. Ranks that give none wish 0."""
        self._round.wish = number

    def common_wish(self) -> int:
        """Ends the check that was started, and gives the number that all ranks wished in it, or else 0."""
        self.settle()
        return self._round.common_wish

    def starter(self, fingerprint: Fingerprint) -> Callable[[list[Any]], None]:
        """Gives a function that starts a check for the calling thread, given a call's inputs."""
        return partial(
            self._round.cast,
            fingerprint.token(caller.name),
            fingerprint,
            fingerprint.values and fingerprint.values.checksum,
        )

    def _hold(
        self, fingerprint: Fingerprint, waiting: Waiting, end: Callable[[], object], inputs: Sequence[object] = ()
    ) -> None:
        # A checksum that cannot cancel makes all ranks compare their inputs one by one.
        checksum = (lambda _: 1) if fingerprint.values and fingerprint.values.replicas else None
        self._round.waiting = waiting
        try:
            self._round.cast(fingerprint.token(caller.name), fingerprint, checksum, list(inputs))
            end()
        except BaseException as error:
            end_wait(error)
            raise
        finally:
            self._round.waiting = self._usual

    def confirm(self, fingerprint: Fingerprint, waiting: Waiting | None = None, inputs: Sequence[object] = ()) -> None:
        """Runs a check from start to end, and compares all of the fingerprint's replicated inputs."""
        self._hold(fingerprint, waiting or self._usual, self.settle, inputs)

    def report_failure(self, error: BaseException) -> None:
        """Takes part as a rank that has failed. The caller then raises its own error."""
        vars(error)[_SHARED] = True
        summary = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        waiting = Waiting(f"{CHECK} (having failed with {summary})", self.group)
        self._hold(Fingerprint.failure(error), waiting, self._round.count)

    def break_off(self, error: BaseException) -> None:
        """Completes a started check after an error in mid-run, so that the other ranks are not left waiting."""
        end_wait(error)
        if isinstance(error, Exception):
            self._round.count()

    def confirm_values(self) -> None:
        """Runs the check that follows ops which may raise for some values of their operands."""
        self.settle()
        self.confirm(_VALUES_ARE_SOUND)

    def guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps an op that may raise for some values. If it does, the error is sent in place of the next check."""

        def call(*operands: Any) -> Any:
            try:
                return function(*operands)
            except Exception as error:
                self.settle()
                self.report_failure(error)
                raise

        return call

    def _verdict(self, fingerprint: Fingerprint, inputs: Sequence[object]) -> Disagreement | None:
        tokens = [bytes(self._everyone[at * _VOTE_BYTES :][:TOKEN_BYTES]) for at in range(len(self.group))]
        parties: dict[bytes, list[int]] = {}
        for token, rank in zip(tokens, self.group, strict=True):
            parties.setdefault(token if token.startswith(_FAILED) else _SOUND + token[1:], []).append(rank)
        if len(parties) == 1:
            text = self._values_differ(fingerprint, inputs)
        elif all(token.startswith(_PROVISIONAL) for token in tokens):
            return PlannedApart("the ranks do not run the same plan")
        else:
            text = self._plans_differ(fingerprint, parties)
        if fingerprint.values:
            fingerprint.values.forget()
        return Disagreement(text) if text else None

    def _values_differ(self, fingerprint: Fingerprint, inputs: Sequence[object]) -> str | None:
        mine = fingerprint.values.entries(inputs) if fingerprint.values else []
        with self._usual:
            texts = gather_text(self._transport, len(self.group), json.dumps(mine))
        names, holders = dict[str, str](), dict[str, dict[int, list[int]]]()
        for rank, text in zip(self.group, texts, strict=True):
            for key, name, value in json.loads(text):
                names.setdefault(key, name)
                holders.setdefault(key, {}).setdefault(value, []).append(rank)
        differing = [key for key in names if len(holders[key]) > 1]
        if not differing:
            return None
        most, *others = sorted(holders[differing[0]].values(), key=lambda ranks: -len(ranks))
        also = list(dict.fromkeys(names[key] for key in differing))[1 : 1 + _PARTIES_SHOWN]
        likewise = f" (likewise {', '.join(also)})" if also else ""
        return (
            f"{names[differing[0]]} is replicated, but its values on {ranks_text(itertools.chain(*others))} are not "
            f"those on {ranks_text(most)}{likewise}. Give every rank the same "
            "batch and the same seed, or shard the tensor, or pass data_parallel= to parallelize. "
            "MESHFUSER_CHECK_RANKS=plans turns this comparison off"
        )

    def _plans_differ(self, fingerprint: Fingerprint, parties: dict[bytes, list[int]]) -> str:
        failed = [token for token in parties if token.startswith(_FAILED)]
        # The largest party is taken to be right, so it comes first.
        shown = failed[:_PARTIES_SHOWN] or sorted(parties, key=lambda token: -len(parties[token]))[:_PARTIES_SHOWN]
        speaks = any(parties[token][0] == self._rank for token in shown)
        thread = fact(f"calls from the thread {caller.name!r}, and threads are paired by name")
        with self._usual:
            texts = gather_text(
                self._transport, len(self.group), json.dumps([thread, *fingerprint.facts()]) if speaks else ""
            )
        claims = {ranks_text(parties[token]): json.loads(texts[self.group.index(parties[token][0])]) for token in shown}
        if failed:
            others = [rank for token in failed[_PARTIES_SHOWN:] for rank in parties[token]]
            lines = [f"{who} {failure}" for who, (_, (_, failure)) in claims.items()]
            if others:
                lines.append(f"{ranks_text(others)} failed too")
            return "\n".join(lines)
        rows = itertools.zip_longest(*claims.values(), fillvalue=fact("does no more"))
        row = next((row for row in rows if len({compared for compared, _ in row}) > 1), None)
        if row is None:
            return f"{' and '.join(claims)} have planned one call in different ways, which is a fault of meshfuser"
        lines = [f"  {who}: {sentence}" for who, (_, sentence) in zip(claims, row, strict=True)]
        advice = "Make the same calls in the same order on every rank, with the same global shapes and options"
        return "\n".join(["the ranks do not run the same plan:", *reversed(lines), advice])
