"""The founding examples: values on every rank, and the collectives that really ran."""

import pytest
import torch
import torch.nn.functional as F

import meshfuser
import mlp
from meshfuser import DeviceMesh, ops
from sharded_linear import ShardedLinear
from support.programs import X, Y, assert_matches, define, kinds, shards, split

pytestmark = pytest.mark.mpi


@pytest.fixture
def check(device, sent, multidevice_test):
    def check(fd, inputs, expected, collectives):
        collectives = collectives if multidevice_test.size > 1 else []
        for _ in range(2):
            sent.clear()
            assert_matches(device.execute(fd, inputs), expected)
            assert sent == collectives
        assert kinds(fd.plan(device.inputs(inputs))) == collectives

    return check


@pytest.mark.parametrize("contiguous", [True, False])
def test_founding_example(check, multidevice_test, contiguous):
    d, shard = multidevice_test.size, multidevice_test.shard_tensor
    inp, weight, bias = torch.randn(2, 1024, 768), torch.randn(d * 768, 768) / 28, torch.randn(d * 768)
    inputs = [inp, shard(weight, 0), shard(bias, 0)]
    if not contiguous:
        inputs = [torch.stack([x, x], -1)[..., 1] for x in inputs]
    expected = shard(F.linear(inp, weight, bias), -1)
    assert expected.shape == (2, 1024, 768)
    check(ShardedLinear(d), inputs, expected, [])


def test_column_parallel_linear(check, mesh):
    whole = torch.randn(3, 8), torch.randn(24, 8), torch.randn(24)
    fd = define(lambda x, w, b: ops.linear(x, split(w, mesh, 0), split(b, mesh, 0)), *whole)
    check(fd, shards(fd, *whole), mesh.shard_tensor(F.linear(*whole), -1), [])
    assert fd.fec.get_output_shardings()[0].axis_sharded_on(X) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_row_parallel_linear_adds_its_bias_once(check, mesh, dtype):
    whole = [x.to(dtype) for x in (torch.randn(3, 24), torch.randn(5, 24) / 4, torch.randn(5) + 10)]
    fd = define(lambda x, w, b: ops.linear(split(x, mesh, 1), split(w, mesh, 1), b), *whole)
    check(fd, shards(fd, *whole), F.linear(*(x.double() for x in whole)).to(dtype), ["all_reduce"])


@pytest.mark.parametrize("inner", [48, 37, 2], ids=["even", "uneven", "empty shards"])
def test_tensor_parallel_mlp(check, mesh, inner):
    fd, whole = mlp.define_mlp(16, inner), mlp.make_inputs(2, 5, 16, inner)
    mlp.parallelize(fd, mesh)
    check(fd, shards(fd, *whole), mlp.reference(*whole), ["all_reduce"])


@pytest.mark.parametrize("inner", [48, 37])
def test_sequence_parallel_mlp(check, mesh, inner):
    fd, whole = mlp.define_mlp(16, inner), mlp.make_inputs(2, 24, 16, inner)
    mlp.parallelize(fd, mesh, sequence=True)
    check(fd, shards(fd, *whole), mesh.shard_tensor(mlp.reference(*whole), 1), ["all_gather", "reduce_scatter"])


@pytest.mark.mpi(min_size=4)
def test_data_and_tensor_parallel_mlp_on_a_square_mesh(check, multidevice_test):
    mesh = DeviceMesh(torch.arange(multidevice_test.size // 2 * 2).view(2, -1))
    fd, whole = mlp.define_mlp(16, 48), mlp.make_inputs(6, 5, 16, 48)
    x, _, _, up, up_bias, down, _ = fd.fusion.inputs()
    for tensor, axis, along in [(x, 0, Y), (up, 0, X), (up_bias, 0, X), (down, 1, X)]:
        split(tensor, mesh, axis, along)
    expected = mlp.reference(*whole).chunk(2)[multidevice_test.rank // mesh.shape[1]]
    check(fd, shards(fd, *whole), expected, ["all_reduce"])
    assert fd.plan(shards(fd, *whole)).collectives[0].mesh_axes == ("x",)


def test_logical_split_of_a_stacked_weight(check, mesh):
    d = mesh.size
    x, weight, bias = torch.randn(2, 3, 8), torch.randn(d, 5, 8), torch.randn(d, 5)
    fd = define(ops.linear, x, weight, bias, static=True)
    for tensor in fd.fusion.inputs()[1:]:
        tensor.set_device_mesh(mesh)
        tensor.axis(0).parallelize(X)
    expected = torch.stack([F.linear(x, w, b) for w, b in zip(weight, bias, strict=True)])
    check(fd, [x, mesh.shard_tensor(weight, 0), mesh.shard_tensor(bias, 0)], mesh.shard_tensor(expected, 0), [])


def test_matmul_with_rfactor_in_the_class_api(check, mesh):
    d = mesh.size

    class RowParallel(meshfuser.FusionDefinition):
        def definition(self):
            self.a, self.b = self.define_tensor([-1, 4 * d]), self.define_tensor([4 * d, 3])
            self.out = self.ops.matmul(self.a, self.b)
            self.add_output(self.out)

        def multidevice_schedule(self):
            for tensor, axis in [(self.a, 1), (self.b, 0), (self.out, 2)]:
                self.sched._set_device_mesh(tensor, mesh)
                self.sched.split(tensor, axis, d, False)
            local = self.sched.rfactor(self.out, [-1])
            self.sched._set_device_mesh(local, mesh)
            for tensor, axis in [(self.a, 1), (self.b, 0), (local, -2)]:
                self.sched.parallelize(tensor, axis, X)

    a, b = torch.randn(5, 4 * d), torch.randn(4 * d, 3)
    check(RowParallel(), [mesh.shard_tensor(a, 1), mesh.shard_tensor(b, 0)], a @ b, ["all_reduce"])
