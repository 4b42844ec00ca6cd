"""Records DTensor's own methods in a trace: `redistribute` is a constraint, and the others relabel a shard."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Placement, Replicate

from meshfuser._base import _torch
from meshfuser._base.strides import dense_strides, memory_order
from meshfuser._compiler import dtensors
from meshfuser._core import Cut, Layout, Val
from meshfuser._frontends.pytorch.geometry import Geometry
from meshfuser._frontends.pytorch.recorder import Recorder
from meshfuser._frontends.pytorch.symints import ours
from meshfuser._frontends.pytorch.values import Memory, Traced, TracedDTensor, Untraceable
from meshfuser._ir.subgraphs import between, extract
from meshfuser._ops.placing import Place, Relabel
from meshfuser._sharding.bind import bind
from meshfuser._sharding.decompose import layouts_by_name
from meshfuser._sharding.dtensor_forms import nearest_form
from meshfuser._sharding.propagate import propagate
from meshfuser._sharding.reshard import resolved


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.back = back
        return there(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None


class Methods:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def inferred_layout(self, x: Tensor) -> Layout:
        """Infers the layout that `x` has if no resharding comes earlier than it must.

        Propagation runs only over the ops since the values whose layouts are already known.
        """
        recorder, val = self._recorder, self._recorder.read(x)
        known = recorder.layouts
        if val not in known:
            starts, exprs = between([val], known.__contains__)
            arrivals = {position: known[start] for position, start in enumerate(starts) if start in known}
            definition = extract(starts, [recorder.b.apply(Place(), val)])
            layouts = layouts_by_name(
                propagate(bind(definition, [start.shape for start in starts], {}, arrivals, True))
            )
            known.update(
                (v, layouts[v.name])
                for expr in exprs
                for v in expr.outputs
                if v.name in layouts and layouts[v.name].mesh
            )
        return known.get(val) or recorder.replicated()

    def _layout_of(self, x: Tensor) -> Layout:
        return nearest_form(ours(x.shape), self.inferred_layout(x))

    def _layout_for(
        self, title: str, shape: Sequence[int], mesh: DeviceMesh, placements: Sequence[Placement]
    ) -> Layout:
        self._recorder.note_origin(title)
        return dtensors.layout_for(self._recorder.b.origin, shape, self._recorder.use_mesh(mesh), placements)

    def _applied(self, op: Place, mesh: DeviceMesh | None) -> Callable[[Tensor], Tensor]:
        """Gives a function that records `op` on a tensor. `mesh` is None if the result is no DTensor."""
        recorder = self._recorder

        def apply(x: Tensor) -> Tensor:
            val: Val = recorder.b.apply(op, recorder.read(x))
            assert op.result_layout is not None
            recorder.layouts[val] = op.result_layout
            geometry = Geometry(x.dtype, tuple(val.shape), dense_strides(val.shape, memory_order(ours(x.stride()))))
            memory = recorder.traced(x).memory if isinstance(op, Relabel) else Memory(val, geometry)
            return Traced.of(geometry, x.device, memory, val, mesh, is_local=mesh is None)

        return apply

    def assume(self, x: Any, placements: Sequence[Placement]) -> None:
        """Fixes the placements that `x` is taken to have, instead of inferring them."""
        self._recorder.layouts[self._recorder.read(x)] = self._layout_for(
            "a DTensor", ours(x.shape), x.device_mesh, placements
        )

    def placements(self, x: Tensor) -> tuple[Placement, ...]:
        return dtensors.placements_of(ours(x.shape), self._layout_of(x))

    def redistribute(
        self,
        x: Any,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[Placement] | None = None,
        *,
        async_op: bool = False,
        forward_dtype: torch.dtype | None = None,
        backward_dtype: torch.dtype | None = None,
    ) -> Tensor:
        if placements is None:
            raise RuntimeError("redistribute needs placements")
        mesh = device_mesh or x.device_mesh
        x = x.to(forward_dtype or x.dtype)
        there = Place(layout=self._layout_for("redistribute", ours(x.shape), mesh, placements), is_written=True)
        back = Place(layout=resolved(self._layout_of(x)), is_written=True) if x.requires_grad else there
        undo, dtype = self._applied(back, x.device_mesh), x.dtype
        return _Step.apply(x, self._applied(there, mesh), lambda grad: undo(grad.to(backward_dtype or dtype)).to(dtype))

    def distribute(self, x: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], cause: str) -> Tensor:
        """Makes a DTensor of a tensor that all ranks have."""
        layout = self._layout_for(cause, ours(x.shape), mesh, placements)
        there, back = (Place(layout=layout, is_written=True) for layout in (layout, Layout(layout.mesh)))
        return _Step.apply(x, self._applied(there, mesh), self._applied(back, mesh))

    def _relabelled(
        self, x: Tensor, there: Relabel, gradient_layout: Layout, mesh: DeviceMesh, to_local: bool
    ) -> Tensor:
        whole = Layout(gradient_layout.mesh)
        before, after = (whole, gradient_layout) if to_local else (gradient_layout, whole)
        back = Relabel(layout=before, shape=tuple(ours(x.shape)), becomes=after, is_written=True)
        meshes = (None, mesh) if to_local else (mesh, None)
        return _Step.apply(x, self._applied(there, meshes[0]), self._applied(back, meshes[1]))

    def to_local(self, x: Any, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        mesh, layout = x.device_mesh, self._layout_of(x)
        of_gradient = self._layout_for("to_local", ours(x.shape), mesh, grad_placements or self.placements(x))
        shape = tuple(layout.local_shape(ours(x.shape), mesh.get_rank()))
        there = Relabel(layout=layout, shape=shape, becomes=Layout(layout.mesh), is_written=True)
        return self._relabelled(x, there, of_gradient if grad_placements else resolved(layout), mesh, to_local=True)

    def full_tensor(self, x: Any, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        whole = self.redistribute(x, placements=[Replicate()] * x.device_mesh.ndim)
        return self.to_local(whole, grad_placements=grad_placements)

    def from_local(
        self,
        local_tensor: Tensor,
        device_mesh: DeviceMesh,
        placements: Sequence[Placement],
        run_check: bool,
        shape: Sequence[int] | None = None,
        stride: Sequence[int] | None = None,
        grad_placements: Sequence[Placement] | None = None,
    ) -> Tensor:
        if run_check:
            raise Untraceable("from_local cannot check other ranks within a compiled function. Pass run_check=False")
        shape = ours(shape)
        if shape is None:
            shape = list(ours(local_tensor.shape))
            local = self._layout_for("from_local", shape, device_mesh, placements)
            for cut, parts in zip(local.placements, local.mesh.shape, strict=True):
                if isinstance(cut, Cut):
                    shape[cut.dim] *= parts
        layout = self._layout_for("from_local", shape, device_mesh, placements)
        if (expected := layout.local_shape(shape, device_mesh.get_rank())) != list(ours(local_tensor.shape)):
            raise RuntimeError(
                f"{self._recorder.b.origin}: this rank's part of {layout.describe(shape)} has the shape {expected}, "
                f"but got {list(ours(local_tensor.shape))}"
            )
        of_gradient = (
            self._layout_for("from_local", shape, device_mesh, grad_placements) if grad_placements else resolved(layout)
        )
        there = Relabel(layout=Layout(layout.mesh), shape=tuple(shape), becomes=layout, is_written=True)
        return self._relabelled(local_tensor, there, of_gradient, device_mesh, to_local=False)


class _Active(threading.local):
    methods: Methods | None = None


active = _Active()
TracedDTensor.placements = property(lambda x: active.methods and active.methods.placements(x))  # type: ignore[assignment, method-assign]


def _diverted(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: (getattr(active.methods, name) if active.methods else original)(*args, **kwargs)


@contextmanager
def diverted_to(recorder: Recorder) -> Iterator[None]:
    """Sends this thread's calls of DTensor's methods to a recorder, since no dispatch mode sees them."""
    targets = [(DTensor, name, name) for name in ("redistribute", "to_local", "full_tensor")]
    with ExitStack() as stack:
        for owner, attribute, name in [*targets, (_torch.from_local_function(), "apply", "from_local")]:
            stack.enter_context(mock.patch.object(owner, attribute, _diverted(name, getattr(owner, attribute))))
        stack.enter_context(mock.patch.object(active, "methods", Methods(recorder)))
        yield
