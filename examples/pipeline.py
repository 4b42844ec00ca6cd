"""A two-stage pipeline over micro-batches. Run it with `meshfuser run -n 2 pipeline.py`.

Each half of the ranks holds one layer, column-parallel. A stream axis on the batch makes the micro-batches: the
first stage works on the next one while the second works on this one.
"""

import sys

import torch

from common import all_ranks, run_and_report, shards_of, split
from meshfuser import Communicator, DeviceMesh, FusionDefinition, ParallelType, ops

MICRO_BATCHES, BATCH, WIDTH = 3, 24, 64


def build(mesh: DeviceMesh) -> tuple[FusionDefinition, list, list]:
    """The definition, this rank's inputs and its expected results."""
    half = mesh.size // 2
    first, second = DeviceMesh(range(half)), DeviceMesh(range(half, mesh.size))
    with FusionDefinition() as fd:
        x = fd.define_tensor([BATCH, WIDTH])
        x.set_device_mesh(first)
        x.outer_split(0, MICRO_BATCHES).axis(0).parallelize(ParallelType.stream)
        h = x
        for stage in (first, second):
            h = ops.relu(ops.linear(h, split(fd.define_tensor([WIDTH, WIDTH]), 0, stage)))
        fd.add_output(h)

    torch.manual_seed(0)
    whole = x, a, b = [torch.randn(BATCH, WIDTH), *torch.randn(2, WIDTH, WIDTH) / WIDTH**0.5]
    # A rank outside an output's mesh gets a tensor with no elements.
    is_last = Communicator.instance().rank() >= half
    expected = second.shard_tensor(((x @ a.T).relu() @ b.T).relu(), 1) if is_last else torch.empty(0, 0)
    return fd, shards_of(whole, fd), [expected]


if __name__ == "__main__":
    if all_ranks().size < 2:
        sys.exit("two stages need at least two ranks: meshfuser run -n 2 pipeline.py")
    run_and_report(*build(all_ranks()))
