"""The state that torch is put in while ops are recorded."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from meshfuser import _torch
from meshfuser._frontends.pytorch import dtensor_methods
from meshfuser._frontends.pytorch.composites import Composites
from meshfuser._frontends.pytorch.recorder import Recorder

_ONE_AT_A_TIME = threading.RLock()  # some of these settings are not per thread


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_ONE_AT_A_TIME)
        for get, put in [
            (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),  # it would keep our tensors
            (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
        ]:
            stack.callback(put, get())
            put(False)
        has_grad = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        stack.enter_context(torch.inference_mode(False))  # so that every mode gives the same ops
        stack.enter_context(torch.set_grad_enabled(has_grad))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]))
        stack.enter_context(_torch.compiling())
        stack.enter_context(dtensor_methods.diverted_to(recorder))
        stack.enter_context(Composites(recorder))
        stack.enter_context(recorder)
        yield
