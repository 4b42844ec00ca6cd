"""Tells the sizes of a traced function's arguments from the rest of what a trace depends on."""

from collections.abc import Collection, Hashable, Sequence

from torch import Tensor

from meshfuser._compiler import dtensors
from meshfuser._compiler.sizes import symbolic_strides
from meshfuser._core import Cut, Symbols
from meshfuser._frontends.pytorch.geometry import Geometry


def _fixed_dims(x: Tensor) -> list[int]:
    """Gives the axes that one of our own DTensors is cut along. Its layout holds only for their present extents."""
    own = dtensors.own_spec(x)
    return [p.dim for p in own.layout.placements if isinstance(p, Cut)] if own else []


def _form(x: Tensor) -> Hashable:
    placed: Hashable = None
    if dtensors.is_dtensor(x):
        own = dtensors.own_spec(x)
        if own:
            placed = own.mesh, own.layout, tuple(x.shape[dim] for dim in _fixed_dims(x))
        else:
            placed = x.device_mesh, tuple(x.placements)  # type: ignore[attr-defined]
    flags = x.requires_grad, x.requires_grad and x.is_leaf, x.is_neg(), x.is_conj()
    return type(x), x.dtype, x.device, x.layout, x.ndim, flags, placed


def form_and_sizes(tensors: Sequence[Tensor]) -> tuple[Hashable, list[int]]:
    """Gives the form of some tensors, which is all but their sizes, and the sizes: global extents, then strides."""
    return tuple(map(_form, tensors)), [n for x in tensors for n in (*x.shape, *x.stride())]


def symbolic_geometries(tensors: Sequence[Tensor], symbols: Symbols, changed: Collection[int]) -> list[Geometry]:
    """Makes symbols of all sizes of each tensor that has one among the `changed`."""
    geometries, start = [], 0
    for x in tensors:
        extents, steps = range(start, start + x.ndim), range(start + x.ndim, start + 2 * x.ndim)
        start = steps.stop
        shape, strides = tuple(x.shape), x.stride()
        if any(position in changed for position in (*extents, *steps)):
            fixed = _fixed_dims(x)
            shape = tuple(n if dim in fixed else symbols.input(extents[dim]) for dim, n in enumerate(shape))
            strides = symbolic_strides(symbols, steps, strides, shape)
        geometries.append(Geometry(x.dtype, shape, strides))
    return geometries
