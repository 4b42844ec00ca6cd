"""Describes what a traced function did to Python state, in a form that each later call can repeat."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from meshfuser._frontends.pytorch.state.holders import Slot
from meshfuser._frontends.pytorch.structures import Structure, rebuild


@dataclass
class Change:
    """Describes a slot whose value differs from the one that the trace started with."""

    slot: Slot
    before: Any
    after: Any
    is_blind: bool = False  # the function did not look at the old value


@dataclass(frozen=True)
class Write:
    """Gives a value to `put`. The tensors in it are outputs of the program."""

    name: str
    put: Callable[[Any], None]
    value: Structure
    amount: int | None = None  # of items that it appends, or that it adds to a count

    def apply(self, tensors: Iterator[Tensor]) -> None:
        self.put(rebuild(self.value, tensors))
