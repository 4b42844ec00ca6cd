"""Finds the inputs of a plan whose values must be the same on several ranks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from meshfuser._comm.checksums import Replica
from meshfuser._compiler.pipeline import Arguments
from meshfuser._core import DeviceMesh, Fusion, Layout, Replicate, Val
from meshfuser._ops.placing import Relabel, is_replicated
from meshfuser._sharding.overlap import sends

MeshAxes = set[tuple[DeviceMesh, int]]


def _axes(layout: Layout, replicated: bool) -> MeshAxes:
    axes = range(layout.mesh.ndim if layout.mesh else 0)
    return {(layout.mesh, axis) for axis in axes if isinstance(layout.at(axis), Replicate) == replicated}


def _axes_met(sharded: Fusion) -> dict[Val, MeshAxes]:
    """Gives, for each value, the mesh axes along which it goes on to meet a sharded one.

    In `from_local(x * 2) + w * scale`, only `scale` does: what leads to `from_local` is each rank's own.
    """
    met: dict[Val, MeshAxes] = defaultdict(set)
    for expr in reversed(sharded.live_exprs()):
        if isinstance(expr.call.op, Relabel):
            continue
        axes = set().union(*(met[val] for val in expr.outputs))
        for val in [*expr.inputs, *expr.outputs]:
            axes |= _axes(val.layout, replicated=False)
        if sends(expr) and expr.inputs[0].layout.mesh != expr.outputs[0].layout.mesh:
            axes |= _axes(expr.inputs[0].layout, replicated=True)
        for val in expr.inputs:
            met[val] |= axes
    return met


def _holders(val: Val, arguments: Arguments) -> set[int]:
    """Gives the ranks that hold the same part of an input as this one does."""
    mesh = val.layout.mesh
    if not mesh:
        return set(arguments.ranks)
    if arguments.rank not in mesh:
        return set()
    return set(mesh.peers(arguments.rank, sorted(axis for _, axis in _axes(val.layout, replicated=True))))


def _ranks_along(axes: MeshAxes, arguments: Arguments) -> set[int]:
    meshes = {mesh for mesh, _ in axes}
    if len(meshes) != 1:
        return {rank for mesh in meshes for rank in mesh.ranks}
    (mesh,) = meshes
    return set(mesh.peers(arguments.rank, sorted(axis for _, axis in axes))) if arguments.rank in mesh else set()


def replicas(
    sharded: Fusion, shared: Sequence[Val], arguments: Arguments
) -> tuple[tuple[Replica, ...], tuple[Replica, ...]]:
    """Chooses among the `shared` inputs, which all ranks list alike: those to compare usually, and all that can be."""
    met = _axes_met(sharded)
    positions = {val: position for position, val in enumerate(sharded.inputs)}
    written = set(sharded.aliases)
    usual: list[Replica] = []
    everything: list[Replica] = []
    fetched = {remote.position for remote in arguments.remotes.fetched}
    for number, val in enumerate(shared):
        position, peers = positions[val], _holders(val, arguments)
        if len(peers) < 2 or position in fetched:
            continue
        shape = tuple(val.layout.local_shape(val.shape, arguments.rank))
        everything.append(Replica(position, number, val.name, val.dtype, shape, tuple(sorted(peers)), True))
        if arguments.model_arguments is None or not is_replicated(val.layout):
            peers &= _ranks_along(met[val], arguments)
        if position not in arguments.arrivals and len(peers) > 1 and arguments.rank in peers:
            is_argument = position < (arguments.model_arguments or 0) and val not in written
            usual.append(replace(everything[-1], peers=tuple(sorted(peers)), is_compared_if_large=is_argument))
    return tuple(usual), tuple(everything)
