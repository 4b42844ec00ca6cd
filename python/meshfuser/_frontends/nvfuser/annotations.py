"""Prints a definition's meshes and shardings as the calls that make them again."""

from collections.abc import Iterator

from meshfuser._core import DeviceMesh, IterType, ParallelType, TensorDomain, Val, mesh_axis_name
from meshfuser._frontends.nvfuser.transforms import Half, History, Merge, history, replay, stored_positions
from meshfuser._ir.definition import Definition


def _mesh(mesh: DeviceMesh) -> str:
    ranks = list(mesh.ranks)
    devices = ranks if mesh.ndim == 1 else f"torch.tensor({ranks}).view({list(mesh.shape)})"
    return f"multidevice.DeviceMesh({devices})"


def _is_reduced(val: Val, axis: History) -> bool:
    if isinstance(axis, Half | Merge):
        return _is_reduced(val, axis.split.parent if isinstance(axis, Half) else axis.outer)
    return val.domain.logical[axis.position].type is IterType.reduction


def annotation_lines(definition: Definition, val: Val, name: str) -> Iterator[str]:
    """Yields the statements for one tensor. What its rfactors say of its reduction is said of the tensor itself."""
    if val.layout.mesh:
        yield f"{name}.set_device_mesh({_mesh(val.layout.mesh)})"
    axes = {history(axis): axis for axis in val.domain.loop}
    for producer in definition.rfactors.get(val, ()):
        parallel = (axis for axis in producer.domain.loop if axis.parallel_type is not ParallelType.serial)
        axes |= {history(axis): axis for axis in parallel if _is_reduced(val, history(axis))}
    logical = val.domain.logical
    domain = TensorDomain([axis.extent for axis in logical], [axis.type for axis in logical])
    for method, arguments in replay(list(axes), domain):
        yield f"{name}.{method}({', '.join(map(repr, arguments))})"
    for at, made in enumerate(domain.loop):
        axis = axes.get(history(made), made)
        if axis.ring is not None:
            yield f"{name}.swizzle1d({at}, ParallelType.mesh_{mesh_axis_name(axis.ring)})"
        if axis.parallel_type is not ParallelType.serial:
            yield f"{name}.axis({at}).parallelize(ParallelType.{axis.parallel_type.name})"
    if val.domain.has_allocation:
        stored = stored_positions(val)
        order = [stored[dim] for dim in val.domain.memory_order()]
        yield f"{name}.set_allocation_domain([{name}.get_logical_domain()[i] for i in {order}], True)"
