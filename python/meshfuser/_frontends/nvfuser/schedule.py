"""Implements `fd.sched`, the class API's spelling of the scheduling methods."""

from collections.abc import Mapping, Sequence

from meshfuser._core import ParallelType
from meshfuser._frontends.nvfuser import values
from meshfuser._frontends.nvfuser.mesh import DeviceMesh
from meshfuser._frontends.nvfuser.tuning import MemoryType
from meshfuser._frontends.nvfuser.values import TensorView

__all__ = [
    "_set_device_mesh",
    "cache_after",
    "cache_before",
    "cache_fork",
    "is_reduction",
    "merge",
    "parallelize",
    "reduction_factor",
    "reorder",
    "rfactor",
    "set_allocation_as_loop",
    "set_memory_type",
    "split",
    "tensors",
    "to_string",
]


def _set_device_mesh(tensor: TensorView, mesh: DeviceMesh) -> None:
    values.tensor(tensor).set_device_mesh(mesh)


def split(arg: TensorView, dim: int, factor: int, inner_split: bool = True) -> None:
    values.tensor(arg).split(dim, factor, inner_split)


def merge(arg: TensorView, dim: int) -> None:
    if dim == -1:
        raise RuntimeError(f"the last loop axis of {arg} has no next axis to merge with")
    values.tensor(arg).merge(dim, dim + 1)


def reorder(arg: TensorView, old2new: Mapping[int, int]) -> None:
    values.tensor(arg).reorder(old2new)


def parallelize(tensor: TensorView, axis: int, parallel_type: ParallelType) -> None:
    values.tensor(tensor).axis(axis).parallelize(parallel_type)


def set_allocation_as_loop(arg: TensorView) -> None:
    values.tensor(arg).set_allocation_domain(arg.get_loop_domain(), True)


def rfactor(arg: TensorView, dims: Sequence[int]) -> TensorView:
    return values.tensor(arg).rfactor(dims)


reduction_factor = rfactor


def cache_after(tensor: TensorView, op_type: object = None, cache_op: object = None) -> TensorView:
    return values.tensor(tensor).cache_after()


cache_before = cache_fork = cache_after


def set_memory_type(tensor: TensorView, memory_type: MemoryType) -> None:
    values.tensor(tensor).set_memory_type(memory_type)


def tensors() -> list[TensorView]:
    definition = values.definition_of()
    vals = map(definition.fusion.val, range(definition.fusion.val_count))
    return [TensorView(definition, val) for val in vals if not val.is_scalar]


def is_reduction(tensor: TensorView) -> bool:
    return any(axis.is_reduction() for axis in values.tensor(tensor).get_loop_domain())


def to_string(tensor: TensorView) -> str:
    return f"{tensor} loop {values.tensor(tensor).domain()}"
