"""The tensors that a function sees while it is traced. They have shapes, but no data."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfuser import _torch
from meshfuser._core import Val


class Untraceable(RuntimeError):
    """The function is sound, but is not one fixed program."""


@dataclass(eq=False)
class Memory:
    """One allocation. Its views share it, and so see each other's writes."""

    val: Val  # what it holds now
    meta: Tensor  # the tensor that it was allocated as


def refuse_values(what: str) -> NoReturn:
    raise Untraceable(
        f"{what} depends on the values of a tensor, which a compiled function cannot branch on or take a size from. "
        "Use torch.where or a mask, or move that line out of the function"
    )


class Traced(Tensor):
    meta: Tensor  # on the meta device, with its shape and strides
    memory: Memory
    val: Val
    base: Val  # what its memory held when `val` was worked out
    mesh: Any = None
    is_local = False  # it comes from `to_local` or `full_tensor`
    __torch_function__ = _torch.no_torch_function

    @staticmethod
    def of(meta: Tensor, device: torch.device, memory: Memory, val: Val, mesh: Any, is_local: bool = False) -> "Traced":
        kind = Traced if mesh is None else TracedDTensor
        x = _torch.make_wrapper(kind, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=device)
        x.meta, x.memory, x.val, x.base, x.mesh, x.is_local = meta, memory, val, memory.val, mesh, is_local
        return x

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(
            f"{op} got a tensor that was kept from inside a compiled function, and has no data. Return it instead"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({self.val.type})"

    @property
    def grad(self) -> NoReturn:  # type: ignore[override]
        raise Untraceable("a compiled function cannot read an argument's .grad. Pass that as an argument too")

    def tolist(self) -> NoReturn:
        refuse_values("tolist()")

    def numpy(self, *, force: bool = False) -> NoReturn:
        refuse_values("numpy()")


class TracedDTensor(Traced, DTensor):
    """A DTensor to `isinstance`. Its placements are not decided by DTensor's rules, but by the compiler's."""

    @property
    def device_mesh(self) -> Any:
        return self.mesh


class _LikeDTensor(Tensor):
    device_mesh = property(lambda x: _torch.dtensor_spec(x).mesh)
    placements = property(lambda x: _torch.dtensor_spec(x).placements)


# The base of a DTensor that handles its own ops.
OwnDTensor: Any = DTensor if _torch.DISPATCHES_TO_DTENSOR_SUBCLASSES else _LikeDTensor


def mesh_of(x: Tensor) -> Any:
    return getattr(x, "device_mesh", None)
