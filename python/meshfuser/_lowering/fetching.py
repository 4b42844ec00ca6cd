"""Schedules the traffic between a program and a store that keeps its parameters in parts, on other ranks too.

Data-parallel ranks run programs of their own, whose shapes and ops may differ. So those programs have no collectives
between them. Each asks the store for the weights that it is about to read, and hands it the gradients that it has made:

    before                    after
    h1 = call(x, w1, b1)      w1, b1 = fetch();  prefetch(w2, b2)
    h2 = call(h1, w2, b2)     h1 = call(x, w1, b1)
                              w2, b2 = fetch();  prefetch(w3, b3)
                              h2 = call(h1, w2, b2)

A fetched value dies at its last use, so two buckets are in memory at a time. This is decided on the graph that
tensor-parallel ranks share, since they must put the store's steps and their own collectives in one order.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from torch import Tensor

from meshfuser._core import Expr, Fusion, Val
from meshfuser._ir.op import Op
from meshfuser._lowering.routing import Routes, is_grouped_sum, is_only_multiplied
from meshfuser._ops.grouped import GroupedProduct, GroupedSum
from meshfuser._ops.views import View
from meshfuser._sharding.overlap import Phase

NEGLIGIBLE = 100  # a fetch joins the next if that is this many times as large, as a final norm's joins the head's
Bounds = Sequence[tuple[int, int]]


class Store(Protocol):
    """Knows parameters by number. Tensors are this rank's tensor-parallel shards."""

    def prefetch(self, numbers: tuple[int, ...]) -> None: ...

    def fetch(self, numbers: tuple[int, ...]) -> list[Tensor]: ...

    def deliver(self, numbers: tuple[int, ...], gradients: Sequence[Tensor], routed: Collection[int]) -> None:
        """Takes gradients, which it must not write to. Those whose numbers are `routed` are tickets from `defer`."""

    def route(self, op: GroupedProduct, rows: Tensor, number: int, bounds: Bounds) -> Tensor:
        """Multiplies rows by their experts, on the ranks that store those."""

    def defer(self, left: Tensor, right: Tensor, bounds: Bounds) -> int:
        """Keeps the operands of a gradient of experts, which is `left.T @ right` for each group, and gives a ticket."""


current_store = ContextVar[Store]("current_store")


@dataclass(frozen=True)
class Remote:
    """Says that the input or output at `position` is the store's parameter `number`, or its gradient."""

    position: int
    number: int
    bucket: int  # the parameters of one bucket travel together
    is_routable: bool = False  # it is stored as whole matrices of a stack


@dataclass(frozen=True)
class Remotes:
    fetched: tuple[Remote, ...] = ()  # among a program's inputs, which are then given as placeholders
    delivered: tuple[Remote, ...] = ()  # among its outputs, which are then returned empty

    def routes(self, sharded: Fusion) -> Routes:
        weights = [sharded.inputs[x.position] for x in self.fetched if x.is_routable]
        gradients = [sharded.outputs[x.position] for x in self.delivered if x.is_routable]
        return Routes.of(
            [val for val in weights if is_only_multiplied(val, sharded)],
            {val: False for val in gradients if is_grouped_sum(val, sharded)},
        )


@dataclass(frozen=True)
class StoreOp(Op):
    numbers: tuple[int, ...] = field(repr=False)


@dataclass(frozen=True)
class Prefetch(StoreOp):
    def reference(self, *operands: Tensor) -> None:
        current_store.get().prefetch(self.numbers)


@dataclass(frozen=True)
class Fetch(StoreOp):
    def reference(self, *operands: Tensor) -> Tensor | list[Tensor]:
        tensors = current_store.get().fetch(self.numbers)
        return tensors if len(tensors) > 1 else tensors[0]


@dataclass(frozen=True)
class Deliver(StoreOp):
    routed: tuple[int, ...] = field(default=(), repr=False)

    def reference(self, *operands: Tensor) -> None:
        current_store.get().deliver(self.numbers, operands, self.routed)


@dataclass(frozen=True)
class Route(StoreOp):
    """A grouped matmul whose second operand is the number of its weights."""

    op: GroupedProduct = field(repr=False)

    def reference(self, *operands: Tensor) -> Tensor:
        rows, number, bounds = operands
        return current_store.get().route(self.op, rows, int(number), self.op.own_bounds(bounds, len(rows)))


@dataclass(frozen=True)
class Defer(StoreOp):
    """A grouped sum whose result is a ticket."""

    op: GroupedSum = field(repr=False)
    is_transposed: bool = field(repr=False)

    def reference(self, *operands: Tensor) -> Tensor:
        left, right, bounds = operands
        pair = (right, left.T) if self.is_transposed else (left.T, right)
        return bounds.new_tensor([current_store.get().defer(*pair, self.op.own_bounds(bounds, len(right)))])


@dataclass(frozen=True)
class Errand:
    """A step of the store's, with the values of the sharded graph that it is about."""

    op: StoreOp
    vals: list[Val]


Scheduled = tuple[Expr, Phase] | None


def _errand(kind: Callable[[tuple[int, ...]], StoreOp], remotes: dict[Val, Remote]) -> Errand:
    vals = sorted(remotes, key=lambda val: remotes[val].number)
    return Errand(kind(tuple(remotes[val].number for val in vals)), vals)


def _elements(vals: Iterable[Val]) -> int:
    return sum(math.prod(val.shape) for val in vals)


def _fetches(steps: Sequence[Scheduled], fetched: dict[Val, Remote]) -> dict[int, dict[Val, Remote]]:
    """Gives, by the step that first needs them, the inputs that are read until another bucket's are."""
    runs: list[tuple[int, dict[Val, Remote]]] = []
    for at, step in enumerate(steps):
        if step is None or step[1] is Phase.FINISH:
            continue
        read = {val: fetched[val] for val in step[0].inputs if val in fetched}
        buckets = {remote.bucket for remote in read.values()}
        if runs and buckets <= {remote.bucket for remote in runs[-1][1].values()}:
            runs[-1][1].update(read)
        elif read:
            runs.append((at, read))
    joined: list[tuple[int, dict[Val, Remote]]] = []
    for at, read in runs:
        if joined and _elements(joined[-1][1]) * NEGLIGIBLE <= _elements(read):
            joined[-1][1].update(read)
        else:
            joined.append((at, read))
    return dict(joined)


def _with_early_views(steps: Sequence[Scheduled], gradients: Iterable[Val]) -> list[Scheduled]:
    """Moves the views that lead to each gradient up to their source. A definition has them at its very end."""
    places = {step[0]: (at, at) for at, step in enumerate(steps) if step}
    for val in gradients:
        views = []
        while val.definition and isinstance(val.definition.call.op, View):
            views.append(val.definition)
            val = val.definition.inputs[0]
        source = places[val.definition][0] if val.definition else -1
        places.update({view: (source, places[view][1]) for view in views})
    order = [places[step[0]] if step and step[1] is Phase.WHOLE else (at, at) for at, step in enumerate(steps)]
    return [steps[at] for at in sorted(range(len(steps)), key=order.__getitem__)]


def _deliveries(steps: Sequence[Scheduled], delivered: dict[Val, Remote]) -> dict[int, list[dict[Val, Remote]]]:
    """Gives the buckets of gradients by the step that completes them."""
    made = {val: at for at, step in enumerate(steps) if step for val in step[0].outputs}
    buckets: dict[int, dict[Val, Remote]] = defaultdict(dict)
    for val, remote in delivered.items():
        buckets[remote.bucket][val] = remote
    found = defaultdict(list)
    for bucket in buckets.values():
        found[max(map(made.__getitem__, bucket))].append(bucket)
    return found


def with_errands(sharded: Fusion, steps: Iterable[Scheduled], remotes: Remotes) -> Iterator[Scheduled | Errand]:
    """Adds the store's steps to a graph's own."""
    inputs, outputs = sharded.inputs, sharded.outputs
    delivered = {outputs[remote.position]: remote for remote in remotes.delivered}
    steps = _with_early_views(list(steps), delivered)
    routes = remotes.routes(sharded)
    fetches = _fetches(steps, {inputs[x.position]: x for x in remotes.fetched if inputs[x.position] not in routes})
    deliveries, coming = _deliveries(steps, delivered), list(fetches.values())
    for at, step in enumerate(steps):
        if at in fetches:
            yield _errand(Fetch, coming.pop(0))
            if coming:
                yield _errand(Prefetch, coming[0])
        yield step
        for bucket in deliveries.get(at, ()):
            routed = tuple(x.number for val, x in bucket.items() if val in routes)
            yield _errand(partial(Deliver, routed=routed), bucket)
