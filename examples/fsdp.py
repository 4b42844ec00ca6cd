"""A training step with fully sharded weights. Run it with `meshfuser run -n 2 fsdp.py`.

The batch and the weights are sharded alike. Each weight is gathered one layer ahead of its use and freed after it,
gathered again for the backward pass, and its gradient is reduce-scattered.
"""

import torch

from common import all_ranks, run_and_report, shards_of, split
from meshfuser import DeviceMesh, FusionDefinition, ops

LAYERS, BATCH, WIDTH = 4, 24, 64


def define_step(mesh: DeviceMesh) -> FusionDefinition:
    with FusionDefinition() as fd:
        x, grad = (split(fd.define_tensor([BATCH, WIDTH]), 0, mesh) for _ in range(2))
        weights = [split(fd.define_tensor([WIDTH, WIDTH]), 0, mesh) for _ in range(LAYERS)]
        activations = [x]
        for weight in weights:
            # Left alone, a linear would follow its weight's sharding and gather the batch instead.
            activations.append(ops.tanh(split(ops.linear(activations[-1], weight), 0, mesh)))
        fd.add_output(activations[-1])

        gradients = []
        for layer in reversed(range(LAYERS)):
            grad = grad * (1 - activations[layer + 1] ** 2)
            gradients.insert(0, split(ops.matmul(ops.permute(grad, [1, 0]), activations[layer]), 0, mesh))
            grad = split(ops.matmul(grad, weights[layer]), 0, mesh)
        for gradient in gradients:
            fd.add_output(gradient)
    return fd


def build(mesh: DeviceMesh) -> tuple[FusionDefinition, list, list]:
    """The definition, this rank's inputs and its expected results."""
    torch.manual_seed(0)
    x, grad = torch.randn(2, BATCH, WIDTH)
    weights = [(torch.randn(WIDTH, WIDTH) / WIDTH**0.5).requires_grad_() for _ in range(LAYERS)]
    y = x
    for weight in weights:
        y = (y @ weight.T).tanh()
    expected = [mesh.shard_tensor(tensor, 0) for tensor in (y.detach(), *torch.autograd.grad(y, weights, grad))]
    fd = define_step(mesh)
    return fd, shards_of([x, grad, *weights], fd), expected


if __name__ == "__main__":
    run_and_report(*build(all_ranks()))
