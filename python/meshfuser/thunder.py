"""Makes meshfuser an executor of Lightning Thunder. It needs the `thunder` extra."""

from collections.abc import Callable, Sequence
from typing import Any

from meshfuser._frontends.thunder import executor as _executor
from meshfuser._frontends.thunder import internals as _internals

__all__ = ["executor", "jit"]

executor = _executor.Executor()
_internals.thunder.extend.register_executor(executor)


def jit(function: Callable[..., Any], /, *, executors: Sequence[Any] = (), **options: Any) -> Any:
    """Calls `thunder.jit`, with `executor` after any other executors that are given."""
    return _internals.thunder.jit(function, executors=[*executors, executor], **options)
