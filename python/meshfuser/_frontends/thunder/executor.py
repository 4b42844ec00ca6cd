"""Defines the executor that compiles the fusible regions of a Thunder trace."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication

from meshfuser._comm.failures import FailingTogether
from meshfuser._frontends.pytorch.compiled import Compiled
from meshfuser._frontends.pytorch.trace import Outputs
from meshfuser._frontends.pytorch.values import Untraceable
from meshfuser._frontends.thunder import internals

# These read values on the host, talk to other ranks, or keep state of Thunder's own.
_LEFT_ALONE = ("item", "distributed", "dtensor", "rng_state", "philox", "nonzero", "argwhere", "unique")


def _placed_like(gradient: torch.Tensor, x: object) -> torch.Tensor:
    if not isinstance(gradient, DTensor):
        if isinstance(x, DTensor):
            return DTensor.from_local(gradient, x.device_mesh).redistribute(placements=x.placements)
        return gradient
    if isinstance(x, DTensor):
        return gradient.redistribute(x.device_mesh, x.placements)
    return gradient.full_tensor()


def _fusion(region: Callable[..., Any], count: int, gradients: Sequence[int]) -> Callable[..., Any]:
    """Compiles a region into a function.

    That takes the region's `count` inputs and then, for each output that is a gradient, the tensor whose gradient it
    is. Each gradient is sharded as its tensor is.
    """

    def function(*args: Any) -> tuple[Any, ...]:
        outputs = list(region(*args[:count]))
        for position, x in zip(gradients, args[count:], strict=True):
            outputs[position] = _placed_like(outputs[position], x)
        return tuple(outputs)

    compiled = Compiled(function, Outputs(wraps_plain=False), watched=None)

    @torch.no_grad()
    def run(*args: Any) -> Any:
        with FailingTogether(lambda: compiled.ranks(args)):
            try:
                call, *arguments = compiled.prepare(args, {})
            except Untraceable as error:
                warnings.warn(f"meshfuser runs a region of Thunder's op by op: {error}", stacklevel=1)
            else:
                return call(*arguments)  # type: ignore[arg-type]
        with implicit_replication():
            return function(*args)

    return run


class Executor(internals.FusionExecutor):
    def __init__(self) -> None:
        super().__init__("meshfuser")
        for symbol in internals.symbols_with_torch_ops():
            name = str(symbol).lower().replace("setitem", "").replace("getitem", "")  # those two are not `item`
            if not any(word in name for word in _LEFT_ALONE):
                self.register_supported(symbol)
        internals.hide_dtensors_from(self)

    def fusion_pass(self, trace: Any) -> Any:
        differentiated = internals.differentiated_inputs(trace)
        statements = []
        for group, inputs, outputs in internals.groups(trace, self.can_fuse):
            if not outputs:
                statements += group
                continue
            gradients = [position for position, x in enumerate(outputs) if x.name in differentiated]
            run = _fusion(internals.as_torch_function(group, inputs, outputs), len(inputs), gradients)
            inputs = [*inputs, *(differentiated[outputs[position].name] for position in gradients)]
            name = f"meshfuser{len(statements)}"
            statements.append(self.register_temporary_operation(name, run, inputs=inputs, outputs=outputs, bsyms=group))
        return internals.with_statements(trace, statements)
