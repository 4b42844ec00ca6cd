"""The private names of torch that meshfuser uses. DTensor's are imported late, since that is slow."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor
from torch._decomp import decomposition_table as decomposition_table
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_modes  # noqa: F401
from torch.utils._pytree import SUPPORTED_NODES as PYTREE_NODES  # noqa: F401

OLDEST, NEWEST_TESTED = (2, 11), (2, 14)
if (_release := Version(torch.__version__).release[:2]) < OLDEST:
    raise ImportError(f"meshfuser needs torch 2.11 or later, but found {torch.__version__}")


def warn_if_untested() -> None:
    if _release > NEWEST_TESTED:
        warnings.warn(
            f"meshfuser traces through private parts of torch, and is untested on {torch.__version__}", stacklevel=1
        )


def current_raw_stream(device_index: int) -> int:
    """`torch.cuda.current_stream` takes longer than a launch does."""
    return torch._C._cuda_getCurrentRawStream(device_index)


assert_async: Callable[[Tensor, str], None] = torch._assert_async


def default_store() -> torch.distributed.Store:
    return torch.distributed.distributed_c10d._get_default_store()


def with_timeout(options: Any, timeout: timedelta) -> Any:
    options._timeout = timeout
    return options


def gloo_options(address: str, timeout: timedelta) -> Any:
    """For a group that listens on that address alone."""
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = with_timeout(gloo._Options(), timeout)
    options._devices = [gloo.create_device(hostname=address)]
    return options


# Tracing

DATA_DEPENDENT_ERRORS = DataDependentOutputException, DynamicOutputShapeException
is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
no_torch_function: Any = torch._C._disabled_torch_function_impl
make_wrapper: Callable[..., Any] = Tensor._make_wrapper_subclass
running_autograd_node: Callable[[], Any] = torch._C._current_autograd_node


def take_geometry(wrapper: Tensor, meta: Tensor) -> None:
    """Gives a tensor that has no data the shape, strides and offset of another."""
    with no_dispatch():
        wrapper.data = make_wrapper(
            type(wrapper), meta.shape, meta.stride(), meta.storage_offset(), dtype=wrapper.dtype, device=wrapper.device
        )


def schema(op: OpOverload) -> Any:
    return op._schema


def autograd_sequence_number(node: Any = None) -> int:
    """That of `node`, or else of the latest one made."""
    return node._sequence_nr() if node else torch.autograd._get_sequence_nr() - 1


def release_saved_tensors(ctx: Any) -> None:
    """Unless the graph is retained."""
    ctx.maybe_clear_saved_tensors()


def gradient_hooks(x: Tensor) -> dict[int, Any]:
    return x._backward_hooks or {}


@contextmanager
def compiling() -> Iterator[None]:
    """Tells libraries not to branch on values, and makes autograd replay views instead of using their strides."""
    was_compiling, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        with torch.autograd._force_original_view_tracking(True):
            yield
    finally:
        torch.compiler._is_compiling_flag = was_compiling


# DTensor

DTENSOR_ATTRIBUTES = "_local_tensor", "_spec"  # its shard; its mesh, placements, shape, strides and dtype


# Before, torch handled a subclass's ops as if it were a DTensor itself.
DISPATCHES_TO_DTENSOR_SUBCLASSES = _release >= (2, 13)


def strided_shard() -> Any:
    from torch.distributed.tensor.placement_types import _StridedShard

    return _StridedShard


def from_local_function() -> Any:
    """The autograd function that `DTensor.from_local` ends in, under whichever name that was called."""
    from torch.distributed.tensor._api import _FromTorchTensor

    return _FromTorchTensor


def dtensor_spec(x: Tensor) -> Any:
    return getattr(x, "_spec", None)


def local_tensor(x: Any) -> Tensor:
    return x._local_tensor


def fill_dtensor(x: Any, local: Tensor, spec: Any) -> None:
    x._local_tensor, x._spec = local, spec


def dtensor_maker(mesh: Any, placements: Sequence[Any], like: Tensor) -> Callable[[Tensor], Tensor]:
    """Wraps a shard of a tensor that has `like`'s shape, strides and dtype, several times as fast as `from_local`."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    # Unless told, torch 2.11 takes every strided shard for an order of mesh axes, and cannot gather one that is not.
    hint: dict[str, Any] = {}
    if _release < (2, 13) and DTensorSpec._maybe_convert_StridedShard_to_shard_order(tuple(placements), mesh) is None:
        hint["use_strided_shard_as_shard_order"] = False
    spec = DTensorSpec(mesh, tuple(placements), TensorMeta(like.shape, like.stride(), like.dtype), **hint)
    make = DTensor.__new__
    return lambda local: make(DTensor, local, spec, requires_grad=False)


def is_submesh(mesh: Any) -> bool:
    return mesh._get_root_mesh().size() > mesh.size()


def explicit_context(enable: bool, strict: bool, mode: str) -> Any:
    from torch.distributed.tensor._utils import ExplicitRedistributionContext

    return ExplicitRedistributionContext(enable, strict, mode)


def active_explicit_context() -> Any:
    module = sys.modules.get("torch.distributed.tensor._utils")
    return module and module.ExplicitRedistributionContext._local.__dict__.get("_active")


def explicit_context_getter() -> Callable[[], Any]:
    """The same as `active_explicit_context`, with no Python in it."""
    from torch.distributed.tensor._utils import ExplicitRedistributionContext

    return partial(getattr, ExplicitRedistributionContext._local, "_active", None)


def explicit_settings(context: Any) -> tuple[bool, bool, bool]:
    return context._enable, context._strict, context._raise_on_redistribution


COMPILED_MODULE = "_orig_mod"  # where `torch.compile` keeps the module that it wraps
