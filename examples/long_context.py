"""Causal attention and its backward, over a sharded sequence. Run it with `meshfuser run -n 2 long_context.py`.

There is one head, so only the sequence can be shared out. Each rank attends for some early and some late queries,
which gives all the same work. The ranks need not divide the length.
"""

import torch

from common import all_ranks, run_and_report, shards_of, split
from meshfuser import DeviceMesh, FusionDefinition, ops

SHAPE, SEQUENCE = [1, 1, 1001, 32], 2


def define_attention(mesh: DeviceMesh) -> FusionDefinition:
    with FusionDefinition() as fd:
        query, key, value, grad = (split(fd.define_tensor(SHAPE), SEQUENCE, mesh) for _ in range(4))
        output, logsumexp, seed, offset = ops.sdpfa_fwd(query, key, value, is_causal=True)
        gradients = ops.sdpfa_bwd(grad, query, key, value, output, logsumexp, 0.0, True, seed, offset, None)
        split(logsumexp, SEQUENCE, mesh)
        for result in (output, *gradients):
            fd.add_output(split(result, SEQUENCE, mesh))  # left alone, each would be gathered
    return fd


def build(mesh: DeviceMesh) -> tuple[FusionDefinition, list, list]:
    """The definition, this rank's inputs and its expected results."""
    torch.manual_seed(0)
    *operands, grad = (torch.randn(SHAPE) for _ in range(4))
    leaves = [x.clone().requires_grad_() for x in operands]
    output = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=True)
    expected = [mesh.shard_tensor(x, SEQUENCE) for x in (output.detach(), *torch.autograd.grad(output, leaves, grad))]
    fd = define_attention(mesh)
    return fd, shards_of([*operands, grad], fd), expected


if __name__ == "__main__":
    run_and_report(*build(all_ranks()))
