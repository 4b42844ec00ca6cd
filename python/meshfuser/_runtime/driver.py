"""Loads and launches kernels through the CUDA driver, in the context that torch uses."""

import ctypes
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

MAX_BLOCKS = 2**31 - 1


def _checked(outcome: tuple[Any, ...]) -> Any:
    if outcome[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver reported {outcome[0].name}")
    return outcome[-1]


class Gpu:
    """torch works in a device's primary context, which may not be the calling thread's current one."""

    def __init__(self, index: int, current_stream: Callable[[], int]) -> None:
        _checked(driver.cuInit(0))
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))
        self._current_stream = current_stream
        self._modules: dict[bytes, Any] = {}

    def _in_context(self, function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
        _checked(driver.cuCtxPushCurrent(self._context))
        try:
            return _checked(function(*arguments))
        finally:
            driver.cuCtxPopCurrent()

    def function(self, cubin: bytes, name: str) -> Any:
        if cubin not in self._modules:
            self._modules[cubin] = self._in_context(driver.cuModuleLoadData, cubin)
        return self._in_context(driver.cuModuleGetFunction, self._modules[cubin], name.encode())

    def launcher(self, function: Any, blocks: int, threads: int) -> Callable[[int], None]:
        """A function that takes the address of the kernel's words, and returns without waiting for it."""
        if blocks > MAX_BLOCKS:
            raise RuntimeError(
                f"a kernel needs {blocks} blocks, but CUDA allows {MAX_BLOCKS}. Shard the tensor further"
            )

        def launch(words: int) -> None:
            # The kernel's one parameter is the words, by value: the driver copies them before it returns.
            parameters = ctypes.c_void_p(words)
            shape = (blocks, 1, 1, threads, 1, 1, 0)
            stream = driver.CUstream(self._current_stream())
            self._in_context(driver.cuLaunchKernel, function, *shape, stream, ctypes.addressof(parameters), 0)

        return launch
