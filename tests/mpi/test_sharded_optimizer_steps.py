"""A compiled optimizer's step on sharded parameters is traced once, and matches one process."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard

import meshfuser
from support.dtensors import placed, torch_mesh
from support.models import batch, tiny
from support.optimizers import OPTIMIZERS, assert_steps_match, counting_traces

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2)]
CASES = [("AdamW", True), ("fused AdamW", False), ("SGD with nesterov", False), ("RMSprop", False)]


@pytest.mark.parametrize(("name", "clips"), CASES)
def test_dtensors(line, sent, name, clips):
    torch.manual_seed(0)
    twins = [nn.Parameter(torch.randn(shape).to(line.device_type)) for shape in [(5, 3), (1, 7), (1, 2), (4,)]]
    placements = [Shard(0), Shard(1), Shard(0), Replicate()]
    parameters = [nn.Parameter(placed(x, line, p)) for x, p in zip(twins, placements, strict=True)]

    def backward(number):
        for x, twin in zip(parameters, twins, strict=True):
            twin.grad = torch.randn(twin.shape).to(twin)
            is_partial = name == "AdamW" and x.placements[0].is_replicate()
            x.grad = placed(twin.grad, line, Partial() if is_partial else x.placements[0])

    with counting_traces() as traces:
        assert_steps_match(OPTIMIZERS[name], parameters, twins, backward, clips)
    assert len(traces) == 1 and (clips or not sent)


@pytest.mark.parametrize(("name", "clips"), CASES)
def test_a_parallelized_model(line, name, clips):
    def mlp():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 5)).to(line.device_type)

    models = meshfuser.parallelize(mlp(), line, {"0.*": [Shard(0)], "2.weight": [Shard(1)]}), mlp()

    def backward(number):
        x = torch.randn(3, 4).to(line.device_type)
        for model in models:
            model(x).square().sum().backward()

    assert_steps_match(OPTIMIZERS[name], *(list(x.parameters()) for x in models), backward, clips)


@pytest.mark.slow
def test_layouts_that_no_placement_can_say(line):
    models = meshfuser.parallelize(tiny("LlamaForCausalLM"), line), tiny("LlamaForCausalLM").to(line.device_type)

    def backward(number):
        for model in models:
            model(**{name: x.to(line.device_type) for name, x in batch(model).items()}).loss.backward()

    def make(parameters, lr):
        return torch.optim.AdamW(parameters, lr / 10, eps=1e-2)

    with counting_traces() as traces:
        assert_steps_match(make, *(list(x.parameters()) for x in models), backward, clips=True)
    assert sum(x.__module__ == "support.optimizers" for x in traces) == 1


def test_a_data_parallel_model(multidevice_test, device):
    mesh = torch_mesh((-1, 1), device.device)
    count, mine = mesh.size(), mesh.get_local_rank("dp")
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 5)).to(mesh.device_type)
    model = meshfuser.parallelize(copy.deepcopy(plain), mesh, {"2.bias": [Replicate()] * 2}, data_parallel="dp")

    def backward(number):
        batches = torch.randn(count, 3, 4).to(mesh.device_type)
        model(batches[mine]).square().sum().backward()
        (plain(batches).square().sum() / count).backward()

    with counting_traces() as traces:
        assert_steps_match(torch.optim.AdamW, list(model.parameters()), list(plain.parameters()), backward, clips=True)
    assert sum(x.__module__ == "support.optimizers" for x in traces) == 1
