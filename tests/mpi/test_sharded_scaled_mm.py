"""`torch._scaled_mm` of DTensors in a compiled function."""

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

import meshfuser
from support.dtensors import placed, whole
from support.programs import assert_matches

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.ranks(3), pytest.mark.usefixtures("without_compiler")]
R = Replicate()


def function(x, weight, x_scale, weight_scale, bias):
    x, weight = (y.to(torch.float8_e4m3fn) for y in (x, weight))
    return torch._scaled_mm(x, weight.t(), x_scale, weight_scale.t(), bias, out_dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("placements", "collectives"),
    [
        ([R, Shard(0), R, Shard(0), Shard(0)], []),
        ([Shard(0), R, Shard(0), R, R], []),
        ([Shard(1), Shard(1), R, R, R], ["all_reduce"]),
        ([Shard(0), Shard(0), Shard(0), R, R], None),
    ],
)
def test_it_stays_sharded(line, sent, placements, collectives):
    wholes = [torch.randn(5, 32), torch.randn(16, 32), torch.rand(5, 1), torch.rand(16, 1), torch.randn(16).bfloat16()]
    result = meshfuser.compile(function)(*(placed(x, line, p) for x, p in zip(wholes, placements, strict=True)))
    assert collectives is None or sent == collectives
    x, weight = (y.to(torch.float8_e4m3fn).float() for y in wholes[:2])  # torch 2.11 has no scales by row on the CPU
    assert_matches([whole(result)], ((x * wholes[2]) @ (weight * wholes[3]).T + wholes[4]).bfloat16())
