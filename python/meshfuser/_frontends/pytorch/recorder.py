"""Records the ATen ops that a function dispatches, below autograd, as ops of a definition. It runs none of them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshfuser import _dtensors, _torch
from meshfuser._callers import callers_line
from meshfuser._core import Layout, Val
from meshfuser._executable import Executable
from meshfuser._frontends.pytorch import aliasing
from meshfuser._frontends.pytorch.aten import DECOMPOSITIONS, RULES, Context, data_type, foreign
from meshfuser._frontends.pytorch.builder import Builder
from meshfuser._frontends.pytorch.structures import mapped, tensors_in
from meshfuser._frontends.pytorch.subgraphs import between, extract
from meshfuser._frontends.pytorch.values import Memory, Traced, Untraceable, mesh_of, refuse_values
from meshfuser._inputs import Context as CallContext
from meshfuser._torch import OpOverload

aten = torch.ops.aten


@dataclass(frozen=True)
class Input:
    traced: Traced
    val: Val  # what it holds at first
    layout: Layout | None  # None for a plain tensor
    own_spec: _dtensors.OwnSpec | None
    captured: Tensor | None = None  # the real one, unless it is an argument
    is_literal: bool = False  # `torch.tensor` made it within the function


def meta_like(x: Tensor) -> Tensor:
    with _torch.without_modes():
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _real(device: torch.device) -> torch.device:
    """A model on the meta device is traced as if it were on the CPU."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if device.type == "meta" else device


class Recorder(_torch.TorchDispatchMode):
    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self.b = Builder()
        self.inputs: list[Input] = []
        self.layouts: dict[Val, Layout] = {}  # those that are known
        self.meshes: dict[Any, Any] = {}  # torch's, by ours
        self._names = names  # by id, what to call the tensors that the function may capture
        self._outer_node = _torch.running_autograd_node()  # a real backward may be what makes this trace
        self.checks: list[Val] = []  # of ops that are run only because they may raise
        self.draws: dict[Hashable, Sequence[Val]] = {}
        self._captured: dict[int, Traced] = {}
        self._lines: dict[int, str] = {}  # of the forward ops, by autograd's number
        self._within: list[OpOverload] = []  # an op, the part of its decomposition that is being recorded, and so on

    # Tensors

    def use_mesh(self, mesh: Any) -> Any:
        ours = _dtensors.mesh_of(mesh)
        self.meshes.setdefault(ours, mesh)
        if len(self.meshes) > 1 and any(map(_torch.is_submesh, self.meshes.values())):
            raise Untraceable(
                f"the function mixes the meshes {' and '.join(map(str, self.meshes))}, and one is a slice of a larger "
                "mesh. Place every tensor on that larger mesh, with Replicate() along the other axes"
            )
        return ours

    def replicated(self) -> Layout:
        return Layout(next(iter(self.meshes))) if self.meshes else Layout()

    def stand_in(self, x: Any, name: str, **details: Any) -> Traced:
        if x.layout is not torch.strided or x.is_nested:
            raise Untraceable(f"{name} must be a dense tensor, but is {x.layout}. Call .to_dense()")
        val, mesh, layout = self.b.input(data_type(x.dtype), x.shape, name), mesh_of(x), None
        if mesh is not None:
            self.use_mesh(mesh)
            layout = self.layouts[val] = _dtensors.layout_of(name, x)
        meta = meta_like(x)
        traced = Traced.of(meta, _real(x.device), Memory(val, meta), val, mesh)
        self.inputs.append(Input(traced, val, layout, _dtensors.own_spec(x), **details))
        return traced

    def traced(self, x: Tensor, is_literal: bool = False) -> Traced:
        if isinstance(x, Traced):
            return x
        if id(x) not in self._captured:
            name = self._names.get(id(x), f"constant{len(self._captured)}")
            self._captured[id(x)] = self.stand_in(x, name, captured=x, is_literal=is_literal)
        return self._captured[id(x)]

    def read(self, x: Tensor) -> Val:
        return aliasing.read(self.b, self.traced(x))

    def _write(self, x: Tensor, val: Val, operands: Sequence[Tensor]) -> None:
        if not isinstance(x, Traced) and torch.is_grad_enabled() and any(y.requires_grad for y in operands):
            raise Untraceable(
                f"{self.b.origin} writes a value that requires grad into a tensor from outside the function. "
                "Detach the value, or pass that tensor as an argument"
            )
        aliasing.write(self.b, self.traced(x), self.b.cast(val, data_type(x.dtype)))

    def _item(self, x: Tensor) -> Any:
        """A value that no input went into is worked out now."""
        val, literals = self.read(x), {given.val: given.captured for given in self.inputs if given.is_literal}
        starts, exprs = between([val], lambda _: False)
        if not literals.keys() >= set(starts) or any(
            expr.outputs[0] in drawn for expr in exprs for drawn in self.draws.values()
        ):
            refuse_values(f"the Python number or condition at {callers_line()}")
        operands = [literals[start] for start in starts]
        return Executable(extract(starts, [val])).run(operands, CallContext(fuses=False))[0].item()

    # Ops

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._within:
            self.note_origin(op.overloadpacket.__name__)
        self._within.append(op)
        try:
            return self._record(op, args, kwargs or {})
        finally:
            self._within.pop()

    def note_origin(self, name: str) -> None:
        node, line = _torch.running_autograd_node(), callers_line()
        if node is None or node is self._outer_node:
            self._lines.setdefault(_torch.autograd_sequence_number(), line)
            self.b.origin = f"{name} at {line}"
        elif "AccumulateGrad" in node.name():
            raise Untraceable(f"backward() is called at {line}. Call it on the compiled function's result instead")
        else:
            self.b.origin = f"{name} in the backward of {self._lines.get(_torch.autograd_sequence_number(node), line)}"

    def _record(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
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
        val = self.b.full(x.shape, x.item(), data_type(x.dtype)) if is_number else self.traced(x, is_literal=True).val
        return self._results(meta_like(x), [val], x.device, [])

    def _unshared(self, op: OpOverload, result: Any, args: Any) -> Any:
        """A decomposition may hand back an operand, or a view, where the op makes a new tensor."""
        tensors = tensors_in(result)
        metas = mapped(lambda x: torch.empty_like(self.traced(x).meta), result)
        device = next((x.device for x in tensors), torch.device("cpu"))
        return self._results(metas, list(map(self.read, tensors)), device, tensors_in(args))

    def _record_write(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """An op that has a twin which returns what it would write."""
        name, operands = op.overloadpacket.__name__, tensors_in([args, kwargs])
        outs = [x.name for x in _torch.schema(op).arguments if x.is_out]
        twin = op.overloadpacket if outs else getattr(aten, name.removesuffix("_").replace("__i", "__"), None)
        if name in ("resize_", "resize_as_", "set_"):
            raise Untraceable(f"{self.b.origin} changes a tensor's memory. Make a new tensor instead")
        if op.namespace != "aten" or twin is None or (twin is op.overloadpacket and not outs) or name == "polygamma_":
            return NotImplemented
        targets = [kwargs[out] for out in outs] or args[0]
        twin = {"normal_": aten.normal_functional}.get(name, twin)
        # The twin's defaults may differ.
        defaults = [x.default_value for x in _torch.schema(op).arguments[len(args) :] if not x.kwarg_only]
        with self:
            results = twin(*args, *defaults, **{key: value for key, value in kwargs.items() if key not in outs})
        for target, result in zip(tensors_in(targets), tensors_in(results), strict=True):
            if torch.Tag.inplace_view in op.tags or (outs and not target.numel()):
                self._become(target, result)
            elif result.shape != target.shape or not torch.can_cast(result.dtype, target.dtype):
                raise RuntimeError(f"{self.b.origin}: {self.read(result)} does not fit into {self.read(target)}")
            else:
                self._write(target, self.read(result), operands)
        if outs:
            return tuple(targets) if len(outs) > 1 else targets[0]
        return targets if isinstance(targets, Tensor) else None  # an op on a list returns nothing

    def _become(self, x: Tensor, other: Traced) -> None:
        if not isinstance(x, Traced) or any(x is given.traced for given in self.inputs):
            raise Untraceable(f"{self.b.origin} changes the shape of an input. Use the op that returns a view instead")
        x.meta, x.memory, x.val, x.base = other.meta, other.memory, other.val, other.base
        _torch.take_geometry(x, other.meta)

    def _lower(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = tensors_in([args, kwargs])
        devices = [x.device for x in operands if x.ndim or x.device.type != "cpu"]
        device = _real(torch.device(kwargs.get("device") or next(iter(devices), "cpu")))
        if kwargs.get("generator") is not None:
            raise Untraceable(f"{self.b.origin} has a generator of its own. Leave it out, and use torch.manual_seed")
        val_args, val_kwargs = mapped(self.read, [args, kwargs])
        meta_args, meta_kwargs = mapped(lambda x: self.traced(x).meta, [args, kwargs])
        memory = self.traced(args[0]).memory if op.is_view else None
        context = Context(self.b, device, self.draws, memory, self._within, self.checks)
        vals: Any = NotImplemented
        if rule := RULES.get(op.overloadpacket):
            metas = context.infer(op, meta_args, meta_kwargs)
            vals = rule(context, *val_args, **val_kwargs)
        if vals is NotImplemented:
            metas, vals, written = foreign(context, op, args, kwargs, lambda x: self.traced(x).meta, self.read)
            for target, val in written:
                self._write(target, val, operands)
        return self._results(metas, [vals] if isinstance(vals, Val) else vals, device, operands, memory)

    def _results(
        self,
        metas: Any,
        vals: Sequence[Val],
        device: torch.device,
        operands: Sequence[Tensor],
        memory: Memory | None = None,
    ) -> Any:
        mesh = next((mesh for x in operands if (mesh := mesh_of(x)) is not None), None)
        is_local, remaining = any(getattr(x, "is_local", False) for x in operands), iter(vals)

        def result(meta: Tensor) -> Traced:
            val = self.b.rounded(next(remaining), data_type(meta.dtype))
            assert val.shape == list(meta.shape), f"{self.b.origin} gave {val}, not {meta.shape}"
            return Traced.of(meta, device, memory or Memory(val, meta), val, mesh, is_local)

        return mapped(result, metas)
