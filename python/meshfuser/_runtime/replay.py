"""Replays a repeated program as a CUDA graph, where that saves the host's time.

A graph works on fixed addresses. Inputs that have stayed where they are, such as weights, are used in place. The others
are copied in and the results are copied out, so that a caller cannot tell a replay from a plain run.

NCCL needs all ranks of a collective to capture it together, and to replay the graphs of one capture. So each rank says
what it wishes to do in the check that starts a call, and all run plainly unless they wish the same.
"""

import logging
import os
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfuser._base import _torch
from meshfuser._base.collector import without_garbage_collection
from meshfuser._comm import world
from meshfuser._comm.consistency import ConsistencyCheck
from meshfuser._comm.transport import Group, Staged
from meshfuser._comm.watch import Progress, Waiting
from meshfuser._core import Program, Values
from meshfuser._lowering.confirms import Confirm
from meshfuser._lowering.fetching import StoreOp
from meshfuser._lowering.localize import Exchange
from meshfuser._ops.random import Seed
from meshfuser._runtime import instructions as ins
from meshfuser._runtime.assemble import Assembler
from meshfuser._runtime.buffers import peak_bytes
from meshfuser._runtime.capture import Graphs
from meshfuser._runtime.seeds import Seeds
from meshfuser._sharding.overlap import Phase

PLAIN, CAPTURE = 0, 1  # any other wish is the number of a graph to replay
RUNS_BEFORE_CAPTURE = 3
REPLAYS_TO_PAY_OFF = 8  # after a graph that had fewer, the next capture waits four times as long
# The host's time, in launches of a kernel.
LIBRARY_COST, COLLECTIVE_COST, REPLAY_COST, COPY_COST = 3, 8, 4, 2
BYTES_PER_LAUNCH = 256 << 10  # a GPU copies them in a small part of the time that the host takes for a launch

_logger = logging.getLogger("meshfuser")
_alive = weakref.WeakSet["_Graph"]()


def are_allowed() -> bool:
    return os.environ.get("MESHFUSER_CUDA_GRAPHS") != "0"


def _cost(action: ins.Action, device: torch.device) -> int | None:
    """Gives the host's time for an action, or None if a graph cannot hold it."""
    match action:
        case ins.When(applies, inner):
            return _cost(inner, device) if applies else 0
        case ins.RunOp(wrapper=wrapper) if wrapper:
            return None
        case ins.RunOp(StoreOp()):
            return None
        case ins.Sum(op) | ins.RunOp(Exchange(communicates=True) as op):
            is_staged = isinstance(world.world().transport(op.group, device), Staged)
            if is_staged:
                return None
            return 0 if op.phase is Phase.FINISH else COLLECTIVE_COST
        case ins.RunOp(Seed() | Confirm()) | ins.RunOp(results=(None,)):
            return 0
        case ins.RunOp(op, results):
            return LIBRARY_COST if all(x and op.is_capturable(x.dtype) for x in results) else None
    return int(isinstance(action, ins.RunKernel | ins.Allocate | ins.MakeView | ins.WriteBack))


class _Costs(NamedTuple):
    launches: int
    outputs: int
    output_bytes: int
    peak_bytes: int


def _costs_of(listing: ins.Listing, device: torch.device) -> _Costs | None:
    """Gives what a plain run of a program takes, or None if a graph cannot hold it."""
    costs = [_cost(action, device) for action in listing.actions]
    if None in costs:
        return None
    launches = sum(costs[x.action] or 0 for x in listing.instructions if x.cell is None)
    return _Costs(launches, len(listing.outputs), listing.whole.output_bytes, peak_bytes(listing))


def _places(inputs: Sequence[object]) -> list[int | str]:
    """Gives what a graph would fix of each input: a tensor's address, or a number's value."""
    return [x.data_ptr() if isinstance(x, Tensor) else repr(x) for x in inputs]


def _is_dense(x: Tensor) -> bool:
    return torch.empty_like(x, device="meta").stride() == x.stride()


def _are_their_own(outputs: Sequence[Tensor], inputs: Sequence[object]) -> bool:
    """Tells whether a copy of each output would be as good as the output itself."""
    owned = [x.untyped_storage().data_ptr() for x in outputs if x.numel()]
    given = {x.untyped_storage().data_ptr() for x in inputs if isinstance(x, Tensor)}
    return len(set(owned) - given) == len(owned) and all(map(_is_dense, outputs))


class _Graph:
    """Holds one capture of a program, with the tensors that it reads and writes."""

    def __init__(self, number: int, inputs: Sequence[Any], moving: Sequence[int], setting: object) -> None:
        self.number, self.moving, self._setting = number, moving, setting
        self.bytes = 0
        self._places = _places(inputs)
        self._copies = [torch.empty_like(inputs[position]) for position in moving]

    def capture(
        self,
        graphs: Graphs,
        assembler: Assembler,
        values: Values,
        inputs: Sequence[Any],
        group: Group,
        is_inference: bool,
    ) -> bool:
        """Captures the program, and tells whether the graph can stand in for it."""
        device, op = assembler.device, assembler.seed_op
        self._seeds = op and Seeds(op, device)
        self._seed = torch.zeros((), dtype=torch.int64, device=device)
        self._program = assembler.for_capture(values, self._seed)  # it owns tensors that the graph reads
        self._replays = torch.zeros_like(self._seed)
        on_host = graphs.host_counter()
        self.progress = Progress(Waiting("a CUDA graph's collectives", group), on_host.numpy().item)
        fixed = list(inputs)
        for position, copy in zip(self.moving, self._copies, strict=True):
            fixed[position] = copy

        def work() -> list[Tensor]:
            with torch.inference_mode(is_inference), torch.no_grad():
                outputs = self._program.run(fixed.copy())
            if group:  # torch times only the collectives that it launches itself
                on_host.copy_(self._replays.add_(1), non_blocking=True)
            return outputs

        self._replay, self._outputs = graphs.capture(work)
        self.bytes = sum(x.nbytes for x in (*self._copies, *self._outputs))
        if group:
            self.progress.watch()
        return _are_their_own(self._outputs, fixed)

    def fits(self, places: list[int | str], setting: object) -> bool:
        expected = self._places.copy()
        for position in self.moving:
            expected[position] = places[position]
        return places == expected and setting == self._setting

    def replay(self, inputs: Sequence[Any]) -> list[Tensor]:
        if self._seeds:
            self._seed.fill_(self._seeds.draw())
        for position, copy in zip(self.moving, self._copies, strict=True):
            copy.copy_(inputs[position].detach())
        self._replay()
        self.progress.started += 1
        return [x.clone() for x in self._outputs]


class Replayer:
    """Runs a program at one set of sizes: plainly at first, and then as a graph."""

    def __init__(
        self,
        graphs: Graphs,
        program: Program,
        assembler: Assembler,
        values: Values,
        written: Collection[int],
        check: ConsistencyCheck | None,
    ) -> None:
        """Takes the positions of the inputs that are `written`, and the `check` of a call on several ranks."""
        self._graphs, self._program, self._assembler, self._values = graphs, program, assembler, values
        self._written, self._check = written, check
        self._graph: _Graph | None = None
        self._latest: list[int | str] = []
        self._moves = Counter[int]()  # by position, since the last attempt at a capture
        self._plain_runs, self._patience = 0, RUNS_BEFORE_CAPTURE
        self._is_hopeless = False

    def run(self, start_check: Callable[[list[Any]], object], inputs: list[Any]) -> list[Tensor]:
        graph = self._graph  # another thread may replace it
        wish = PLAIN if self._is_hopeless else self._wish(graph, inputs)
        if self._check:
            self._check.wish(wish)
        start_check(inputs)
        if wish != PLAIN and self._check:
            wish = self._check.common_wish()
        if graph and wish == graph.number:
            return self._replay(graph, inputs)
        self._plain_runs += 1
        if wish == CAPTURE:
            with self._graphs.lock:
                self._capture(inputs)
        return self._program.run(inputs)

    def _replay(self, graph: _Graph, inputs: list[Any]) -> list[Tensor]:
        self._plain_runs = 0
        if graph.progress.started >= REPLAYS_TO_PAY_OFF:  # as when each text that a model generates has a new cache
            self._patience = RUNS_BEFORE_CAPTURE
        if self._written:
            torch.autograd.graph.increment_version([inputs[position] for position in self._written])
        with self._graphs.lock:
            return graph.replay(inputs)

    def _setting(self) -> object:
        return self._graphs.stream(), _torch.library_settings()

    def _wish(self, graph: _Graph | None, inputs: list[Any]) -> int:
        if _torch.are_ops_observed() or self._graphs.is_capturing():
            return PLAIN
        latest, places = self._latest, _places(inputs)
        self._latest = places
        is_due = self._plain_runs >= self._patience  # even if its graph fits, another rank's may not
        if graph and not is_due and graph.fits(places, self._setting()):
            return graph.number
        self._moves.update(i for i, (a, b) in enumerate(zip(places, latest, strict=False)) if a != b)
        if not is_due:
            return PLAIN
        if self._costs is None or any(isinstance(x, Tensor) and x.device != self._assembler.device for x in inputs):
            self._is_hopeless = True
        elif self._is_worth_capturing(self._costs, inputs):
            return CAPTURE
        self._wait_longer()
        return PLAIN

    def _wait_longer(self) -> None:
        self._plain_runs = 0
        self._patience *= 4
        self._moves = Counter()

    @cached_property
    def _costs(self) -> _Costs | None:
        return _costs_of(self._assembler.listing_at(self._values), self._assembler.device)

    def _can_copy(self, position: int, x: object) -> bool:
        return isinstance(x, Tensor) and position not in self._written and _is_dense(x)

    def _moving(self, inputs: list[Any]) -> list[int]:
        """Lists the inputs to copy. One that has moved only once is taken to have settled, unless a copy is cheap."""
        moving = set(self._graph.moving if self._graph else ())
        for position, count in list(self._moves.items()):
            x = inputs[position]
            if count > 1 or (self._can_copy(position, x) and x.nbytes <= BYTES_PER_LAUNCH):
                moving.add(position)
        return sorted(moving)

    def _is_worth_capturing(self, costs: _Costs, inputs: list[Any]) -> bool:
        moving = self._moving(inputs)
        if not all(self._can_copy(position, inputs[position]) for position in moving):
            return False
        saved = costs.launches - REPLAY_COST - COPY_COST * (len(moving) + costs.outputs)
        copied = costs.output_bytes + sum(inputs[position].nbytes for position in moving)
        kept = copied + costs.peak_bytes + sum(graph.bytes for graph in list(_alive) if graph is not self._graph)
        return copied < saved * BYTES_PER_LAUNCH and kept <= self._graphs.budget()

    @without_garbage_collection()  # freeing another graph would break the capture
    def _capture(self, inputs: list[Any]) -> None:
        moving, is_inference = self._moving(inputs), torch.is_inference_mode_enabled()
        number = CAPTURE + (self._check.rounds() if self._check else 1)
        group = self._check.group if self._check else ()
        self._wait_longer()
        self._graph, self._is_hopeless = None, True
        try:
            with torch.inference_mode(False), torch.no_grad():  # later calls may be in any mode
                graph = _Graph(number, inputs, moving, self._setting())
                if graph.capture(self._graphs, self._assembler, self._values, inputs, group, is_inference):
                    self._graph, self._is_hopeless = graph, False
                    _alive.add(graph)
        except RuntimeError as error:
            message = f"meshfuser could not capture a CUDA graph, and runs without: {error}"
            warnings.warn(f"{message}. MESHFUSER_CUDA_GRAPHS=0 turns graphs off", stacklevel=1)
        else:
            _logger.debug("a program is %s a CUDA graph", "now" if self._graph else "not fit to be")
