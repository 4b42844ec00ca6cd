"""A tensor-parallel MLP in nvFuser's direct API. Run it with `meshfuser run -n 2 mlp.py`.

Only inputs are annotated. With --sequence-parallel the activations are sharded too.
"""

import argparse
import math

import torch
import torch.nn.functional as F

from meshfuser import FusionDefinition, ParallelType, TensorView, ops
from meshfuser.multidevice import Communicator, DeviceMesh, shard_tensor


def layer_norm(x: TensorView, gain: TensorView, shift: TensorView) -> TensorView:
    variance, mean = ops.var_mean(x, [-1], correction=0, keepdim=True)
    return (x - mean) * ops.rsqrt(variance + 1e-5) * gain + shift


def gelu(x: TensorView) -> TensorView:
    return 0.5 * x * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def define_mlp(hidden: int, inner: int) -> FusionDefinition:
    with FusionDefinition() as fd:
        shapes = [[-1, -1, hidden], [hidden], [hidden], [inner, hidden], [inner], [hidden, inner], [hidden]]
        x, gain, shift, up, up_bias, down, down_bias = map(fd.define_tensor, shapes)
        h = gelu(ops.linear(layer_norm(x, gain, shift), up, up_bias))
        fd.add_output(x + ops.linear(h, down, down_bias))
    return fd


def split(tensor: TensorView, axis: int, mesh: DeviceMesh) -> None:
    tensor.set_device_mesh(mesh)
    tensor.outer_split(axis, mesh.size)
    tensor.axis(axis).parallelize(ParallelType.mesh_x)


def parallelize(fd: FusionDefinition, mesh: DeviceMesh, sequence: bool = False) -> None:
    x, _, _, up, up_bias, down, _ = inputs = fd.fusion.inputs()
    for tensor in inputs:
        tensor.set_device_mesh(mesh)
    split(up, 0, mesh)
    split(up_bias, 0, mesh)
    split(down, 1, mesh)
    if sequence:
        split(x, 1, mesh)


def make_inputs(batch: int, sequence: int, hidden: int, inner: int) -> list[torch.Tensor]:
    torch.manual_seed(0)
    norm = [torch.randn(batch, sequence, hidden), torch.randn(hidden), torch.randn(hidden)]
    up = [torch.randn(inner, hidden) / math.sqrt(hidden), torch.randn(inner)]
    return [*norm, *up, torch.randn(hidden, inner) / math.sqrt(inner), torch.randn(hidden)]


def reference(*inputs: torch.Tensor) -> torch.Tensor:
    x, gain, shift, up, up_bias, down, down_bias = inputs
    h = F.gelu(F.linear(F.layer_norm(x, gain.shape, gain, shift), up, up_bias), approximate="tanh")
    return x + F.linear(h, down, down_bias)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequence-parallel", action="store_true")
    sequence = parser.parse_args().sequence_parallel
    communicator = Communicator.instance()
    mesh, rank = DeviceMesh(range(communicator.size())), communicator.rank()

    fd = define_mlp(768, 3072)
    parallelize(fd, mesh, sequence)
    whole = make_inputs(2, 64 * mesh.size, 768, 3072)
    shards = [shard_tensor(tensor, tv) for tensor, tv in zip(whole, fd.fusion.inputs(), strict=True)]
    (out,) = fd.execute(shards)

    expected = mesh.shard_tensor(reference(*whole), 1) if sequence else reference(*whole)
    torch.testing.assert_close(out, expected, rtol=1e-4, atol=1e-4)
    if rank == 0:
        print(fd.plan(shards), flush=True)
    communicator.barrier()
    error = (out - expected).abs().max()
    print(f"rank {rank}: {list(out.shape)}, largest error against unsharded PyTorch {error:.1e}\n", end="")


if __name__ == "__main__":
    main()
