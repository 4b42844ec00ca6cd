"""Lets a model's frontend give layers something plain in place of an argument that holds state, such as a cache."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import nn


class Stateless:
    """Marks the classes of substitutes. If one is a dataclass, its tensors are operands of the layer's call."""


class Substitution(Stateless):
    """Decides what the layers of one trace get."""

    def for_layer(self, layer: nn.Module, siblings: Sequence[nn.Module], argument: Any) -> Any:
        """Gives what a layer gets in place of one of its arguments."""
        return argument

    def note_twin(self, layer: nn.Module, model: nn.Module) -> None:
        """Is told that a layer's Python will not run, since it would do what that of `model` did."""


substitution = ContextVar("substitution", default=Substitution())  # noqa: B039 (it has no state)


@contextmanager
def substituting(chosen: Substitution) -> Iterator[None]:
    token = substitution.set(chosen)
    try:
        yield
    finally:
        substitution.reset(token)
