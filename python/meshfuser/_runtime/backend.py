"""Holds what differs between devices at run time: which kernels can be made, and how one is started."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Protocol

import torch

from meshfuser._base import _torch
from meshfuser._base.libraries import address
from meshfuser._codegen import cxx, nvrtc
from meshfuser._codegen.cpu import GRAIN, Cpu
from meshfuser._codegen.cuda import Cuda
from meshfuser._codegen.kernel import Function
from meshfuser._codegen.tiling import KERNEL_DTYPES, Target
from meshfuser._core import DataType, DeviceFunction, HostFunction
from meshfuser._runtime.capture import CudaGraphs, Graphs
from meshfuser._runtime.instructions import RunKernel

if TYPE_CHECKING:
    from meshfuser._runtime.driver import Gpu

Starter = HostFunction | DeviceFunction | Callable[[int], None]


class Backend(Protocol):
    has_own_memory: bool  # its kernels cannot use the host's heap
    graphs: Graphs | None

    @property
    def target(self) -> Target: ...

    @property
    def kernel_dtypes(self) -> Collection[DataType]:
        """Gives the dtypes that kernels may use. There are none if nothing can be compiled here."""

    def load(self, functions: Sequence[Function]) -> Mapping[str, int]:
        """Compiles what the cache lacks, in one go, and gives a handle of each function by its name."""

    def starter(self, handle: int, launch: RunKernel) -> Starter: ...


def _op_by_op(missing: str, advice: str) -> Collection[DataType]:
    message = f"meshfuser found no {missing}, so it runs op by op: the results are the same, but slower. {advice}."
    warnings.warn(message, stacklevel=1)
    return ()


class CpuBackend:
    has_own_memory = False
    graphs: Graphs | None = None

    def __init__(self) -> None:
        self.target = Cpu.here()
        self.kernel_dtypes: Collection[DataType] = KERNEL_DTYPES
        if not cxx.compiler():
            self.kernel_dtypes = _op_by_op("C++ compiler", "Install g++ or clang++, or name a compiler in CXX")

    def load(self, functions: Sequence[Function]) -> Mapping[str, int]:
        return cxx.load(self.target, functions)

    def starter(self, handle: int, launch: RunKernel) -> Starter:
        # Kernels share torch's threads. A second pool would fight the first for the rank's cores.
        parallel_for = address(torch._C.__file__, "torch_parallel_for")
        return HostFunction(handle, parallel_for, launch.tasks, -(-GRAIN * launch.tasks // launch.points))


class CudaBackend:
    """Compiles and launches CUDA kernels. With no GPU, it can still be used for planning."""

    has_own_memory = True

    def __init__(self, device: torch.device) -> None:
        self.target, self._device = Cuda(), device
        self.kernel_dtypes: Collection[DataType] = KERNEL_DTYPES
        self.graphs: Graphs | None = None
        if not torch.cuda.is_available():
            return
        major, minor = torch.cuda.get_device_capability(device)
        self._architecture = nvrtc.architecture_for(major, minor) if nvrtc.version() else None
        if self._architecture:
            self.graphs = CudaGraphs(device, lambda: self._gpu.new_stream())
        elif nvrtc.version():
            missing = f"NVRTC for a GPU of compute capability {major}.{minor}"
            self.kernel_dtypes = _op_by_op(missing, "Install a build of torch for an older CUDA")
        else:
            self.kernel_dtypes = _op_by_op("NVRTC", "Install meshfuser's `cuda` extra")

    @cached_property
    def _gpu(self) -> "Gpu":
        from meshfuser._runtime.driver import Gpu  # needs the `cuda` extra

        return Gpu(self._device.index, partial(_torch.current_raw_stream, self._device.index))

    def load(self, functions: Sequence[Function]) -> Mapping[str, int]:
        assert self._architecture is not None
        binaries = nvrtc.compiled(self.target, functions, self._architecture)
        return {name: self._gpu.function(binary, name) for name, binary in binaries.items()}

    def starter(self, handle: int, launch: RunKernel) -> Starter:
        return self._gpu.launcher(handle, launch.blocks, launch.threads)


@cache
def backend(device: torch.device) -> Backend:
    if device.type not in ("cpu", "cuda"):
        raise RuntimeError(f"meshfuser runs on the CPU and on CUDA, but got {device}. Move the tensors to one of those")
    return CpuBackend() if device.type == "cpu" else CudaBackend(device)
