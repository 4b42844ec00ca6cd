"""Torch's profiler names each kernel and collective, with its bytes and the user's line."""

import inspect
import re

import pytest
import torch
from torch.distributed.tensor import Shard

import meshfuser
from support.dtensors import placed

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.ranks(2)]


def mlp(x, up, down):
    hidden = torch.relu(x @ up.T)
    return hidden @ down.T


RELU, LAST = (f"test_profiles.py:{inspect.getsourcelines(mlp)[1] + offset}" for offset in (1, 2))


def ranges(step):
    for _ in range(3):  # by then, a call is bound to its program
        step()
    with torch.profiler.profile() as profile:
        step()
    return "\n".join(event.name for event in profile.events() if event.name.startswith("meshfuser::"))


def operands(line, trains):
    up, down = torch.randn(8, 6, requires_grad=trains), torch.randn(6, 8, requires_grad=trains)
    x = torch.randn(3, 6, device=line.device_type, requires_grad=trains)
    return x, placed(up, line, Shard(0)), placed(down, line, Shard(1))


def test_a_tensor_parallel_mlp(line):
    compiled, inputs = meshfuser.compile(mlp), operands(line, trains=False)
    found = ranges(lambda: compiled(*inputs))
    kernel = compiled.plan(*inputs).kernels[0]
    assert re.search(rf"meshfuser::{kernel.kind} kernel {kernel.name} \(\d+ bytes, relu at {RELU}\)", found), found
    assert f"meshfuser::all_reduce (72 bytes, mm at {LAST})" in found


def test_a_training_step(line):
    compiled, inputs = meshfuser.compile(mlp), operands(line, trains=True)
    found = ranges(lambda: compiled(*inputs).sum().backward())
    assert re.search(rf"meshfuser::\w+ kernel .* in the backward of {RELU}\)", found), found
    assert re.search(rf"meshfuser::all_reduce \(72 bytes, \w+ in the backward of {RELU}\)", found), found


def test_a_data_parallel_step(line):
    model = meshfuser.parallelize(torch.nn.Linear(6, 4), line, data_parallel="tp")
    found = ranges(lambda: model(torch.ones(3, 6, device=line.device_type)).sum().backward())
    assert "meshfuser::fetch (112 bytes)" in found and "meshfuser::deliver (112 bytes)" in found, found
