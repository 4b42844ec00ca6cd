"""A column-parallel linear in nvFuser's class API. Run it with `meshfuser run -n 2 sharded_linear.py`."""

import torch

import meshfuser as nvfuser
from common import run_and_report


class ShardedLinear(nvfuser.FusionDefinition):
    def __init__(self, ranks: int, batch: int = 2, sequence: int = 1024, hidden: int = 768) -> None:
        super().__init__()
        self.ranks, self.batch, self.sequence, self.hidden = ranks, batch, sequence, hidden

    def definition(self) -> None:
        d, e = self.ranks, self.hidden
        self.inp = self.define_tensor([self.batch, self.sequence, e])
        self.weight = self.define_tensor([d * e, e])
        self.bias = self.define_tensor([d * e])
        self.out = self.ops.linear(self.inp, self.weight, self.bias)
        self.add_output(self.out)

    def multidevice_schedule(self) -> None:
        mesh = nvfuser.DeviceMesh(range(self.ranks))
        for tensor in (self.inp, self.weight, self.bias, self.out):
            self.sched._set_device_mesh(tensor, mesh)
        for tensor in (self.weight, self.bias):
            self.sched.split(tensor, 0, self.ranks, False)
            self.sched.parallelize(tensor, 0, nvfuser.ParallelType.mesh_x)
            self.sched.set_allocation_as_loop(tensor)
        # The domain of `out` ends in the reduction axis, so its columns are axis -2.
        self.sched.split(self.out, -2, self.ranks, False)
        self.sched.parallelize(self.out, -3, nvfuser.ParallelType.mesh_x)
        self.sched.set_allocation_as_loop(self.out)


def main() -> None:
    d = nvfuser.Communicator.instance().size()
    mesh = nvfuser.DeviceMesh(range(d))
    torch.manual_seed(0)
    inp, weight, bias = torch.randn(2, 1024, 768), torch.randn(d * 768, 768) / 28, torch.randn(d * 768)
    shards = [inp, mesh.shard_tensor(weight, 0), mesh.shard_tensor(bias, 0)]
    expected = mesh.shard_tensor(torch.nn.functional.linear(inp, weight, bias), -1)
    run_and_report(ShardedLinear(d), shards, [expected])


if __name__ == "__main__":
    main()
