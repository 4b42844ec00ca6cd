"""Matmuls that overlap with their collectives. Run it with `meshfuser run -n 2 overlap.py`.

The first linear takes its rows in a ring: each rank starts on its own, while the next rank's arrive. The second is
reduce-scattered chunk by chunk, each while the next chunk is multiplied.
"""

import torch

from common import all_ranks, run_and_report, split
from meshfuser import DeviceMesh, FusionDefinition, ParallelType, ops
from meshfuser.multidevice import shard_tensor

CHUNKS, ROWS, WIDTH = 2, 48, 64


def build(mesh: DeviceMesh) -> tuple[FusionDefinition, list, list]:
    """The definition, this rank's inputs and its expected results."""
    with FusionDefinition() as fd:
        x = split(fd.define_tensor([ROWS, WIDTH]), 0, mesh)
        up = split(fd.define_tensor([4 * WIDTH, WIDTH]), 0, mesh)
        down = split(fd.define_tensor([WIDTH, 4 * WIDTH]), 1, mesh)
        gathered = ops.set(x)
        out = ops.linear(ops.relu(ops.linear(gathered, up)), down)
        fd.add_output(out)

        gathered.set_device_mesh(mesh)
        gathered.outer_split(0, mesh.size).swizzle1d(0, ParallelType.mesh_x).axis(0).parallelize(ParallelType.stream)
        # Every chunk of the rows is shared out among the ranks.
        split(out.outer_split(0, CHUNKS), 1, mesh).axis(0).parallelize(ParallelType.stream)

    torch.manual_seed(0)
    whole = [torch.randn(ROWS, WIDTH), torch.randn(4 * WIDTH, WIDTH) / 8, torch.randn(WIDTH, 4 * WIDTH) / 16]
    expected = shard_tensor((whole[0] @ whole[1].T).relu() @ whole[2].T, out)
    return fd, list(map(shard_tensor, whole, (x, up, down))), [expected]


if __name__ == "__main__":
    run_and_report(*build(all_ranks()))
