"""Marks the stretches of a trace whose values the backward computes again, instead of having them saved.

Torch's checkpoint runs its function a second time. Here the ops are recorded once, so that a layer can still be a call.
"""

import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch import nn
from torch.utils import checkpoint

from meshfuser._base import _torch
from meshfuser._frontends.pytorch.layers.body import CallsDoNotSuit
from meshfuser._frontends.pytorch.recorder import Recorder


@contextmanager
def _marked(recorder: Recorder) -> Iterator[None]:
    if recorder.is_in_checkpoint:
        yield
        return
    first = recorder.b.fusion.val_count
    recorder.checkpoints.append(range(first, sys.maxsize))
    recorder.is_in_checkpoint = True
    try:
        yield
    finally:
        recorder.is_in_checkpoint = False
        recorder.checkpoints[-1] = range(first, recorder.b.fusion.val_count)


@contextmanager
def noting_checkpoints(recorder: Recorder) -> Iterator[None]:
    """Marks what runs under torch's checkpoint, unless the user has a policy for that."""
    thread, original = threading.get_ident(), getattr(checkpoint, _torch.CHECKPOINT_STEPS)

    def around() -> Iterator[None]:
        count = len(recorder.inputs)
        before = [x.traced.memory.val for x in recorder.inputs]
        with _marked(recorder):
            yield
        if [x.traced.memory.val for x in recorder.inputs] != before + [x.val for x in recorder.inputs[count:]]:
            raise CallsDoNotSuit("a checkpoint writes to a buffer, which torch's does twice")

    def steps(*args: Any, **kwargs: Any) -> Any:
        keeps_rng, policy = _torch.checkpoint_settings(args, kwargs)
        if threading.get_ident() == thread and keeps_rng and policy is checkpoint.noop_context_fn:
            return around()
        return original(*args, **kwargs)

    with mock.patch.object(checkpoint, _torch.CHECKPOINT_STEPS, steps):
        yield


@contextmanager
def checkpointing(recorder: Recorder, modules: Collection[int]) -> Iterator[None]:
    """Marks the calls of the modules that have these ids."""
    if not modules:
        yield
        return
    thread, original = threading.get_ident(), getattr(nn.Module, _torch.MODULE_CALL)

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread or id(module) not in modules:
            return original(module, *args, **kwargs)
        with _marked(recorder):
            return original(module, *args, **kwargs)

    with mock.patch.object(nn.Module, _torch.MODULE_CALL, call):
        yield
