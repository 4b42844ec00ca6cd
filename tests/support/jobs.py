"""A job of real processes that a test watches and interferes with."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from support.processes import ROOT

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
# Each rank has `step()`, which is one all-reduce, and has made it once. `STAND_INS` or `DEVICE` sends that by NCCL.
PRELUDE = """
import os, signal, sys, time, torch, meshfuser
from common import all_ranks, split
rank = meshfuser.Communicator.instance().rank()
if os.environ.get("DEVICE") and all_ranks().size > torch.cuda.device_count():
    os.environ["NCCL_HOSTID"] = f"rank {rank}"
if os.environ.get("STAND_INS"):
    import pytest, support.strict_nccl
    support.strict_nccl.install(pytest.MonkeyPatch())
with meshfuser.FusionDefinition() as fd:
    fd.add_output(fd.ops.sum(split(fd.define_tensor([-1]), 0, all_ranks()), [0]))
def step():
    assert fd.execute([torch.ones(4, device=os.environ.get("DEVICE", "cpu"))])[0] == 4 * all_ranks().size
step()
def ready():
    os.write(1, f"rank {rank} is process {os.getpid()}\\n".encode())
"""


def state_of(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    return "X"


def is_running(pid):
    return state_of(pid) not in "ZX"


class Job:
    def __init__(self, folder, launcher, text, **environment):
        (folder / "job.py").write_text(PRELUDE + textwrap.dedent(text))
        path = os.pathsep.join(
            filter(None, [str(ROOT / "examples"), str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
        )
        self._log = folder / "job.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*map(str, launcher), str(folder / "job.py")],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | environment,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background test run ignores it
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def pids(self):
        return {int(rank): int(pid) for rank, pid in re.findall(r"rank (\d+) is process (\d+)", self.output)}

    def until(self, condition, seconds):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.output
            time.sleep(0.1)

    def started(self, ranks):
        """Imports are slow on a busy machine, so the time limits count from here."""
        self.until(lambda: len(self.pids) == ranks or self.process.poll() is not None, 180)
        assert len(self.pids) == ranks, self.output
        return self.pids

    def ended(self):
        """Its status, once it has left no rank behind."""
        self.until(lambda: self.process.poll() is not None and not any(map(is_running, self.pids.values())), 30)
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for pid in [-self.process.pid, *filter(is_running, self.pids.values())]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()
