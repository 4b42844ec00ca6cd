"""Meshes, ranks and shards, where nvFuser's direct API keeps them."""

from meshfuser._frontends.nvfuser.executors import MultiDeviceExecutor, MultiDeviceExecutorParams
from meshfuser._frontends.nvfuser.mesh import Communicator, DeviceMesh, Sharding
from meshfuser._frontends.nvfuser.values import shard_tensor

__all__ = ["Communicator", "DeviceMesh", "MultiDeviceExecutor", "MultiDeviceExecutorParams", "Sharding", "shard_tensor"]
