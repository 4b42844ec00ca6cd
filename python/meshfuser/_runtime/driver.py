"""Loads kernels through the CUDA driver, in the context that torch uses, for the executor to launch."""

from collections.abc import Callable
from typing import Any, NoReturn

from cuda.bindings import driver

from meshfuser._base.libraries import address
from meshfuser._core import DeviceFunction, Driver

MAX_BLOCKS = 2**31 - 1
_FOR_LAUNCHES = "cuLaunchKernel", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2"


def _raise_error(status: int) -> NoReturn:
    raise RuntimeError(f"the CUDA driver reported {driver.CUresult(status).name}")


def _checked(outcome: tuple[Any, ...]) -> Any:
    if outcome[0] != driver.CUresult.CUDA_SUCCESS:
        _raise_error(outcome[0])
    return outcome[-1]


class Gpu:
    """Loads kernels into a device's primary context, which torch uses but which may not be current on a thread."""

    def __init__(self, index: int, current_stream: Callable[[], int]) -> None:
        _checked(driver.cuInit(0))
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))
        launch, push, pop = (address("libcuda.so.1", name) for name in _FOR_LAUNCHES)
        self._driver = Driver(launch, push, pop, int(self._context), current_stream, _raise_error)
        self._modules: dict[bytes, Any] = {}

    def _in_context(self, function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
        _checked(driver.cuCtxPushCurrent(self._context))
        try:
            return _checked(function(*arguments))
        finally:
            driver.cuCtxPopCurrent()

    def function(self, binary: bytes, name: str) -> int:
        """Loads a function from a cubin, or from PTX."""
        if binary not in self._modules:
            self._modules[binary] = self._in_context(driver.cuModuleLoadData, binary)
        return int(self._in_context(driver.cuModuleGetFunction, self._modules[binary], name.encode()))

    def launcher(self, function: int, blocks: int, threads: int) -> DeviceFunction:
        if blocks > MAX_BLOCKS:
            raise RuntimeError(
                f"a kernel needs {blocks} blocks, but CUDA allows {MAX_BLOCKS}. Shard the tensor further"
            )
        return DeviceFunction(self._driver, function, blocks, threads)

    def new_stream(self) -> int:
        return int(self._in_context(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
