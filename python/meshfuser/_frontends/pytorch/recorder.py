"""Records the ATen ops that a function dispatches, below autograd, as ops of a definition. It runs none of them."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh as TorchMesh

from meshfuser._base import _torch
from meshfuser._base._torch import OpOverload
from meshfuser._base.callers import callers_line
from meshfuser._base.dtypes import Number
from meshfuser._base.symbols import current, pinned
from meshfuser._compiler import dtensors
from meshfuser._compiler.executable import Executable
from meshfuser._core import DeviceMesh, Layout, Symbols, Val
from meshfuser._frontends.pytorch import aliasing
from meshfuser._frontends.pytorch.aten import DECOMPOSITIONS, RULES, Context, data_type, foreign
from meshfuser._frontends.pytorch.builder import Builder
from meshfuser._frontends.pytorch.constants import KnownNumber, computed
from meshfuser._frontends.pytorch.geometry import Geometry, replaced
from meshfuser._frontends.pytorch.inference import Inference
from meshfuser._frontends.pytorch.state import observer
from meshfuser._frontends.pytorch.state.holders import MISSING
from meshfuser._frontends.pytorch.stores import Entry, ParameterStore
from meshfuser._frontends.pytorch.structures import mapped, tensors_in
from meshfuser._frontends.pytorch.symints import ours
from meshfuser._frontends.pytorch.values import Memory, Traced, Unread, Untraceable, mesh_of, refuse_values
from meshfuser._ir.subgraphs import between, extract

aten = torch.ops.aten
_COMPUTE_IN_TYPE_OF_OUT = "sum", "nansum", "prod", "mean", "cumsum", "cumprod"


@dataclass(frozen=True)
class Input:
    traced: Traced
    val: Val  # what it holds at first
    layout: Layout | None  # None for a plain tensor
    own_spec: dtensors.OwnSpec | None
    captured: Tensor | None = None  # the real one, unless it is an argument
    is_literal: bool = False  # `torch.tensor` made it within the function
    entry: Entry | None = None  # of a data-parallel parameter
    gradient_of: Tensor | None = None  # each call takes the `grad` of this, and `captured` only has its shape

    @property
    def is_fetched(self) -> bool:
        return self.entry is not None and self.entry.is_fetched


@dataclass(frozen=True)
class Touched:
    """Collects the memories that some ops have read or written."""

    first: dict[Memory, Val]  # what each held before
    written: set[Memory]


def _real(device: torch.device) -> torch.device:
    """Gives the device that a tensor is traced on: the CPU in place of meta, and a GPU with its index."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if device.type == "meta" else device


def _twin(op: OpOverload) -> Any:
    """Gives the out-of-place op for one that writes its `out=` arguments or its first operand, or else None."""
    name, parameters = op.overloadpacket.__name__, _torch.schema(op).arguments
    if op.namespace != "aten":
        return None
    if any(x.is_out for x in parameters):
        return op.overloadpacket
    written = [x for x in parameters if x.alias_info and x.alias_info.is_write]
    if not name.endswith("_") or len(written) > 1 or str(written[0].type) != "Tensor" or name == "polygamma_":
        return None
    return aten.normal_functional if name == "normal_" else getattr(aten, name.removesuffix("_"), None)


class Recorder(_torch.TorchDispatchMode):
    def __init__(self, names: dict[int, str], symbols: Symbols | None, store: ParameterStore | None = None) -> None:
        super().__init__()
        self._store = store
        self.checkpoints: list[range] = []  # the ids of the values that were made within each
        self.is_in_checkpoint = False
        self.symbols = symbols
        self._inference = Inference()
        self.known_numbers: list[KnownNumber] = []
        self.b = Builder()
        self.inputs: list[Input] = []
        self.layouts: dict[Val, Layout] = {}  # those that are known
        self.meshes: dict[DeviceMesh, Any] = {}  # torch's, by ours
        self._names = names  # by id, what to call the tensors that the function may capture
        self.outer_node = _torch.running_autograd_node()  # a real backward may be what makes this trace
        self.checks: list[Val] = []  # of ops that are run only because they may raise
        self.draws: dict[Hashable, Sequence[Val]] = {}
        self.causal_masks: dict[Val, Tensor] = {}  # with the keys that each allows
        self.row_sums: dict[Val, Tensor] = {}  # of the matrices that have one element in each row
        self.left_sharded: set[Val] = set()  # results that stay as they lie, even if the others are gathered
        self.own_specs: dict[int, dtensors.OwnSpec] = {}  # by id, of the results that become our own DTensors
        self._captured: dict[int, Traced] = {}
        self._lines: dict[int, str] = {}  # of the forward ops, by autograd's number
        self._within: list[OpOverload] = []  # an op, the part of its decomposition that is being recorded, and so on
        self.arguments: dict[int, tuple[int, Tensor]] = {}  # by a stand-in's id, its position and the real tensor
        self.attributes: dict[tuple[int, str], Any] = {}  # those that were read of arguments, by position and name
        self.hashed: set[int] = set()  # the ids of the stand-ins that the function has used as keys
        self.memories_read: set[Memory] = set()
        self._noted: Touched | None = None
        self._settled: dict[Memory, tuple[Traced, Tensor]] = {}

    # Tensors

    def use_mesh(self, mesh: TorchMesh) -> DeviceMesh:
        """Notes that the function uses one of torch's meshes, and gives our mesh for it."""
        own = next((own for own, known in self.meshes.items() if known is mesh), None) or dtensors.mesh_of(mesh)
        self.meshes.setdefault(own, mesh)
        if len(self.meshes) > 1 and any(map(_torch.is_submesh, self.meshes.values())):
            raise Untraceable(
                f"the function mixes the meshes {' and '.join(map(str, self.meshes))}, and one is a slice of a larger "
                "mesh. Place every tensor on that larger mesh, with Replicate() along the other axes"
            )
        return own

    def replicated(self) -> Layout:
        return Layout(next(iter(self.meshes))) if self.meshes else Layout()

    def stand_in(self, x: Any, name: str, geometry: Geometry | None = None, **details: Any) -> Traced:
        """Makes an input like `x`. A `geometry` has its sizes, as symbols."""
        if x.layout is not torch.strided or x.is_nested:
            raise Untraceable(f"{name} must be a dense tensor, but is {x.layout}. Call .to_dense()")
        geometry = geometry or replace(Geometry.of(x), offset=0)
        val = self.b.input(data_type(x.dtype), geometry.shape, name)
        mesh, spec = mesh_of(x), dtensors.own_spec(x)
        entry = self._entry(x) if "captured" in details else None
        if entry:
            spec, mesh = entry.working, entry.working and entry.working.mesh
        layout = None
        if mesh is not None:
            self.use_mesh(mesh)
            layout = self.layouts[val] = spec.layout if spec else dtensors.layout_of(name, x, geometry.shape)
        traced = Traced.of(geometry, _real(x.device), Memory(val, geometry), val, mesh)
        self.inputs.append(Input(traced, val, layout, spec, entry=entry, **details))
        return traced

    def _entry(self, x: Tensor) -> Entry | None:
        with _torch.without_modes(), _torch.without_function_modes(), observer.paused():
            return self._store.entry(x) if self._store else None

    def traced(self, x: Tensor, is_literal: bool = False) -> Traced:
        if isinstance(x, Traced):
            return x if x.owner is self else self.traced(x.owner.evaluate(x))
        if isinstance(x, Unread):
            with self:
                return self.traced(x.read())
        if id(x) not in self._captured:
            name = self._names.get(id(x), f"constant{len(self._captured)}")
            self._captured[id(x)] = self.stand_in(x, name, captured=x, is_literal=is_literal)
        return self._captured[id(x)]

    def gradient_of(self, x: Tensor) -> Traced:
        """Makes an input like a tensor's gradient, and keeps no reference to that."""
        with _torch.without_modes(), observer.paused():
            name = self._names.get(id(x), f"tensor{len(self.inputs)}")
            like = torch.empty(x.shape, device="meta")
            return self.stand_in(x.grad, f"{name}.grad", captured=like, gradient_of=x)

    def attribute(self, x: Traced, name: str) -> Any:
        """Gives an attribute that the user has set on an argument."""
        value = MISSING
        if id(x) in self.arguments:
            position, real = self.arguments[id(x)]
            value = self.attributes[position, name] = getattr(real, name, MISSING)
        if value is MISSING:
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return value

    def read(self, x: Tensor) -> Val:
        traced = self.traced(x)
        self.memories_read.add(traced.memory)
        if self._noted is not None:
            self._noted.first.setdefault(traced.memory, traced.memory.val)
        return aliasing.read(self.b, traced)

    def has_captured(self, x: Tensor) -> bool:
        return id(x) in self._captured

    @contextmanager
    def noting_memories(self) -> Iterator[Touched]:
        self._noted = Touched({}, set())
        try:
            yield self._noted
        finally:
            self._noted = None

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Records ops that share no value with the others, and that have their own checks and reads."""
        before = self.b.applied, self.checks, self.memories_read
        self.b.applied, self.checks, self.memories_read = defaultdict(list), [], set()
        try:
            yield
        finally:
            self.b.applied, self.checks, self.memories_read = before

    def write(self, x: Tensor, val: Val, operands: Sequence[Tensor]) -> None:
        if not isinstance(x, Traced) and torch.is_grad_enabled() and any(y.requires_grad for y in operands):
            raise Untraceable(
                f"{self.b.origin} writes a value that requires grad into a tensor from outside the function. "
                "Detach the value, or pass that tensor as an argument"
            )
        if self._noted is not None:
            self.read(x)
            self._noted.written.add(self.traced(x).memory)
        aliasing.write(self.b, self.traced(x), self.b.cast(val, data_type(x.dtype)))

    def _source_of(self, val: Val, known: dict[Val, Any], may_draw: bool) -> tuple[Executable, list[Tensor]] | None:
        """Gives a program for a value, and its inputs, unless an input goes into it that is not `known`."""
        starts, exprs = between([val], lambda _: False)
        draws = any(expr.outputs[0] in drawn for expr in exprs for drawn in self.draws.values())
        if not known.keys() >= set(starts) or (draws and not may_draw):
            return None
        return Executable(extract(starts, [val], symbols=self.symbols)), [known[x] for x in starts]

    def _literals(self) -> dict[Val, Any]:
        return {given.val: given.captured for given in self.inputs if given.is_literal}

    def is_constant(self, x: Tensor) -> bool:
        """Tells whether a tensor depends on no input, so that the function may branch on it."""
        return self._literals().keys() >= set(between([self.read(x)], lambda _: False)[0])

    def _item(self, x: Tensor) -> Number:
        source = self._source_of(self.read(x), self._literals(), may_draw=False)
        if source is None:
            refuse_values(f"the Python number or condition at {callers_line()}")
        number = computed(*source, self.symbols.inputs if self.symbols else ()).item()
        if self.symbols:
            self.known_numbers.append(KnownNumber(*source, number))
        return number

    def settle(self, x: Traced) -> None:
        """Makes a stand-in that a `functools.cache` keeps stand for a real tensor, unless an argument goes into it."""
        known = {given.val: given.captured for given in self.inputs if given.layout is None and not given.is_fetched}
        known = {val: real for val, real in known.items() if real is not None}
        if x.owner is not self or x.requires_grad or x.memory in self._settled:
            return
        with _torch.without_modes(), _torch.without_function_modes():
            if source := self._source_of(self.read(x), known, may_draw=True):
                sizes = self.symbols.inputs if self.symbols else ()
                for position in range(len(sizes)):  # the cache will give the same at any other
                    pinned(self.symbols and self.symbols.input(position))
                real = torch.empty_like(x.geometry.meta(), device=x.device).copy_(computed(*source, sizes))
                self._become(x, self.traced(real))
                self._settled[x.memory] = x, real

    def evaluate(self, x: Traced) -> Tensor:
        """Gives the real tensor behind a stand-in that has outlived its trace."""
        settled, real = self._settled.get(x.memory, (None, None))
        if settled is not x or real is None:
            origin = f", from {x.val.definition.call.origin}," if x.val.definition else ""
            raise RuntimeError(
                f"a tensor{origin} was kept from inside a compiled function, and has no data. Return it instead"
            )
        return real

    # Ops

    def __torch_dispatch__(self, op: OpOverload, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        if not self._within:
            self.note_origin(op.overloadpacket.__name__)
        self._within.append(op)
        try:
            with observer.paused():
                return self._record(op, args, kwargs or {})
        finally:
            self._within.pop()

    def note_origin(self, name: str) -> None:
        node, line = _torch.running_autograd_node(), callers_line()
        if node is None or node is self.outer_node:
            self._lines.setdefault(_torch.autograd_sequence_number(), line)
            self.b.origin = f"{name} at {line}"
        elif "AccumulateGrad" in node.name():
            raise Untraceable(f"backward() is called at {line}. Call it on the compiled function's result instead")
        else:
            self.b.origin = f"{name} in the backward of {self._lines.get(_torch.autograd_sequence_number(node), line)}"

    def _record(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        packet = op.overloadpacket
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if "c10d" in op.namespace:
            raise Untraceable(f"{self.b.origin} is a collective. Use redistribute(), or move it out of the function")
        if packet is aten._local_scalar_dense:
            return self._item(args[0])
        if packet is aten.lift_fresh:
            return self._literal(args[0])
        if packet not in RULES:
            with self:
                result = DECOMPOSITIONS.get(op, op.decompose)(*args, **kwargs)
            if result is not NotImplemented:
                return result if op.is_view or op not in DECOMPOSITIONS else self._unshared(op, result, args)
        if torch.Tag.data_dependent_output in op.tags:
            refuse_values(self.b.origin)
        if _torch.schema(op).is_mutable and (result := self._record_write(op, args, kwargs)) is not NotImplemented:
            return result
        return self._lower(op, args, kwargs)

    def _literal(self, x: Tensor) -> Traced:
        is_number = x.numel() == 1 and not (isinstance(x, Traced) or x.is_meta)
        if is_number:
            val = self.b.full(ours(x.shape), x.item(), data_type(x.dtype))
        else:
            val = self.traced(x, is_literal=True).val
        return self._results(replace(Geometry.of(x), offset=0), [val], x.device, [])

    def _unshared(self, op: OpOverload, result: Any, args: Sequence[Any]) -> Any:
        """Gives each result of a decomposition its own memory, since it may be an operand or a view of one."""
        tensors = tensors_in(result)
        like = torch.ops.aten.empty_like.default
        outline = mapped(lambda x: self._inference.at_current_sizes(like, [[self.traced(x).geometry], {}]), result)
        device = next((x.device for x in tensors), torch.device("cpu"))
        return self._results(outline, list(map(self.read, tensors)), device, tensors_in(args))

    def _record_write(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Records an op that writes its first operand or its `out=` arguments, by the twin that returns them instead.

        Any other op that writes becomes a library call.
        """
        name, schema = op.overloadpacket.__name__, _torch.schema(op)
        operands = tensors_in([args, kwargs])
        if name in ("resize_", "resize_as_"):
            return self._resize(args[0], args[1] if name == "resize_" else args[1].shape, kwargs.get("memory_format"))
        if name == "set_":
            raise Untraceable(f"{self.b.origin} changes a tensor's memory. Make a new tensor instead")
        if (twin := _twin(op)) is None:
            return NotImplemented
        outs = [x.name for x in schema.arguments if x.is_out]
        targets = [kwargs[out] for out in outs] or [args[0]]
        options = {key: value for key, value in kwargs.items() if key not in outs}
        if outs and name in _COMPUTE_IN_TYPE_OF_OUT and options.get("dtype") is None:
            options["dtype"] = targets[0].dtype
        # The twin's defaults may differ.
        defaults = [x.default_value for x in schema.arguments[len(args) :] if not x.kwarg_only]
        with self:
            results = twin(*args, *defaults, **options)
        # One result may be a view of another's target, so all are read before any is written.
        vals = [self.read(result) for result in tensors_in(results)]
        for target, result, val in zip(tensors_in(targets), tensors_in(results), vals, strict=True):
            is_resized = bool(outs) and not target.numel() and result.shape != target.shape
            if torch.Tag.inplace_view in op.tags:
                self._become(target, result)
            elif not torch.can_cast(result.dtype, target.dtype) or (result.shape != target.shape and not is_resized):
                raise RuntimeError(f"{self.b.origin}: {val} does not fit into {self.read(target)}")
            elif is_resized:
                with self:
                    self._become(target, result.to(target.dtype, copy=True))
            else:
                self.write(target, val, operands)
        if not schema.returns:
            return None
        return tuple(targets) if len(targets) > 1 else targets[0]

    def _resize(self, x: Tensor, shape: Sequence[int], memory_format: torch.memory_format | None) -> Tensor:
        """Gives `x` another shape over the same memory. Only empty memory may grow, since no view reads it."""
        if list(shape) == list(x.shape) and memory_format is None:
            return x
        meta = torch.empty(shape, dtype=x.dtype, device="meta", memory_format=memory_format)
        allocated = self.traced(x).memory.geometry.count
        if 0 < allocated < x.storage_offset() + meta.numel():
            raise Untraceable(f"{self.b.origin} needs more memory than the tensor has. Make a new tensor instead")
        with self:
            if not allocated:
                resized = x.new_empty_strided(shape, meta.stride())
            elif x.is_contiguous() and meta.is_contiguous() and meta.numel() == x.numel():
                resized = x.view(shape)
            else:
                resized = x.as_strided(shape, meta.stride())
        self._become(x, self.traced(resized))
        return x

    def _become(self, x: Tensor, other: Traced) -> None:
        if not isinstance(x, Traced) or any(x is given.traced for given in self.inputs):
            raise Untraceable(f"{self.b.origin} changes the shape of an input. Use the op that returns a view instead")
        x.geometry, x.memory, x.val, x.base = other.geometry, other.memory, other.val, other.base
        _torch.take_geometry(x, other)

    def _lower(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        operands = tensors_in([args, kwargs])
        devices = [x.device for x in operands if x.ndim or x.device.type != "cpu"]
        device = _real(torch.device(kwargs.get("device") or next(iter(devices), "cpu")))
        if kwargs.get("generator") is not None:
            raise Untraceable(f"{self.b.origin} has a generator of its own. Leave it out, and use torch.manual_seed")
        plain = ours([args, kwargs])
        val_args, val_kwargs = mapped(self.read, plain)
        geometries = mapped(lambda x: self.traced(x).geometry, plain)
        is_view = op.is_view or op is aten._unsafe_view.default  # only autograd is not told of that one
        memory = self.traced(args[0]).memory if is_view else None
        context = Context(
            self.b, device, self.draws, memory, self._within, self.checks, self._inference, op, geometries
        )
        vals: Any = NotImplemented
        if rule := RULES.get(op.overloadpacket):
            outline = context.out if is_view else context.outline
            vals = rule(context, *val_args, **val_kwargs)
            outline = vars(context).get("out", outline)
        if vals is NotImplemented:
            outline, vals, written = foreign(context, op, args, kwargs, lambda x: self.traced(x).geometry, self.read)
            for target, val in written:
                self.write(target, val, operands)
        return self._results(outline, [vals] if isinstance(vals, Val) else vals, device, operands, memory)

    def _results(
        self,
        outline: Any,
        vals: Sequence[Val],
        device: torch.device,
        operands: Sequence[Tensor],
        memory: Memory | None = None,
    ) -> Any:
        mesh = next((mesh for x in operands if (mesh := mesh_of(self._captured.get(id(x), x))) is not None), None)
        is_local = any(getattr(x, "is_local", False) for x in operands)
        remaining = iter(vals)

        def result(geometry: Geometry) -> Traced:
            val = self.b.rounded(next(remaining), data_type(geometry.dtype))
            if self.symbols and not geometry.is_symbolic and tuple(map(current, val.shape)) == geometry.shape:
                geometry = geometry.stretched(val.shape)
            assert tuple(val.shape) == geometry.shape, f"{self.b.origin} gave {val}, not {geometry.shape}"
            return Traced.of(geometry, device, memory or Memory(val, geometry), val, mesh, is_local)

        return replaced(outline, result, lambda x: x)
