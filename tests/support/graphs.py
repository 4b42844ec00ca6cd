"""Stands in for CUDA graphs on the CPU.

As with real ones, a capture runs nothing and may read no value, and a replay runs no Python of the product's: only the
kernels, ATen ops and collectives that were launched, on the addresses and with the numbers that they had then.
"""

import ctypes
import threading
from functools import partial

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from meshfuser._compiler import pipeline, storage
from meshfuser._ops import attention_kernels
from meshfuser._runtime import assemble, backend, collectives, seeds

aten = torch.ops.aten
KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_local = threading.local()


def current():
    return getattr(_local, "graph", None)


def launch(step):
    if graph := current():
        graph.steps.append(step)
    else:
        step()


def _like(x, device):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)


def _run_into(results, op, args, kwargs):
    for result, value in zip(tree_leaves(results), tree_leaves(op(*args, **kwargs)), strict=True):
        if result is not None:
            result.copy_(value)


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self.memory = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.Tag.data_dependent_output in op.tags or op is aten.lift_fresh.default:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        with self:
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:  # under inference mode
                return result
        if op.is_view or op is aten._unsafe_view.default or "empty" in op.name():
            self.memory.append(op(*args, **kwargs))
            return self.memory[-1]
        if op._schema.is_mutable or not op._schema.returns:
            self.steps.append(partial(op, *args, **kwargs))
            return kwargs.get("out", args[0]) if op._schema.returns else None
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, partial(_like, device="meta"), (args, kwargs))
        meta_kwargs |= {"device": "meta"} if "device" in kwargs else {}
        results = tree_map_only(torch.Tensor, partial(_like, device="cpu"), op(*meta_args, **meta_kwargs))
        self.steps.append(partial(_run_into, results, op, args, kwargs))
        return results

    def replay(self):
        Graphs.replays += 1
        with torch.inference_mode():
            for step in self.steps:
                step()

    def reset(self):
        self.steps.clear()


class _AsIfOnAGpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function == torch.Tensor.is_cuda.__get__ or function(*args, **kwargs or {})


class Graphs:
    captures = replays = 0

    def __init__(self):
        self.lock, self.current_stream = threading.RLock(), 0

    def budget(self):
        return 1 << 30

    def stream(self):
        return self.current_stream

    def is_capturing(self):
        return current() is not None

    def host_counter(self):
        return torch.zeros((), dtype=torch.int64)

    def capture(self, work):
        Graphs.captures += 1
        graph = _local.graph = Graph()
        try:
            with _AsIfOnAGpu(), graph:
                return graph.replay, work()
        finally:
            _local.graph = None


class Backend(backend.CpuBackend):
    has_own_memory = True

    @property
    def graphs(self):
        """Ranks that are threads each have their own."""
        return vars(_local).setdefault("graphs", Graphs())

    def starter(self, handle, kernel):
        def start(address):
            words = ctypes.create_string_buffer(ctypes.string_at(address, 8 * len(kernel.words)))
            launch(partial(KERNEL(handle), 0, kernel.tasks, words))

        return start


def _allocator(shape, strides, dtype, device):
    return partial(torch.empty_strided, tuple(shape), tuple(strides), dtype=dtype, device=device)


def install(patch):
    chosen = Backend()
    for module in (pipeline, assemble, storage, seeds):
        patch.setattr(module, "backend", lambda device: chosen)
    for module in (assemble, collectives):
        patch.setattr(module, "allocator", _allocator)
    patch.setattr(attention_kernels, "capability", lambda x: None)
    patch.setattr(torch.cuda, "CUDAGraph", Graph)
    patch.setattr(Graphs, "captures", 0)
    patch.setattr(Graphs, "replays", 0)
    return chosen
