"""Chooses a role for each axis of a mesh, by planning a training step under every assignment. It needs no ranks."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from meshfuser._compiler.dtensors import OwnSpec
from meshfuser._core import DeviceMesh, Layout
from meshfuser._frontends.pytorch.stores import Entry
from meshfuser._frontends.pytorch.trace import Outputs
from meshfuser._models.budget import revised
from meshfuser._models.data_parallel.axes import Axes
from meshfuser._models.data_parallel.members import bucket_of, layers
from meshfuser._models.forecast import Forecast, forecast
from meshfuser._models.planning import Arguments, example_arguments, expert_pins, input_layouts, traced, traced_as_it_is
from meshfuser._search.costs import MACHINES
from meshfuser._sharding.propagate import cuts


class Role(Enum):
    SHARDED = "data parallel, sharded"
    REPLICATED = "data parallel, replicated"
    TENSOR = "tensor parallel"


@dataclass(frozen=True)
class Candidate:
    roles: tuple[Role, ...]
    rows: int  # of one replica's batch
    shards_sequences: bool
    recomputed: int  # layers
    layouts: dict[str, Layout]
    forecast: Forecast


class _Outline:
    """Stands for the store of a model that has not been sharded, and tells a trace how its parameters would lie."""

    def __init__(self, model: nn.Module, axes: Axes, stored: Mapping[int, Layout]) -> None:
        mesh = SimpleNamespace(mesh=torch.tensor(axes.replica.ranks).view(axes.replica.shape))
        paths, buckets = layers(model), dict[str, int]()
        self._entries = {}
        for number, (name, x) in enumerate(model.named_parameters()):
            working = axes.working(stored[id(x)])
            spec = OwnSpec(mesh, working) if cuts(working) and len(axes.replica.ranks) > 1 else None
            bucket = buckets.setdefault(bucket_of(name, paths), len(buckets))
            is_fetched = bool(axes.cut_and_replicated(stored[id(x)])[0])
            is_routable = axes.stores_whole_matrices(x.shape, stored[id(x)])
            self._entries[id(x)] = Entry(number, bucket, spec, is_fetched, is_routable)

    def entry(self, x: Tensor) -> Entry | None:
        return self._entries.get(id(x))


def _example(model: Any, rows: int, tokens: int) -> Arguments:
    arguments = example_arguments(model, None, tokens)
    if arguments is None:
        raise RuntimeError(f"cannot make up inputs for a model that takes {model.main_input_name}")
    named = {name: x.repeat_interleave(rows, 0) if isinstance(x, Tensor) else x for name, x in arguments[1].items()}
    if "input_ids" in named and type(model).__name__.endswith(("LM", "LMHeadModel", "ConditionalGeneration")):
        named["labels"] = named["input_ids"].clone()
    return (), named


def _assignments(shape: Sequence[int], batch: int) -> Iterator[tuple[Role, ...]]:
    """Yields the assignments of roles to mesh axes that leave no replica without a sample."""
    for roles in itertools.product(*(list(Role) if extent > 1 else [Role.TENSOR] for extent in shape)):
        if math.prod(extent for extent, role in zip(shape, roles, strict=True) if role is not Role.TENSOR) <= batch:
            yield roles


def candidates(
    model: nn.Module, mesh: DeviceMesh, device: str, batch: int, tokens: int, memory_limit: float | None
) -> list[Candidate]:
    """Lists the assignments, the best first: the fastest of those that fit into memory."""
    machine, named = MACHINES[device], dict(model.named_parameters())
    limit = machine.capacity if memory_limit is None else memory_limit

    @cache
    def working_layouts(axes: Axes) -> dict[int, Layout]:
        if len(axes.replica.ranks) == 1:
            return {}
        trace = traced(model, example_arguments(model, None) or _example(model, 1, tokens), axes.replica)
        layouts = input_layouts(model, trace, axes.replica, machine, {}, None)
        return {id(x.captured): layout for x, layout in zip(trace.inputs, layouts, strict=True)}

    def planned(roles: tuple[Role, ...]) -> Candidate:
        axes = Axes(mesh, tuple(axis for axis, role in enumerate(roles) if role is not Role.TENSOR), 0)
        pins = dict.fromkeys(axis for axis, role in enumerate(roles) if role is Role.REPLICATED)
        working, rows = working_layouts(axes), -(-batch // axes.replica_count)
        experts = expert_pins(model, axes)
        stored = {
            id(x): axes.stored(x.shape, working.get(id(x), Layout()), experts.get(id(x), {}) | pins)
            for x in named.values()
        }
        store: Any = _Outline(model, axes, stored)
        outputs, parameters = Outputs(gathers=True, store=store), [(x, stored[id(x)]) for x in named.values()]
        while True:
            with torch.enable_grad():
                trace = traced_as_it_is(model, _example(model, rows, tokens), outputs)
            predict = cache(partial(forecast, trace, (), parameters, axes, torch.device(device), machine))
            found = predict(outputs.shards_sequences)
            if found.weights + found.moments > limit or not (better := revised(outputs, predict, limit, model, axes)):
                layouts = {name: stored[id(x)] for name, x in named.items()}
                return Candidate(roles, rows, outputs.shards_sequences, len(outputs.recomputed), layouts, found)
            outputs = better

    def merit(x: Candidate) -> tuple[float, float, int]:
        return max(x.forecast.peak, limit), float(f"{x.forecast.seconds:.4g}"), x.forecast.peak

    return sorted(map(planned, _assignments(mesh.shape, batch)), key=merit)
