"""The CPU kernel of a grouped matmul, and quantized experts on every target."""

import itertools

import pytest
import torch

import meshfuser
from meshfuser import FusionDefinition, ops
from support.programs import assert_matches

ENDS = torch.tensor([1, 1, 4, 44, 350], dtype=torch.int32)  # each of the kernel's methods, and a second band of rows


def expected(x, weights):
    result = torch.zeros(len(x), weights.shape[2], dtype=torch.float64)
    for weight, (start, end) in zip(weights, itertools.pairwise([0, *ENDS.tolist()]), strict=True):
        result[start:end] = x[start:end].double() @ weight.double()
    return result.to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_an_expert_with_no_rows_is_not_read(dtype):
    x, weights = torch.randn(352, 70).to(dtype), torch.randn(12, 197, 70).to(dtype).mT
    weights[1] = weights[5:] = torch.nan
    ends, compiled = torch.cat([ENDS, ENDS[-1].expand(7)]), meshfuser.compile(torch._grouped_mm)
    assert_matches([compiled(x, weights, ends)], [expected(x, weights[:5])], 1e-4 if dtype is torch.float32 else 2e-2)
    assert [kernel.kind for kernel in compiled.plan(x, weights, ends).kernels] == ["grouped_matmul"]


@pytest.mark.parametrize("is_transposed", [True, False])
def test_quantized_experts_stay_packed(target, is_transposed):
    packed = meshfuser.quantize(torch.randn(5, 53, 70), "int4" if is_transposed else "int8")
    x, weights = torch.randn(352, 70 if is_transposed else 53), meshfuser.dequantize(packed, 70)
    with FusionDefinition() as fd:
        rows, words, ends = (fd.from_pytorch(given, static_sizes=True) for given in (x, packed, ENDS))
        floats = ops.dequantize(words, 70)
        fd.add_output(ops.grouped_mm(rows, ops.permute(floats, [0, 2, 1]) if is_transposed else floats, ends))
    assert_matches(target.execute(fd, [x, packed, ENDS]), [expected(x, weights.mT if is_transposed else weights)], 2e-3)
    assert "dequantize" not in str(fd.plan([x, packed, ENDS]))
