"""Sets up the modes and settings of torch under which ops are recorded."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.utils import checkpoint

from meshfuser._base import _torch
from meshfuser._frontends.pytorch import dtensor_methods
from meshfuser._frontends.pytorch.composites import Composites
from meshfuser._frontends.pytorch.recorder import Recorder
from meshfuser._frontends.pytorch.symints import as_numbers
from meshfuser._frontends.pytorch.values import current

ONE_AT_A_TIME = threading.RLock()  # some of these settings are not per thread


def _checkpoint(function: Callable[..., Any], keeps_rng: bool, *args: Any) -> Any:
    """Stands in for reentrant checkpointing, whose backward calls `backward()` and so cannot be recorded."""
    if not any(isinstance(x, torch.Tensor) and x.requires_grad for x in args):
        checkpoint.check_backward_validity(args)
        with torch.no_grad():
            return function(*args)
    return checkpoint.checkpoint(function, *args, use_reentrant=False, preserve_rng_state=keeps_rng)


@contextmanager
def _without_reentrance() -> Iterator[None]:
    thread, original = threading.get_ident(), checkpoint.CheckpointFunction.apply

    def apply(*args: Any) -> Any:
        return _checkpoint(*args) if threading.get_ident() == thread else original(*args)

    with mock.patch.object(checkpoint.CheckpointFunction, "apply", apply):
        yield


@contextmanager
def _recomputing_under(mode: Composites) -> Iterator[None]:
    """Has a checkpoint's second run record what its first did. Torch's backward suspends every function mode."""
    thread, original = threading.get_ident(), getattr(checkpoint, _torch.CHECKPOINT_STEPS)

    def steps(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def again(*operands: Any, **options: Any) -> Any:
            with mode:
                return function(*operands, **options)

        return original(again if threading.get_ident() == thread else function, *args, **kwargs)

    with mock.patch.object(checkpoint, _torch.CHECKPOINT_STEPS, steps):
        yield


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(ONE_AT_A_TIME)
        stack.enter_context(mock.patch.object(current, "recorder", recorder, create=True))
        # The caller's modes and hooks, such as those of a checkpoint around the call, are for real tensors.
        stack.enter_context(_torch.without_modes())
        stack.enter_context(_torch.without_saved_tensor_hooks())
        stack.enter_context(_without_reentrance())
        for get, put in [
            (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),  # it would keep our tensors
            (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
        ]:
            stack.callback(put, get())
            put(False)
        # Its LSTM has a workspace whose size only a run can tell.
        stack.enter_context(torch.backends.mkldnn.flags(False, None, None, None))
        has_grad = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        stack.enter_context(torch.inference_mode(False))  # so that every mode gives the same ops
        stack.enter_context(torch.set_grad_enabled(has_grad))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(_torch.compiling())
        if recorder.symbols:
            stack.enter_context(as_numbers())
        stack.enter_context(dtensor_methods.diverted_to(recorder))
        stack.enter_context(composites := Composites(recorder))
        stack.enter_context(_recomputing_under(composites))
        stack.enter_context(recorder)
        yield


def settings() -> tuple[object, ...]:
    """Gives the settings of torch's that decide which ops a function dispatches."""
    autocast = _torch.is_any_autocast_enabled() and tuple(
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda")
    )
    attention = tuple(is_enabled() for is_enabled in _torch.FUSED_ATTENTION_SWITCHES)
    return torch.is_grad_enabled(), torch.get_default_dtype(), autocast, attention
