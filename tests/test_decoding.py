"""One token's attention over a cache that it has just written to."""

import math

import pytest
import torch
import torch.nn.functional as F

import meshfuser
from support.programs import assert_matches


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def step(query, key, value, keys, values, position, bias):
    keys.index_copy_(2, position, key)
    values.index_copy_(2, position, value)
    return F.scaled_dot_product_attention(query, keys, values, bias)


def arguments(dtype, size, position):
    shapes = [(3, 2, 1, size)] * 3 + [(3, 2, 100, size)] * 2
    bias = torch.randn(3, 1, 1, 100).to(dtype)
    bias[..., position + 1 :] = bias[1, ..., :position] = bias[2] = -math.inf  # padded, and seeing nothing
    return [*(torch.randn(shape).to(dtype) for shape in shapes), torch.tensor([position]), bias]


def check(compiled, given):
    twins = [x.double() if x.is_floating_point() else x for x in given]
    expected = [step(*twins), *twins[3:5]]
    assert_matches([compiled(*given), *given[3:5]], [x.to(given[0].dtype) for x in expected])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.sampled
def test_every_tail_and_mask(vector_bytes, dtype):
    compiled = meshfuser.compile(step)
    for size in (3, 70):
        for position in (0, 31, 32, 99):
            check(compiled, given := arguments(dtype, size, position))
        assert {"attention", "cache_write"} <= {kernel.kind for kernel in compiled.plan(*given).kernels}


def test_a_nan_reaches_its_own_head():
    given = arguments(torch.float32, 8, 50)
    given[3][0, 1, 40, 2] = math.nan
    result = meshfuser.compile(step)(*given)
    assert result[0, 1].isnan().all() and result.isnan().sum() == 8


def test_a_cache_that_is_part_of_a_larger_tensor():
    given = arguments(torch.float32, 8, 50)
    given[3], given[4] = torch.randn(3, 2, 120, 8)[:, :, 5:105], torch.randn(4, 2, 100, 8)[1:]
    check(meshfuser.compile(step), given)
