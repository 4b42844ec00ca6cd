"""How planning time grows with the number of ops."""

import statistics
import time

import torch

from meshfuser import DeviceMesh, FusionDefinition, ParallelType, ops

# Each adds ten ops.
BLOCKS = {
    "pointwise chain": lambda x, w: ops.tanh(ops.tanh(ops.tanh(x * 2 + x) * 3 + 1) * x + 2),
    "sharded layers": lambda x, w: x + ops.matmul(ops.relu(ops.linear(x - ops.max(x, [1], True), w)), w) * 2 / 3 + 1,
}


def seconds(block, count: int) -> float:
    with FusionDefinition() as fd:
        x, w = fd.define_tensor([8, 16]), fd.define_tensor([32, 16])
        w.set_device_mesh(DeviceMesh(range(4)))
        w.outer_split(0, 4).axis(0).parallelize(ParallelType.mesh_x)
        for _ in range(count // 10):
            x = block(x, w)
        fd.add_output(x)
    start = time.perf_counter()
    fd.plan([torch.empty(8, 16), torch.empty(8, 16)])
    return time.perf_counter() - start


if __name__ == "__main__":
    for name, block in BLOCKS.items():
        rounds = [(seconds(block, 1000), seconds(block, 10_000)) for _ in range(3)]
        short, long = map(statistics.median, zip(*rounds, strict=True))
        ratio = statistics.median(b / a for a, b in rounds)
        print(f"planning, {name}: 1,000 ops {short:.2f} s, 10,000 ops {long:.2f} s: {ratio:.1f}x")
