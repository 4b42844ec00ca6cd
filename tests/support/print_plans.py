"""Writes the plans of many programs, forward and backward, to a file for each of two ranks.

Each process plans for both ranks and both targets, so the files must be equal. Nothing is compiled.
"""

import random
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard

import meshfuser
from meshfuser import DeviceMesh, ParallelType, ops
from meshfuser._codegen.tiling import C_TYPE
from meshfuser._compiler import executable, pipeline
from meshfuser._reports.plan import Plan
from meshfuser._runtime.backend import backend
from meshfuser._runtime.linearize import linearize
from support.dtensors import placed
from support.programs import X, Y, define, shards, split

lines, litter = [], []


def move_addresses():
    """Leaves holes in the heap, so that the next objects come in no particular order."""
    litter.extend(bytes(random.randrange(200)) for _ in range(4000))
    random.shuffle(litter)
    del litter[2000:]


def describe(plan):
    listing = linearize(plan.host, plan.generated)
    sources = [kernel.source[kernel.source.index("namespace mf::in_") :] for kernel in Plan(plan).kernels]
    lines.extend([str(Plan(plan)), str(listing.instructions), *sources])


def described_too(definition, arguments):
    with mock.patch.object(backend(torch.device("cpu")), "kernel_dtypes", C_TYPE):
        for rank, device in [(0, "cpu"), (1, "cuda")]:
            move_addresses()
            describe(pipeline.lower(definition, replace(arguments, rank=rank, device=torch.device(device))))
    return pipeline.lower(definition, arguments)


def block(x, gain, fused, down):
    heads = F.linear(F.layer_norm(x, gain.shape, gain), fused).unflatten(-1, (6, 4)).transpose(1, 2).chunk(3, 1)
    return x + F.linear(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2), down)


def reused(a, b):
    """Its backward reads saved values twice."""
    return a.reciprocal() * b + (a * a).tanh() / b.exp().sum(0), F.dropout(b.sigmoid().square(), 0.5)


def loss(x, table, gain):
    classes = (x.detach().abs().sum(1) * 9).long() % 6
    return F.cross_entropy(F.rms_norm(x + table[classes], [4], gain) @ table.T, classes) + x.std()


def writes(x, y):
    z = torch.cat([x * 2, y.cumsum(0)], 1)
    z[1:3, ::2] = y[:2].sort(1).values
    return z.softmax(0), z.t().reshape(4, -1).amax(1)


# Each function, and the shape of each operand with the axis that is sharded. Shards are even, so strides are equal.
PROGRAMS = [
    (block, [((2, 4, 8), 1), ((8,), 0), ((24, 8), 0), ((8, 8), 1)]),
    (reused, [((4, 6), 0), ((4, 6), 1)]),
    (loss, [((8, 4), 0), ((6, 4), 0), ((4,), None)]),
    (writes, [((6, 4), 0), ((6, 4), 1)]),
]


def plan_torch_programs():
    mesh = meshfuser.init_device_mesh((2,))
    for function, operands in PROGRAMS:
        wholes = [torch.randn(shape, requires_grad=True) for shape, _ in operands]
        placements = [Replicate() if dim is None else Shard(dim) for _, dim in operands]
        move_addresses()
        compiled = meshfuser.compile(function)
        with mock.patch.object(executable, "lower", described_too):
            results = compiled(*(placed(x, mesh, p) for x, p in zip(wholes, placements, strict=True)))
            results = results if isinstance(results, tuple) else [results]
            torch.autograd.backward(results, [x.detach() for x in results])
        lines.append(str(compiled.suggest_placements(mesh, *(x.detach() for x in wholes))))


def plan_definitions():
    def mlp(x, up, gate, down):
        return ops.linear(ops.silu(ops.linear(x, gate)) * ops.linear(x, up), down)

    def annotated(x, up, gate, down):
        split(x, grid, 0, Y).outer_split(1, 2).axis(1).parallelize(ParallelType.stream)
        return mlp(x, split(up, grid, 0, X), split(split(gate, grid, 1, Y), grid, 0, X), split(down, grid, 1, X))

    grid, wholes = DeviceMesh(torch.arange(6).view(2, 3)), [torch.empty(12, 12) for _ in range(4)]
    shardings = define(mlp, *wholes).suggest_shardings(wholes, grid, memory_limit=600)
    lines.append(str([sharding._layout.describe([12, 12]) for sharding in shardings]))
    fd = define(annotated, *wholes, static=True)
    with mock.patch.object(backend(torch.device("cpu")), "kernel_dtypes", C_TYPE):
        describe(fd._executable_in_use().plan(shards(fd, *wholes), executable.PLAIN, rank=4))


if __name__ == "__main__":
    torch.manual_seed(0)
    backend(torch.device("cpu")).kernel_dtypes = ()
    plan_torch_programs()
    plan_definitions()
    Path(sys.argv[1]).write_text("\n".join(lines))
