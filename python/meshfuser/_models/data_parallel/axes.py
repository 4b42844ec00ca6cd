"""Divides a mesh into its data-parallel axes and the mesh of one replica, and moves layouts between the two."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from meshfuser._core import Cut, DeviceMesh, Layout, Replicate, mesh_axis_name

# A cut of the first axis travels with no copy, so another must leave a rank this much less.
PREFERENCE = 0.95


def named_axes(mesh: Any, given: str | Sequence[str] | None, argument: str = "data_parallel") -> tuple[int, ...]:
    """Finds the axes of a torch mesh that have these names."""
    names = [given] if isinstance(given, str) else given
    if names is None:
        return ()
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} takes the name of a mesh axis, or a list of names, but got {given!r}")
    known = mesh.mesh_dim_names or ()
    for name in names:
        if name not in known:
            has = f"are named {', '.join(map(repr, known))}" if known else "have no names"
            raise RuntimeError(
                f"{argument} names the axis {name!r}, but the mesh's axes {has}. "
                "Name them with init_device_mesh(shape, mesh_dim_names=...)"
            )
    return tuple(sorted(set(map(known.index, names))))


def _nested_cut(shape: Sequence[int], layout: Layout, axis: int, dim: int) -> Cut:
    """Gives the cut that shares out evenly what the layout's other cuts leave of one axis of a tensor.

    If tensor parallelism cuts an axis of 10 into blocks of 5, two data-parallel ranks get 3 and 2 of each block. That
    is the cut with the period 5 and the block 3.
    """
    piece = shape[dim]
    periods: list[int] = []
    for cut, parts in zip(layout.placements, layout.mesh.shape, strict=True):
        if isinstance(cut, Cut) and cut.dim == dim:
            block = cut.block or -(-[shape[dim], *cut.periods][-1] // parts)
            if block < piece:
                piece, periods = block, cut.periods
    piece = max(piece, 1)
    return Cut(dim, [*periods, piece], -(-piece // layout.mesh.shape[axis]), "data_parallel").normalized(shape[dim])


@dataclass(frozen=True)
class Axes:
    """Describes a mesh, some of whose axes are data-parallel, as one rank sees it."""

    mesh: DeviceMesh
    data: tuple[int, ...]
    rank: int
    context: tuple[int, ...] = ()  # the axes along which a replica shares out its sequences

    @cached_property
    def replica_context(self) -> tuple[int, ...]:
        """Gives the context axes as those of a replica's mesh."""
        return tuple(map(self.others.index, self.context))

    @cached_property
    def others(self) -> list[int]:
        return [axis for axis in range(self.mesh.ndim) if axis not in self.data]

    @cached_property
    def replica(self) -> DeviceMesh:
        """Gives the mesh of the ranks that work on this rank's batch."""
        if not self.data:
            return self.mesh
        return DeviceMesh(self.mesh.peers(self.rank, self.others), [self.mesh.shape[a] for a in self.others] or [1])

    @cached_property
    def replica_count(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.data)

    def group(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(sorted(self.mesh.peers(self.rank, axes)))

    def name(self, axis: int) -> str:
        return mesh_axis_name(axis - self.mesh.ndim)

    def cut_and_replicated(self, stored: Layout) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Divides the data-parallel axes of several ranks by what they do to a parameter."""
        axes = [axis for axis in self.data if self.mesh.shape[axis] > 1]
        cut = tuple(axis for axis in axes if stored.mesh and isinstance(stored.at(axis), Cut))
        return cut, tuple(axis for axis in axes if axis not in cut)

    def stores_whole_matrices(self, shape: Sequence[int], stored: Layout) -> bool:
        """Tells whether the data-parallel axes cut a stack, such as one of experts, only between its matrices."""
        placements = map(stored.at, self.cut_and_replicated(stored)[0])
        return len(shape) > 2 and {cut.dim for cut in placements if isinstance(cut, Cut)} == {0}

    def gathered(self, stored: Layout) -> Layout:
        """Gives a parameter's layout on the whole mesh while the replicas work on it."""
        return Layout(self.mesh, [Replicate() if a in self.data else p for a, p in enumerate(stored.placements)])

    def working(self, stored: Layout) -> Layout:
        """Gives a parameter's layout on this rank's replica while that works on it."""
        return Layout(self.replica, [stored.at(axis) for axis in self.others] or [Replicate()])

    def stored(self, shape: Sequence[int], working: Layout, pins: Mapping[int, int | None]) -> Layout:
        """Cuts a replica's parameter along each data-parallel axis. A pin names the dim to cut, or None for none."""
        layout = Layout(self.mesh)
        for axis, placement in zip(self.others, working.placements, strict=False):
            layout = layout.placing(axis, placement)

        def held(cut: Cut, axis: int) -> float:
            elements = math.prod(layout.placing(axis, cut).local_shape(shape, self.mesh.ranks[0]))
            return elements * (1 if cut.dim else PREFERENCE)

        for axis in reversed(self.data):
            dims = range(len(shape)) if axis not in pins else [] if pins[axis] is None else [pins[axis]]
            cuts = [_nested_cut(shape, layout, axis, dim) for dim in dims if dim is not None]
            if cuts and self.mesh.shape[axis] > 1:
                layout = layout.placing(axis, min(cuts, key=lambda cut: held(cut, axis)))
        return layout
