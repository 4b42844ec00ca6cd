"""Random programs, meshes, layouts and sizes against unsharded PyTorch. With --full it is the long run."""

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from support.cuda_shim import ShimBackend
from support.programs import Target
from support.random_programs import MESHES, Program, WideProgram
from support.ranks import run_ranks
from support.resized_programs import ResizedProgram


def check_programs(count, part, kind=Program, rank_counts=(2, 3, 4, *MESHES)):
    @seed(part)
    @settings(max_examples=count)
    @given(st.sampled_from(rank_counts), st.randoms(use_true_random=True))
    def check(ranks, rng):
        program = kind(rng, ranks)
        run_ranks(ranks, lambda rank: program.check(rank, Target("cpu")))

    check()


@pytest.mark.parametrize("part", range(20))
def test_op_by_op(op_by_op, pytestconfig, part):
    check_programs(1000 if pytestconfig.getoption("--full") else 8, part)


@pytest.mark.parametrize("part", range(100, 110))
def test_through_cpu_kernels(pytestconfig, part):
    check_programs(100 if pytestconfig.getoption("--full") else 2, part)


@pytest.mark.nvrtc
@pytest.mark.parametrize("part", range(200, 202))
def test_through_cuda_kernels(use_backend, pytestconfig, part):
    use_backend(ShimBackend())
    check_programs(50 if pytestconfig.getoption("--full") else 4, part)


@pytest.mark.parametrize("part", range(300, 304))
def test_wide_programs_through_cpu_kernels(large_forms, pytestconfig, part):
    check_programs(100 if pytestconfig.getoption("--full") else 4, part, WideProgram, (1, 1, 2))


@pytest.mark.nvrtc
@pytest.mark.parametrize("part", range(400, 402))
def test_wide_programs_through_cuda_kernels(large_forms, use_backend, pytestconfig, part):
    use_backend(ShimBackend())
    check_programs(50 if pytestconfig.getoption("--full") else 4, part, WideProgram, (1, 1, 2))


@pytest.mark.parametrize("part", range(500, 506))
def test_at_several_sizes_op_by_op(op_by_op, pytestconfig, part):
    check_programs(500 if pytestconfig.getoption("--full") else 5, part, ResizedProgram)


@pytest.mark.parametrize("part", range(600, 604))
def test_at_several_sizes_through_cpu_kernels(pytestconfig, part):
    check_programs(50 if pytestconfig.getoption("--full") else 2, part, ResizedProgram, (1, 1, 2, 3))


@pytest.mark.nvrtc
def test_at_several_sizes_through_cuda_kernels(use_backend, pytestconfig):
    use_backend(ShimBackend())
    check_programs(40 if pytestconfig.getoption("--full") else 2, 700, ResizedProgram, (1, 2))
