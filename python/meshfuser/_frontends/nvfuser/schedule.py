"""Implements `fd.sched`, the class API's spelling of the scheduling methods."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from meshfuser._core import ParallelType, mesh_axis
from meshfuser._frontends.nvfuser import arguments, transforms, values
from meshfuser._frontends.nvfuser.mesh import DeviceMesh
from meshfuser._frontends.nvfuser.tuning import MemoryType
from meshfuser._frontends.nvfuser.values import TensorView

__all__ = [
    "_set_device_mesh",
    "bounded_transform_backward",
    "cache_after",
    "cache_before",
    "cache_fork",
    "inline_at",
    "inline_most",
    "is_reduction",
    "merge",
    "parallelize",
    "parallelize_like",
    "reduction_factor",
    "reorder",
    "rfactor",
    "set_allocation_as_loop",
    "set_memory_type",
    "split",
    "tensors",
    "to_string",
    "transform_like",
    "warp_specialize",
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


def _followers(
    reference: TensorView, selected: Sequence[TensorView]
) -> Iterator[tuple[TensorView, transforms.Positions]]:
    """Yields the selected tensors, or else all, that have axes which correspond to the reference's."""
    definition, val = values.tensor(reference, "reference_tv")._definition, reference._val
    chosen = [values.tensor(x, "each selected tensor") for x in arguments.sequence(selected, "selected_tensors")]
    if strangers := [x for x in chosen if x._definition is not definition]:
        raise RuntimeError(f"{strangers[0]} belongs to another FusionDefinition than {reference}")
    owner = next((x for x, producers in definition.rfactors.items() if val in producers), val)
    for other, positions in transforms.correspondences(owner).items():
        if not chosen or any(x._val is other for x in chosen):
            yield TensorView(definition, other), positions


def transform_like(reference_tv: TensorView, selected_tensors: Sequence[TensorView] = ()) -> None:
    """Repeats a tensor's splits, merges and order of loop axes on others, as far as they have the same axes."""
    for tensor, positions in _followers(reference_tv, selected_tensors):
        with tensor._scheduling() as domain:
            transforms.replay(list(map(transforms.history, reference_tv._val.domain.loop)), domain, positions)


def parallelize_like(
    reference_tv: TensorView,
    pos: int = -1,
    selected_tensors: Sequence[TensorView] = (),
    selected_parallel_types: Collection[ParallelType] = (),
    propagate_padding: bool = True,
) -> None:
    """Copies the parallel types of a tensor's first `pos` loop axes to the same axes of others; -1 stands for all.

    A tensor that gets a mesh axis, and has no mesh, gets the reference's.
    """
    reference = values.tensor(reference_tv, "reference_tv")._val
    loop, count = reference.domain.loop, arguments.integer(pos, "pos")
    if not -len(loop) - 1 <= count <= len(loop):
        raise RuntimeError(f"pos is {count}, but {to_string(reference_tv)} has {len(loop)} loop axes")
    types = {arguments.instance(x, ParallelType, "each selected parallel type") for x in selected_parallel_types}
    parallel = {
        transforms.history(axis): axis
        for axis in loop[: count % (len(loop) + 1)]
        if axis.parallel_type is not ParallelType.serial and (not types or axis.parallel_type in types)
    }
    for tensor, positions in _followers(reference_tv, selected_tensors):
        for at, axis in enumerate(tensor._val.domain.loop):
            if model := parallel.get(transforms.history(axis, positions)):
                tensor.axis(at).parallelize(model.parallel_type)
                if mesh_axis(model.parallel_type) is not None and not tensor._val.layout.mesh:
                    tensor._val.layout = reference.layout


def inline_most(selected_tensors: Sequence[TensorView] = ()) -> None:
    """Has no effect, like the three functions below. In nvFuser they tune the kernel of one GPU."""


def inline_at(
    reference_tv: TensorView, pos: int = -1, best_effort: bool = False, selected_tensors: Sequence[TensorView] = ()
) -> None:
    values.tensor(reference_tv, "reference_tv")


def bounded_transform_backward(
    from_tv: TensorView, pos: int, to_tvs: Sequence[TensorView] = (), **options: object
) -> None:
    values.tensor(from_tv, "from_tv")


def warp_specialize(
    tensor: TensorView, number_of_stages: int, prefetch_distance: int, parallel_type: ParallelType, **options: object
) -> None:
    values.tensor(tensor)


def tensors() -> list[TensorView]:
    definition = values.definition_of()
    vals = map(definition.fusion.val, range(definition.fusion.val_count))
    return [TensorView(definition, val) for val in vals if not val.is_scalar]


def is_reduction(tensor: TensorView) -> bool:
    return any(axis.is_reduction() for axis in values.tensor(tensor).get_loop_domain())


def to_string(tensor: TensorView) -> str:
    return f"{tensor} loop {values.tensor(tensor).domain()}"
