"""Defining, sharding and running small programs."""

from dataclasses import dataclass

import torch

from meshfuser import FusionDefinition, ParallelType
from meshfuser.multidevice import shard_tensor

X, Y, Z = ParallelType.mesh_x, ParallelType.mesh_y, ParallelType.mesh_z
# Results may differ from a float64 oracle by rounding in these units.
TOLERANCE = {
    torch.float64: 1e-10,
    torch.float32: 5e-5,
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
    torch.complex64: 1e-4,
}


def define(function, *inputs, static=False):
    """A definition of `function`, which takes and returns tensors, for inputs like these."""
    with FusionDefinition() as fd:
        results = function(*(fd.from_pytorch(x, static_sizes=static) for x in inputs))
        for result in results if isinstance(results, tuple | list) else [results]:
            fd.add_output(result)
    return fd


def split(tensor, mesh, axis=None, along=X, inner=False):
    """Fixes `tensor` on `mesh`, replicated or with one loop axis shared out."""
    tensor.set_device_mesh(mesh)
    if axis is not None:
        axis %= len(tensor.get_loop_domain())
        tensor.split(axis, mesh.shape[-1 - [X, Y, Z].index(along)], inner_split=inner)
        tensor.axis(axis + inner).parallelize(along)
    return tensor


def shards(fd, *whole):
    pairs = zip(whole, fd.fusion.inputs(), strict=True)
    return [shard_tensor(x, tv) if tv._val.layout.mesh else x for x, tv in pairs]


def kinds(plan):
    return [collective.kind for collective in plan.collectives]


def assert_matches(results, expected, tolerance=None):
    expected = expected if isinstance(expected, tuple | list) else [expected]
    assert len(results) == len(expected)
    for position, (result, want) in enumerate(zip(results, expected, strict=True)):
        limit = TOLERANCE.get(result.dtype, 0) if tolerance is None else tolerance
        message = f"output {position}: {{}}".format
        torch.testing.assert_close(result, want, rtol=limit, atol=limit, equal_nan=True, msg=message)


def moved(x, device):
    """`x` on `device`, with its strides and its offset."""
    if not isinstance(x, torch.Tensor) or x.device.type == device:
        return x
    storage = x.untyped_storage().to(device=torch.device(device))
    return x.new_empty(0, device=device).set_(storage, x.storage_offset(), x.shape, x.stride())


@dataclass(frozen=True)
class Target:
    """Runs definitions on CPU tensors through one back end."""

    name: str
    device: str = "cpu"

    def inputs(self, inputs):
        return [moved(x, self.device) for x in inputs]

    def execute(self, fd, inputs, **options):
        return [moved(result, "cpu") for result in fd.execute(self.inputs(inputs), device=self.device, **options)]

    def check(self, function, oracle, *inputs, kernels=None, static=False, tolerance=None):
        fd = define(function, *inputs, static=static)
        results = self.execute(fd, inputs)
        assert_matches(results, oracle(*inputs), tolerance)
        if kernels is not None and self.name != "op-by-op":
            plan = fd.plan(self.inputs(inputs))
            assert len(plan.kernels) == kernels, str(plan)
        return results
