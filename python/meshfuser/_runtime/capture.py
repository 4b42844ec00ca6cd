"""Captures CUDA graphs through torch, whose allocator keeps the memory that a graph uses."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from meshfuser._base import _torch

T = TypeVar("T")
MEMORY_SHARE = 32  # graphs may keep one part in this many of a card's memory


class Graphs(Protocol):
    """Captures a device's work, so that it can be replayed."""

    lock: Any  # is held from the copying in of a graph's inputs to the copying out of its results

    def budget(self) -> int:
        """Gives the bytes that all graphs together may keep."""

    def stream(self) -> int:
        """Names the current stream. A graph must be replayed on the one that was current at its capture."""

    def is_capturing(self) -> bool: ...

    def host_counter(self) -> Tensor:
        """Makes a zero in the host's memory, to which a graph can copy."""

    def capture(self, work: Callable[[], T]) -> tuple[Callable[[], object], T]:
        """Records what `work` launches, and runs none of it. It gives a function that does, and the result of `work`.

        The tensors in that result hold their values only until the next replay of any graph on the same stream.
        """


class CudaGraphs:
    """The graphs of one stream never run at once, so they share a pool of memory, and cuBLAS's workspace."""

    def __init__(self, device: torch.device, new_stream: Callable[[], int]) -> None:
        """Takes a maker of streams, since those of torch's pool may be in use by anyone."""
        self.lock = threading.RLock()
        self._device, self._new_stream = device, new_stream
        self._twins: dict[int, torch.cuda.Stream] = {}  # by stream, the one on which its graphs are captured
        self._latest: dict[int, torch.cuda.CUDAGraph] = {}  # likewise, a graph that keeps their pool alive
        self._counters: list[Tensor] = []  # never freed, since a graph that is dropped may still be running

    def budget(self) -> int:
        return torch.cuda.get_device_properties(self._device).total_memory // MEMORY_SHARE

    def stream(self) -> int:
        return _torch.current_raw_stream(self._device.index)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def host_counter(self) -> Tensor:
        self._counters.append(torch.zeros((), dtype=torch.int64, device="cpu", pin_memory=True))
        return self._counters[-1]

    def capture(self, work: Callable[[], T]) -> tuple[Callable[[], object], T]:
        stream, graph = self.stream(), torch.cuda.CUDAGraph()
        if stream not in self._twins:
            self._twins[stream] = torch.cuda.ExternalStream(self._new_stream(), self._device)
        twin, current = self._twins[stream], torch.cuda.current_stream(self._device)
        pool = self._latest[stream].pool() if stream in self._latest else None
        twin.wait_stream(current)  # beginning a capture writes the state of torch's generator
        with torch.cuda.device(self._device), torch.cuda.stream(twin):
            graph.capture_begin(pool, capture_error_mode="thread_local")  # other threads may go on using the GPU
            try:
                result = work()
            except BaseException:
                with suppress(RuntimeError):  # it would hide the cause
                    graph.capture_end()
                raise
            graph.capture_end()
        current.wait_stream(twin)
        self._latest[stream] = graph
        return graph.replay, result
