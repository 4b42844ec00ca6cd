"""Tells a walk of each Python function that starts to run, through `sys.settrace`."""

import logging
import queue
import sys
import threading
import warnings
import weakref
from builtins import id  # while a layer is watched, the builtin is replaced by a slower one
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from meshfuser._base import _torch
from meshfuser._base.callers import callers_line
from meshfuser._frontends.pytorch.state.reach import reachable
from meshfuser._frontends.pytorch.state.threads import Delegated
from meshfuser._frontends.pytorch.state.usage import is_infrastructure, is_ours, usage_of
from meshfuser._frontends.pytorch.state.walk import Walk
from meshfuser._frontends.pytorch.values import Traced, Untraceable, refuse_values

TraceFunction = Callable[[FrameType, Any, Any], Any]
# What runs within these belongs to no call: an import happens once, and a message only while the function is traced.
_ONE_TIME_FILES = ("<frozen importlib._bootstrap>", logging.__file__, warnings.__file__)
_ERRORS_OF_OPS = RuntimeError, ValueError, IndexError, TypeError, AssertionError, ArithmeticError
# It looks attributes up by name for others, whose code has the names.
_MODULE_FILE = torch.nn.modules.module.__file__


class _Active(threading.local):
    observer: "Observer | None" = None


active = _Active()


class Observer:
    def __init__(self, walk: Walk) -> None:
        self.is_complete = True  # unless a debugger has taken over the trace function
        self.has_seen_an_error = False  # in a function that can catch one
        self.walk = walk
        self._is_reflective: dict[tuple[int, int], bool] = {}  # by the ids of some code and of its globals
        self._skipped: FrameType | None = None
        self._previous: TraceFunction | None = None
        self._outer: Observer | None = None
        self._hook = self._on_call

    @property
    def is_looking(self) -> bool:
        return self._skipped is None and sys.gettrace() is self._hook

    @contextmanager
    def running(self) -> Iterator[None]:
        outer, self._previous = active.observer, sys.gettrace()
        delegated = Delegated()
        with nullcontext() if outer else delegated.watching():
            active.observer, self._outer = self, outer
            sys.settrace(self._hook)
            try:
                yield
            finally:
                active.observer = outer
                if sys.gettrace() is self._hook:
                    sys.settrace(self._previous)
                else:
                    self.is_complete = False
        for code, its_globals in list(delegated.code.values()):
            if code.co_filename not in _ONE_TIME_FILES:
                self._add_code(code, its_globals)

    @property
    def outermost(self) -> TraceFunction | None:
        """Gives the trace function from before any observer's."""
        return self._outer.outermost if self._outer and self._previous is self._outer._hook else self._previous

    def pause(self) -> None:
        sys.settrace(self.outermost)

    def resume(self) -> None:
        sys.settrace(self._hook)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> TraceFunction | None:
        ours = None if self._skipped else self._look_at(frame)
        if self._previous is None:
            frame.f_trace_lines = frame is not self._skipped and ours != self._in_code_that_catches
            return ours
        theirs = self._previous(frame, event, argument)  # a debugger's, or that of a tool for coverage
        sys.settrace(self._hook)  # which may have put itself back
        if ours is None or theirs is None:
            return ours or theirs

        def both(*happening: Any) -> TraceFunction:
            ours(*happening)
            theirs(*happening)
            return both

        return both

    def _look_at(self, frame: FrameType) -> TraceFunction | None:
        code = frame.f_code
        if code.co_filename in _ONE_TIME_FILES:
            self._skipped = frame
            return self._in_skipped_code
        if code is _torch.HOOKED_STEP:  # its hooks include ours, and each call runs the others anew
            return None
        key = id(code), id(frame.f_globals)
        if key not in self._is_reflective:
            self._is_reflective[key] = self._add_code(code, frame.f_globals)
        if id(code) in self.walk.cached_code:
            return self._in_cached_function
        if not self._is_reflective[key]:
            catches = code.co_exceptiontable and not is_infrastructure(code.co_filename)
            return self._in_code_that_catches if catches else None
        self._in_reflective_code(frame, "call", None)
        return None if is_infrastructure(code.co_filename) else self._in_reflective_code

    def _add_code(self, code: CodeType, its_globals: dict[str, Any]) -> bool:
        self.walk.add_code(code, its_globals)
        if is_ours(code.co_filename) or code.co_filename == _MODULE_FILE:
            return False
        usage = usage_of(code)
        if not is_infrastructure(code.co_filename):
            self._refuse_iterators(usage.loaded)
            self.walk.reflect_on([], usage.loaded if usage.is_reflective else ())
        return usage.is_reflective

    def _refuse_iterators(self, names: set[str]) -> None:
        """Raises if code uses a queue, or an iterator that is not written in Python, whose steps cannot be undone."""
        for name, x in self.walk.objects_named(names):
            step = None if type(x) in weakref.ProxyTypes else getattr(type(x), "__next__", None)
            is_queue = issubclass(type(x), queue.Queue | queue.SimpleQueue)
            if is_queue or (step is not None and not hasattr(step, "__code__")):
                raise Untraceable(
                    f"the function at {callers_line()} uses the {'queue' if is_queue else 'iterator'} `{name}`, which "
                    "later calls would not do. Use it outside the function"
                )

    def _in_code_that_catches(self, frame: FrameType, event: str, argument: Any) -> TraceFunction:
        self.has_seen_an_error |= event == "exception" and issubclass(argument[0], _ERRORS_OF_OPS)
        return self._in_code_that_catches

    def _in_reflective_code(self, frame: FrameType, event: str, argument: Any) -> TraceFunction:
        self._in_code_that_catches(frame, event, argument)
        self.walk.reflect_on(frame.f_locals.values())
        return self._in_reflective_code

    def _in_cached_function(self, frame: FrameType, event: str, result: Any) -> TraceFunction:
        """Makes the tensors real that a function under `functools.cache` returns, since the cache keeps them."""
        self._in_code_that_catches(frame, event, result)
        if self._is_reflective[id(frame.f_code), id(frame.f_globals)]:
            self._in_reflective_code(frame, event, result)
        if event == "return":
            for x in reachable([result], through_code=False):
                if isinstance(x, Traced):
                    x.owner.settle(x)
        return self._in_cached_function

    def _in_skipped_code(self, frame: FrameType, event: str, argument: Any) -> TraceFunction:
        if event == "return":
            self._skipped = None
        return self._in_skipped_code


def _looking() -> Iterator[Observer]:
    """Yields the active observer and those around it, unless they are paused."""
    observer = active.observer if active.observer and active.observer.is_looking else None
    while observer:
        yield observer
        observer = observer._outer if observer._outer and observer._previous is observer._outer._hook else None


def note_attribute(x: Tensor, name: str) -> None:
    """Tells the observer, if there is one, that a tensor's `grad` or `_version` is about to be used."""
    for observer in () if isinstance(x, Traced) else _looking():
        observer.walk.add_tensor_attribute(x, name)


def may_replace_gradient(x: Tensor) -> bool:
    """Tells whether a trace may take a tensor's gradient from its `grad` at each call, and notes that it will."""
    walks = [observer.walk for observer in _looking()]
    if not walks:
        return False
    if cause := walks[-1].gradients_hidden_by:
        raise Untraceable(f"{callers_line()} reads a gradient after {cause}. Read it before the optimizer's step")
    return walks[-1].replace_gradient(x)


def note_values(x: Tensor, array: object = None) -> None:
    """Tells the observers that Python reads the values of a tensor, perhaps as an array in the same memory."""
    if isinstance(x, Traced):
        refuse_values(f"the Python numbers at {callers_line()}")
    for observer in _looking():
        observer.walk.listed[id(x)] = x
        observer.walk.start_at([(array, "a tensor's array")])


@contextmanager
def paused() -> Iterator[None]:
    """Pauses the observer for our own work, which reads none of the user's state and is slower when observed."""
    observer = active.observer
    if observer is None or not observer.is_looking:
        yield
        return
    observer.pause()
    try:
        yield
    finally:
        observer.resume()


@contextmanager
def resumed() -> Iterator[None]:
    """Resumes the observer for the user's code within work that is `paused`."""
    assert active.observer is not None
    before = sys.gettrace()
    active.observer.resume()
    try:
        yield
    finally:
        sys.settrace(before)
