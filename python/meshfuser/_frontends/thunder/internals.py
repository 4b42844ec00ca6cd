"""Imports Thunder, and holds every use of its private parts."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.metadata import PackageNotFoundError, version
from typing import Any
from unittest import mock

import torch

TESTED = "0.2.6"
_NAMED_TENSOR_METHODS = ("align_as", "align_to", "has_names", "refine_names", "rename")


def _stand_in(name: str) -> Callable[..., None]:
    def removed(*args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"this torch has no {name} that Thunder knows")

    removed.__name__ = name
    return removed


@contextmanager
def _with_removed_methods() -> Iterator[None]:
    """Adds stand-ins for the methods that Thunder looks up on import and that torch has removed.

    Torch 2.13 has no named tensors, and 2.14 no `apply` in Python.
    """
    with ExitStack() as stack:
        for name in (name for name in _NAMED_TENSOR_METHODS if not hasattr(torch.Tensor, name)):
            stack.enter_context(mock.patch.object(torch.Tensor, name, _stand_in(name), create=True))
        if not hasattr(torch.autograd.Function.apply, "__func__"):
            stack.enter_context(mock.patch.object(torch.autograd.Function, "apply", classmethod(_stand_in("apply"))))
        yield


try:
    _found = version("lightning-thunder")
except PackageNotFoundError:
    raise ImportError("meshfuser.thunder needs Lightning Thunder. Install meshfuser's `thunder` extra") from None
if _found != TESTED:
    warnings.warn(f"meshfuser.thunder is tested with lightning-thunder {TESTED}, but found {_found}", stacklevel=1)

with _with_removed_methods(), warnings.catch_warnings():
    warnings.filterwarnings("ignore", "transformer_engine")
    import thunder as thunder
    from thunder.core import prims
    from thunder.core.codeutils import SigInfo
    from thunder.core.compile_data import get_compile_data
    from thunder.core.proxies import Proxy, unvariableify
    from thunder.core.trace import TraceCtx, from_trace, tracectx
    from thunder.core.utils import producers_and_consumers
    from thunder.executors import torchex
    from thunder.executors.data_dependent_partition import fuse_bound_symbols
    from thunder.executors.passes import transform_for_execution
    from thunder.executors.utils import Region
    from thunder.extend import FusionExecutor as FusionExecutor
    from thunder.torch.experimental import dtensor_proxy


def hide_dtensors_from(executor: FusionExecutor) -> None:
    """Makes Thunder see DTensors as plain tensors of global shape whenever it uses this executor.

    Thunder's own DTensor ops are too few for a model.
    """
    proxify = dtensor_proxy.proxify_dtensor

    def unless_ours(*args: Any, **kwargs: Any) -> Any:
        data = get_compile_data()
        return None if data is not None and executor in data.executors_list else proxify(*args, **kwargs)

    dtensor_proxy.proxify_dtensor = unless_ours


def symbols_with_torch_ops() -> list[Any]:
    return list(torchex.ex.implmap)


def groups(trace: TraceCtx, can_fuse: Callable[[Any], bool]) -> Iterator[tuple[list[Any], list[Proxy], list[Proxy]]]:
    """Yields a trace's statements in groups that can fuse, with their inputs and outputs. Others come alone."""
    producers, consumers = producers_and_consumers(trace)
    for group in fuse_bound_symbols(trace, lambda *nodes: all(can_fuse(node.group_bsyms[0]) for node in nodes)):
        if not can_fuse(group[0]):
            yield group, [], []
            continue
        region = Region(producers, consumers, group)
        yield group, list(map(unvariableify, region.inputs)), list(map(unvariableify, region.outputs))


def differentiated_inputs(trace: TraceCtx) -> dict[str, Proxy]:
    """Maps each gradient's name to the input that it belongs to, in a trace that holds both forward and backward."""
    returned = trace.bound_symbols[-1].args[0] if trace.bound_symbols[-1].args else None
    if not isinstance(returned, dict) or "fw_flat_out" not in returned:
        return {}
    pairs = zip(returned["output"], returned["flat_args"], strict=True)
    return {gradient.name: x for gradient, x in pairs if isinstance(gradient, Proxy)}


def as_torch_function(group: Sequence[Any], inputs: Sequence[Proxy], outputs: Sequence[Proxy]) -> Callable[..., Any]:
    trace = TraceCtx(None)
    trace.args, trace.kwargs = inputs, {}
    trace._siginfo = SigInfo("region")
    trace._siginfo.args = [(x.name, None) for x in inputs]
    stack = list(group)
    trace.names = {x.name for x in inputs}
    while stack:
        statement = stack.pop()
        trace.names.update(x.name for x in statement.flat_proxy_outs)
        stack += statement.subsymbols
    with tracectx(trace):
        for x in inputs:
            prims.unpack_trivial(x, name=x.name)
        trace.bound_symbols.extend(group)
        prims.python_return(tuple(outputs))
    return transform_for_execution(trace, executors_list=(torchex.ex,)).python_callable(include_decorators=False)


def with_statements(trace: TraceCtx, statements: list[Any]) -> TraceCtx:
    result = from_trace(trace)
    result.bound_symbols = statements
    result.set_provenance("Fusion by meshfuser")
    return result
