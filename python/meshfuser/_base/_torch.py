"""The private names of torch that meshfuser uses. DTensor's are imported late, since that is slow."""

import importlib
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from types import FrameType
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor
from torch._decomp import decomposition_table as decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_modes
from torch.utils._pytree import SUPPORTED_NODES as PYTREE_NODES  # noqa: F401

_native: Any = torch._C  # its stubs lack most of what a CUDA build has
OLDEST, NEWEST_TESTED = (2, 11), (2, 16)
if (_release := Version(torch.__version__).release[:2]) < OLDEST:
    raise ImportError(f"meshfuser needs torch 2.11 or later, but found {torch.__version__}")


def warn_if_untested() -> None:
    if _release > NEWEST_TESTED:
        warnings.warn(
            f"meshfuser traces through private parts of torch, and is untested on {torch.__version__}", stacklevel=1
        )


def matmuls_of_symbols() -> AbstractContextManager[None]:
    """Lets `matmul` take symbolic sizes. Before torch 2.13, only its decomposition in Python is known to."""
    return enable_python_dispatcher() if _release < (2, 13) else nullcontext()


def current_raw_stream(device_index: int) -> int:
    """Gives the handle of a GPU's current stream. `torch.cuda.current_stream` takes longer than a launch does."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def has_used_current_gpu() -> bool:
    """Tells whether the current GPU has a context, which `set_device` or a tensor gives it."""
    return torch.cuda.is_initialized() and _native._cuda_hasPrimaryContext(torch.cuda.current_device())


# Takes a shape, strides and a dtype. It goes round the dispatcher, which takes most of a microsecond.
empty_strided_on_cpu: Callable[..., Tensor] = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
assert_async: Callable[[Tensor, str], None] = torch._assert_async


is_profiling: Callable[[], bool] = torch.autograd._profiler_enabled


def are_ops_observed() -> bool:
    """Tells whether a dispatch mode or torch's profiler expects to see each op."""
    return bool(mode_counts()[1]) or is_profiling()


def library_settings() -> tuple[object, ...]:
    """Gives the settings by which torch's CUDA libraries choose their kernels."""
    return (
        _native._get_fp32_precision_getter("cuda", "matmul"),
        _native._get_cublas_allow_bf16_reduced_precision_reduction(),
        _native._get_cublas_allow_fp16_reduced_precision_reduction(),
        _native._get_deterministic_algorithms(),
    )


def deterministic(function: Callable[..., Any], only_warns: bool) -> Callable[..., Any]:
    """Makes a function use deterministic algorithms. Torch's public switch would import its compiler."""

    def call(*operands: Any) -> Any:
        if _native._get_deterministic_algorithms():
            return function(*operands)
        _native._set_deterministic_algorithms(True, warn_only=only_warns)
        try:
            return function(*operands)
        finally:
            _native._set_deterministic_algorithms(False, warn_only=False)

    return call


def storage_use_count(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


def tensor_on(
    storage: torch.UntypedStorage, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    """Makes a CPU tensor that is no view. Like an allocation, this is hidden from the user's modes."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        return empty_strided_on_cpu((0,), (1,), dtype).set_(storage, 0, shape, strides)


def default_store() -> torch.distributed.Store:
    return torch.distributed.distributed_c10d._get_default_store()


def process_groups() -> dict[Any, Any]:
    """Gives the table that keeps all of torch.distributed's groups alive."""
    return torch.distributed.distributed_c10d._world.pg_map


def with_timeout(options: Any, timeout: timedelta) -> Any:
    options._timeout = timeout
    return options


def gloo_options(address: str, timeout: timedelta) -> Any:
    """Gives the options for a Gloo group that listens only on `address`."""
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = with_timeout(gloo._Options(), timeout)
    options._devices = [gloo.create_device(hostname=address)]
    return options


# Tracing

DATA_DEPENDENT_ERRORS = DataDependentOutputException, DynamicOutputShapeException
FUSED_ATTENTION_SWITCHES: list[Callable[[], bool]] = [
    _native._get_flash_sdp_enabled,
    _native._get_mem_efficient_sdp_enabled,
    _native._get_cudnn_sdp_enabled,
]
is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
without_function_modes: Any = torch._C.DisableTorchFunction
no_torch_function: Any = torch._C._disabled_torch_function_impl
TensorBase: Any = torch._C.TensorBase
make_wrapper: Callable[..., Any] = Tensor._make_wrapper_subclass
running_autograd_node: Callable[[], Any] = torch._C._current_autograd_node


def set_data(x: Tensor, other: Tensor) -> None:
    """Gives a tensor the memory, shape and dtype of another, whatever their classes would make of that."""
    with no_dispatch():
        TensorBase.data.__set__(x, other)


def take_geometry(wrapper: Tensor, other: Tensor) -> None:
    """Gives a tensor that has no data the shape, strides and offset of another."""
    geometry = other.shape, other.stride(), other.storage_offset()
    set_data(wrapper, make_wrapper(type(wrapper), *geometry, dtype=wrapper.dtype, device=wrapper.device))


def with_class(kind: type[Tensor], x: Tensor) -> Any:
    """Gives a tensor of that class in the same memory."""
    return Tensor._make_subclass(kind, x)


def mark_as_parameter(x: Any) -> None:
    """Makes a tensor of another class a Parameter to `isinstance`."""
    x._is_param = True


def replace_in_place(old: Tensor, new: Tensor) -> None:
    """Makes the object `old` the tensor that `new` was, for all who hold it. It keeps its attributes and hooks."""
    kind = type(new)
    hooks = old._backward_hooks, old._post_accumulate_grad_hooks
    set_class = vars(object)["__class__"].__set__
    torch._C._swap_tensor_impl(old, new)
    set_class(new, type(old))
    set_class(old, kind)
    vars(old).update(vars(new))
    if hooks[0] is not None:
        old._backward_hooks = hooks[0]
    if hooks[1] is not None:
        old._post_accumulate_grad_hooks = hooks[1]


def allow_foreach(kind: type[Tensor]) -> None:
    """Lets optimizers and gradient clipping choose their foreach ops for a class of tensors."""
    from torch.optim.optimizer import _foreach_supported_types as of_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as of_utilities

    of_optimizers.append(kind)
    of_utilities.append(kind)


def take_full_state_by_copy(kind: type[Tensor]) -> None:
    """Makes `set_state_dict` copy whole tensors into those of a class. It would slice them by their placements."""
    utilities: Any = importlib.import_module("torch.distributed._state_dict_utils")
    after_broadcast, with_no_broadcast = utilities._distribute_tensors, utilities._distribute_state_dict

    def distribute_tensors(state: dict[str, Any], keys: list[str], *args: Any, **kwargs: Any) -> None:
        for key in keys:
            if isinstance(pair := state.get(key), tuple) and type(pair[0]) is kind:
                if (shape := pair[0].shape) != pair[1].shape:
                    raise RuntimeError(f"{key} has the shape {list(shape)}, but is given {list(pair[1].shape)}")
                state[key] = pair[0].detach().copy_(pair[1])
        after_broadcast(state, keys, *args, **kwargs)

    def distribute_state_dict(full: dict[str, Any], state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        rest = dict(full)
        for key, x in state.items():
            if type(x) is kind and key in full and full[key].shape == x.shape:
                state[key] = torch.empty_like(x).copy_(rest.pop(key).to(x.device))
        with_no_broadcast(rest, state, *args, **kwargs)

    class EitherKind(type):
        def __instancecheck__(cls, x: object) -> bool:
            return isinstance(x, (dtensor, kind))

    if not DISPATCHES_TO_DTENSOR_SUBCLASSES:  # so the class is no DTensor, and would be neither gathered nor filled
        dtensor = utilities.DTensor
        utilities.DTensor = EitherKind("DTensor", (), {"from_local": dtensor.from_local})
    utilities._distribute_tensors = distribute_tensors
    for module in filter(None, [utilities, sys.modules.get("torch.distributed.checkpoint.state_dict")]):
        vars(module)["_distribute_state_dict"] = distribute_state_dict


HOOKED_STEP = torch.optim.Optimizer.profile_hook_step(len).__code__  # it runs every optimizer's hooks and its step


def step_behind_hooks(frame: FrameType) -> Callable[..., Any]:
    """Gives the optimizer's own `step`, from a frame of `HOOKED_STEP` that is about to run it."""
    return frame.f_locals["func"]


def tell_schedulers_of_step(optimizer: Any) -> None:
    optimizer._opt_called = True


@contextmanager
def first_step_hook(hook: Callable[..., None]) -> Iterator[None]:
    """Has a hook run before all others in the step of any optimizer."""
    from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    with register_optimizer_step_pre_hook(hook) as handle:
        hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
        yield


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def autograd_sequence_number(node: Any = None) -> int:
    """Gives the sequence number of an autograd node, or else of the latest node that was made."""
    return node._sequence_nr() if node else torch.autograd._get_sequence_nr() - 1


def release_saved_tensors(ctx: Any) -> None:
    """Frees the tensors that an autograd function saved, unless the graph is retained."""
    ctx.maybe_clear_saved_tensors()


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Removes the saved-tensor hooks for a while. Hooks that do nothing would turn off autograd's version checks."""
    autograd, removed = torch._C._autograd, []
    while hooks := autograd._top_saved_tensors_default_hooks(True):
        removed.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(removed):
            autograd._push_saved_tensors_default_hooks(*hooks)


def saves_by_hooks() -> bool:
    return bool(torch._C._autograd._top_saved_tensors_default_hooks(True))


def mode_counts() -> tuple[int, int]:
    """Counts the active function modes and dispatch modes."""
    return torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()


MODULE_CALL = "_call_impl"  # the method that runs a module's hooks and its forward


def version(x: Tensor) -> int:
    """Counts the writes to a tensor. One made in inference mode has no counter."""
    return 0 if x.is_inference() else x._version


forward_ad_level: Callable[[], int] = partial(getattr, torch.autograd.forward_ad, "_current_level")


def forget_accumulator(x: Tensor) -> None:
    """Makes autograd drop a leaf's node, which has its old shape. It does so itself only when the dtype changes."""
    data = x.data
    other = torch.float32 if x.dtype is torch.float64 else torch.float64
    set_data(x, torch.empty(0, dtype=other, device=x.device))
    set_data(x, data)


def forward_hooks(module: torch.nn.Module | None) -> list[Callable[..., object]]:
    """Lists the hooks that run before and after a module or, given None, before and after every module."""
    if module is None:
        registry = torch.nn.modules.module
        return [*registry._global_forward_hooks.values(), *registry._global_forward_pre_hooks.values()]
    return [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]


def gradient_hooks(x: Tensor) -> dict[int, Any]:
    return x._backward_hooks or {}


@contextmanager
def compiling() -> Iterator[None]:
    """Tells libraries not to branch on values, and makes autograd replay views instead of using their strides."""
    with ExitStack() as stack:
        if _release >= (2, 13):
            stack.enter_context(torch.compiler._compile_session_context())
        else:
            stack.callback(setattr, torch.compiler, "_is_compiling_flag", torch.compiler._is_compiling_flag)
            torch.compiler._is_compiling_flag = True
        stack.enter_context(torch.autograd._force_original_view_tracking(True))
        yield


# DTensor

DTENSOR_ATTRIBUTES = "_local_tensor", "_spec"  # its shard; its mesh, placements, shape, strides and dtype


# Before 2.13, torch handled a subclass's ops as if it were a DTensor itself.
DISPATCHES_TO_DTENSOR_SUBCLASSES = _release >= (2, 13)


def strided_shard() -> Any:
    from torch.distributed.tensor.placement_types import _StridedShard

    return _StridedShard


def from_local_function() -> Any:
    """Gives the autograd function that `DTensor.from_local` ends in, under whichever name that was called."""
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


def mesh_without_groups(device_type: str, ranks: Sequence[int], shape: Sequence[int]) -> Any:
    """Makes a mesh for which no rank has to wait, and on which torch's own collectives cannot run."""
    from torch.distributed.tensor import DeviceMesh

    with without_modes():
        return DeviceMesh(device_type, torch.tensor(ranks, device="cpu").view(*shape), _init_backend=False)


def is_submesh(mesh: Any) -> bool:
    return mesh._get_root_mesh().size() > mesh.size()


def explicit_context(enable: bool, strict: bool, mode: str) -> Any:
    from torch.distributed.tensor._utils import ExplicitRedistributionContext

    return ExplicitRedistributionContext(enable, strict, mode)


def active_explicit_context() -> Any:
    module = sys.modules.get("torch.distributed.tensor._utils")
    return module and module.ExplicitRedistributionContext._local.__dict__.get("_active")


def explicit_context_getter() -> Callable[[], Any]:
    """Gives `active_explicit_context` for the calling thread, with no Python in it."""
    from torch.distributed.tensor._utils import ExplicitRedistributionContext

    return partial(vars(ExplicitRedistributionContext._local).get, "_active")


def explicit_settings(context: Any) -> tuple[bool, bool, bool]:
    return context._enable, context._strict, context._raise_on_redistribution


COMPILED_MODULE = "_orig_mod"  # where `torch.compile` keeps the module that it wraps


# Autograd's engine

# It runs up to a checkpoint's function, and then on. Its first argument is what the backward will call.
CHECKPOINT_STEPS = "_checkpoint_without_reentrant_generator" + ("_impl" if _release >= (2, 14) else "")


def checkpoint_settings(args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
    """Finds `preserve_rng_state` and `context_fn` among the arguments of `CHECKPOINT_STEPS`."""
    return (kwargs["preserve_rng_state"], kwargs["context_fn"]) if _release >= (2, 14) else args[1:3]


def after_backward(callback: Callable[[], None]) -> None:
    """Calls a function when the running backward ends. If that fails, the function is dropped."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_accumulate(accumulator: Any) -> bool:
    """Tells whether the running backward adds to a leaf's `.grad`, which `torch.autograd.grad` does not."""
    try:
        return _native._will_engine_execute_node(accumulator)
    except RuntimeError:  # it is one of those that `torch.autograd.grad` returns
        return False


def accumulation_hooks(x: Tensor) -> dict[int, Callable[[Tensor], None]]:
    return {} if x._post_accumulate_grad_hooks is None else x._post_accumulate_grad_hooks


def storage_id(x: Tensor) -> int:
    """Gives a number that a tensor shares with its views, even if it has no elements."""
    return x.untyped_storage()._cdata
