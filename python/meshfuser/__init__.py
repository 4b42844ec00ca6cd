"""A fusion compiler for sharded tensor programs. docs/api.md lists every public name."""

from meshfuser import compat, multidevice, ops, pytorch_utils, schedule
from meshfuser._core import DataType, ParallelType
from meshfuser._frontends.nvfuser.descriptors import compute_contiguity, compute_tensor_descriptor
from meshfuser._frontends.nvfuser.executors import Fusion, FusionExecutorCache
from meshfuser._frontends.nvfuser.fusion_definition import FusionDefinition
from meshfuser._frontends.nvfuser.mesh import Communicator, CommunicatorBackend, DeviceMesh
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

Tensor = TensorView
__version__ = "0.1.0"

__all__ = [
    "Communicator",
    "CommunicatorBackend",
    "DataType",
    "DeviceMesh",
    "Expr",
    "Fusion",
    "FusionDefinition",
    "FusionExecutorCache",
    "IterDomain",
    "ParallelType",
    "Scalar",
    "Statement",
    "Tensor",
    "TensorDomain",
    "TensorView",
    "Val",
    "Vector",
    "compat",
    "compute_contiguity",
    "compute_tensor_descriptor",
    "multidevice",
    "ops",
    "pytorch_utils",
    "schedule",
    "version",
]
