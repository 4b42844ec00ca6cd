"""Implements the direct API's `Fusion` and its executors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from meshfuser._compiler.executable import Executable
from meshfuser._frontends.nvfuser.mesh import CommunicatorBackend, Sharding
from meshfuser._frontends.nvfuser.script import function_source
from meshfuser._frontends.nvfuser.values import Val, handle
from meshfuser._ir.definition import Definition


class Fusion:
    """Refers to the graph of a FusionDefinition."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition

    def inputs(self) -> list[Val]:
        return [handle(self._definition, val) for val in self._definition.fusion.inputs]

    def outputs(self) -> list[Val]:
        return [handle(self._definition, val) for val in self._definition.fusion.outputs]

    def vals(self) -> list[Val]:
        fusion = self._definition.fusion
        return [handle(self._definition, fusion.val(i)) for i in range(fusion.val_count)]

    def print_math(self) -> str:
        return repr(self._definition.fusion)

    def _identity(self) -> tuple[Any, ...]:
        """Gives a key that is equal for fusions with the same math and annotations."""
        tensors = [val._val for val in self.vals() if val.is_tensor()]
        return function_source(self._definition), *((val.layout.mesh, val.domain.fingerprint()) for val in tensors)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fusion) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return len(self._definition.input_positions)


def translate_fusion(fusion: Fusion) -> str:
    """Gives the source of a Python function that defines the fusion's math again."""
    return function_source(fusion._definition)


class FusionExecutorCache:
    """Runs a fusion, and keeps what it compiled for each kind of input."""

    def __init__(self, fusion: Fusion) -> None:
        self._executable = Executable(fusion._definition)

    @classmethod
    def _of(cls, executable: Executable) -> Self:
        cache = object.__new__(cls)
        cache._executable = executable
        return cache

    def execute(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        return self._executable.run(inputs)

    def fusion(self) -> Fusion:
        return Fusion(self._executable.definition)

    def is_compiled(self, inputs: Sequence[Any]) -> bool:
        return self._executable.is_compiled(inputs)

    def get_output_shardings(self) -> list[Sharding]:
        """Gives the sharding of each output of the last execution, or an empty list if the fusion has no mesh."""
        runnable = self._executable.latest
        if runnable is None:
            raise RuntimeError("output shardings are known only after an execution")
        return [Sharding(val.layout) for val in runnable.returned()] if self._executable.definition.meshes() else []


class KernelExecutor:
    """Tells whether `manual_execute` has compiled its fusion."""

    _executable: Executable | None = None

    def is_compiled(self) -> bool:
        return self._executable is not None and self._executable.latest is not None


@dataclass
class MultiDeviceExecutorParams:
    """Accepts the options of nvFuser's executor. None of them has an effect."""

    backend_type: CommunicatorBackend = CommunicatorBackend.nccl
    use_allocation_cache: bool = False
    number_of_streams: int = 4
    offset_stream_indexing_by_rank: bool = False
    inter_stream_synchronization: bool = False


class MultiDeviceExecutor:
    def __init__(self, fusion: Fusion, params: MultiDeviceExecutorParams | None = None) -> None:
        self._executable = Executable(fusion._definition)

    def run(self, args: Sequence[Any]) -> list[torch.Tensor]:
        return self._executable.run(args)
