"""Defines the handles through which users refer to a definition's tensors, scalars and loop axes."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch

from meshfuser import _core
from meshfuser._base.callers import callers_line
from meshfuser._base.dtypes import Kind, Number, kind
from meshfuser._comm import world
from meshfuser._core import DataType, IterType, Layout, ParallelType
from meshfuser._frontends.nvfuser import arguments
from meshfuser._frontends.nvfuser.mesh import DeviceMesh, shard
from meshfuser._frontends.nvfuser.tuning import MemoryType
from meshfuser._ir.definition import Definition
from meshfuser._ir.extents import Size
from meshfuser._ir.factors import DYNAMIC
from meshfuser._ir.op import Extent, Op, Ref, whole_number
from meshfuser._ops.assembly import Pad
from meshfuser._ops.functions import FUNCTIONS
from meshfuser._ops.views import Permute, Reshape, Slice


class _Open(threading.local):
    def __init__(self) -> None:
        self.definitions: list[Definition] = []


opened = _Open()  # the `with FusionDefinition()` blocks that this thread is in


class Statement:
    """Refers to a node of a definition."""


class Val(Statement):
    """Refers to a tensor or a scalar."""

    _truth = True

    def __init__(self, definition: Definition, val: _core.Val) -> None:
        self._definition = definition
        self._val = val

    def dtype(self) -> DataType:
        return self._val.dtype

    def is_tensor(self) -> bool:
        return not self._val.is_scalar

    def is_symbolic(self) -> bool:
        return self._val.value is None

    def definition(self) -> Expr | None:
        expr = self._val.definition
        return Expr(self._definition, expr) if expr else None

    def uses(self) -> list[Expr]:
        return [Expr(self._definition, expr) for expr in self._val.uses]

    def __repr__(self) -> str:
        return repr(self._val)

    def __hash__(self) -> int:
        return hash(self._val)

    def __bool__(self) -> bool:
        return self._truth

    def _compared(self, name: str, other: Any) -> Any:
        """Adds a comparison op to the open definition. Its truth value compares identity, so `in` and dicts work."""
        truth = (isinstance(other, Val) and other._val is self._val) == (name == "eq")
        if self._definition not in opened.definitions or not isinstance(other, Val | Number):
            return truth
        try:
            result = apply(FUNCTIONS[name], self, other)
        except RuntimeError:
            return truth
        result._truth = truth
        return result

    def __eq__(self, other: Any) -> Any:
        return self._compared("eq", other)

    def __ne__(self, other: Any) -> Any:
        return self._compared("ne", other)


def _overload(method: str, name: str, reflected: bool = False) -> None:
    op = FUNCTIONS[name]
    setattr(Val, f"__{method}__", lambda *operands: apply(op, *operands))
    if reflected:
        setattr(Val, f"__r{method}__", lambda self, other: apply(op, other, self))


for _name in ("neg", "abs", "lt", "le", "gt", "ge"):
    _overload(_name, _name)
for _method, _name in {
    **{name: name for name in ("add", "sub", "mul", "pow", "mod")},
    **{"truediv": "div", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"},
    **{"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"},
}.items():
    _overload(_method, _name, reflected=True)


class Scalar(Val):
    """Refers to a number: a constant, an input, an extent, or one computed from those."""


class Vector(list[Scalar]):
    """Holds scalars that serve as a shape."""

    @property
    def size(self) -> int:
        return len(self)


class Expr(Statement):
    """Refers to one application of an op."""

    def __init__(self, definition: Definition, expr: _core.Expr) -> None:
        self._definition = definition
        self._expr = expr

    def input(self, index: int) -> Val:
        return handle(self._definition, self._expr.inputs[index])

    def output(self, index: int) -> Val:
        return handle(self._definition, self._expr.outputs[index])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and other._expr is self._expr

    def __hash__(self) -> int:
        return hash(self._expr)

    def __repr__(self) -> str:
        return f"{', '.join(val.name for val in self._expr.outputs)} = {self._expr.call.describe(self._expr.inputs)}"


class IterDomain(Statement):
    """Refers to one axis of a tensor's logical, loop or allocation domain."""

    def __init__(self, tensor: TensorView, axis: _core.IterDomain) -> None:
        self._tensor = tensor
        self._axis = axis

    def parallelize(self, parallel_type: ParallelType) -> None:
        with self._tensor._scheduling():
            self._axis.parallel_type = arguments.instance(parallel_type, ParallelType, "parallel_type")
            self._axis.cause = f"{self._tensor._val.name}, annotated at {callers_line()}"

    def is_reduction(self) -> bool:
        return self._axis.type is IterType.reduction

    def extent(self) -> Val:
        definition, val = self._tensor._definition, self._tensor._val
        if self._axis.extent != DYNAMIC:
            return Scalar(definition, definition.constant(self._axis.extent))
        stored = [axis for axis in val.domain.logical if axis.type is not IterType.reduction]
        if self._axis in stored:
            return self._tensor.size(stored.index(self._axis))
        return Scalar(definition, definition.scalar(DataType.Int))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IterDomain) and other._axis is self._axis

    def __hash__(self) -> int:
        return hash(self._axis)

    def __repr__(self) -> str:
        return repr(self._axis)


class TensorDomain(Statement):
    """Refers to all of a tensor's domains together."""

    def __init__(self, tensor: TensorView) -> None:
        self._tensor = tensor

    def __repr__(self) -> str:
        return repr(self._tensor._val.domain)


class TensorView(Val):
    """Refers to a tensor, in its global shape. The scheduling methods count reduction axes; the others do not."""

    @property
    def ndim(self) -> int:
        return self._val.ndim

    def size(self, dim: int) -> Scalar:
        dim = arguments.axis(dim, self.ndim, self)
        extent = self._val.shape[dim]
        definition = self._definition
        return Scalar(
            definition,
            definition.constant(extent) if extent != DYNAMIC else definition.apply(Size(dim), self._val),
        )

    def shape(self) -> Vector:
        return Vector(map(self.size, range(self.ndim)))

    def domain(self) -> TensorDomain:
        return TensorDomain(self)

    def get_logical_domain(self) -> list[IterDomain]:
        return [IterDomain(self, axis) for axis in self._val.domain.logical]

    def get_loop_domain(self) -> list[IterDomain]:
        return [IterDomain(self, axis) for axis in self._val.domain.loop]

    @contextmanager
    def _scheduling(self) -> Iterator[_core.TensorDomain]:
        self._definition.version += 1
        try:
            yield self._val.domain
        except RuntimeError as error:
            raise RuntimeError(f"{self._definition.title(self._val)}: {error}") from None

    def axis(self, index: int) -> IterDomain:
        with self._scheduling() as domain:
            return IterDomain(self, domain.axis(arguments.integer(index, "index")))

    def set_device_mesh(self, mesh: DeviceMesh) -> None:
        """Puts the tensor on a mesh and fixes its sharding: it is replicated except along the parallelized axes."""
        with self._scheduling():
            self._val.layout = Layout(arguments.instance(mesh, DeviceMesh, "mesh")._mesh)

    def split(self, axis: int, factor: int, inner_split: bool = True) -> Self:
        with self._scheduling() as domain:
            domain.split(arguments.integer(axis, "axis"), arguments.integer(factor, "factor"), bool(inner_split))
        return self

    def inner_split(self, axis: int, factor: int) -> Self:
        return self.split(axis, factor, inner_split=True)

    def outer_split(self, axis: int, factor: int) -> Self:
        return self.split(axis, factor, inner_split=False)

    def merge(self, axis_o: int, axis_i: int) -> Self:
        with self._scheduling() as domain:
            domain.merge(arguments.integer(axis_o, "axis_o"), arguments.integer(axis_i, "axis_i"))
        return self

    def reorder(self, old2new: Mapping[int, int]) -> Self:
        moves = arguments.instance(old2new, dict, "old2new")
        with self._scheduling() as domain:
            domain.reorder({arguments.integer(a, "an axis"): arguments.integer(b, "an axis") for a, b in moves.items()})
        return self

    def set_allocation_domain(self, new_allocation_domain: Sequence[IterDomain], new_contiguity: bool = True) -> None:
        axes = arguments.sequence(new_allocation_domain, "new_allocation_domain")
        with self._scheduling() as domain:
            domain.set_allocation([arguments.instance(axis, IterDomain, "each axis")._axis for axis in axes])

    def has_root(self) -> bool:
        expr = self._val.definition
        return expr is not None and isinstance(expr.call.op, Reshape | Permute | Slice | Pad)

    def get_root_domain(self) -> list[IterDomain]:
        """Gives the axes that match the producer's."""
        expr = self._val.definition
        if expr is None or not self.has_root():
            return self.get_logical_domain()
        axes = TensorView(self._definition, expr.inputs[0]).get_logical_domain()
        return [axis for axis in axes if not axis.is_reduction()]

    def swizzle1d(self, x: int, parallel_type: ParallelType) -> Self:
        """Makes step i of loop axis `x` visit index i plus this rank's coordinate. With `stream`, that is a ring."""
        along = _core.mesh_axis(arguments.instance(parallel_type, ParallelType, "parallel_type"))
        if along is None:
            raise RuntimeError(f"swizzling {self} needs mesh_x, mesh_y or mesh_z, but got {parallel_type.name}")
        self.axis(x)._axis.ring = along
        return self

    def swizzle(self, x: int, y: int) -> Self:
        """Has no effect. In nvFuser it tunes a kernel within one GPU, as `set_memory_type` and `cache_after` do."""
        self.axis(x)  # it raises for an axis that does not exist
        self.axis(y)
        return self

    def set_memory_type(self, memory_type: MemoryType) -> None:
        arguments.instance(memory_type, MemoryType, "memory_type")

    def cache_after(self, op_type: object = None, cache_op: object = None) -> TensorView:
        """Gives a tensor like this one that can be scheduled, but cannot be an operand."""
        return TensorView(self._definition, self._definition.like(self._val, name=f"{self._val.name}_cache"))

    cache_before = cache_after

    def rfactor(self, axes: Sequence[int]) -> TensorView:
        """Gives a producer that reduces only `axes`. It can be scheduled, but cannot be an operand."""
        definition = self._definition
        with self._scheduling() as domain:
            split_off = domain.rfactor(arguments.integers(axes, "axes"))
        producer = definition.fusion.add_tensor(self._val.dtype, split_off, f"{self._val.name}_local")
        producer.layout = self._val.layout
        owner = next((val for val, made in definition.rfactors.items() if self._val in made), self._val)
        definition.rfactors.setdefault(owner, []).append(producer)
        return TensorView(definition, producer)


def handle(definition: Definition, val: _core.Val) -> Any:
    return (Scalar if val.is_scalar else TensorView)(definition, val)


def usable(definition: Definition, value: Any) -> _core.Val:
    """Converts `value` to an operand or an output of `definition`, or raises if it cannot be one."""
    if isinstance(value, Number):
        return definition.constant(value)
    val = arguments.instance(value, Val, "an operand that is not a number")._val
    if value._definition is not definition:
        raise RuntimeError(f"{val} belongs to another FusionDefinition")
    if val.definition is None and val.value is None and val not in definition.input_positions:
        raise RuntimeError(f"{val} only describes a schedule, so it can be neither an operand nor an output")
    return val


def definition_of(*values: object) -> Definition:
    for value in values:
        if isinstance(value, Val):
            return value._definition
    if not opened.definitions:
        raise RuntimeError("an op with no tensor operand must be called inside `with FusionDefinition():`")
    return opened.definitions[-1]


def apply_many(op: Op, *operands: object) -> tuple[Any, ...]:
    definition = definition_of(*operands)
    definition.origin = f"{op.name} at {callers_line()}"
    results = definition.apply_many(op, *(usable(definition, operand) for operand in operands))
    return tuple(handle(definition, val) for val in results)


def apply(op: Op, *operands: object) -> Any:
    return apply_many(op, *operands)[0]


def tensor(value: object, what: str = "the operand") -> TensorView:
    if isinstance(value, Scalar | Number):
        raise RuntimeError(f"{what} must be a tensor, but got the scalar {value}")
    return arguments.instance(value, TensorView, what)


def extent(value: object, definition: Definition) -> Extent:
    """Converts `value` to an integer, or to a reference to the scalar that will give it."""
    if not isinstance(value, Val):
        return arguments.integer(value, "an extent")
    val = usable(definition, value)
    if not val.is_scalar or kind(val.dtype) not in (Kind.INTEGER, Kind.FLOAT):
        raise RuntimeError(f"an extent must be a scalar that holds a whole number, but got {val}")
    return Ref(val.id, is_extent=True) if val.value is None else whole_number(val)


def extents(values: object, definition: Definition) -> tuple[Extent, ...]:
    return tuple(extent(value, definition) for value in arguments.sequence(values, "a shape"))


def shard_tensor(tensor: torch.Tensor, tv: TensorView) -> torch.Tensor:
    """Gives this rank's part of a global tensor, under `tv`'s annotations as they were written."""
    arguments.instance(tensor, torch.Tensor, "tensor")
    definition = arguments.instance(tv, TensorView, "tv")._definition
    val = tv._val
    if not val.layout.mesh:
        raise RuntimeError(f"{definition.title(val)} has no mesh to shard over. Give it one with set_device_mesh")
    if tensor.ndim != val.ndim or any(
        n not in (given, DYNAMIC) for n, given in zip(val.shape, tensor.shape, strict=True)
    ):
        raise RuntimeError(f"{definition.title(val)} cannot have the global shape {list(tensor.shape)}")
    sizes = iter(tensor.shape)
    logical = [axis.extent if axis.type is IterType.reduction else next(sizes) for axis in val.domain.logical]
    layout = definition.layout(val, logical)
    rank = world.world().rank
    repeats = [flag and stride == 0 for flag, stride in zip(val.broadcast, tensor.stride(), strict=True)]
    part = shard(tensor, layout, rank)
    return part[tuple(slice(1 if repeated else None) for repeated in repeats)].contiguous().expand(part.shape)


def setting(value: object, definition: Definition) -> Any:
    """Converts `value` to a number, None, or a reference to the scalar that will give the number."""
    if value is None:
        return None
    val = usable(definition, value)
    if not val.is_scalar:
        raise RuntimeError(f"needs a scalar, but got {val}")
    return Ref(val.id) if val.value is None else val.value
