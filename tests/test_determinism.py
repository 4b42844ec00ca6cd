"""A plan does not depend on the hashes of strings, or on where objects lie in memory."""

import sys

import pytest
import torch

import meshfuser
from meshfuser._cli.launcher import find_mpirun
from support.processes import ROOT, needs_mpirun, run


@needs_mpirun
@pytest.mark.slow
def test_processes_with_other_hashes_and_addresses_make_the_same_plans(tmp_path):
    def rank(seed, allocator):
        settings = f"PYTHONHASHSEED={seed}", f"PYTHONMALLOC={allocator}", "OMP_NUM_THREADS=1"
        return "-n", 1, "env", *settings, sys.executable, "-m", "mpi4py", "-m", "support.print_plans", tmp_path / seed

    run(find_mpirun(), *rank("1", "pymalloc"), ":", *rank("2", "malloc"), cwd=ROOT / "tests")
    first, second = ((tmp_path / seed).read_text() for seed in "12")
    assert first.splitlines() == second.splitlines()
    assert first.count("steps of rank") == 17 and "MF_KERNEL" in first and "grad0" in first


def test_a_value_that_a_backward_reads_twice_is_saved_once(without_compiler):
    for _ in range(10):  # the order of a set once decided this
        a, b = (torch.rand(4, requires_grad=True) for _ in range(2))
        result = meshfuser.compile(lambda a, b: a.reciprocal() * b)(a, b)
        saved = result.grad_fn.saved_tensors
        assert len({x.data_ptr() for x in saved}) == len(saved)
