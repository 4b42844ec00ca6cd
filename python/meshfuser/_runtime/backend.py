"""What differs between devices at run time: which kernels can be made, and how one is started."""

import ctypes
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Protocol

import torch

from meshfuser._codegen import cxx
from meshfuser._codegen.cpu import GRAIN, Cpu
from meshfuser._codegen.kernel import Launch
from meshfuser._codegen.tiling import C_TYPE, Target
from meshfuser._core import DataType, HostFunction

Starter = HostFunction | Callable[[int], None]


class Backend(Protocol):
    @property
    def target(self) -> Target: ...

    @property
    def kernel_dtypes(self) -> Collection[DataType]:
        """Empty if nothing can be compiled here."""

    def load(self, launches: Sequence[Launch]) -> list[Starter]:
        """Compiles what the cache lacks, in one go."""


class CpuBackend:
    def __init__(self) -> None:
        self.target = Cpu.here()
        self.kernel_dtypes: Collection[DataType] = C_TYPE if cxx.compiler() else ()
        if not self.kernel_dtypes:
            warnings.warn(
                "meshfuser found no C++ compiler, so it runs op by op: the results are the same, but slower. "
                "Install g++ or clang++, or name a compiler in CXX.",
                stacklevel=1,
            )

    def load(self, launches: Sequence[Launch]) -> list[Starter]:
        addresses = cxx.load(self.target, launches)
        # Kernels share torch's threads. A second pool would fight the first for the rank's cores.
        parallel_for = cxx.address(ctypes.CDLL(torch._C.__file__), "torch_parallel_for")
        return [
            HostFunction(addresses[launch.name], parallel_for, launch.tasks, -(-GRAIN * launch.tasks // launch.points))
            for launch in launches
        ]


@cache
def backend(device: torch.device) -> Backend:
    if device.type == "cpu":
        return CpuBackend()
    raise RuntimeError(f"meshfuser runs on the CPU, but got tensors on {device}")
