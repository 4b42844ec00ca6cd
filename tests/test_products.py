"""Matrix products that are generated kernels."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import meshfuser
from meshfuser._codegen import cpu
from support.cuda_shim import ShimBackend
from support.programs import assert_matches, moved

# Rows, columns and depth, on both sides of each block size.
SIZES = [
    (1, 2, 2),
    (1, 13001, 9),
    (1, 5, 50001),
    (2, 49, 17),
    (3, 9301, 7),
    (7, 97, 131),
    (12, 2, 18),
    (17, 790, 70),
    (32, 7, 1601),
    (33, 96, 7),
    (51, 50, 1100),
    (581, 101, 390),
]


@pytest.fixture(autouse=True)
def wherever_a_cpu_could_choose_ours(monkeypatch):
    monkeypatch.setattr(cpu, "UNDERUSED", frozenset())
    monkeypatch.setattr(cpu, "MANY_COLUMNS", 2)
    monkeypatch.setattr(cpu, "HALF_INSTRUCTIONS", dict.fromkeys(cpu.HALF_INSTRUCTIONS, ()))


def inside_nans(rows, columns, dtype, is_transposed):
    """Small integers, whose sums are exact, in memory whose other elements would spoil them."""
    shape = (columns, rows) if is_transposed else (rows, columns)
    x = torch.full((shape[0] + 2, shape[1] + 3), math.nan, dtype=dtype)[1:-1, 1:-2].copy_(torch.randint(-2, 3, shape))
    return x.T if is_transposed else x


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.sampled
def test_every_layout_and_tail(vector_bytes, dtype):
    pairs = [
        (inside_nans(m, k, dtype, left), inside_nans(k, n, dtype, right))
        for (m, n, k), left, right in itertools.product(SIZES, [False, True], [False, True])
    ]
    compiled = meshfuser.compile(lambda pairs: [a @ b for a, b in pairs])
    assert [kernel.kind for kernel in compiled.plan(pairs).kernels] == ["matmul"] * len(pairs)
    assert_matches(compiled(pairs), [(a.double() @ b.double()).to(dtype) for a, b in pairs], tolerance=0)


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (lambda x, w, b, r: F.gelu(F.linear(x, w, b)) + r, 1),
        (lambda x, w, b, r: (F.linear(x, w) * r[:, :, :1]).transpose(0, 1).contiguous(), 1),
        (lambda x, w, b, r: (F.linear(x, w).double() + b > 0).flatten(), 1),
        (lambda x, w, b, r: F.silu(F.linear(x, w)) * F.linear(x[..., :9], w[:, :9], b), 2),
        (lambda x, w, b, r: (F.linear(x, w) + r).softmax(-1), 2),
        (lambda x, w, b, r: F.linear(x, w).view(-1, 3, 5, 10).permute(2, 0, 1, 3).exp().contiguous(), 2),
        (lambda x, w, b, r: F.linear(x + 1, w[:20]) + (x + 1), 2),
    ],
)
@pytest.mark.parametrize("batch", [2, 101])
def test_what_follows_is_fused_where_it_can_be(function, kernels, batch):
    inputs = [torch.randn(shape) / 3 for shape in [(batch, 3, 20), (50, 20), (50,), (batch, 3, 50)]]
    compiled = meshfuser.compile(function)
    assert_matches([compiled(*inputs)], function(*inputs))
    assert len(compiled.plan(*inputs).kernels) == kernels


def test_the_choice_follows_from_shapes_and_features(monkeypatch):
    def is_ours(rows, dtype):
        return bool(
            meshfuser.compile(F.linear).plan(torch.ones(rows, 64, dtype=dtype), torch.ones(64, 64, dtype=dtype)).kernels
        )

    cases = [(32, torch.float32), (33, torch.float32), (4, torch.bfloat16), (999, torch.bfloat16), (1, torch.float64)]
    assert [is_ours(*case) for case in cases] == [True, True, True, True, False]
    monkeypatch.setattr(cpu, "MANY_COLUMNS", 65)
    assert [is_ours(*case) for case in cases] == [True, False, True, True, False]
    monkeypatch.setattr(cpu, "MANY_COLUMNS", 64)
    monkeypatch.setattr(cpu, "UNDERUSED", frozenset({"another"}))
    monkeypatch.setitem(cpu.HALF_INSTRUCTIONS, meshfuser.DataType.BFloat16, cpu.cpu_features())
    assert [is_ours(*case) for case in cases] == [True, False, True, False, False]


@pytest.mark.parametrize("rows", [5, 600])
def test_results_are_kept_weights_are_read_afresh_and_threads_change_nothing(rows):
    compiled, x, weight = meshfuser.compile(F.linear), torch.randn(rows, 700), torch.randn(999, 700)
    first, threads = compiled(x, weight), torch.get_num_threads()
    weight.neg_()
    try:
        torch.set_num_threads(5)
        assert torch.equal(compiled(x, weight), -first)
    finally:
        torch.set_num_threads(threads)
    assert_matches([first], -F.linear(x, weight), tolerance=2e-4)


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.nvrtc), pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request, use_backend):
    """A GPU, or the CPU with the emulator of one."""
    if request.param == "cpu":
        use_backend(ShimBackend())
    return request.param


GPU_CASES = {
    torch.float32: [(1, 2, 2), (3, 70, 132), (8, 9, 1031)],
    torch.bfloat16: [(1, 64, 4096), (2, 136, 40), (7, 33, 72)],
    torch.float16: [(5, 8, 256)],
}


@pytest.mark.parametrize("dtype", GPU_CASES)
@pytest.mark.sampled
def test_a_gpus_layouts_and_tails(gpu, dtype):
    pairs = [
        (inside_nans(m, k, dtype, is_odd and right), inside_nans(k, n, dtype, right), is_odd)
        for (m, n, k), right, is_odd in itertools.product(GPU_CASES[dtype], [False, True], [False, True])
    ]
    pairs = [(a, b) if is_odd else (a.clone(), b.clone()) for a, b, is_odd in pairs]
    expected = [(a.double() @ b.double()).to(dtype) for a, b in pairs]
    compiled, pairs = (
        meshfuser.compile(lambda pairs: [a @ b for a, b in pairs]),
        [[moved(x, gpu) for x in pair] for pair in pairs],
    )
    assert [kernel.kind for kernel in compiled.plan(pairs).kernels] == ["matmul"] * len(pairs)
    assert_matches([x.cpu() for x in compiled(pairs)], expected, tolerance=0)


def test_a_gpu_fuses_what_follows_up_to_eight_rows(gpu):
    def layer(x, weight, bias, residual):
        return F.gelu(F.linear(x, weight, bias)) + residual

    compiled, weights = meshfuser.compile(layer), [torch.randn(shape, device=gpu) / 3 for shape in [(50, 20), (50,)]]
    for batch in (1, 2, 3, 4, 5, 2):  # the later ones share a plan
        inputs = [torch.randn(batch, 2, 20, device=gpu), *weights, torch.randn(batch, 2, 50, device=gpu)]
        assert_matches([compiled(*inputs)], layer(*inputs))
        kinds = [kernel.kind for kernel in compiled.plan(*inputs).kernels]
        assert kinds == ["matmul" if batch <= 4 else "pointwise"]
