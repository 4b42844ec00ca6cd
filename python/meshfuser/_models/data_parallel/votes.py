"""Lets data-parallel ranks agree on their collectives as they go, although their programs may differ.

Before each transfer, every rank says what it wants. Usually that is the same, which one small check shows. Otherwise
all ranks carry out each distinct request in turn. A rank that has finished goes on serving the others until they have
too. So ranks may skip layers, or generate texts of different lengths.

For example, if rank 0 asks for layer 2's weights and rank 1 for layer 3's, both take part in both all-gathers, and each
keeps only the result that it asked for.
"""

import json
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from meshfuser._comm.consistency import Disagreement, Fingerprint
from meshfuser._comm.transport import Group, gather_text
from meshfuser._comm.watch import Waiting
from meshfuser._comm.world import world


class Kind(IntEnum):
    NOTHING = 0
    GATHER = 1
    REDUCE = 2
    REDUCE_WITHOUT_SYNC = 3  # only along the axes that cut the parameters
    ROUTE = 4


class Request(NamedTuple):
    kind: int
    numbers: tuple[int, ...] = ()
    details: tuple[int, ...] = ()  # of a routed product. For a reduction, the numbers of the routed gradients


class _AnyThreads(Fingerprint):
    """Pairs a rank's threads with any of the others', since autograd chooses the one that ends a backward."""

    def token(self, thread: str) -> bytes:
        return super().token("")


class Session:
    """Holds the votes of one forward, backward or `generate`."""

    def __init__(self, group: Group, doing: str, serve: Callable[[Request, bool], None]) -> None:
        """`serve` starts a request's collectives, and is told whether this rank has made it."""
        self._group, self._serve = group, serve
        self._fingerprint = _AnyThreads.of(f"{doing}, which every data-parallel rank must do as often as the others")
        self._waiting = Waiting(f"the vote of a rank that {doing}", group)
        self.is_over = False

    def _requests(self, mine: Request) -> list[Request]:
        with world().turn(self._group) as check:
            # Numbers hash alike in every process. The wish is odd, since 0 would mean that the ranks differ.
            check.wish(hash((int(mine.kind), mine.numbers, mine.details)) % 2**64 | 1)
            try:
                check.confirm(self._fingerprint, self._waiting)
            except Disagreement:
                self.is_over = True
                raise
            if check.common_wish():
                return [mine]
            transport = world().transport(self._group)
            with self._waiting:
                texts = gather_text(transport, len(self._group), json.dumps(mine))
        return [Request(kind, *map(tuple, rest)) for kind, *rest in map(json.loads, dict.fromkeys(texts))]

    def ask(self, mine: Request) -> bool:
        """Carries out this rank's request and those of the others. It tells whether there was any."""
        if self.is_over:
            raise RuntimeError("another data-parallel rank has failed in this call, so it cannot go on")
        requests = [request for request in self._requests(mine) if request.kind]
        for request in requests:
            self._serve(request, request == mine)
        return bool(requests)

    def finish(self) -> None:
        while self.ask(Request(Kind.NOTHING)):
            pass
        self.is_over = True

    def fail(self, error: Exception) -> None:
        """Makes the other ranks raise too, unless they have."""
        if not self.is_over:
            self.is_over = True
            with world().turn(self._group) as check:
                check.report_failure(error)
