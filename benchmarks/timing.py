"""Paired timing: contenders take turns, so that a noisy machine slows them alike."""

import statistics
import time
from collections.abc import Callable, Mapping

Rounds = list[dict[str, float]]


def paired_rounds(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 31,
    seconds: float = 0.05,
    settle: Callable[[], object] = lambda: None,
    start: Callable[[], object] = lambda: None,
    agree: Callable[[float], float] = float,
) -> Rounds:
    """Seconds per call of each contender, in each round. `settle` waits for a GPU.

    `start` waits for other ranks, and `agree` gives them all one time.
    """

    def timed(call: Callable[[], object], repeats: int) -> float:
        settle()
        start()
        began = time.perf_counter()
        for _ in range(repeats):
            call()
        settle()
        return agree(time.perf_counter() - began) / repeats

    for call in contenders.values():
        timed(call, 2)
    repeats = {name: max(1, int(seconds / timed(call, 2))) for name, call in contenders.items()}
    orders = [list(contenders), list(reversed(contenders))]
    return [{name: timed(contenders[name], repeats[name]) for name in orders[i % 2]} for i in range(rounds)]


def median_time(rounds: Rounds, name: str) -> float:
    return statistics.median(times[name] for times in rounds)


def speedup(rounds: Rounds, name: str, over: str) -> float:
    """The median of the rounds' own ratios."""
    return statistics.median(times[over] / times[name] for times in rounds)
