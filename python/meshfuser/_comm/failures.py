"""Turns one rank's failure into an error on all."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from meshfuser._comm import world
from meshfuser._comm.consistency import is_known_to_all
from meshfuser._core import checks_started


def share_failure(error: Exception, checks_before: int, ranks: Callable[[], Iterable[int]]) -> None:
    """Tells a call's other ranks that it failed here, unless a consistency check has started since `checks_before`."""
    if checks_started() != checks_before or len(named := set(ranks())) < 2:
        return
    job = world.world()
    if (group := job.group(named)) and not job.turns.is_forked:
        with job.turn(group) as check:
            if check.checks:
                check.report_failure(error)


class FailingTogether:
    """Wraps the code that leads up to a consistency check, and tells the other ranks if that code raises.

    Where a fraction of a microsecond counts, callers use `share_failure` directly.
    """

    def __init__(self, ranks: Callable[[], Iterable[int]]) -> None:
        self._ranks = ranks

    def __enter__(self) -> None:
        self._checks = checks_started()

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            share_failure(error, self._checks, self._ranks)


@contextmanager
def together(ranks: Iterable[int]) -> Iterator[list[str]]:
    """Makes a block succeed on all of `ranks` or raise on all. Each must add the same sentences to the yielded list."""
    job = world.world()
    sentences: list[str] = []
    try:
        yield sentences
    except Exception as error:
        if not is_known_to_all(error) and (group := job.group(ranks)):
            with job.turn(group) as check:
                check.report_failure(error)
        raise
    job.confirm(ranks, *sentences)
