"""Predicts a training step's peak memory and time from the plans of its forward and backward."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from meshfuser._base.dtypes import TORCH_DTYPE
from meshfuser._compiler.executable import Executable
from meshfuser._compiler.inputs import CallOptions
from meshfuser._compiler.pipeline import Lowered
from meshfuser._core import Layout
from meshfuser._frontends.pytorch.calls import remotes_of
from meshfuser._frontends.pytorch.trace import Trace
from meshfuser._ir.definition import Definition
from meshfuser._ir.subgraphs import resized
from meshfuser._lowering.fetching import Deliver, Fetch, Prefetch, StoreOp
from meshfuser._models.data_parallel.axes import Axes
from meshfuser._runtime.buffers import Ledger
from meshfuser._runtime.instructions import Action, Listing
from meshfuser._runtime.linearize import linearize
from meshfuser._search import estimate
from meshfuser._search.costs import Machine

MOMENTS = 2  # of each trained parameter, as Adam keeps
OPTIMIZER_PASSES = 7  # it reads a parameter, its gradient and its moments, and writes three of them


@dataclass(frozen=True)
class Forecast:
    """Holds bytes and seconds for the first rank, whose shards are the largest."""

    weights: int
    moments: int
    working: int  # the most that gradients, activations and gathered weights take at once
    computing: float
    communicating: float  # what no computing hides

    @property
    def peak(self) -> int:
        return self.weights + self.moments + self.working

    @property
    def seconds(self) -> float:
        return self.computing + self.communicating


def _bytes(x: Tensor, layout: Layout) -> int:
    return math.prod(layout.local_shape(x.shape, next(iter(layout.mesh.ranks), 0))) * x.itemsize


def _lowered(
    definition: Definition, layouts: Sequence[Layout | None], options: CallOptions, device: torch.device, rank: int
) -> Lowered:
    vals, placed = definition.fusion.inputs, [layout or Layout() for layout in layouts]
    shards = [
        torch.empty(layout.local_shape(val.shape, rank), dtype=TORCH_DTYPE[val.dtype], device="meta")
        for val, layout in zip(vals, placed, strict=True)
    ]
    arrivals = tuple((position, layout) for position, layout in enumerate(placed) if layout.mesh)
    options = replace(options, global_shapes=tuple(tuple(val.shape) for val in vals), arrivals=arrivals)
    return Executable(definition).plan(shards, options, device, rank)


class _StoreTraffic:
    """Follows what the store holds and sends, as a listing's actions go by."""

    def __init__(self, parameters: Mapping[int, tuple[Tensor, Layout]], axes: Axes, machine: Machine) -> None:
        self._parameters, self._axes, self._machine = parameters, axes, machine
        self._prefetched = self._reducing = self._gradients = 0
        self.seconds = 0.0

    def _send(self, op: StoreOp) -> int:
        """Counts a step's time, and gives the bytes of its working tensors."""
        sizes: dict[tuple[str, tuple[int, ...]], int] = {}
        total = 0
        routed = op.routed if isinstance(op, Deliver) else ()
        for x, stored in (self._parameters[number] for number in op.numbers if number not in routed):
            cut, replicated = self._axes.cut_and_replicated(stored)
            whole = _bytes(x, self._axes.gathered(stored))
            total += whole
            # A Prefetch is timed at its Fetch. A Deliver's reduce-scatter is timed as an all-gather of its size.
            steps = [] if isinstance(op, Prefetch) else [("all_gather", cut, whole)]
            if isinstance(op, Deliver):
                steps.append(("all_reduce", replicated, _bytes(x, stored)))
            for kind, axes, size in steps:
                sizes[kind, axes] = sizes.get((kind, axes), 0) + size
        for (kind, axes), size in sizes.items():
            self.seconds += self._machine.collective(kind, size, self._axes.group(axes))
        return total

    def held_after(self, action: Action) -> int:
        op = getattr(action, "op", None)
        if isinstance(op, Prefetch):
            self._prefetched = self._send(op)
        elif isinstance(op, Fetch):
            self._send(op)
            self._prefetched = 0
        elif isinstance(op, Deliver):
            self._reducing = self._send(op)
            self._gradients += sum(_bytes(*self._parameters[number]) for number in op.numbers)
        return self._prefetched + self._reducing + self._gradients


def _listing(lowered: Lowered) -> Listing:
    return linearize(lowered.host, lowered.generated)


def forecast(
    trace: Trace,
    sizes: Sequence[int],
    stored: Sequence[tuple[Tensor, Layout]],
    axes: Axes,
    device: torch.device,
    machine: Machine,
    shards_sequences: bool,
) -> Forecast:
    """Predicts the memory and the time of one training step.

    It takes a trace with the `sizes` of its symbols, and each parameter with its layout on the whole mesh. The step
    differentiates the smallest result that has a gradient, which is taken for the loss, and drops the others.
    """

    def sized(definition: Definition) -> Definition:
        return resized(definition, sizes) if definition.symbols else definition

    rank, inputs, count = axes.replica.ranks[0], trace.inputs, len(trace.results)
    options = CallOptions(remotes=remotes_of(inputs), shards_sequences=shards_sequences)
    forward = _lowered(sized(trace.definition), [x.layout for x in inputs], options, device, rank)
    returned = forward.returned()
    candidates = [position for position, result in enumerate(trace.results) if result.requires_grad]
    loss = min(candidates, key=lambda position: math.prod(returned[position].shape))
    definition, results = trace.backward.definition(tuple(position == loss for position in range(count)))
    saved = trace.to_save(inputs, [None] * len(returned))
    layouts = trace.to_save([x.layout for x in inputs], [val.layout for val in returned[count:]])
    layouts += [inputs[position].layout for position in trace.backward.written] + [None]
    remotes = remotes_of(saved, [inputs[key] if key >= 0 else None for key in results])
    backward = _lowered(sized(definition), layouts, replace(options, remotes=remotes), device, rank)

    layout_of = {id(x): layout for x, layout in stored}
    known = {x.entry.number: x.captured for x in inputs if x.entry and x.captured is not None}
    parameters = {number: (x, layout_of.get(id(x), Layout(axes.mesh))) for number, x in known.items()}
    traffic = _StoreTraffic(parameters, axes, machine)
    ledger = Ledger(traffic.held_after)
    outputs = ledger.run(_listing(forward))
    kept = trace.to_save([None] * len(inputs), outputs[count:])
    ledger.release([*outputs[:count], *outputs[count + sum(x is None for x in saved) :]])
    ledger.run(_listing(backward), kept)

    trained = sum(_bytes(x, layout) for x, layout in stored if x.requires_grad)
    computing, communicating = map(sum, zip(*(estimate.seconds(x.sharded, machine) for x in (forward, backward))))  # noqa: B905
    return Forecast(
        weights=sum(_bytes(x, layout) for x, layout in stored),
        moments=MOMENTS * trained,
        working=ledger.peak,
        computing=computing + OPTIMIZER_PASSES * trained / machine.memory,
        communicating=communicating + max(0, traffic.seconds - computing),
    )
