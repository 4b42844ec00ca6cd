"""Making DTensors, and comparing a compiled function of them with the plain one."""

import functools

import torch
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.utils._pytree import tree_leaves

import meshfuser
from meshfuser._base import _torch
from support.programs import assert_matches


@functools.cache
def torch_mesh(shape, device="cpu"):
    if torch.cuda.is_available():  # the first mesh chooses the default group's back ends
        meshfuser.init_device_mesh((-1,), device="cuda")
    return meshfuser.init_device_mesh(shape, device=device, mesh_dim_names=("pp", "dp", "tp")[-len(shape) :])


def placed(x, mesh, *placements):
    """With no communication. The pieces of a Partial tensor differ, so that mistaking one for the whole shows."""
    mine = x.detach().clone()
    for axis, p in enumerate(placements):
        count, position = mesh.size(axis), mesh.get_local_rank(axis)
        if p.is_partial() and count > 1:
            noise = torch.randint(1, 5, (count, *x.shape), generator=torch.Generator().manual_seed(axis)).to(x.dtype)
            if p.reduce_op in ("max", "min"):
                mine = mine + noise[position] * (position != 1) * (1 if p.reduce_op == "min" else -1)
            else:
                mine = noise[position] if position else mine * (count if p.reduce_op == "avg" else 1) - noise[1:].sum(0)
    cuts = [Replicate() if p.is_partial() else p for p in placements]
    local = distribute_tensor(mine.to(mesh.device_type, x.dtype), mesh, cuts, src_data_rank=None).to_local().clone()
    result = DTensor.from_local(local, mesh, placements, shape=x.shape, stride=mine.stride())
    return result.requires_grad_(x.requires_grad)


def whole(x):
    """On the CPU, by DTensor's own collectives."""
    if not isinstance(x, DTensor):
        return x.detach().cpu()
    local, mesh = x.detach().to_local().cpu().contiguous(), torch_mesh(tuple(x.device_mesh.shape))
    like = torch.empty(x.shape, dtype=x.dtype, device="meta")
    return _torch.dtensor_maker(mesh, x.placements, like)(local).full_tensor()


def through_dynamo(function):
    torch._dynamo.reset()
    return torch.compile(function, backend="meshfuser", fullgraph=True)


def through_thunder(function):
    return meshfuser.thunder.jit(function)


def _evaluated(function, inputs):
    outputs = tree_leaves(function(*inputs))
    leaves, losses = [x for x in inputs if x.requires_grad], [x for x in outputs if x.requires_grad]
    tangents = [torch.linspace(-1, 2, x.numel(), dtype=x.dtype).view(x.shape) for x in losses]
    tangents = [
        placed(t, x.device_mesh, *[Replicate()] * x.device_mesh.ndim) if isinstance(x, DTensor) else t.to(x.device)
        for t, x in zip(tangents, losses, strict=True)
    ]
    gradients = torch.autograd.grad(losses, leaves, tangents) if losses else ()
    for x, gradient in zip(leaves, gradients, strict=False):
        if isinstance(x, DTensor):
            assert gradient.placements == tuple(Replicate() if p.is_partial() else p for p in x.placements)
    return outputs, [whole(x) for x in [*outputs, *gradients, *inputs]]


def check(function, wholes, inputs, frontend=None, tolerance=None):
    """Compares the outputs, the gradients, and the inputs after the call. Returns the outputs."""
    _, expected = _evaluated(function, [x.detach().clone().requires_grad_(x.requires_grad) for x in wholes])
    outputs, found = _evaluated((frontend or meshfuser.compile)(function), inputs)
    assert_matches(found, expected, tolerance)
    return outputs
