"""Tells the streamers and stopping rules that only look at tokens from those that may also change a model."""

import math
import time
from collections import deque
from types import BuiltinFunctionType, FunctionType, NoneType

from torch import Tensor

from meshfuser._frontends.pytorch.state.reach import reachable
from meshfuser._frontends.pytorch.state.usage import is_installed, usage_of

# Nothing can hide in these. A dict is not among them, since it may be a module's own.
_DATA = {NoneType, bool, int, float, str, list, tuple, set, frozenset, deque, Tensor}
_BUILTINS = {
    "print",
    "len",
    "range",
    "any",
    "all",
    "min",
    "max",
    "sum",
    "isinstance",
    "super",
    *(x.__name__ for x in _DATA),
}


def _is_inert(x: object) -> bool:
    """Tells whether something is plain data, or is code all of whose variables `reachable` follows."""
    if isinstance(x, FunctionType):
        usage = usage_of(x.__code__)
        is_followed = not (is_installed(x.__code__.co_filename) or usage.imports or usage.is_reflective)
        return is_followed and usage.globals <= _BUILTINS | x.__globals__.keys()
    module = x.__self__ if isinstance(x, BuiltinFunctionType) else x
    return type(x) in _DATA or module is time or module is math


def may_change_a_model(callback: object) -> bool:
    """Tells whether a streamer or a stopping rule could change a model. In doubt, it says that it could."""
    kinds = [kind for kind in type(callback).__mro__ if kind not in {*_DATA, object, FunctionType}]
    own = [kind for kind in kinds if not kind.__module__.startswith(("transformers.", "abc"))]
    if kinds and not own:
        return False
    members = [
        x for kind in own for name, x in vars(kind).items() if callable(x) or not name.startswith(("__", "_abc"))
    ]
    known = {id(x) for x in [callback, *own] if own}
    return not all(id(x) in known or _is_inert(x) for x in reachable([callback, *members]))
