"""The `meshfuser` command, the pytest plugin and the import aliases, in real processes."""

import os
import sys

import pytest

from meshfuser._cli.launcher import find_mpirun
from meshfuser._comm import cores
from support.processes import MESHFUSER, ROOT, needs_mpirun, run, script


@needs_mpirun
def test_run_passes_arguments_and_shares_out_the_cores(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    path = script(
        tmp_path,
        """
        import os, sys, meshfuser
        ranks = meshfuser.Communicator.instance()
        sys.stdout.write(f"{ranks.rank()}/{ranks.size()} {os.environ['OMP_NUM_THREADS']} {sys.argv[1:]}\\n")
        """,
        name="my script; $HOME.py",
    )
    lines = sorted(run(*MESHFUSER, "run", "-n", 2, path, "-n", "a b").stdout.splitlines())
    threads = [share.threads for share in cores.shares(cores.numa_nodes(os.sched_getaffinity(0)), 2)]
    assert lines == [f"{rank}/2 {threads[rank]} ['-n', 'a b']" for rank in range(2)]


@needs_mpirun
@pytest.mark.slow
def test_ranks_under_plain_mpirun_share_the_cores_and_leave_the_default_group_free(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    code = "import torch, meshfuser; meshfuser.Communicator.instance(); print(end=f'{torch.get_num_threads()} ')"
    code += "; meshfuser.Communicator.instance().barrier(); assert not torch.distributed.is_initialized()"
    threads = run(find_mpirun(), "-n", 2, sys.executable, "-c", code).stdout.split()
    assert len(threads) == 2 and sum(map(int, threads)) <= max(2, len(os.sched_getaffinity(0)))


def test_run_refuses_a_missing_script():
    done = run(*MESHFUSER, "run", "-n", 2, "missing.py", check=False)
    assert done.returncode == 2 and "there is no file missing.py" in done.stderr


@pytest.mark.slow
def test_one_process_with_no_launcher_is_a_mesh_of_one():
    assert "rank 0: [2, 64, 768]" in run(sys.executable, ROOT / "examples" / "mlp.py").stdout


@needs_mpirun
def test_an_nvfuser_test_suite_runs_through_the_plugin_and_the_aliases(tmp_path):
    script(tmp_path, "import meshfuser\nmeshfuser.compat.install()", name="conftest.py")
    script(
        tmp_path,
        """
        import pytest, torch, nvfuser
        from nvfuser_direct import FusionDefinition
        from nvfuser_direct.multidevice import DeviceMesh
        from nvfuser.pytorch_utils import torch_dtype_to_nvfuser_dtype

        @pytest.mark.mpi
        def test_shards(multidevice_test):
            shard = multidevice_test.shard_tensor(torch.arange(4), 0, nvfuser.DeviceMesh(range(multidevice_test.size)))
            assert shard.tolist() == [[0, 1], [2, 3]][multidevice_test.rank]

        @pytest.mark.mpi(min_size=3)
        def test_needs_more_ranks():
            assert False

        def test_unmarked():
            assert False
        """,
        name="test_theirs.py",
    )
    output = run(*MESHFUSER, "run", "-n", 2, "-m", "pytest", "-q", "--color=no", "--only-mpi", cwd=tmp_path).stdout
    assert output.count("1 passed, 1 skipped, 1 deselected") == 2


@needs_mpirun
@pytest.mark.slow
def test_a_test_that_fails_on_one_rank_does_not_hang_the_suite(tmp_path):
    script(
        tmp_path,
        """
        import pytest
        from meshfuser._cli import pytest_plugin

        pytest_plugin._PATIENCE_SECONDS = 1

        @pytest.mark.mpi
        def test_lopsided(multidevice_test):
            from mpi4py import MPI
            assert multidevice_test.rank == 0, "only here"
            MPI.COMM_WORLD.Barrier()
        """,
        name="test_theirs.py",
    )
    done = run(*MESHFUSER, "run", "-n", 2, "-m", "pytest", "--only-mpi", cwd=tmp_path, check=False)
    assert done.returncode != 0 and "rank 1 failed" in done.stdout and "only here" in done.stdout
    assert "rank 1 has waited 1 s for rank 0 in the end of its test" in done.stderr


def test_doctor_says_what_will_be_used_and_what_to_install():
    report = run(*MESHFUSER, "doctor", CXX="none").stdout
    assert all(subject in report for subject in ["compiler", "vector ISA", "MPI library", "CUDA", "NVRTC", "NCCL"])
    assert "op by op. Install g++" in report
