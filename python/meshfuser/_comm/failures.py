"""Turns one rank's failure into an error on all."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from meshfuser._comm import world
from meshfuser._comm.consistency import is_known_to_all
from meshfuser._core import checks_started


def share_failure(error: Exception, checks_before: int, ranks: Callable[[], Iterable[int]]) -> None:
    """Tells a call's other ranks of its failure here, unless it has been through a check since `checks_before`."""
    if checks_started() != checks_before or len(named := set(ranks())) < 2:
        return
    job = world.world()
    if (group := job.group(named)) and not job.turns.is_forked:
        with job.turn(group) as check:
            if check.checks:
                check.report_failure(error)


class FailingTogether:
    """Around all that leads up to a check. Where a fraction of a microsecond counts, callers spell this out."""

    def __init__(self, ranks: Callable[[], Iterable[int]]) -> None:
        self._ranks = ranks

    def __enter__(self) -> None:
        self._checks = checks_started()

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            share_failure(error, self._checks, self._ranks)


@contextmanager
def together(ranks: Iterable[int]) -> Iterator[list[str]]:
    """A block that succeeds on all of `ranks` or raises on all. They must also add the same sentences to the list."""
    job, sentences = world.world(), list[str]()
    try:
        yield sentences
    except Exception as error:
        if not is_known_to_all(error) and (group := job.group(ranks)):
            with job.turn(group) as check:
                check.report_failure(error)
        raise
    job.confirm(ranks, *sentences)
