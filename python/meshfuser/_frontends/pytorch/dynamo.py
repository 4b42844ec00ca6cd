"""Implements `torch.compile(backend="meshfuser")`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Placement
from torch.fx import GraphModule, Interpreter, Node

from meshfuser._comm.failures import FailingTogether
from meshfuser._compiler import dtensors
from meshfuser._frontends.pytorch import dtensor_methods
from meshfuser._frontends.pytorch.compiled import Compiled
from meshfuser._frontends.pytorch.trace import KEEP_PARTIAL, Outputs
from meshfuser._frontends.pytorch.values import Untraceable


def _example(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


class _Replay(Interpreter):
    """Runs Dynamo's graph, and keeps the placements that Dynamo saw wherever a DTensor's method is called.

    The code after a `to_local` was traced at the local shapes that those placements give.
    """

    def run_node(self, node: Node) -> Any:
        name = str(getattr(node.target, "__name__", node.target))
        if any(method in name for method in ("to_local", "redistribute", "full_tensor")):
            x, example = self.env[node.all_input_nodes[0]], _example(node.all_input_nodes[0])
            assert dtensor_methods.active.methods is not None
            try:
                dtensor_methods.active.methods.assume(x, example.placements)
            except dtensors.ForeignPlacement:
                if "to_local" in name:
                    raise
        if name == "item" and isinstance(number := self.env[node.all_input_nodes[0]], float):
            return number
        return super().run_node(node)


def _traced_placements(example: object) -> Sequence[Placement] | str | None:
    if not isinstance(example, DTensor):
        return None
    return KEEP_PARTIAL if any(p.is_partial() for p in example.placements) else example.placements


def _is_boxed_float(node: Node) -> bool:
    """Tells whether an input is a Python float in a tensor, as Dynamo passes one that it has seen change."""
    return bool(getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)) and all(
        user.target == "item" for user in node.users
    )


class _Size(NamedTuple):
    """Carries an integer of a dynamic graph as the length of an empty tensor, so that a trace may make it symbolic."""

    carrier: torch.Tensor


def _packed(x: object, device: torch.device) -> object:
    return _Size(torch.empty(x, 0, device=device)) if type(x) is int and x > 1 else x


def _unpacked(x: object) -> object:
    return x.carrier.shape[0] if isinstance(x, _Size) else x


def backend(graph: GraphModule, example_inputs: Sequence[object], **options: object) -> Callable[..., Any]:
    (output,) = graph.graph.find_nodes(op="output")
    examples = [x for x in map(_example, output.args[0]) if isinstance(x, torch.Tensor)]
    placements = list(map(_traced_placements, examples))
    boxed = [_is_boxed_float(node) for node in graph.graph.find_nodes(op="placeholder")]
    outputs = Outputs(lambda _: placements, wraps_plain=False)
    compiled = Compiled(lambda *args: _Replay(graph).run(*map(_unpacked, args)), outputs, watched=None)
    devices = (x.device for x in (*example_inputs, *examples) if isinstance(x, torch.Tensor) and x.ndim)
    device = next(devices, torch.device("cpu"))
    is_traceable = True

    def run(*args: Any) -> Any:
        nonlocal is_traceable
        if is_traceable:
            with FailingTogether(lambda: compiled.ranks(args)):
                try:
                    numbers = [x.item() if box else _packed(x, device) for x, box in zip(args, boxed, strict=True)]
                    call, *arguments = compiled.prepare(numbers, {})
                except (Untraceable, dtensors.ForeignPlacement, NotImplementedError) as error:
                    reason = str(error).partition("\n")[0]
                    is_traceable = False
                    warnings.warn(f"meshfuser runs a graph as it was traced: {reason}", stacklevel=1)
                else:
                    return call(*arguments)  # type: ignore[arg-type]
        return graph(*args)

    return run
