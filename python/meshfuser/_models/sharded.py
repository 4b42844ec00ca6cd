"""A DTensor that can lie in any layout, such as 9 heads on 2 ranks, and that optimizers can work on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.tensor import Replicate, Shard

from meshfuser import _dtensors, _torch
from meshfuser._core import Cut
from meshfuser._frontends.pytorch import dtensor_methods
from meshfuser._frontends.pytorch.compiled import Compiled
from meshfuser._frontends.pytorch.structures import mapped, tensors_in
from meshfuser._frontends.pytorch.trace import Outputs
from meshfuser._frontends.pytorch.values import OwnDTensor
from meshfuser._runtime.packing import Pieces
from meshfuser._runtime.watch import Waiting
from meshfuser._runtime.world import world
from meshfuser._sharding.dtensor_forms import split_factors

aten = torch.ops.aten
# Besides the pointwise ops, those whose result on a shard is a shard of their result.
_BY_SHARD = {
    *(aten.detach, aten.alias, aten.clone, aten._to_copy, aten.copy_, aten.fill_, aten.zero_),
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
}


@dataclass(frozen=True)
class Spec(_dtensors.OwnSpec):
    shape: tuple[int, ...]

    @cached_property
    def placements(self) -> tuple[Any, ...]:
        """Where DTensor has no words for the layout, they say only which axes are shared out."""
        if split_factors(self.shape, self.layout) is not None:
            return _dtensors.placements_of(self.shape, self.layout)
        return tuple(Shard(p.dim) if isinstance(p, Cut) else Replicate() for p in self.layout.placements)

    @cached_property
    def region(self) -> list[list[tuple[int, int]]]:
        """Along each axis, the runs of indices that this rank holds."""
        return self.layout.region(self.shape, self.mesh.get_rank())

    @property
    def local_shape(self) -> list[int]:
        return [sum(end - begin for begin, end in runs) for runs in self.region]

    def part_of(self, whole: Tensor) -> Tensor:
        return Pieces([self.region], self.shape, whole.device).pack(whole).view(self.local_shape)

    def wrap(self, local: Tensor) -> Tensor:
        x = _torch.make_wrapper(Sharded, self.shape, dtype=local.dtype, device=local.device)
        _torch.fill_dtensor(x, local, self)
        return x


def spec_of(x: Tensor) -> Spec | None:
    return _torch.dtensor_spec(x) if isinstance(x, Sharded) else None


def shard_of(x: Tensor) -> Tensor:
    return _torch.local_tensor(x) if _dtensors.is_dtensor(x) else x


def model_mesh(model: torch.nn.Module) -> Any:
    """Finds the mesh that `parallelize` was given for this model, or for one inside it."""
    return next((vars(x)["_meshfuser_mesh"]() for x in model.modules() if "_meshfuser_mesh" in vars(x)), None)


def from_first_rank(x: Tensor, mesh: Any) -> Tensor:
    group = tuple(sorted(_dtensors.mesh_of(mesh).ranks))
    if len(group) == 1 or not x.numel():
        return x
    mine, result = x.reshape(-1).contiguous(), x.new_empty(x.shape)
    source, counts = mine if world().rank == group[0] else mine[:0], [len(mine)] + [0] * (len(group) - 1)
    transport = world().transport(group, x.device)
    with Waiting("a broadcast", group):
        transport.all_gather(source, result.view(-1), counts)()
    return result


@lru_cache(256)
def _compiled(function: Callable[..., Any], gathers: bool = True) -> Compiled:
    return Compiled(function, Outputs(gathers=gathers))


def _cloned(x: Tensor) -> Tensor:
    return x.clone()


def _redistributed(x: Any, *args: Any, **kwargs: Any) -> Tensor:
    return x.redistribute(*args, **kwargs)


class Sharded(OwnDTensor):
    """Pointwise ops keep it sharded. Any other op is compiled, and gives whole, plain tensors."""

    __torch_function__ = _torch.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.new_empty_strided.default and list(args[1]) == list(args[0].shape):
            op, args = aten.empty_like.default, args[:1]  # autograd's copy of a gradient that a hook has kept
        operands, is_write = tensors_in([args, kwargs]), _torch.schema(op).is_mutable
        spec = next(filter(None, map(spec_of, operands)))
        is_pointwise = torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
        fits = all(
            spec_of(x) == spec or (not _dtensors.is_dtensor(x) and (not x.ndim or x.shape == spec.shape))
            for x in operands
        )
        if (
            (is_pointwise or op.overloadpacket in _BY_SHARD)
            and fits
            and "out" not in kwargs
            and (spec_of(args[0]) or not is_write)
        ):
            local_args, local_kwargs = mapped(
                lambda x: shard_of(x) if spec_of(x) or not x.ndim else spec.part_of(x), [args, kwargs]
            )
            result = op(*local_args, **local_kwargs)
            return args[0] if is_write else mapped(spec.wrap, result)
        with torch.no_grad():
            return _compiled(op)(*args, **kwargs)

    def to_local(self, *, grad_placements: Sequence[Any] | None = None) -> Tensor:
        """Outside autograd."""
        methods = dtensor_methods.active.methods
        return methods.to_local(self, grad_placements=grad_placements) if methods else shard_of(self)

    def full_tensor(self, *, grad_placements: Sequence[Any] | None = None) -> Tensor:
        methods = dtensor_methods.active.methods
        return methods.full_tensor(self) if methods else _compiled(_cloned)(self)

    def redistribute(self, *args: Any, **kwargs: Any) -> Any:
        if methods := dtensor_methods.active.methods:
            return methods.redistribute(self, *args, **kwargs)
        return _compiled(_redistributed, gathers=False)(self, *args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], Spec | None]:
        return [_torch.DTENSOR_ATTRIBUTES[0]], spec_of(self)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], spec: Spec, *geometry: Any) -> Tensor:
        return spec.wrap(*inner.values())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return memo.setdefault(id(self), torch.nn.Parameter(twin, self.requires_grad) if is_parameter else twin)

    def _refuse_saving(self, *args: Any) -> NoReturn:
        raise RuntimeError("a rank holds only part of this tensor. Save it with meshfuser.save, or from .full_tensor()")

    # Pickling, and torch.distributed.checkpoint, which would go by the placements.
    __reduce_ex__ = __create_write_items__ = __create_chunk_list__ = _refuse_saving

    def __repr__(self) -> str:
        spec = _torch.dtensor_spec(self)
        return f"Sharded({spec.layout.describe(spec.shape)}, here {shard_of(self)})"
