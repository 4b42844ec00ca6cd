"""Meshes, ranks and shards, where nvFuser's direct API keeps them."""

from meshfuser._frontends.nvfuser.mesh import Communicator, DeviceMesh, Sharding
from meshfuser._frontends.nvfuser.values import shard_tensor

__all__ = ["Communicator", "DeviceMesh", "Sharding", "shard_tensor"]
