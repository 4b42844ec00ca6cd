"""Defines the table of rules, and the context that a rule is given."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch

from meshfuser._base import _torch
from meshfuser._base.dtypes import DATA_TYPE, TORCH_DTYPE, Number
from meshfuser._base.symbols import is_symbolic, pinned
from meshfuser._core import DataType, Val
from meshfuser._frontends.pytorch.builder import Builder
from meshfuser._frontends.pytorch.geometry import geometries_in
from meshfuser._frontends.pytorch.inference import Inference
from meshfuser._frontends.pytorch.values import Memory, Untraceable, refuse_values
from meshfuser._ir.op import Op
from meshfuser._ops.checks import Require

# A rule takes a Context and then the op's arguments, with values for tensors. It gives a value for each tensor among
# the results, in any dtype that rounds to the right one; or NotImplemented, which makes the op a library call.
Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[Any, Callable[..., Any]] = {}
Operand = Val | Number


def rule(names: str) -> Callable[[Rule], Rule]:
    """Makes a decorator that registers a rule for every overload of the named ATen ops."""

    def register(function: Rule) -> Rule:
        RULES.update({getattr(torch.ops.aten, name): function for name in names.split()})
        return function

    return register


def data_type(dtype: torch.dtype) -> DataType:
    if dtype not in DATA_TYPE:
        raise Untraceable(f"a compiled function cannot hold a tensor of {dtype}. Convert it outside the function")
    return DATA_TYPE[dtype]


@functools.cache
def _takes_device(op: _torch.OpOverload) -> bool:
    return any(x.name == "device" and x.kwarg_only for x in _torch.schema(op).arguments)


def on_device(op: _torch.OpOverload, kwargs: dict[str, Any], device: torch.device | str) -> dict[str, Any]:
    if not _takes_device(op):
        return kwargs
    return {name: value for name, value in kwargs.items() if name != "pin_memory"} | {"device": torch.device(device)}


@dataclass
class Context:
    b: Builder
    device: torch.device
    draws: dict[Hashable, Sequence[Val]]
    memory: Memory | None  # that of a view's operand
    within: Sequence[_torch.OpOverload]  # the ops that are being recorded, outermost first
    checks: list[Val]  # of ops that are run only because they may raise
    inference: Inference
    op: _torch.OpOverload
    arguments: list[Any]  # its positional and its keyword arguments, with geometries for tensors

    @cached_property
    def outline(self) -> Any:
        """Gives the geometries of the results at the current sizes. Only their dtypes and orders hold at others."""
        args, kwargs = self.arguments
        if self.op is torch.ops.aten.index.Tensor and any(x.dtype is torch.bool for x in geometries_in(args[1])):
            refuse_values(f"the shape of {self.b.origin}")
        return self.inference.at_current_sizes(self.op, [args, on_device(self.op, kwargs, "meta")])

    @cached_property
    def out(self) -> Any:
        """Gives the geometries of the results, which for symbolic sizes takes longer than their `outline`."""
        args, kwargs = self.arguments
        return self.inference.exact(self.op, [args, on_device(self.op, kwargs, "meta")])

    @property
    def shape(self) -> list[int]:
        """Gives the shape of the first result."""
        return list(geometries_in(self.out)[0].shape)

    @property
    def ndim(self) -> int:
        return len(geometries_in(self.outline)[0].shape)

    @cached_property
    def dtype(self) -> DataType:
        return data_type(geometries_in(self.outline)[0].dtype)

    def require(self, x: Val, holds: Val, message: str) -> None:
        """Makes every rank raise when the program runs, unless `holds` is true for each element of `x`."""
        self.checks.append(self.b.apply(Require(f"{self.b.origin}: {message}"), x, holds))

    def require_probabilities(self, x: Val | float, name: str) -> None:
        message = f"all elements of {name} should be between 0 and 1, but got {{value}}. Apply a sigmoid, or clamp them"
        if isinstance(x, Val):
            self.require(x, self.b.logical_and(self.b.ge(x, 0), self.b.le(x, 1)), message)
        elif not 0 <= x <= 1:
            raise RuntimeError(f"{self.b.origin}: {message.format(value=x)}")

    def fitting(self, number: Number) -> Number:
        """Raises, as eager does, if the result's type cannot hold a number that is to be stored in it."""
        dtype = TORCH_DTYPE[self.dtype]
        if is_symbolic(number) and dtype.itemsize >= 4 and abs(number) < 2**31:
            return number
        number = pinned(number)
        try:
            torch.full([2], number, dtype=dtype, device="cpu")  # of a single element, torch checks less
        except RuntimeError as error:
            if "overflow" in str(error):
                raise RuntimeError(
                    f"{self.b.origin}: {number} cannot be converted to {dtype} without overflow. "
                    "Use a number within that type's limits, or a wider type"
                ) from None
        return number

    def draw(self, op: Op, *operands: Operand) -> Sequence[Val]:
        """Applies a random op, or gives its earlier results if torch's generator was in the same state then.

        Activation checkpointing rewinds the generator in order to get the same values again.
        """
        key = op, torch.randint(2**62, (), device="cpu").item()
        if key not in self.draws:
            self.draws[key] = self.b.apply_many(op, *operands)
        return self.draws[key]
