"""Replays a repeated program as a CUDA graph, where that saves the host's time.

A graph works on fixed addresses. Inputs that have stayed where they are, such as weights, are used in place. The others
are copied in and the results are copied out, so that a caller cannot tell a replay from a plain run.

NCCL needs all ranks of a collective to capture it together, and to replay the graphs of one capture. So each rank says
what it wishes to do in the check that starts a call, and all run plainly unless they wish the same.
"""

import os
import warnings
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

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
# The host's time, in launches of a kernel.
LIBRARY_COST, COLLECTIVE_COST, REPLAY_COST, COPY_COST = 3, 8, 4, 2
BYTES_PER_LAUNCH = 256 << 10  # a GPU copies them in a small part of the time that the host takes for a launch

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
        case ins.Sum(op) | ins.RunOp(Exchange(communicates=True) as op):
            is_staged = isinstance(world.world().transport(op.group, device), Staged)
            return None if is_staged else COLLECTIVE_COST * (op.phase is not Phase.FINISH)
        case ins.RunOp(Seed() | Confirm()) | ins.RunOp(results=(None,)):
            return 0
        case ins.RunOp(op, results):
            return LIBRARY_COST if all(x and op.is_capturable(x.dtype) for x in results) else None
    return int(isinstance(action, ins.RunKernel | ins.Allocate | ins.MakeView | ins.WriteBack))


def _places(inputs: Sequence[Any]) -> list[int | str]:
    """Gives what a graph would fix of each input: a tensor's address, or a number's value."""
    return [x.data_ptr() if isinstance(x, Tensor) else repr(x) for x in inputs]


def _is_dense(x: Tensor) -> bool:
    return torch.empty_like(x, device="meta").stride() == x.stride()


def _are_their_own(outputs: Sequence[Tensor], inputs: Sequence[Any]) -> bool:
    """Tells whether a copy of each output would be as good as the output itself."""
    owned = [x.untyped_storage().data_ptr() for x in outputs if x.numel()]
    given = {x.untyped_storage().data_ptr() for x in inputs if isinstance(x, Tensor)}
    return len(set(owned) - given) == len(owned) and all(map(_is_dense, outputs))


class _Graph:
    """One capture of a program, with the tensors that it reads and writes."""

    def __init__(self, number: int, inputs: Sequence[Any], moving: Sequence[int], setting: object, size: int) -> None:
        self.number, self.bytes = number, size
        self._moving, self._setting, self._places = moving, setting, _places(inputs)
        self._copies = [torch.empty_like(inputs[position]) for position in moving]

    def capture(
        self, graphs: Graphs, assembler: Assembler, values: Values, inputs: Sequence[Any], group: Group
    ) -> bool:
        """Tells whether the graph can stand in for the program."""
        device, op = assembler.device, assembler.seed_op
        self._seeds = op and Seeds(op, device)
        self._seed = torch.zeros((), dtype=torch.int64, device=device)
        self._program = assembler.for_capture(values, self._seed)  # it owns tensors that the graph reads
        self._replays, on_host = torch.zeros_like(self._seed), graphs.host_counter()
        self._progress = Progress(Waiting("a CUDA graph's collectives", group), on_host.numpy().item)
        fixed = list(inputs)
        for position, copy in zip(self._moving, self._copies, strict=True):
            fixed[position] = copy

        def work() -> list[Tensor]:
            outputs = self._program.run(fixed.copy())
            if group:  # torch times only the collectives that it launches itself
                on_host.copy_(self._replays.add_(1), non_blocking=True)
            return outputs

        self._replay, self._outputs = graphs.capture(work)
        if group:
            self._progress.watch()
        return _are_their_own(self._outputs, fixed)

    def fits(self, places: list[int | str], setting: object) -> bool:
        expected = self._places.copy()
        for position in self._moving:
            expected[position] = places[position]
        return places == expected and setting == self._setting

    def replay(self, inputs: Sequence[Any]) -> list[Tensor]:
        if self._seeds:
            self._seed.fill_(self._seeds.draw())
        for position, copy in zip(self._moving, self._copies, strict=True):
            copy.copy_(inputs[position].detach())
        self._replay()
        self._progress.started += 1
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
        self._moving: set[int] = set()
        self._plain_runs, self._patience = 0, RUNS_BEFORE_CAPTURE
        self._is_hopeless = False

    def run(self, start_check: Callable[[list[Any]], object], inputs: list[Any]) -> list[Tensor]:
        wish = PLAIN if self._is_hopeless else self._wish(inputs)
        graph = self._graph
        if self._check:
            self._check.wish(wish)
        start_check(inputs)
        if wish != PLAIN and self._check:
            wish = self._check.common_wish()
        if graph and wish == graph.number:
            self._plain_runs = 0
            if self._written:
                torch.autograd.graph.increment_version([inputs[position] for position in self._written])
            with self._graphs.lock:
                return graph.replay(inputs)
        self._plain_runs += 1
        if wish == CAPTURE:
            with self._graphs.lock:
                self._capture(inputs)
        return self._program.run(inputs)

    def _setting(self) -> object:
        return self._graphs.stream(), _torch.library_settings()

    def _wish(self, inputs: list[Any]) -> int:
        if _torch.are_ops_observed() or self._graphs.is_capturing():
            return PLAIN
        places, graph = _places(inputs), self._graph
        is_due = self._plain_runs >= self._patience  # even if its graph fits, another rank's may not
        if graph and not is_due and graph.fits(places, self._setting()):
            self._latest = places
            return graph.number
        self._moving.update(i for i, (a, b) in enumerate(zip(places, self._latest, strict=False)) if a != b)
        self._latest = places
        if not is_due:
            return PLAIN
        self._is_hopeless = not self._is_worth_capturing(inputs)
        return PLAIN if self._is_hopeless else CAPTURE

    def _copied_bytes(self, listing: ins.Listing, inputs: list[Any]) -> int:
        return listing.whole.output_bytes + sum(inputs[position].nbytes for position in self._moving)

    def _is_worth_capturing(self, inputs: list[Any]) -> bool:
        listing, device = self._assembler.listing_at(self._values), self._assembler.device
        costs = [_cost(action, device) for action in listing.actions]
        moving = [inputs[position] for position in self._moving]
        if None in costs or any(isinstance(x, Tensor) and x.device != device for x in inputs):
            return False
        if not self._moving.isdisjoint(self._written) or not all(torch.is_tensor(x) and _is_dense(x) for x in moving):
            return False
        saved = sum(costs[x.action] or 0 for x in listing.instructions if x.cell is None)
        saved -= REPLAY_COST + COPY_COST * (len(moving) + len(listing.outputs))
        copied = self._copied_bytes(listing, inputs)
        kept = copied + peak_bytes(listing) + sum(graph.bytes for graph in list(_alive))
        return copied < saved * BYTES_PER_LAUNCH and kept <= self._graphs.budget()

    @without_garbage_collection()  # freeing another graph would break the capture
    def _capture(self, inputs: list[Any]) -> None:
        self._plain_runs, self._patience, self._graph = 0, 4 * self._patience, None
        number, group = (CAPTURE + self._check.rounds(), self._check.group) if self._check else (CAPTURE + 1, ())
        size = self._copied_bytes(self._assembler.listing_at(self._values), inputs)
        self._is_hopeless = True
        try:
            with torch.inference_mode(False), torch.no_grad():  # later calls may be in any mode
                graph = _Graph(number, inputs, sorted(self._moving), self._setting(), size)
                if graph.capture(self._graphs, self._assembler, self._values, inputs, group):
                    self._graph, self._is_hopeless = graph, False
                    _alive.add(graph)
        except RuntimeError as error:
            advice = "MESHFUSER_CUDA_GRAPHS=0 turns graphs off"
            warnings.warn(
                f"meshfuser could not capture a CUDA graph, and runs without: {error}. {advice}", stacklevel=1
            )
