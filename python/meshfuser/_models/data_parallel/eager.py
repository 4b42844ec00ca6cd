"""Runs eager ops on the parameters of a data-parallel model, whose other operands are each rank's own."""

import hashlib
from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor

from meshfuser._base import _torch
from meshfuser._base.dtypes import Number
from meshfuser._comm.world import world
from meshfuser._compiler import dtensors
from meshfuser._frontends.pytorch.structures import mapped, tensors_in
from meshfuser._models.data_parallel.members import Member
from meshfuser._models.data_parallel.store import STORES, Store
from meshfuser._models.spec import Spec, shard_of, spec_of
from meshfuser._models.views import as_views


def is_data_parallel(x: Tensor) -> bool:
    return (spec := spec_of(x)) is not None and spec.is_data_parallel


def refuse_writing(name: str) -> NoReturn:
    raise RuntimeError(
        f"the model writes to {name} within a call, but a data-parallel rank holds only a part of it, and the ranks "
        "would write different values. Make it a buffer, or write to it between calls"
    )


class _ReadOnly:
    """Serves as the `Source` of a gathered parameter's views, and refuses writes to them."""

    def __init__(self, name: str) -> None:
        self._name = name

    def refresh(self) -> None:
        pass

    def write_back(self) -> None:
        refuse_writing(self._name)


def _owner(x: Tensor) -> tuple[Store, Member] | None:
    return next(((store, member) for store in STORES if (member := store.member_in(x))), None)


def _working(x: Tensor, store: Store, member: Member) -> Tensor:
    """Gives a parameter, or its transpose, as this rank's replica works on it."""
    with store.in_backward() if _torch.running_autograd_node() else store.in_forward():
        (local,) = store.fetch((member.number,)) if member.cut_axes else [shard_of(member.parameter).detach()]
    spec: Spec | None = member.working
    if x.stride() != member.parameter.stride() or x.shape != member.shape:
        spec, local = spec and spec.transposed(member.parameter.stride()), local.t()
    return spec.wrap(local) if spec else local


def run(op: _torch.OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an op that writes no parameter within this rank's replica, or gives NotImplemented if it needs all ranks."""
    owners = {id(x): _owner(x) for x in tensors_in([args, kwargs]) if is_data_parallel(x)}
    if not all(owners.values()):
        return NotImplemented

    def working(x: Tensor) -> Tensor:
        return _working(x, *owner) if (owner := owners.get(id(x))) else x

    own_args, own_kwargs = mapped(working, [args, kwargs])
    if op.is_view and (owner := owners[id(args[0])]):
        whole = own_args[0].full_tensor() if spec_of(own_args[0]) else own_args[0]
        return as_views(op(whole, *own_args[1:], **own_kwargs), _ReadOnly(owner[1].name))
    return op(*own_args, **own_kwargs)


def has_own_tensors(operands: object) -> bool:
    """Tells whether an op has tensors among its operands whose values may be each rank's own."""
    return not all(map(is_data_parallel, tensors_in(operands)))


def are_alike(op: _torch.OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Tells whether all ranks have given an op the same operands besides the sharded ones. All must ask.

    Only then may each apply it to its own shard. Numbers are compared, and larger tensors are taken to differ.
    """
    tensors = tensors_in([args, kwargs])
    plain = [x for x in tensors if not is_data_parallel(x)]
    if any(x.ndim for x in plain):
        return False
    options = [x for x in kwargs.values() if not isinstance(x, bool)]
    numbers = [x for x in [*args, *options] if isinstance(x, Number)] + [x.item() for x in plain]
    mesh = next(x.device_mesh for x in tensors if is_data_parallel(x))
    if not numbers or not (group := world().group(dtensors.mesh_of(mesh).ranks)):
        return True
    with world().turn(group) as check:
        check.wish(int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()) | 1)
        world().confirm(group, f"applies {op.overloadpacket.__name__} to a data-parallel tensor, as every rank must")
        return bool(check.common_wish())
