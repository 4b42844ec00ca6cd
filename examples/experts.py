"""A mixture of experts, with whole experts on each rank. Run it with `meshfuser run -n 2 experts.py`.

Every rank routes all tokens, and computes the rows of its own experts. No weight moves: one all-reduce adds up the
ranks' outputs. The ranks need not divide the experts.
"""

import torch

from common import all_ranks, run_and_report, split
from meshfuser import DataType, DeviceMesh, FusionDefinition, ops

TOKENS, WIDTH, HIDDEN, EXPERTS, CHOSEN = 48, 32, 64, 7, 2


def define_layer(mesh: DeviceMesh) -> FusionDefinition:
    with FusionDefinition() as fd:
        x, router = fd.define_tensor([TOKENS, WIDTH]), fd.define_tensor([EXPERTS, WIDTH])
        up = split(fd.define_tensor([EXPERTS, WIDTH, HIDDEN]), 0, mesh)
        down = split(fd.define_tensor([EXPERTS, HIDDEN, WIDTH]), 0, mesh)

        scores, choices = ops.topk(ops.linear(x, router), CHOSEN, -1)
        choices = ops.reshape(choices, [TOKENS * CHOSEN])
        order = ops.argsort(choices, 0, stable=True)
        is_at_most = ops.le(choices, ops.reshape(ops.iota(EXPERTS), [EXPERTS, 1]))
        ends = ops.cast(ops.sum(is_at_most, [1]), DataType.Int32)

        rows = ops.index_select(x, ops.div(order, CHOSEN), 0)  # sorted by expert
        rows = ops.grouped_mm(ops.silu(ops.grouped_mm(rows, up, ends)), down, ends)
        rows = ops.reshape(ops.index_select(rows, ops.argsort(order, 0), 0), [TOKENS, CHOSEN, WIDTH])
        fd.add_output(ops.sum(rows * ops.reshape(ops.sigmoid(scores), [TOKENS, CHOSEN, 1]), [1]))
    return fd


def build(mesh: DeviceMesh) -> tuple[FusionDefinition, list, list]:
    """The definition, this rank's inputs and its expected results."""
    torch.manual_seed(0)
    x, router = torch.randn(TOKENS, WIDTH), torch.randn(EXPERTS, WIDTH)
    up, down = torch.randn(EXPERTS, WIDTH, HIDDEN) / WIDTH**0.5, torch.randn(EXPERTS, HIDDEN, WIDTH) / HIDDEN**0.5
    scores, choices = (x @ router.T).topk(CHOSEN)
    hidden = torch.nn.functional.silu(torch.einsum("tw,tcwh->tch", x, up[choices]))
    expected = torch.einsum("tc,tch,tchw->tw", scores.sigmoid(), hidden, down[choices])
    fd = define_layer(mesh)
    return fd, [x, router, mesh.shard_tensor(up, 0), mesh.shard_tensor(down, 0)], [expected]


if __name__ == "__main__":
    run_and_report(*build(all_ranks()))
