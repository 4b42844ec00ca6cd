"""A tensor-parallel MLP in nvFuser's direct API. Run it with `meshfuser run -n 2 mlp.py`.

Only inputs are annotated. With --sequence-parallel the activations are sharded too.
"""

import argparse
import math

import torch
import torch.nn.functional as F

from common import all_ranks, gelu, layer_norm, run_and_report, shards_of, split
from meshfuser import DeviceMesh, FusionDefinition, ops


def define_mlp(hidden: int, inner: int) -> FusionDefinition:
    with FusionDefinition() as fd:
        shapes = [[-1, -1, hidden], [hidden], [hidden], [inner, hidden], [inner], [hidden, inner], [hidden]]
        x, gain, shift, up, up_bias, down, down_bias = map(fd.define_tensor, shapes)
        h = gelu(ops.linear(layer_norm(x, gain, shift), up, up_bias))
        fd.add_output(x + ops.linear(h, down, down_bias))
    return fd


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
    fd, mesh = define_mlp(768, 3072), all_ranks()
    parallelize(fd, mesh, sequence)
    whole = make_inputs(2, 64 * mesh.size, 768, 3072)
    expected = mesh.shard_tensor(reference(*whole), 1) if sequence else reference(*whole)
    run_and_report(fd, shards_of(whole, fd), [expected])


if __name__ == "__main__":
    main()
