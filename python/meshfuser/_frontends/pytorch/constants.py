"""Evaluates tensors that depend on no input, so that a traced function may branch on them."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from meshfuser._base import _torch
from meshfuser._base.dtypes import Number
from meshfuser._compiler.executable import Executable
from meshfuser._compiler.inputs import CallOptions
from meshfuser._frontends.pytorch.state.guards import is_same


def computed(executable: Executable, inputs: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    with _torch.without_modes():
        return executable.run(inputs, CallOptions(fuses=False, symbol_values=tuple(sizes)))[0]


@dataclass(frozen=True)
class KnownNumber:
    """Holds a number that a symbolic trace read from a constant tensor. The trace serves only sizes that give it."""

    executable: Executable
    inputs: Sequence[Tensor]
    value: Number

    def holds_at(self, sizes: Sequence[int]) -> bool:
        return is_same(computed(self.executable, self.inputs, sizes).item(), self.value)
