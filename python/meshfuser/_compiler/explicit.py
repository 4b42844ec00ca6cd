"""Implements explicit mode, in which a resharding that the user did not write is refused."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from meshfuser._base import _torch
from meshfuser._sharding.implicit import ImplicitMove

_logger = logging.getLogger("meshfuser")


@dataclass(frozen=True)
class Rules:
    strict: bool
    raises: bool

    def enforce(self, moves: Sequence[ImplicitMove]) -> None:
        for move in moves:
            if move.sends or self.strict:
                message = (
                    f"Implicit redistribution occurred for {move.description}. Write it with redistribute(), or in a "
                    "FusionDefinition with an annotated ops.set; or place the operands so that it is not needed"
                )
                if self.raises:
                    raise RuntimeError(message)
                _logger.warning(message)


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.entered: list[Any] = []


_contexts = _Contexts()


class ExplicitRedistributionContext:
    """Within it, a call that needs a resharding which was not written raises before it sends anything.

    `strict` also refuses those that send nothing. `mode="warn"` logs instead. The innermost context counts, be it
    one of these or one of torch's, and both govern eager DTensor ops too.
    """

    def __init__(self, enable: bool = True, strict: bool = False, mode: str = "raise") -> None:
        if mode not in ("raise", "warn"):
            raise RuntimeError(f"mode must be 'raise' or 'warn', but is {mode!r}")
        self._arguments = enable, strict, mode

    def __enter__(self) -> Self:
        _contexts.entered.append(_torch.explicit_context(*self._arguments).__enter__())
        return self

    def __exit__(self, *exception: object) -> None:
        _contexts.entered.pop().__exit__(*exception)


def _rules_of(context: Any) -> Rules | None:
    if context is None:
        return None
    enable, strict, raises = _torch.explicit_settings(context)
    return Rules(strict, raises) if enable else None


def current_rules() -> Rules | None:
    context = _torch.active_explicit_context()
    return context and _rules_of(context)


class ForwardThread:
    """Remembers the forward's thread, whose explicit mode also governs a GPU's backward on autograd's thread."""

    def __init__(self) -> None:
        self._thread, self._entered = threading.get_ident(), _contexts.entered
        active = _torch.active_explicit_context()
        # Torch's own contexts cannot be seen from another thread, so one that held in forward is taken to hold still.
        self._theirs = None if active in self._entered else active

    def rules(self, device: torch.device) -> Rules | None:
        if device.type == "cpu" or threading.get_ident() == self._thread:
            return current_rules()
        return _rules_of(self._entered[-1] if self._entered else self._theirs)
