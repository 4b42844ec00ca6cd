"""Finds out who takes part in a save, before any collective starts.

The first rank opens a meeting, the others join it, and the first gives the verdict. A rank that is late is waited for.
One that waits elsewhere for those present, or has ended, is not.
"""

import json
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from meshfuser._comm.transport import Group
from meshfuser._comm.watch import Waiting, ranks_text
from meshfuser._comm.world import world
from meshfuser._models.checkpoints import whereabouts
from meshfuser._models.checkpoints.whereabouts import BOARD, Lookout

GRACE_SECONDS = 1.0  # for which a first rank that could save alone waits for help
# Any other verdict says which rank is not coming, and why.
_ALL_CAME = "all came"
_FIRST_GOES_ALONE = "the first rank goes alone"
_FIRST_HAS_SAVED = "the first rank has saved"


def _polling() -> Iterator[float]:
    """Yields the seconds that have passed, ever more rarely."""
    start = time.monotonic()
    while True:
        yield (waited := time.monotonic() - start)
        time.sleep(min(0.001 + waited / 10, 0.1))


class _LoneSaves:
    """Lists what a group's first rank has saved alone, for ranks that turn out to have been merely late.

    A late rank's call is for the same folder, and follows the same consistency check.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._key = f"lone saves {group}"
        self._round = -1
        self._saves: list[tuple[str, str]] = []  # each with its error, or "": those made, or those accounted for
        if world().rank == group[0]:
            BOARD[self._key] = ""  # torchrun's store outlives a restart

    def _forget_earlier_rounds(self) -> None:
        if (current := world().check(self._group).rounds()) != self._round:
            self._round = current
            self._saves = []

    @contextmanager
    def adding(self, folder: str) -> Iterator[None]:
        self._forget_earlier_rounds()
        failure = ""
        try:
            yield
        except BaseException as error:
            failure = f"rank {self._group[0]} failed with {type(error).__name__}: {error}"
            raise
        finally:
            self._saves.append((folder, failure))
            BOARD[self._key] = json.dumps([self._round, self._saves])

    def _unclaimed(self, folder: str) -> list[str]:
        self._forget_earlier_rounds()
        their_round, saves = json.loads(BOARD[self._key] or "[null, []]")
        failures = [failure for path, failure in saves if path == folder and their_round == self._round]
        return failures[sum(path == folder for path, _ in self._saves) :]

    def has(self, folder: str) -> bool:
        return bool(self._unclaimed(folder))

    def claim(self, folder: str) -> None:
        """Takes the first rank's save for that of this call, and raises if it failed."""
        failure = self._unclaimed(folder)[0]
        self._saves.append((folder, failure))
        if failure:
            raise RuntimeError(failure)


_lone_saves: dict[Group, _LoneSaves] = {}


def prepare(ranks: Sequence[int]) -> None:
    """Makes ready for a save that only some of `ranks` call. All of them must call this, ahead of a collective."""
    whereabouts.report(ranks)
    if whereabouts.is_reported(group := world().group(ranks)) and group not in _lone_saves:
        _lone_saves[group] = _LoneSaves(group)


def _chair(group: Group, goes_alone: bool) -> str:
    """Holds a meeting as the first rank, and gives the verdict."""
    name = uuid.uuid4().hex
    lookout = Lookout()
    missing = list(group[1:])
    verdict = f"rank {group[0]} was interrupted"
    BOARD[f"meeting {group}"] = name
    try:
        for waited in _polling():
            missing = [rank for rank in missing if BOARD[f"joined {rank}"] != name]
            present = set(group).difference(missing)
            reason = next(filter(None, (lookout.why_not_coming(rank, present) for rank in missing)), "")
            if goes_alone and (reason or waited > GRACE_SECONDS):
                reason = _FIRST_GOES_ALONE
            if reason or not missing:
                verdict = reason if missing else _ALL_CAME
                break
    finally:
        BOARD[f"meeting {group}"] = ""
        BOARD[f"verdict {name}"] = verdict
    return verdict


def _join(group: Group, is_saved: Callable[[], bool]) -> str:
    """Waits for the first rank's meeting and its verdict, unless that rank has saved already or is not coming."""
    rank = world().rank
    lookout = Lookout()
    joined = ""  # the name of the meeting that this rank has joined
    for _ in _polling():
        # The first rank may move on between any two of these reads, so its later steps are read first.
        reason = "" if joined else lookout.why_not_coming(group[0], [rank])
        name = BOARD[f"meeting {group}"]
        verdict = joined and BOARD[f"verdict {joined}"]
        if verdict == _FIRST_GOES_ALONE:
            joined = ""
        elif verdict:
            break
        if not joined and is_saved():
            return _FIRST_HAS_SAVED
        if name and name != joined and not verdict:
            joined = BOARD[f"joined {rank}"] = name
        elif reason:
            return reason
    return verdict


def attend(ranks: Sequence[int], folder: str, is_whole: bool, writes: bool, save: Callable[[list[int]], None]) -> None:
    """Calls `save` with the ranks that take part: all of `ranks`, or this one alone if it holds whole tensors.

    If it holds only a part and another rank is not coming, this raises, and nothing has been sent.
    """
    job = world()
    if not (group := job.group(ranks)) or job.turns.is_forked or not BOARD.is_open():
        save(list(group) or [job.rank])
        return
    lone = _lone_saves.get(group) if is_whole else None
    with Waiting("a save (which every rank must call)", group):
        if job.rank == group[0]:
            verdict = _chair(group, goes_alone=writes and lone is not None)
        else:
            verdict = _join(group, lambda: lone is not None and lone.has(folder))
    if verdict == _ALL_CAME:
        save(list(ranks))
    elif lone and verdict == _FIRST_GOES_ALONE:
        with lone.adding(folder):
            save([job.rank])
    elif lone and verdict == _FIRST_HAS_SAVED:
        lone.claim(folder)
    elif not is_whole:
        raise RuntimeError(
            f"could not save to {folder}: the tensors are sharded over {ranks_text(group)}, so every rank must call "
            f"save_pretrained or meshfuser.save, but {verdict}. Take the call out of `if rank == 0:`, since the ranks "
            "write one checkpoint together. Or gather on every rank first, with {name: x.full_tensor()} for the "
            "sharded tensors, and pass that to save_pretrained as state_dict="
        )
    else:
        save([job.rank])
