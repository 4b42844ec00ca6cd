"""The numbers of test_numbers.py, from sharded tensors."""

import copy

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard
from torch.utils._pytree import tree_map

import meshfuser
from support import numerics
from support.dtensors import placed, torch_mesh, whole
from support.programs import kinds

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(3)]


def test_statistics_along_a_sharded_axis(line):
    x = numerics.rows_of_every_size(37)
    numerics.assert_statistics(tree_map(whole, meshfuser.compile(numerics.statistics)(placed(x, line, Shard(1)))), x)

    constant, weight = placed(torch.full((2, 4, 100), 1000.1), line, Shard(2)), placed(torch.rand(4), line, Replicate())
    assert not any(whole(out).any() for out in meshfuser.compile(numerics.normalizations)(constant, weight))
    plan = meshfuser.compile(lambda x: torch.layer_norm(x, [100])).plan(constant)
    assert kinds(plan) == ["all_reduce"] * 2 * (line.size() > 1)


@pytest.mark.usefixtures("without_compiler")
@pytest.mark.parametrize("name", numerics.REFUSALS)
def test_every_rank_refuses_a_value_that_one_holds(multidevice_test, name):
    function, good, value, words = numerics.REFUSALS[name]
    compiled, line = meshfuser.compile(function), torch_mesh((multidevice_test.size,))
    with pytest.raises(RuntimeError, match=words):
        compiled(placed(numerics.with_last(good, value), line, Shard(0)))
    torch.testing.assert_close(whole(compiled(placed(good, line, Shard(0)))), function(good))


def test_optimizer_ops_work_shard_by_shard(multidevice_test):
    state, line = numerics.optimizer_state(), torch_mesh((multidevice_test.size,))
    sharded = *tree_map(lambda x: placed(x.contiguous(), line, Shard(0)), state[:4]), *copy.deepcopy(state[4:])
    state[1][0] = state[1][0].contiguous()
    compiled = meshfuser.compile(numerics.optimizer_steps)
    assert all("[5" not in x.tensor and "[2" not in x.tensor for x in compiled.plan(*sharded).collectives)
    found, expected = compiled(*sharded), numerics.optimizer_steps(*state)
    torch.testing.assert_close(tree_map(whole, (found, sharded)), (expected, state))
