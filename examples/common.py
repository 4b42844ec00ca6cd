"""What the examples share: layers, annotations, and the check against unsharded PyTorch."""

import math
from collections.abc import Sequence

import torch

from meshfuser import FusionDefinition, ParallelType, TensorView, ops
from meshfuser.multidevice import Communicator, DeviceMesh, shard_tensor

GELU_SLOPE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def layer_norm(x: TensorView, gain: TensorView, shift: TensorView) -> TensorView:
    variance, mean = ops.var_mean(x, [-1], correction=0, keepdim=True)
    return (x - mean) * ops.rsqrt(variance + 1e-5) * gain + shift


def gelu(x: TensorView) -> TensorView:
    return 0.5 * x * (1 + ops.tanh(GELU_SLOPE * (x + GELU_CUBIC * x * x * x)))


def all_ranks() -> DeviceMesh:
    return DeviceMesh(range(Communicator.instance().size()))


def split(tensor: TensorView, axis: int, mesh: DeviceMesh) -> TensorView:
    tensor.set_device_mesh(mesh)
    tensor.outer_split(axis, mesh.size).axis(axis).parallelize(ParallelType.mesh_x)
    return tensor


def shards_of(whole: Sequence[torch.Tensor], fd: FusionDefinition) -> list[torch.Tensor]:
    return [shard_tensor(tensor, tv) for tensor, tv in zip(whole, fd.fusion.inputs(), strict=True)]


def run_and_report(fd: FusionDefinition, shards: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> None:
    """`expected` holds this rank's part of each result of unsharded PyTorch."""
    communicator, results = Communicator.instance(), fd.execute(shards)
    torch.testing.assert_close(results, list(expected), rtol=2e-4, atol=2e-4)
    if communicator.rank() == 0:
        print(fd.plan(shards), flush=True)
    communicator.barrier()
    error = max(((a - b).abs().max().item() for a, b in zip(results, expected, strict=True) if a.numel()), default=0)
    shape = list(results[0].shape)
    print(f"rank {communicator.rank()}: {shape}, largest error against unsharded PyTorch {error:.1e}\n", end="")
