"""Implements `meshfuser explain`, which plans a model from its config alone."""

import collections
import math
import re
from pathlib import Path
from typing import Any

import torch

from meshfuser._cli.commands import empty_model
from meshfuser._comm import failures
from meshfuser._comm.world import world
from meshfuser._compiler.executable import Executable
from meshfuser._compiler.inputs import CallOptions
from meshfuser._compiler.pipeline import Lowered
from meshfuser._core import DeviceMesh, Layout, mesh_axis_name
from meshfuser._models.planning import example_arguments, input_layouts, longest, traced
from meshfuser._models.quantizing import packing_weights
from meshfuser._models.roles import Candidate, Role, candidates
from meshfuser._ops.packing import FORMATS
from meshfuser._reports.figures import bytes_text, time_text
from meshfuser._reports.names import by_pattern, pattern
from meshfuser._reports.plan import Plan
from meshfuser._runtime.buffers import peak_bytes
from meshfuser._runtime.linearize import linearize
from meshfuser._search import estimate
from meshfuser._search.costs import MACHINES

TRAINING_TOKENS = 2048


def plan_for(model: Any, shape: tuple[int, ...], device: str, tokens: int, memory_limit: float | None) -> Lowered:
    """Lowers a model's forward pass for the first rank of a mesh of that shape."""
    arguments, mesh = example_arguments(model, None, tokens), DeviceMesh(list(range(math.prod(shape))), shape)
    if arguments is None:
        raise RuntimeError(f"cannot make up inputs for a model that takes {model.main_input_name}")
    trace = traced(model, arguments, mesh)
    layouts: list[Layout] = input_layouts(model, trace, mesh, MACHINES[device], {}, memory_limit)
    shapes = tuple(tuple(x.val.shape) for x in trace.inputs)
    shards = [
        torch.empty(layout.local_shape(x.val.shape, 0), dtype=x.traced.dtype, device="meta")
        for x, layout in zip(trace.inputs, layouts, strict=True)
    ]
    options = CallOptions(shapes, arrivals=tuple(enumerate(layouts)))
    return Executable(trace.definition).plan(shards, options, torch.device(device), rank=0)


def explain(
    name: str,
    shape: tuple[int, ...],
    device: str,
    dtype: str | None,
    quantize: str | None,
    tokens: int,
    memory_limit: float | None,
    html: Path | None,
) -> None:
    """Prints how a model would be sharded over a mesh of that shape."""
    with failures.together(world().everyone):
        model = empty_model(name, dtype)
    with packing_weights(model, FORMATS.get(quantize or "")):
        plan = plan_for(model, shape, device, tokens, memory_limit)
        named = dict(model.named_parameters())
    parameters = [val for val in plan.sharded.inputs if val.name in named]
    held = sum(math.prod(val.layout.local_shape(val.shape, 0)) * named[val.name].itemsize for val in parameters)
    total = sum(x.nbytes for x in named.values())
    computing, communicating = estimate.seconds(plan.sharded, MACHINES[device])
    title = f"{name} on {'x'.join(map(str, shape))} ranks"
    summary = (
        f"memory per rank: {bytes_text(held)} of {bytes_text(total)} of weights ({held / total:.1%}), "
        f"and {bytes_text(peak_bytes(linearize(plan.host, plan.generated)))} of activations\n"
        f"estimated time of a forward pass of {tokens} token{'s' * (tokens != 1)} on {device}: "
        f"{time_text(computing + communicating)}, of which {time_text(communicating)} are collectives"
    )
    layouts = by_pattern(parameters)
    width = max(map(len, layouts))
    alike = collections.Counter(
        re.sub(r" of \S+:", " of", pattern(str(collective))) for collective in Plan(plan).collectives
    )
    print(title, "\nlayouts (n@x is an axis of n that mesh axis x shares out; x is the last):", sep="\n")
    print("\n".join(f"  {key:{width}}  {val.type}" for key, val in layouts.items()))
    print(
        "\ncollectives:",
        *([f"  {count:4} x {text}" for text, count in alike.items()] or ["  none"]),
        f"\n{summary}",
        sep="\n",
    )
    if html:
        Plan(plan).write_html(html, title=title, summary=summary)


def _call_for(roles: tuple[Role, ...], names: list[str], memory_limit: float | None) -> str:
    """Writes the call of `parallelize` that gives the axes these roles."""
    data = tuple(name for name, role in zip(names, roles, strict=True) if role is not Role.TENSOR)
    arguments = ["model", "mesh"]
    if Role.REPLICATED in roles:
        pins = ", ".join("Replicate()" if role is Role.REPLICATED else "None" for role in roles)
        arguments.append(f"{{'*': [{pins}]}}")
    if data:
        arguments.append(f"data_parallel={data if len(data) > 1 else data[0]!r}")
    if memory_limit is not None:
        arguments.append(f"memory_limit={memory_limit:.0f}")
    return f"meshfuser.parallelize({', '.join(arguments)})"


def _savings(candidate: Candidate) -> str:
    recomputing = f"; {candidate.recomputed} layers recomputed" if candidate.recomputed else ""
    return f"; sequence parallel{recomputing}" if candidate.shards_sequences else recomputing


def _summary(candidate: Candidate, names: list[str]) -> str:
    roles = "; ".join(f"{name} {role.value}" for name, role in zip(names, candidate.roles, strict=True))
    figures = f"{bytes_text(candidate.forecast.peak):>8} {time_text(candidate.forecast.seconds):>9}"
    return f"{figures}  {roles}{_savings(candidate)}"


def explain_training(
    name: str,
    shape: tuple[int, ...],
    device: str,
    dtype: str | None,
    batch: int,
    tokens: int | None,
    memory_limit: float | None,
) -> None:
    """Prints the best roles of a mesh's axes for a training step, and what the others would cost."""
    with failures.together(world().everyone):
        model = empty_model(name, dtype)
    tokens, mesh = longest(model, tokens or TRAINING_TOKENS), DeviceMesh(list(range(math.prod(shape))), shape)
    best, *others = candidates(model, mesh, device, batch, tokens, memory_limit)
    names = [mesh_axis_name(axis) for axis in range(-len(shape), 0)]
    found = best.forecast
    machine = MACHINES[device]
    limit = machine.capacity if memory_limit is None else memory_limit

    samples = f"{batch} x {tokens} tokens" if model.main_input_name == "input_ids" else f"{batch} samples"
    print(f"{name} on {'x'.join(map(str, shape))} ranks, training on batches of {samples}")
    print("\nroles of the mesh axes:")
    for axis, role in enumerate(best.roles):
        where = "across hosts" if machine.spans_hosts(mesh.peers(0, [axis])) else "within a host"
        print(f"  {names[axis]} ({shape[axis]} ranks, {where}): {role.value}")
    print(f"  Each replica passes a batch of {best.rows}{_savings(best)}.")
    print(f"\nmesh = meshfuser.init_device_mesh({shape}, device={device!r}, mesh_dim_names={tuple(names)})")
    print(f"model = {_call_for(best.roles, names, limit if best.recomputed else memory_limit)}")

    layouts = dict.fromkeys((pattern(key), best.layouts[key].describe(x.shape)) for key, x in model.named_parameters())
    print("\nlayouts (n@x is an axis of n that mesh axis x shares out; x is the last):")
    width = max(len(key) for key, _ in layouts)
    print("\n".join(f"  {key:{width}}  {text}" for key, text in layouts))
    print(
        f"\npeak memory per rank: {bytes_text(found.peak)}, of which {bytes_text(found.weights)} are weights, "
        f"{bytes_text(found.moments)} AdamW's state, and {bytes_text(found.working)} gradients and activations"
    )
    if found.peak > limit:
        print(f"  That does not fit into {bytes_text(limit)}. Use a smaller batch or more ranks.")
    print(
        f"estimated time of a step on {device}: {time_text(found.seconds)}, "
        f"of which {time_text(found.communicating)} wait for collectives"
    )
    if others:
        print("\nother roles:", *(f"  {_summary(x, names)}" for x in others), sep="\n")
