"""Defines a tensor that may have any layout, such as 9 heads on 2 ranks, and that ops treat as the full tensor."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement

from meshfuser._base import _torch
from meshfuser._comm.failures import FailingTogether
from meshfuser._frontends.pytorch import dtensor_methods
from meshfuser._frontends.pytorch.compiled import Compiled
from meshfuser._frontends.pytorch.structures import mapped, tensors_in
from meshfuser._frontends.pytorch.trace import Outputs
from meshfuser._frontends.pytorch.values import OwnDTensor, Untraceable, assign_data, refuse_values
from meshfuser._models import by_shard
from meshfuser._models.checkpoints import boxes
from meshfuser._models.data_parallel import eager
from meshfuser._models.data_parallel.store import STORES
from meshfuser._models.spec import Spec, from_first_rank, shard_of, spec_of
from meshfuser._models.views import View, view_of

aten = torch.ops.aten
# They look only at an operand's dtype and device.
_FACTORIES = {aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty_strided}


class _ModelCode(threading.local):
    depth = 0
    hiding = 0


_model_code = _ModelCode()


@contextmanager
def running_a_model() -> Iterator[None]:
    """Marks a block as a model's own code.

    There the transpose of a matrix stays sharded, so that `F.linear` does not gather its weight. And a parameter is no
    DTensor to `isinstance`, or code that was written for another way of sharding would work on its local part.
    """
    _model_code.depth += 1
    try:
        yield
    finally:
        _model_code.depth -= 1


@contextmanager
def hiding_shards() -> Iterator[None]:
    """Makes a parameter no DTensor to `isinstance`, for a library's code that would otherwise go by its placements."""
    _model_code.hiding += 1
    try:
        yield
    finally:
        _model_code.hiding -= 1


def _reported_class(x: Tensor) -> type:
    return Sharded if _model_code.depth or _model_code.hiding else _ShardedDTensor


@lru_cache(256)
def _compiled(function: Callable[..., Any], gathers: bool = True) -> Compiled:
    return Compiled(function, Outputs(gathers=gathers), watched=None)


def _cloned(x: Tensor) -> Tensor:
    return x.clone()


def _whole(x: Any) -> Any:
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def _redistributed(x: Any, *args: Any, **kwargs: Any) -> Tensor:
    return x.redistribute(*args, **kwargs)


def _norms(tensors: Sequence[Tensor], order: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(x, order, dtype=dtype) for x in tensors]


def _run_compiled(op: _torch.OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Compiles and runs an op. It gives NotImplemented if tracing fails, as when a shape depends on values."""
    compiled = _compiled(op)
    with FailingTogether(lambda: compiled.ranks(args, kwargs)):
        try:
            call, *arguments = compiled.prepare(args, kwargs)
        except (Untraceable, NotImplementedError):
            return NotImplemented
        return call(*arguments)  # type: ignore[arg-type]


def _run_on_whole_copies(op: _torch.OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an op as one process would. Random values are the first rank's."""
    sharded = {id(x): x for x in tensors_in([args, kwargs]) if spec_of(x)}
    wholes = {key: x.full_tensor() for key, x in sharded.items()}
    whole_args, whole_kwargs = mapped(lambda x: wholes.get(id(x), x), [args, kwargs])
    result = op(*whole_args, **whole_kwargs)
    written = by_shard.written_tensors(op, args, kwargs)
    if torch.Tag.nondeterministic_seeded in op.tags:
        mesh = next(iter(sharded.values())).device_mesh
        for x in [wholes.get(id(x), x) for x in written] or tensors_in(result):
            x.copy_(from_first_rank(x, mesh))
    for x in written:
        if id(x) in sharded:
            if result is wholes[id(x)]:
                result = x
            x.copy_(wholes[id(x)])
    return result


def _is_within_a_call() -> bool:
    return bool(_model_code.depth or _torch.running_autograd_node())


def _run_apart(op: _torch.OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an op on data-parallel tensors and a rank's own values. Without those, it gives NotImplemented."""
    is_on_lists = op.overloadpacket.__name__.startswith(("_foreach_", "_fused_", "_amp_"))
    if written := [x for x in by_shard.written_tensors(op, args, kwargs) if eager.is_data_parallel(x)]:
        if _model_code.depth and any(x.ndim and not eager.is_data_parallel(x) for x in tensors_in([args, kwargs])):
            eager.refuse_writing(f"a parameter of shape {list(written[0].shape)}")
        if torch.is_grad_enabled() and written[0].requires_grad and not eager.are_alike(op, args, kwargs):
            raise RuntimeError(
                f"{op.overloadpacket.__name__} would write each rank's own values into its part of a tensor that comes "
                "from a data-parallel parameter. Use the op that returns a new tensor"
            )
        return NotImplemented
    with torch.no_grad():
        if _is_within_a_call():
            if (result := eager.run(op, args, kwargs)) is not NotImplemented:
                return result
            is_own = eager.has_own_tensors([args, kwargs])
        else:
            is_own = not is_on_lists and not eager.are_alike(op, args, kwargs)
        return _run_on_whole_copies(op, args, kwargs) if is_own else NotImplemented


class _Gathered(torch.autograd.Function):
    """Gathers a data-parallel tensor. Its gradient is this rank's own, so all of that must go back."""

    @staticmethod
    def forward(ctx: object, x: Tensor) -> Tensor:
        return _compiled(_cloned)(x.detach())

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> Tensor:
        return gradient


class Sharded(OwnDTensor):
    """Holds a sharded tensor. Pointwise ops keep it sharded, views write back, and other ops give replicated tensors.

    It is no subclass of DTensor, whose objects are laid out differently, so that a parameter can become one in place.
    """

    __torch_function__ = _torch.no_torch_function

    if _torch.DISPATCHES_TO_DTENSOR_SUBCLASSES:
        __class__ = property(_reported_class, lambda x, kind: None)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        packet = op.overloadpacket
        if View in types:
            return View.__torch_dispatch__(op, types, args, kwargs)
        if op.is_view:
            return args[0]._view(op, *args[1:], **kwargs)
        is_data_parallel = STORES and any(map(eager.is_data_parallel, tensors_in([args, kwargs])))
        if packet is aten.new_empty_strided and list(args[1]) == list(args[0].shape):
            op, args = aten.empty_like.default, args[:1]  # autograd's copy of a gradient that a hook has kept
        elif packet is aten.new_empty and "device" in kwargs and list(args[1]) == list(args[0].shape):
            spec = _torch.dtensor_spec(args[0])  # torch.distributed.checkpoint.async_save makes its copy this way
            return spec.wrap(op(shard_of(args[0]), spec.local_shape, **kwargs))
        elif packet in _FACTORIES:
            return op(shard_of(args[0]), *args[1:], **kwargs)
        if is_data_parallel and (result := _run_apart(op, args, kwargs)) is not NotImplemented:
            return result
        if (result := by_shard.run(op, args, kwargs)) is not NotImplemented:
            return result
        if packet is aten._foreach_norm:
            return _norms(*args, **kwargs)
        if op is aten.set_.source_Tensor and spec_of(args[0]):
            args[0].data = args[1]
            return args[0]
        if torch.Tag.inplace_view in op.tags or packet is aten.set_:
            raise RuntimeError(f"{packet.__name__} does not go with a sharded tensor. Use .data = or .full_tensor()")
        with torch.no_grad():
            if torch.Tag.nondeterministic_seeded not in op.tags:
                result = _run_compiled(op, args, kwargs)
            return _run_on_whole_copies(op, args, kwargs) if result is NotImplemented else result

    def _view(self, op: _torch.OpOverload, *args: Any, **kwargs: Any) -> Any:
        spec = _torch.dtensor_spec(self)
        local = shard_of(self)
        if op.overloadpacket in (aten.detach, aten.alias):
            return spec.wrap(local)
        if op is aten.t.default and self.ndim == 2 and (_model_code.depth or spec.strides):
            return spec.transposed(self.stride()).wrap(local.t())
        is_apart = spec.is_data_parallel and _is_within_a_call()
        if is_apart and (result := eager.run(op, (self, *args), kwargs)) is not NotImplemented:
            return result
        return view_of(op, self, *args, **kwargs)

    @property
    def data(self) -> Tensor:
        return _torch.TensorBase.data.__get__(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        if dtensor_methods.active.methods:
            assign_data(self, value)
            return
        spec = _torch.dtensor_spec(self).resized(value.shape)
        value = value.detach()
        if type(value) is Tensor and value.untyped_storage().nbytes() > value.nbytes:
            warnings.warn(
                "a sharded parameter copies what is assigned to its .data, so it does not follow the larger tensor "
                "which that is a view of. Assign it again after each write to that tensor",
                stacklevel=2,
            )
        local = shard_of(value) if spec_of(value) == spec else spec.part_of(_whole(value))
        if value.shape != self.shape and self.requires_grad:
            _torch.forget_accumulator(self)
        _torch.set_data(self, spec.wrap(local))
        _torch.fill_dtensor(self, local, spec)

    def __setitem__(self, index: Any, value: Any) -> None:
        """Overwrites some elements. That needs nothing of the other ranks' parts."""
        if dtensor_methods.active.methods or (torch.is_grad_enabled() and self.requires_grad):
            super().__setitem__(index, value)
            return
        whole = _torch.dtensor_spec(self).spread(shard_of(self))
        index, value = _whole(index), _whole(value)
        whole[index] = value
        self.copy_(whole)

    def tolist(self) -> Any:
        if dtensor_methods.active.methods:
            refuse_values("tolist()")
        return _whole(self.detach()).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if dtensor_methods.active.methods:
            refuse_values("numpy()")
        return self.detach().view(self.shape).numpy(force=force)

    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """Gives this rank's part, outside autograd."""
        methods = dtensor_methods.active.methods
        return methods.to_local(self, grad_placements=grad_placements) if methods else shard_of(self)

    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        methods = dtensor_methods.active.methods
        if methods:
            return methods.full_tensor(self)
        return _Gathered.apply(self) if eager.is_data_parallel(self) else _compiled(_cloned)(self)

    def redistribute(self, *args: Any, **kwargs: Any) -> Any:
        if methods := dtensor_methods.active.methods:
            return methods.redistribute(self, *args, **kwargs)
        return _compiled(_redistributed, gathers=False)(self, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        return nn.Parameter(twin, self.requires_grad) if isinstance(self, nn.Parameter) else twin

    def _refuse_saving(self, *args: object) -> NoReturn:
        raise RuntimeError("a rank holds only part of this tensor. Save it with meshfuser.save, or from .full_tensor()")

    __reduce_ex__ = _refuse_saving

    # Without these, torch.distributed.checkpoint would go by the placements.
    __create_write_items__ = boxes.write_items
    __create_chunk_list__ = boxes.chunks
    __get_tensor_shard__ = boxes.box_at

    def __repr__(self) -> str:  # type: ignore[override]
        spec = _torch.dtensor_spec(self)
        return f"Sharded({spec.layout.describe(spec.shape)}, here {shard_of(self)})"


class _ShardedDTensor(Sharded, DTensor):
    """Serves as the `__class__` that a Sharded reports, which makes it a DTensor to `isinstance`."""


def _set_plain_data(parameter: Tensor, value: Any) -> None:
    """Stands in for the setter of `Parameter.data`, which would take a Sharded's lack of memory and later crash."""
    _torch.TensorBase.data.__set__(parameter, _whole(value.detach()) if type(value) is Sharded else value)


nn.Parameter.data = property(_torch.TensorBase.data.__get__, _set_plain_data)  # type: ignore[assignment]
Spec.tensor_class = Sharded
_torch.allow_foreach(Sharded)
_torch.take_full_state_by_copy(Sharded)


def as_sharded(x: Tensor, spec: Spec) -> Tensor:
    """Keeps this rank's part of a replicated tensor. A tensor that is sharded already stays as it is."""
    return x if spec_of(x) else spec.wrap(spec.part_of(x).to(spec.mesh.device_type))


def shard_state(optimizer: torch.optim.Optimizer, parameters: Iterable[Tensor]) -> None:
    """Shards the state that an optimizer has for these parameters, where it has their full shapes."""
    states = vars(optimizer).get("state", {})  # one whose constructor failed has none
    for parameter in parameters:
        if (spec := spec_of(parameter)) and (state := states.get(parameter)):
            for name, x in state.items():
                if isinstance(x, Tensor) and x.shape == parameter.shape and not x.is_meta:
                    state[name] = as_sharded(x, spec)
