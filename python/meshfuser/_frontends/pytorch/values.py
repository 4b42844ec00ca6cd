"""Defines the stand-ins that a function sees for tensors while it is traced. They have shapes, but no data."""

import itertools
import sys
import threading
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfuser._base import _torch
from meshfuser._base.callers import callers_line
from meshfuser._compiler.dtensors import OwnSpec
from meshfuser._core import Val
from meshfuser._frontends.pytorch.geometry import Geometry
from meshfuser._frontends.pytorch.state.usage import is_infrastructure
from meshfuser._frontends.pytorch.structures import mapped
from meshfuser._frontends.pytorch.symints import theirs

TRACED = "Traced("  # how a stand-in starts when it is made into text


def first_sentence(error: BaseException) -> str:
    """Gives the reason why a call is not compiled, without the advice that follows it."""
    return str(error).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__


class Untraceable(RuntimeError):
    """The function is sound, but is not one fixed program."""


@dataclass(eq=False)
class Memory:
    """Stands for one allocation. Its views share it, and so see each other's writes."""

    val: Val  # what it holds now
    geometry: Geometry  # of the tensor that it was allocated as
    serial: int = field(default_factory=itertools.count().__next__)  # a younger one has a higher


def refuse_values(what: str) -> NoReturn:
    raise Untraceable(
        f"{what} depends on the values of a tensor, which a compiled function cannot branch on or take a size from. "
        "Use torch.where or a mask, or move that line out of the function"
    )


class Owner(Protocol):
    """Declares what stand-ins need of the recorder that made them."""

    hashed: set[int]
    row_sums: dict[Val, Tensor]
    left_sharded: set[Val]
    own_specs: dict[int, OwnSpec]
    arguments: dict[int, tuple[int, Tensor]]

    def read(self, x: Tensor) -> Val: ...

    def evaluate(self, x: "Traced") -> Tensor: ...

    def is_constant(self, x: Tensor) -> bool: ...

    def attribute(self, x: "Traced", name: str) -> Any: ...

    def settle(self, x: "Traced") -> None: ...


class _Current(threading.local):
    recorder: Owner


current = _Current()


class Traced(Tensor):
    owner: Owner
    geometry: Geometry
    memory: Memory
    val: Val
    base: Val  # what its memory held when `val` was worked out
    mesh: Any = None
    is_local: bool = False  # it comes from `to_local` or `full_tensor`
    __torch_function__ = _torch.no_torch_function

    @staticmethod
    def of(
        geometry: Geometry, device: torch.device, memory: Memory, val: Val, mesh: Any, is_local: bool = False
    ) -> "Traced":
        kind = Traced if mesh is None else TracedDTensor
        x = _torch.make_wrapper(
            kind, *theirs((geometry.shape, geometry.strides, geometry.offset)), dtype=geometry.dtype, device=device
        )
        x.geometry, x.memory, x.val, x.base, x.mesh, x.is_local = geometry, memory, val, memory.val, mesh, is_local
        x.owner = current.recorder
        return x

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Runs an op on a stand-in that has outlived its trace, as one in a `functools.cache` does."""
        args, kwargs = mapped(lambda x: x.owner.evaluate(x) if isinstance(x, Traced) else x, [args, kwargs or {}])
        return op(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if is_infrastructure(sys._getframe(1).f_code.co_filename):
            raise AttributeError(name)
        return self.owner.attribute(self, name)

    def __hash__(self) -> int:
        if not is_infrastructure(sys._getframe(1).f_code.co_filename):
            self.owner.hashed.add(id(self))
        return id(self)

    def users_attributes(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in Traced.__annotations__ and name != "_is_param"}

    def retain_grad(self) -> NoReturn:
        raise Untraceable(f"retain_grad() at {callers_line()} needs a gradient from inside a compiled function")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{TRACED}{self.val.type})"

    @property
    def grad(self) -> NoReturn:  # type: ignore[override]
        raise Untraceable("a compiled function cannot read an argument's .grad. Pass that as an argument too")

    def tolist(self) -> NoReturn:
        refuse_values("tolist()")

    def numpy(self, *, force: bool = False) -> NoReturn:
        refuse_values("numpy()")


class TracedDTensor(Traced, DTensor):
    """Passes for a DTensor to `isinstance`. Its placements follow the compiler's rules, and not DTensor's."""

    @property
    def device_mesh(self) -> Any:
        return self.mesh


class OwnDTensor(Tensor):
    """The base of a tensor that has a DTensor's attributes, and handles its own ops."""

    device_mesh = property(lambda x: _torch.dtensor_spec(x).mesh)
    placements = property(lambda x: _torch.dtensor_spec(x).placements)


class WritesBack(Tensor):
    """The base of a copy that passes writes on to its original, and so must be written by torch's own ops."""


class Unread(Tensor):
    """The base of a tensor that has no memory, since ops on another compute it."""

    def read(self) -> Tensor:
        raise NotImplementedError


def assign_data(x: Tensor, value: Tensor) -> None:
    """Does what `x.data = value` means within a trace."""
    if (x.shape, x.dtype, x.device) != (value.shape, value.dtype, value.device):
        raise Untraceable(
            f"{callers_line()} gives a tensor's .data another shape or dtype. Do that outside the function"
        )
    with torch.no_grad():
        x.data.copy_(value)


def mesh_of(x: Tensor) -> Any:
    return getattr(x, "device_mesh", None)
