"""Implements FusionDefinition, for both nvFuser's class API and its direct API."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, Self

import torch

from meshfuser import ops, schedule
from meshfuser._base.dtypes import DATA_TYPE, Number
from meshfuser._comm import failures, world
from meshfuser._compiler import dtensors
from meshfuser._compiler.executable import PLAIN, Executable
from meshfuser._compiler.inputs import CallOptions, check_inputs
from meshfuser._core import DataType
from meshfuser._frontends.nvfuser import arguments
from meshfuser._frontends.nvfuser.caches import FusionCache
from meshfuser._frontends.nvfuser.descriptors import compute_tensor_descriptor
from meshfuser._frontends.nvfuser.executors import Fusion, FusionExecutorCache, KernelExecutor, translate_fusion
from meshfuser._frontends.nvfuser.mesh import DeviceMesh, Sharding
from meshfuser._frontends.nvfuser.ops.reshaping import stride_order as ordered
from meshfuser._frontends.nvfuser.profiler import PythonProfiler
from meshfuser._frontends.nvfuser.script import call_lines, function_source, repro_script
from meshfuser._frontends.nvfuser.validation import compare, with_noise
from meshfuser._frontends.nvfuser.values import Scalar, TensorView, Val, Vector, opened, tensor, usable
from meshfuser._ir.definition import Definition
from meshfuser._ir.factors import DYNAMIC, Factor
from meshfuser._reports.plan import Plan
from meshfuser._runtime.profile import FusionProfile
from meshfuser._search.choose import Request, choose_layouts
from meshfuser._search.costs import MACHINES

GlobalShapes = Sequence[Sequence[int] | None] | None
Device = int | str | torch.device | None
_DEFINING = threading.RLock()


class _State:
    """Keeps a FusionDefinition's state apart from its attributes, which scripts use freely."""

    def __init__(self) -> None:
        self.definition = Definition()
        self.executable = Executable(self.definition)
        self.is_defined = False
        self.is_scheduled = False
        self.id: int | None = None
        self.repro_call: list[str] | None = None
        self.profile: FusionProfile | None = None
        self.debug_output: str | None = None


def _device(device: Device) -> torch.device | None:
    if isinstance(device, int):
        return torch.device("cuda", device) if torch.cuda.is_available() else None
    return None if device is None else torch.device(device)


def _call_options(global_shapes: GlobalShapes, device: Device = None) -> CallOptions:
    if global_shapes is None and device is None:
        return PLAIN
    if global_shapes is None:
        return CallOptions(device=_device(device))
    shapes = (None if shape is None else tuple(arguments.integers(shape, "a shape")) for shape in global_shapes)
    return CallOptions(tuple(shapes), _device(device))


class FusionDefinition:
    """Holds a program in global shapes. Define it in a `with` block, or in a subclass's `definition` method."""

    ops = ops
    sched = schedule
    fec: FusionExecutorCache
    ke: KernelExecutor
    _is_class_api = False  # `compat` sets it under the name nvfuser

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Not in __init__, which subclasses do not always call.
        self = super().__new__(cls)
        self.__start()
        return self

    def __start(self) -> None:
        self.__state = _State()
        methods = (getattr(type(self), name, None) for name in ("definition", "multidevice_schedule"))
        self.__state.definition.is_class_api = self._is_class_api or any(map(callable, methods))
        self._fusion = self.fusion  # scripts delete it once a cache has taken the fusion over

    def __init__(self, id: int | None = None, max_length: int | None = None) -> None:
        """The arguments size nvFuser's own caches, and are ignored."""

    def __enter__(self) -> Self:
        self.__state.is_defined = True
        opened.definitions.append(self.__state.definition)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        state = self.__state
        opened.definitions.remove(state.definition)
        if state.definition.is_class_api and state.id is None and error is None:
            state.id = FusionCache.get()._register(function_source(state.definition))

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
        if is_cpu and shape:
            raise RuntimeError(
                f"is_cpu marks a host scalar, which cannot have {of}. Leave it out: CPU tensors need no mark"
            )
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
        val = definition.add_input(definition.tensor(arguments.data_type(dtype), axes))
        definition.input_notes[val] = {
            "shape": shape,
            "contiguity": [str(flag) for flag in flags],
            "dtype": dtype,
            "is_cpu": bool(is_cpu),
            "stride_order": None if order == sorted(order) else arguments.axes(stride_order, len(shape), of),
        }
        return TensorView(definition, val)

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
        """Adds a constant or, if no value is given, a scalar input."""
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
        """Makes a vector of the given integers and scalars or, given a count, of that many new inputs."""
        count = values if size is None else size
        if isinstance(count, int):
            if not 0 <= count <= arguments.MAX_ENTRIES:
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
        """Adds an output. With `alias_input`, it is written into that input instead of being returned."""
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
        """Opens the definition for a block, and discards it on an error, so that the next call starts afresh."""
        try:
            with self:
                yield
        except BaseException:
            self.__start()
            raise

    def __ready(self) -> Executable:
        state = self.__state
        if state.is_scheduled:
            return state.executable
        with _DEFINING:
            return self.__defined()

    def __defined(self) -> Executable:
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

    def _failing_together(self, inputs: Any) -> AbstractContextManager[None]:
        """Shares an error in the block with the other ranks: with all, if the schedule has not named a mesh yet."""
        state = self.__state

        def ranks() -> Iterable[int]:
            named = state.definition.ranks() | dtensors.ranks_among(inputs)
            is_unfinished = hasattr(self, "multidevice_schedule") and not state.is_scheduled
            return world.world().everyone if is_unfinished and not named else named

        return failures.FailingTogether(ranks)

    def _executable_in_use(self) -> Executable:
        """Gives the executable of `fec`, which a script may have taken from a cache."""
        if "fec" not in self.__dict__:
            assert "ke" not in self.__dict__, "execute cannot follow manual_execute on one FusionDefinition"
            self.fec = FusionExecutorCache._of(self.__ready())
        return self.fec._executable

    def execute(
        self,
        inputs: Sequence[Any],
        *,
        device: Device = None,
        global_shapes: GlobalShapes = None,
        save_repro_inputs: bool = False,
        print_repro: bool = False,
        profile: bool = False,
        capture_debug_output: bool = False,
        override_user_schedule: bool = False,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
    ) -> list[torch.Tensor]:
        """Runs the fusion on this rank's shards. Uneven shards of a -1 extent need `global_shapes`."""
        with self._failing_together(inputs):
            if not isinstance(inputs, list | tuple):
                raise TypeError(f"execute takes a list of inputs, but got a {type(inputs).__name__}")
            state = self.__state
            executable = self._executable_in_use()
            options = _call_options(global_shapes, device)
            if save_repro_inputs:
                state.repro_call = call_lines(state.definition, inputs, global_shapes)
            if print_repro:
                print(self.repro_script_for(inputs, global_shapes))
        if profile:
            with PythonProfiler() as profiler:
                outputs = executable.run(inputs, options)
            state.profile = profiler.profile
        else:
            outputs = executable.run(inputs, options)
        state.debug_output = (
            str(Plan(executable.latest.lowered)) if capture_debug_output and executable.latest else None
        )
        return outputs

    def plan(self, inputs: Sequence[Any], target: Device = None, *, global_shapes: GlobalShapes = None) -> Plan:
        """Describes what `execute(inputs)` would do. It compiles and runs nothing, and sends no data."""
        return Plan(
            self.__ready().plan(arguments.sequence(inputs, "inputs"), _call_options(global_shapes), _device(target))
        )

    def suggest_shardings(
        self, inputs: Sequence[Any], mesh: DeviceMesh, *, memory_limit: float | None = None
    ) -> list[Sharding]:
        """Gives the shardings that are expected to be fastest for unsharded inputs, which may be on the meta device."""
        definition = self.__ready().definition
        if definition.meshes():
            raise RuntimeError("suggest_shardings takes a definition with no annotations. Call it before making them")
        given = check_inputs(definition, arguments.sequence(inputs, "inputs"), PLAIN, rank=0)
        machine = MACHINES["cuda" if given.device.type == "cuda" else "cpu"]
        request = Request(
            arguments.instance(mesh, DeviceMesh, "mesh")._mesh, machine, range(len(inputs)), {}, memory_limit
        )
        return list(map(Sharding, choose_layouts(definition, given.shapes, request, given.scalars)))

    def manual_execute(self, inputs: Sequence[Any], heuristic_params: object = None) -> list[torch.Tensor]:
        """Does the same as `execute`, since schedules within one device have no effect."""
        assert "fec" not in self.__dict__, "manual_execute cannot follow execute on one FusionDefinition"
        self.ke = KernelExecutor()
        with self._failing_together(inputs):
            self.ke._executable = self.__ready()
        return self.ke._executable.run(inputs)

    def __validated(
        self, run: Callable[[], list[torch.Tensor]], inputs: Sequence[Any], references: Any, device: Device = None
    ) -> list[torch.Tensor]:
        with self._failing_together(inputs):
            executable = self.__ready()
        definition = executable.definition
        op_by_op = replace(_call_options(None, device), fuses=False)
        written = {definition.input_positions[val] for val in definition.fusion.aliases if val}
        flat = [x for item in inputs for x in (item if isinstance(item, list | tuple) else [item])]
        noisy = Executable(definition)
        rng_state = torch.get_rng_state()

        def copied(given: Sequence[Any]) -> list[Any]:
            return [x.clone() if i in written and isinstance(x, torch.Tensor) else x for i, x in enumerate(given)]

        originals = copied(flat)

        def run_again(program: Executable, options: CallOptions) -> list[torch.Tensor]:
            """Runs a program on the inputs as they were given, and from the same state of the generator."""
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(rng_state)
                return program.run(copied(originals), options)

        if references is None:
            references = run_again(executable, op_by_op)
        outputs = run()
        noisy_run = partial(run_again, noisy, replace(op_by_op, wrapper=with_noise))
        is_alone = len(definition.ranks() | dtensors.ranks_among(inputs)) < 2
        compare(executable.plan(inputs, PLAIN), outputs, references, noisy_run, is_alone)
        return outputs

    def validate(
        self,
        inputs: Sequence[Any],
        reference_outputs: Sequence[torch.Tensor] | None = None,
        device: Device = None,
        **options: Any,
    ) -> list[torch.Tensor] | None:
        """Executes, and compares with the references, or else with an op-by-op evaluation."""
        outputs = self.__validated(
            lambda: self.execute(inputs, device=device, **options), inputs, reference_outputs, device
        )
        return None if self.__state.definition.is_class_api else outputs

    def manual_validate(
        self,
        inputs: Sequence[Any],
        reference_outputs: Sequence[torch.Tensor] | None = None,
        heuristic_params: object = None,
    ) -> list[torch.Tensor]:
        return self.__validated(lambda: self.manual_execute(inputs), inputs, reference_outputs)

    # Describing

    def __repr__(self) -> str:
        state = self.__state
        return function_source(state.definition, "nvfuser_fusion" + ("" if state.id is None else f"_id{state.id}"))

    def repro_script_for(self, inputs: Sequence[Any] | None = None, global_shapes: GlobalShapes = None) -> str:
        definition = self.__state.definition
        return repro_script(definition, () if inputs is None else call_lines(definition, inputs, global_shapes))

    def last_repro_script(self) -> str:
        assert self.__state.repro_call is not None, "last_repro_script needs an execute(save_repro_inputs=True) first"
        return repro_script(self.__state.definition, self.__state.repro_call)

    def profile(self) -> FusionProfile:
        if self.__state.profile is None:
            raise ValueError("there is no profile yet. Call execute(inputs, profile=True) first")
        return self.__state.profile

    def debug_output(self) -> str | None:
        """Gives the plan of the last execution, if that had `capture_debug_output=True`."""
        return self.__state.debug_output

    def id(self) -> int | None:
        return self.__state.id

    def fusion_ir(self) -> str:
        return self.fusion.print_math()

    def inputs(self) -> list[int]:
        return [val.id for val in self.__state.definition.fusion.inputs]

    def outputs(self) -> list[int]:
        return [val.id for val in self.__state.definition.fusion.outputs]


def clone(src_fd: FusionDefinition, dst_fd: FusionDefinition) -> None:
    """Defines in `dst_fd` the math of `src_fd`."""
    names: dict[str, Any] = {"FusionDefinition": FusionDefinition, "DataType": DataType}
    exec(translate_fusion(src_fd.fusion), names)  # the text is our own, and holds only numbers from the user
    with dst_fd:
        names["nvfuser_fusion"](dst_fd)


def execute_with_dtensors(fd: FusionDefinition, in_dtensors: Sequence[Any]) -> list[torch.Tensor]:
    """Runs a fusion on DTensors, and returns DTensors. An input is first resharded to match its annotation."""
    with fd._failing_together(in_dtensors):
        given = [x for x in in_dtensors if dtensors.is_dtensor(x)]
        names = {x.device_mesh.mesh_dim_names for x in given}
        if len(names) != 1:
            raise RuntimeError(f"needs DTensors whose meshes have the same axis names, but got {names or 'no DTensor'}")
        executable = fd._executable_in_use()
    outputs, runnable = executable.run_and_tell(in_dtensors, CallOptions(for_dtensors=True))
    pairs = zip(outputs, runnable.returned(), strict=True)
    return [dtensors.wrap(local, val.shape, val.layout, given[0]) for local, val in pairs]
