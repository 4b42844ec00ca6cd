"""Tells the streamers and stopping rules that only look at tokens from those that may also change a model."""

import sys
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from meshfuser._frontends.pytorch.state.reach import reachable
from meshfuser._frontends.pytorch.state.usage import is_installed, usage_of

_INERT_PACKAGES = sys.stdlib_module_names - {"sys", "gc", "inspect", "importlib", "weakref", "_weakref"}


def _package(kind: Any) -> str:
    return str(kind.__name__ if isinstance(kind, ModuleType) else kind.__module__).partition(".")[0]


def _is_inert(x: Any) -> bool:
    """Tells whether something is plain data or Python's own, or is code whose variables `reachable` follows."""
    if isinstance(x, FunctionType):
        usage = usage_of(x.__code__)
        is_followed = not (is_installed(x.__code__.co_filename) or usage.imports or usage.is_reflective)
        return is_followed or _package(x) in _INERT_PACKAGES
    if isinstance(x, dict):  # it may be a module's own
        return False
    kind = x if isinstance(x, ModuleType | type | BuiltinFunctionType) else type(x)
    return kind is Tensor or _package(kind) in _INERT_PACKAGES


def may_change_a_model(callback: Any) -> bool:
    """Errs towards True."""
    kinds = [kind for kind in type(callback).__mro__ if _package(kind) not in {"transformers", *_INERT_PACKAGES}]
    if not kinds and _package(type(callback)) == "transformers":
        return False
    members = [x for kind in kinds for name, x in vars(kind).items() if callable(x) or not name.startswith("__")]
    members = [getattr(x, "fget", getattr(x, "__func__", x)) for x in members]
    own = {id(x) for x in [callback, *kinds] if kinds}
    return not all(id(x) in own or _is_inert(x) for x in reachable([callback, *members]))
