"""Defines what a trace and its calls need of the store that holds a data-parallel model's parameters."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from meshfuser._compiler.dtensors import OwnSpec
from meshfuser._lowering.fetching import Remote, Store, current_store
from meshfuser._reports.plan import Traffic


@dataclass(frozen=True)
class Entry:
    """Describes a parameter as one replica's program sees it."""

    number: int
    bucket: int
    working: OwnSpec | None  # how it lies on the replica's ranks. None is a plain tensor
    is_fetched: bool  # otherwise the rank holds all that it works on
    is_routable: bool

    def at(self, position: int) -> Remote:
        return Remote(position, self.number, self.bucket, self.is_routable)


class ParameterStore(Store, Traffic, Protocol):
    def entry(self, x: Tensor) -> Entry | None: ...

    def in_backward(self) -> AbstractContextManager[dict[int, Tensor]]:
        """Goes around a backward program. It gives, by number, the gradients that are left to autograd."""


@contextmanager
def serving(store: Store) -> Iterator[None]:
    """Lets the programs that run in a block use a store."""
    token = current_store.set(store)
    try:
        yield
    finally:
        current_store.reset(token)
