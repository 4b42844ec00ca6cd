"""Keeps an optimizer's step out of a trace, and has each call take it after the call's program.

A step makes state when it first sees a gradient, reads step counts into Python, and takes rates that a scheduler keeps
changing. As part of a trace, each of those would ask for another trace. So the trace only notes that a step is due,
as it notes a write to Python state. Each call then runs the real step with its hooks, on the real tensors.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.autograd.profiler import record_function
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from meshfuser._base import _torch
from meshfuser._base.callers import callers_line
from meshfuser._frontends.pytorch.recorder import Recorder
from meshfuser._frontends.pytorch.state.guards import Guards
from meshfuser._frontends.pytorch.state.watch import Watch
from meshfuser._frontends.pytorch.updates import fused_updates
from meshfuser._frontends.pytorch.values import Memory, Untraceable, current

_AFTERWARDS = "A step comes after a compiled function's other work, so do that outside it, or in a step post hook"


class _Deferred(BaseException):
    """Leaves an optimizer's step before its hooks have run."""


def _take_step(step: Callable[..., Any], has_grad: bool, /, *args: Any, **kwargs: Any) -> Any:
    with torch.set_grad_enabled(has_grad), fused_updates():
        return Optimizer.profile_hook_step(step)(*args, **kwargs)


def _run_unseen(step: Callable[..., Any], guards: Guards, /, *args: Any, **kwargs: Any) -> None:
    """Runs a real step. It raises if the function, which saw nothing of the step, might have gone on otherwise."""
    if broken := guards.first_broken():  # by the function's own earlier writes
        guards = guards.renewed()
        broken = guards.first_broken()
    result, kind = step(*args, **kwargs), type(args[0]).__name__
    if (name := guards.first_broken()) != broken:
        raise RuntimeError(f"a compiled function reads `{name}`, which its {kind}'s step changes. {_AFTERWARDS}")
    if result is not None:
        raise RuntimeError(f"{kind}.step returns a value, which a compiled function cannot get. Call it outside")


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))


class Steps:
    """Defers the optimizer steps of one trace, and each `zero_grad` and scheduler's step that follows one."""

    def __init__(self, recorder: Recorder, watch: Watch) -> None:
        self._recorder, self._watch = recorder, watch
        self._patches = ExitStack()
        self._first_line: str | None = None
        self._read_before: set[Memory] = set()

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Defers the steps that the traced function takes within this block.

        A bound method or a scheduler may hold a step, so no patch of a class would catch them all. But each step runs
        torch's global hooks first, within a profiler's block. So our hook raises, and that block ends the exception.
        """
        leave = record_function.__exit__

        def end_block(block: record_function, kind: Any, *details: Any) -> bool:
            leave(block, kind, *details)
            return kind is _Deferred

        with self._patches:
            self._patches.enter_context(_torch.first_step_hook(self._on_step))
            self._patches.enter_context(mock.patch.object(record_function, "__exit__", end_block))
            yield
        if self._first_line:
            self._refuse_later_reads()

    def _is_tracing(self) -> bool:
        """Tells whether this thread is the one that traces."""
        return getattr(current, "recorder", None) is self._recorder

    def _on_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._is_tracing() or not self._watch.has_met(optimizer):
            return  # one that the function has made is traced with the rest
        if any(map(callable, [*args[1:], *kwargs.values()])):
            raise Untraceable(
                f"the optimizer's step at {callers_line()} is given a closure, which a compiled function cannot run. "
                "Call the closure first, or leave the step uncompiled"
            )
        if self._first_line is None:
            self._first_line = callers_line()
            self._read_before, self._recorder.memories_read = self._recorder.memories_read, set()
            self._divert(Optimizer, "zero_grad", self._on_zero_grad)
            self._divert(nn.Module, "zero_grad", self._on_zero_grad)
            for kind in (x for x in _with_subclasses(LRScheduler) if "step" in vars(x)):
                self._divert(kind, "step", self._on_schedulers_step)
        # A scheduler that was made after `optimizer.step` was compiled would not hear of it.
        self._watch.defer("a step", _torch.tell_schedulers_of_step, [optimizer], {})
        step = _torch.step_behind_hooks(sys._getframe(1))
        self._defer(partial(_take_step, step, torch.is_grad_enabled()), args, kwargs)
        raise _Deferred

    def _defer(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._watch.defer("a step", partial(_run_unseen, step, self._watch.eventual_guards), args, kwargs)

    def _divert(self, kind: type, name: str, handler: Callable[..., None]) -> None:
        """Hands this thread's calls of a method, on objects from outside the function, to `handler`."""
        method = vars(kind)[name]

        def diverted(*args: Any, **kwargs: Any) -> Any:
            if self._is_tracing() and self._watch.has_met(args[0]):
                return handler(method, args, kwargs)
            return method(*args, **kwargs)

        self._watch.expect_patches(kind)
        self._patches.enter_context(mock.patch.object(kind, name, diverted))

    def _on_zero_grad(self, zero_grad: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._watch.hide_gradients(f"the zero_grad at {callers_line()}")
        self._watch.defer("zero_grad", zero_grad, args, kwargs)

    def _on_schedulers_step(self, step: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._watch.has_used("param_groups"):  # each new rate is traced anyway, and so the function may see it
            step(*args, **kwargs)
        else:
            self._defer(step, args, kwargs)

    def _refuse_later_reads(self) -> None:
        """Raises if the function uses an input after the step, since the whole program runs before the step."""
        recorder = self._recorder
        if used := next((x for x in recorder.inputs if x.traced.memory in recorder.memories_read), None):
            raise Untraceable(
                f"the function uses {used.val} after the optimizer's step at {self._first_line}. {_AFTERWARDS}"
            )
        recorder.memories_read |= self._read_before
