"""Gives each form that the sharded linear of the architecture page takes on its way through the compiler."""

import textwrap

from meshfuser import DeviceMesh, FusionDefinition, ParallelType
from meshfuser._codegen.cpu import Cpu
from meshfuser._codegen.kernel import generate
from meshfuser._codegen.tiling import Buffers
from meshfuser._compiler.pipeline import Lowered
from meshfuser._core import DataType
from meshfuser._lowering.fetching import Remotes
from meshfuser._lowering.localize import localize
from meshfuser._lowering.segment import segment
from meshfuser._lowering.steps import Fused
from meshfuser._reports.plan import Plan
from meshfuser._runtime.linearize import linearize
from meshfuser._sharding.bind import bind
from meshfuser._sharding.decompose import decompose
from meshfuser._sharding.propagate import propagate


def forms():
    with FusionDefinition() as fd:
        x, w = fd.define_tensor([-1, 9]), fd.define_tensor([4, 9])
        fd.add_output(fd.ops.relu(fd.ops.linear(x, w)))
        w.set_device_mesh(DeviceMesh([0, 1]))
        w.outer_split(1, 2).axis(1).parallelize(ParallelType.mesh_x)
    definition, strides, target = fd.fusion._definition, [(9, 1), (5, 1)], Cpu(32)
    yield str(definition.fusion)
    bound = propagate(bind(definition, [[3, 9], [4, 9]], {}, {}))
    yield str(bound.fusion)
    sharded, annotated = decompose(bound)
    yield str(sharded)
    local = localize(sharded, 0, strides, True, Remotes())
    yield str(local)
    host = segment(local, strides, (), [DataType.Float], target.multiplies, are_apart=True)
    buffers = Buffers(host.strides, host.misaligned)
    kernels = {step: generate(step.nest, target, buffers) for step in host.steps if isinstance(step, Fused)}
    yield textwrap.dedent(
        str(Plan(Lowered(sharded, annotated, Remotes(), 0, host, kernels, target))).partition("rank 0:\n")[2]
    )
    source = list(kernels.values())[-1].launches[0].definition
    yield textwrap.dedent(source[source.index("  team.template") : source.index("\n}(")])
    listing = linearize(host, kernels)
    kinds = [type(listing.actions[x.action]).__name__ for x in listing.instructions]
    yield "\n".join(
        f"{kind:9} {list(x.operands)} -> {list(x.results)}, frees {list(x.frees)}, cell {x.cell}"
        for kind, x in zip(kinds, listing.instructions, strict=True)
        if kind != "Segment"
    )
