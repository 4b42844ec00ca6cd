"""Each way of running a layer, as a call that returns this rank's part of its result, and then of any gradients."""

import os
from functools import partial
from importlib.util import find_spec

import torch
from mpi4py import MPI
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import meshfuser
from layers import HEAD, Unsharded

RANKS = MPI.COMM_WORLD


def summed(x):
    wide = x.float().contiguous()
    RANKS.Allreduce(MPI.IN_PLACE, wide.numpy())
    return wide.to(x.dtype)


class Summing(torch.autograd.Function):
    """Megatron's pair: a sum over the ranks in forward alone, or in backward alone."""

    @staticmethod
    def forward(ctx, x, in_forward):
        ctx.in_forward = in_forward
        return summed(x.detach()) if in_forward else x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient if ctx.in_forward else summed(gradient), None


class ByHand(Unsharded):
    """Local torch ops, and mpi4py. A sequence is shared out only in a batch of one, where it is contiguous."""

    def __init__(self, layer):
        self.layer = layer

    def enter(self, x):
        if not self.layer.by_sequence:
            return Summing.apply(x, False) if self.layer.trains else x
        whole = x.new_empty(1, x.shape[1] * RANKS.size, x.shape[2])
        RANKS.Allgather(x.numpy(), whole.numpy())
        return whole

    def leave(self, x):
        if not self.layer.by_sequence:
            return Summing.apply(x, True) if self.layer.trains else summed(x)
        mine = x.new_empty(1, x.shape[1] // RANKS.size, x.shape[2])
        RANKS.Reduce_scatter_block(x.numpy(), mine.numpy())
        return mine


class WithDTensors(Unsharded):
    def __init__(self, layer):
        self.between = [Shard(1) if layer.by_sequence else Replicate()]

    def enter(self, x):
        return x.redistribute(placements=[Replicate()])

    def leave(self, x):
        return x.redistribute(placements=self.between)

    def attend(self, *projections):
        """DTensor has no rule for attention on the CPU."""
        local = super().attend(*(x.to_local() for x in projections))
        return DTensor.from_local(local, projections[0].device_mesh, [Shard(2)])


def step(function, inputs, trains):
    """The result, and when it trains the gradients of half its squares."""
    with torch.set_grad_enabled(trains):
        out = function(*inputs)
    results = [out, *torch.autograd.grad(out, inputs, out.detach())] if trains else [out]
    shards = [getattr(x, "_local_tensor", x) for x in results]
    return [x.wait() if hasattr(x, "wait") else x for x in shards]


def with_jax(layer, wholes):
    """One process drives a host device for each rank, so the other ranks sit idle."""
    if RANKS.rank:
        return lambda: None
    os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={RANKS.size}"
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    class WithJax(Unsharded):
        def linear(self, x, weight, bias=0):
            return x @ weight.T + bias

        def norm(self, x, gain, shift):
            return jax.nn.standardize(x, epsilon=1e-5) * gain + shift

        def gelu(self, x):
            return jax.nn.gelu(x)

        def attend(self, *projections):
            heads = (x.reshape(*x.shape[:2], -1, HEAD) for x in projections)
            return jax.nn.dot_product_attention(*heads, is_causal=True).reshape(projections[0].shape)

    def run(*inputs):
        if not layer.trains:
            return [layer.function(WithJax(), *inputs)]
        out, backward = jax.vjp(partial(layer.function, WithJax()), *inputs)
        return [out, *backward(out)]

    mesh, dtype = Mesh(jax.devices("cpu"), "x"), str(layer.dtype).removeprefix("torch.")
    specs = [PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "x") for _, axis in layer.inputs]
    arrays = [jax.numpy.asarray(x.float().numpy(), dtype) for x in wholes]
    compiled, inputs = jax.jit(run), jax.device_put(arrays, [NamedSharding(mesh, spec) for spec in specs])
    return lambda: jax.block_until_ready(compiled(*inputs))


def contenders(layer, mesh):
    wholes = layer.wholes()
    placements = [Replicate() if axis is None else Shard(axis) for _, axis in layer.inputs]
    dtensors = [distribute_tensor(x, mesh, [p]) for x, p in zip(wholes, placements, strict=True)]
    shards = [x.to_local().detach().requires_grad_(layer.trains) for x in dtensors]
    dtensors = [x.requires_grad_(layer.trains) for x in dtensors]
    annotated = partial(layer.function, WithDTensors(layer))
    torch._dynamo.reset()
    functions = {
        "meshfuser": (meshfuser.compile(partial(layer.function, Unsharded())), dtensors),
        "by hand": (partial(layer.function, ByHand(layer)), shards),
        "DTensor": (annotated, dtensors),
        "Inductor": (torch.compile(annotated, fullgraph=True, dynamic=False), dtensors),
    }
    calls = {name: partial(step, function, inputs, layer.trains) for name, (function, inputs) in functions.items()}
    return calls | ({"JAX": with_jax(layer, wholes)} if find_spec("jax") else {})
