"""The kernel cache, when disks, processes and other users misbehave."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

from meshfuser import ops
from meshfuser._codegen import cache, cxx
from support.processes import run, script
from support.programs import define

pytestmark = pytest.mark.filterwarnings("error:meshfuser keeps no")
PROGRAM = """
    import os, sys, torch, meshfuser
    exec(os.environ.get("FAULT", ""))
    with meshfuser.FusionDefinition() as fd:
        fd.add_output(fd.ops.tanh(fd.define_tensor([-1])))
    x = torch.randn(99)
    torch.testing.assert_close(fd.execute([x])[0], x.tanh())
    assert fd.plan([x]).kernels
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHFUSER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    """Runs a kernel, checks its result, and tells whether it had to be compiled."""
    builds, build = [], cxx._build
    monkeypatch.setattr(cxx, "_build", lambda *arguments: builds.append(1) or build(*arguments))

    def attempt(name="tanh"):
        before, x = len(builds), torch.rand(99)
        torch.testing.assert_close(define(getattr(ops, name), x).execute([x])[0], getattr(torch, name)(x))
        return len(builds) > before

    return attempt


def test_it_is_private(folder, compiles):
    assert compiles() and not compiles()
    assert [path.stat().st_mode & 0o077 for path in [folder, *folder.iterdir()]] == [0, 0]


@pytest.mark.parametrize(
    "spoil", [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:-999] + bytes([1] * 999)]
)
def test_a_damaged_file_is_made_again(folder, compiles, spoil):
    compiles()
    (path,) = folder.iterdir()
    path.write_bytes(spoil(path.read_bytes()))
    assert compiles() and not compiles()


def test_a_file_under_anothers_name_is_not_loaded(folder, compiles):
    compiles("exp")
    (other,) = folder.iterdir()
    compiles()
    (ours,) = set(folder.iterdir()) - {other}
    shutil.copy(other, ours)
    assert compiles()


def test_a_loaded_kernel_outlives_its_file(folder):
    fd = define(ops.cos, x := torch.rand(99))
    fd.execute([x])
    for path in folder.iterdir():
        os.truncate(path, 0)
    torch.testing.assert_close(fd.execute([x])[0], x.cos())


@pytest.mark.parametrize("mode", [0o770, 0o1777])
def test_nothing_is_loaded_from_a_folder_that_others_can_write(folder, compiles, mode):
    compiles()
    folder.chmod(mode)
    with pytest.warns(UserWarning, match="other users can write to it"):
        assert compiles() and compiles("exp")
    assert len(list(folder.iterdir())) == 1


def test_nor_from_such_a_file(folder, compiles):
    compiles()
    next(folder.iterdir()).chmod(0o666)
    assert compiles() and not compiles()


def test_nor_from_another_users_folder(folder, compiles, monkeypatch):
    compiles()
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    with pytest.warns(UserWarning, match="other users"):
        assert compiles()


def test_a_folder_that_cannot_be_made(folder, compiles):
    folder.write_text("a file")
    with pytest.warns(UserWarning, match="MESHFUSER_CACHE_DIR names another"):
        assert compiles()


def test_hosts_with_different_cpus_keep_their_own_kernels(folder, compiles, monkeypatch):
    compiles()
    features = {*cxx.cpu_features(), "a later extension"}
    with monkeypatch.context() as patch:
        patch.setattr(cxx, "cpu_features", lambda: features)
        assert compiles() and not compiles()
    assert not compiles()


def test_it_is_bounded_and_drops_the_least_recently_used(folder, compiles, monkeypatch):
    compiles("sqrt")
    monkeypatch.setenv("MESHFUSER_CACHE_MB", str(next(folder.iterdir()).stat().st_size * 2.6e-6))
    (folder / "notes.txt").write_text("not ours")
    for name in ("neg", "sqrt", "abs"):
        time.sleep(0.02)  # file times are coarse
        compiles(name)
    assert len(list(folder.glob("*.kernel"))) == 2 and (folder / "notes.txt").exists()
    assert not compiles("sqrt") and not compiles("abs") and compiles("neg")


def test_a_kill_in_mid_write(folder, tmp_path, compiles, monkeypatch):
    fault = "os.replace = lambda path, _: (os.truncate(path, 999), os.kill(os.getpid(), 9))"
    assert run(sys.executable, script(tmp_path, PROGRAM), check=False, FAULT=fault).returncode == -signal.SIGKILL
    assert [path.suffix for path in folder.iterdir()] == [".partial"]
    monkeypatch.setattr(cache, "_ABANDONED_SECONDS", 0)
    assert compiles()
    assert [path.suffix for path in folder.iterdir()] == [".kernel"]


@pytest.mark.slow
def test_processes_that_start_together_share_an_empty_cache(folder, tmp_path):
    command = [sys.executable, "-Werror:meshfuser", script(tmp_path, PROGRAM)]
    assert [process.wait() for process in [subprocess.Popen(command) for _ in range(3)]] == [0, 0, 0]
    assert [path.suffix for path in folder.iterdir()] == [".kernel"]


@pytest.mark.parametrize(("options", "reason"), [("size=4k", "No space left"), ("ro", "Read-only file system")])
@pytest.mark.slow
def test_a_full_or_read_only_disk(folder, tmp_path, options, reason):
    """It holds the temporary folder too."""
    folder.mkdir()
    on_disk = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o mode=700,{options} none "$0" && exec "$@"', folder]
    if not shutil.which("unshare") or run(*on_disk, "true", check=False).returncode:
        pytest.skip("cannot mount a file system here")
    assert reason in run(*on_disk, sys.executable, script(tmp_path, PROGRAM), TMPDIR=str(folder)).stderr
