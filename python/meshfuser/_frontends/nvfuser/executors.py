"""The direct API's views of a definition and of what runs it."""

from collections.abc import Sequence
from typing import Any

import torch

from meshfuser._executable import Executable
from meshfuser._frontends.nvfuser.mesh import Sharding
from meshfuser._frontends.nvfuser.values import Val, handle
from meshfuser._sharding.definition import Definition


class Fusion:
    """The graph of a FusionDefinition."""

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


class FusionExecutorCache:
    """Runs a fusion, and keeps what it compiled for each kind of input."""

    def __init__(self, fusion: Fusion) -> None:
        self._executable = Executable(fusion._definition)

    @staticmethod
    def _of(executable: Executable) -> "FusionExecutorCache":
        cache = object.__new__(FusionExecutorCache)
        cache._executable = executable
        return cache

    def execute(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        return self._executable.run(inputs)

    def fusion(self) -> Fusion:
        return Fusion(self._executable.definition)

    def is_compiled(self, inputs: Sequence[Any]) -> bool:
        return self._executable.is_compiled(inputs)

    def get_output_shardings(self) -> list[Sharding]:
        """For each output of the last execution; none if the fusion has no mesh."""
        plan = self._executable.last_plan
        if plan is None:
            raise RuntimeError("output shardings are known only after an execution")
        layouts = plan._output_layouts()
        return [Sharding(layout) for layout in layouts] if self._executable.definition.meshes() else []
