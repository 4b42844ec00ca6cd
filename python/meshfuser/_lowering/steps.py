"""The steps of a host program."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from meshfuser._base.strides import Strides
from meshfuser._core import Expr, Val
from meshfuser._loops.nest import Nest


@dataclass(frozen=True, eq=False)
class Fused:
    """A generated kernel."""

    nest: Nest

    @property
    def reads(self) -> Sequence[Val]:
        return self.nest.reads()

    @property
    def writes(self) -> Sequence[Val]:
        return [store.val for store in self.nest.stores]


@dataclass(frozen=True, eq=False)
class Library:
    """An op run by its PyTorch reference, or an exchange with other ranks."""

    expr: Expr
    nest: Nest | None = None  # for a matmul with a symbolic number of rows, the kernel that does it if they are few

    @property
    def reads(self) -> Sequence[Val]:
        return [*self.expr.inputs, *self.nest.reads()] if self.nest else self.expr.inputs

    @property
    def writes(self) -> Sequence[Val]:
        return self.expr.outputs


@dataclass(frozen=True, eq=False)
class Alias:
    """A view that shares `base`'s memory. With no base, a tensor that has no elements."""

    val: Val
    base: Val | None
    strides: Strides
    offset: int = 0

    @property
    def reads(self) -> Sequence[Val]:
        return [self.base] if self.base else []

    @property
    def writes(self) -> Sequence[Val]:
        return [self.val]


@dataclass(frozen=True, eq=False)
class Invocation(Library):
    """A call. All calls of one body whose operands lie alike in memory share its `program`."""

    program: "HostProgram" = field(kw_only=True)


Step = Fused | Library | Alias
Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]
# Given an op and the function that runs it, the function to run instead.
CallWrapper = Callable[[Expr, Callable[..., Any]], Callable[..., Any]]


@dataclass(eq=False)
class HostProgram:
    """One rank's steps, in order. A tensor is allocated by the step that writes it and freed at its last use."""

    inputs: Sequence[Val]
    outputs: Sequence[Val]
    # (input, value): after the last step, each of these inputs is overwritten.
    write_backs: Sequence[tuple[Val, Val]]
    strides: dict[Val, Strides]
    steps: list[Step]
    misaligned: Collection[Val]  # the tensors that may not start at a multiple of 16 bytes

    def bodies(self) -> list["HostProgram"]:
        """Lists the programs of its calls, each once."""
        return list(dict.fromkeys(step.program for step in self.steps if isinstance(step, Invocation)))

    def written_out(self) -> Iterator[Step]:
        """Yields its steps, with those of the body in place of each call."""
        for step in self.steps:
            yield from step.program.written_out() if isinstance(step, Invocation) else [step]
