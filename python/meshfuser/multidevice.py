"""Exports meshes, ranks and shards under the names of nvFuser's direct API."""

from meshfuser._frontends.nvfuser.executors import MultiDeviceExecutor, MultiDeviceExecutorParams
from meshfuser._frontends.nvfuser.mesh import Communicator, DeviceMesh, Sharding
from meshfuser._frontends.nvfuser.values import shard_tensor

__all__ = ["Communicator", "DeviceMesh", "MultiDeviceExecutor", "MultiDeviceExecutorParams", "Sharding", "shard_tensor"]
