"""A fusion compiler for sharded tensor programs. docs/api.md lists every public name."""

import importlib
from typing import TYPE_CHECKING, Any

from meshfuser import compat, multidevice, ops, pytorch_utils, schedule
from meshfuser._compiler.explicit import ExplicitRedistributionContext
from meshfuser._core import DataType, ParallelType
from meshfuser._frontends.nvfuser.caches import (
    FusionCache,
    LRUCache,
    LruFusionCache,
    disable_automatic_serialization,
    enable_automatic_serialization,
    serialize,
)
from meshfuser._frontends.nvfuser.descriptors import compute_contiguity, compute_tensor_descriptor
from meshfuser._frontends.nvfuser.executors import Fusion, FusionExecutorCache, KernelExecutor, translate_fusion
from meshfuser._frontends.nvfuser.fusion_definition import FusionDefinition, clone, execute_with_dtensors
from meshfuser._frontends.nvfuser.mesh import Communicator, CommunicatorBackend, DeviceMesh
from meshfuser._frontends.nvfuser.profiler import PythonProfiler, get_fusion_profile, reset_profiler
from meshfuser._frontends.nvfuser.tuning import CacheOp, LoadStoreOpType, MemoryType, SchedulerType
from meshfuser._frontends.nvfuser.values import (
    Expr,
    IterDomain,
    Scalar,
    Statement,
    TensorDomain,
    TensorView,
    Val,
    Vector,
)
from meshfuser._frontends.nvfuser.versions import version
from meshfuser._runtime.profile import FusionProfile, KernelProfile

if TYPE_CHECKING:
    from meshfuser._frontends.pytorch.compiled import compile
    from meshfuser._frontends.pytorch.device_mesh import init_device_mesh
    from meshfuser._frontends.pytorch.quantizing import dequantize, quantize
    from meshfuser._models.checkpoints import load, save
    from meshfuser._models.parallelize import parallelize

# These import torch.distributed.tensor or Thunder, which takes seconds, so they wait for their first use.
_LAZY = {
    "compile": "_frontends.pytorch.compiled",
    "init_device_mesh": "_frontends.pytorch.device_mesh",
    "quantize": "_frontends.pytorch.quantizing",
    "dequantize": "_frontends.pytorch.quantizing",
    "parallelize": "_models.parallelize",
    "load": "_models.checkpoints",
    "save": "_models.checkpoints",
}


def __getattr__(name: str) -> Any:
    if name == "thunder":
        return importlib.import_module("meshfuser.thunder")
    if name not in _LAZY:
        raise AttributeError(f"module 'meshfuser' has no attribute {name!r}")
    return getattr(importlib.import_module(f"meshfuser.{_LAZY[name]}"), name)


Tensor = TensorView
__version__ = "0.1.0"

__all__ = [
    "CacheOp",
    "Communicator",
    "CommunicatorBackend",
    "DataType",
    "DeviceMesh",
    "ExplicitRedistributionContext",
    "Expr",
    "Fusion",
    "FusionCache",
    "FusionDefinition",
    "FusionExecutorCache",
    "FusionProfile",
    "IterDomain",
    "KernelExecutor",
    "KernelProfile",
    "LRUCache",
    "LoadStoreOpType",
    "LruFusionCache",
    "MemoryType",
    "ParallelType",
    "PythonProfiler",
    "Scalar",
    "SchedulerType",
    "Statement",
    "Tensor",
    "TensorDomain",
    "TensorView",
    "Val",
    "Vector",
    "clone",
    "compat",
    "compile",
    "compute_contiguity",
    "compute_tensor_descriptor",
    "dequantize",
    "disable_automatic_serialization",
    "enable_automatic_serialization",
    "execute_with_dtensors",
    "get_fusion_profile",
    "init_device_mesh",
    "load",
    "multidevice",
    "ops",
    "parallelize",
    "pytorch_utils",
    "quantize",
    "reset_profiler",
    "save",
    "schedule",
    "serialize",
    "translate_fusion",
    "version",
]
