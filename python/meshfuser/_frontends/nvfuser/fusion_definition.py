"""FusionDefinition, for both of nvFuser's styles."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import TracebackType
from typing import Any, Self

import torch

from meshfuser import ops, schedule
from meshfuser._core import DataType
from meshfuser._dtypes import DATA_TYPE, Number
from meshfuser._executable import Executable
from meshfuser._frontends.nvfuser import arguments
from meshfuser._frontends.nvfuser.descriptors import compute_tensor_descriptor
from meshfuser._frontends.nvfuser.executors import Fusion, FusionExecutorCache
from meshfuser._frontends.nvfuser.ops import stride_order as ordered
from meshfuser._frontends.nvfuser.values import Scalar, TensorView, Val, Vector, opened, tensor, usable
from meshfuser._inputs import GlobalShapes
from meshfuser._ops.factors import DYNAMIC, Factor
from meshfuser._plan import Plan
from meshfuser._sharding.definition import Definition

Device = int | str | torch.device | None


class _State:
    """Kept apart from the FusionDefinition's own attributes, which scripts use freely."""

    def __init__(self) -> None:
        self.definition = Definition()
        self.executable = Executable(self.definition)
        self.is_defined = False
        self.is_scheduled = False


def _device(device: Device) -> torch.device | None:
    if isinstance(device, int):
        return torch.device("cuda", device) if torch.cuda.is_available() else None
    return None if device is None else torch.device(device)


class FusionDefinition:
    """A program in global shapes. Define it in a `with` block, or in a subclass's `definition` method."""

    ops = ops
    sched = schedule
    fec: FusionExecutorCache

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Not in __init__, which subclasses do not always call.
        self = super().__new__(cls)
        self.__state = _State()
        return self

    __state: _State

    def __init__(self, id: int | None = None, max_length: int | None = None) -> None:
        """The arguments size nvFuser's own caches, and are ignored."""

    def __enter__(self) -> Self:
        self.__state.is_defined = True
        opened.definitions.append(self.__state.definition)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        opened.definitions.remove(self.__state.definition)

    @property
    def fusion(self) -> Fusion:
        return Fusion(self.__state.definition)

    # Defining

    def define_tensor(
        self,
        shape: Sequence[int] | None = None,
        contiguity: bool | Sequence[bool | None] = False,
        dtype: DataType = DataType.Float,
        is_cpu: bool = False,
        stride_order: Sequence[int] = (),
        *,
        sizes: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        static_sizes: bool = False,
    ) -> TensorView:
        """Adds an input. `shape` is global; -1 is bound at run time, and 1 is a broadcast axis."""
        if strides is not None:
            sizes = arguments.integers(shape if sizes is None else sizes, "sizes")
            contiguity, stride_order = compute_tensor_descriptor(sizes, strides)
            shape = [size if static_sizes or size == 1 else DYNAMIC for size in sizes]
        shape = arguments.integers(shape, "shape")
        if min(shape, default=0) < DYNAMIC:
            raise RuntimeError(f"the shape {shape} has an extent below -1")
        of = f"the shape {shape}"
        order = arguments.order_of(stride_order, len(shape), of) if len(stride_order) else list(range(len(shape)))
        if isinstance(contiguity, bool):
            contiguity = [None if shape[dim] == 1 else contiguity for dim in order]
        flags = arguments.sequence(contiguity, "contiguity")
        if any(flag is not None and not isinstance(flag, bool) for flag in flags):
            raise TypeError(f"each contiguity flag must be True, False or None, but got {flags}")
        if len(flags) != len(shape):
            raise RuntimeError(f"{of} needs {len(shape)} contiguity flags, but got {flags}")

        definition = self.__state.definition
        axes = [Factor(n, broadcast=n == 1 or flags[order.index(dim)] is None) for dim, n in enumerate(shape)]
        return TensorView(definition, definition.add_input(definition.tensor(arguments.data_type(dtype), axes)))

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> TensorView:
        arguments.instance(tensor, torch.Tensor, "tensor")
        if tensor.dtype not in DATA_TYPE:
            raise RuntimeError(f"no DataType stands for {tensor.dtype}. Convert the tensor first")
        return self.define_tensor(
            sizes=tensor.shape,
            strides=tensor.stride(),
            dtype=DATA_TYPE[tensor.dtype],
            static_sizes=static_sizes,
        )

    def define_scalar(self, value: Number | DataType | None = None, dtype: DataType | None = None) -> Scalar:
        """A constant, or with no value an input."""
        definition = self.__state.definition
        if isinstance(value, DataType):
            value, dtype = None, value
        dtype = None if dtype in (None, DataType.Null) else arguments.data_type(dtype)
        if value is None:
            return Scalar(definition, definition.add_input(definition.scalar(dtype or DataType.Double)))
        return Scalar(definition, definition.constant(value, dtype))

    define_constant = define_scalar

    def define_vector(
        self,
        values: int | Sequence[int | Scalar] | None = None,
        dtype: DataType = DataType.Int,
        *,
        size: int | None = None,
    ) -> Vector:
        """That many new integer inputs, or the given integers and scalars."""
        count = values if size is None else size
        if isinstance(count, int):
            if count < 0:
                raise RuntimeError(f"a vector cannot have {count} entries")
            return Vector(self.define_scalar(dtype) for _ in range(count))
        entries = [
            x if isinstance(x, Scalar) else arguments.integer(x, "an entry")
            for x in arguments.sequence(values, "values")
        ]
        if any(isinstance(x, int) and x < DYNAMIC for x in entries):
            raise RuntimeError(f"the vector {entries} has an entry below -1")
        return Vector(x if isinstance(x, Scalar) else self.define_scalar(x, dtype) for x in entries)

    def add_output(
        self,
        output: Val,
        alias_input: TensorView | Sequence[int] | None = None,
        *,
        stride_order: Sequence[int] | None = None,
    ) -> None:
        """With `alias_input`, the output is written into that input instead of being returned."""
        definition, result = self.__state.definition, tensor(output, "an output")
        if not isinstance(alias_input, Val | None):
            alias_input, stride_order = None, alias_input
        if stride_order is not None:
            result = ordered(result, stride_order)
        definition.version += 1
        alias = None if alias_input is None else usable(definition, alias_input)
        definition.fusion.add_output(usable(definition, result), alias)

    # Running

    @contextmanager
    def __restarting_on_error(self) -> Iterator[None]:
        """A method that failed halfway must not leave half a definition for the next call."""
        try:
            with self:
                yield
        except BaseException:
            self.__state = _State()
            raise

    def __ready(self) -> Executable:
        state = self.__state
        if state.is_scheduled:
            return state.executable
        if not state.is_defined and callable(define := getattr(self, "definition", None)):
            with self.__restarting_on_error():
                define()
        if not state.definition.fusion.outputs:
            raise NotImplementedError(
                "this FusionDefinition has no outputs. Define it inside `with FusionDefinition() as fd:` "
                "or in a `definition` method, and call add_output"
            )
        for name, value in vars(self).items():
            if isinstance(value, TensorView) and value._definition is state.definition:
                value._val.name = name
        if callable(annotate := getattr(self, "multidevice_schedule", None)):
            with self.__restarting_on_error():
                annotate()
        state.is_scheduled = True
        return state.executable

    def execute(
        self,
        inputs: Sequence[Any],
        *,
        device: Device = None,
        global_shapes: GlobalShapes = None,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
    ) -> list[torch.Tensor]:
        """Takes and returns this rank's shards. Uneven shards of a -1 extent need `global_shapes`."""
        if not isinstance(inputs, list | tuple):
            raise TypeError(f"execute takes a list of inputs, but got a {type(inputs).__name__}")
        executable = self.__ready()
        if "fec" not in self.__dict__:
            self.fec = FusionExecutorCache._of(executable)
        return executable.run(inputs, global_shapes, _device(device))

    def plan(self, inputs: Sequence[Any], target: Device = None, *, global_shapes: GlobalShapes = None) -> Plan:
        """What `execute(inputs)` would do. It compiles and runs nothing, and needs no other rank."""
        return self.__ready().plan(arguments.sequence(inputs, "inputs"), global_shapes, _device(target))
