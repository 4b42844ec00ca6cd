"""A rank that raises, leaves, dies, stops or hangs ends the job, with a message."""

import os
import signal
import socket
import sys
import textwrap
import time
from pathlib import Path

import pytest

from meshfuser._cli.launcher import find_mpirun
from meshfuser._comm import watch
from support.jobs import TORCHRUN, Job, is_running, state_of
from support.processes import MESHFUSER, needs_mpirun

pytestmark = needs_mpirun
RUN, MPIRUN = [*MESHFUSER, "run", "-n"], [find_mpirun(), "-n", 2, sys.executable]
SHORT_LIMIT = "os.environ['MESHFUSER_TIMEOUT'] = '2'\n"  # only once the first compile is over
STOP = "os.kill(os.getpid(), signal.SIGSTOP)"
# It goes wrong between the check and the collective.
IN_MID_CALL = """
check = meshfuser._comm.world.world().check(tuple(range(all_ranks().size)))
settle = check.settle
check.settle = lambda: (settle(), rank == 1 and armed and {fault})
armed = False
fd = type(fd)()
with fd:
    fd.add_output(fd.ops.sum(split(fd.define_tensor([-1]), 0, all_ranks()), [0]))
step()
ready()
armed = True
step()
"""


def failure_of(folder, launcher, ranks, text, **environment):
    with Job(folder, launcher, text, **environment) as job:
        job.started(ranks)
        assert job.ended() != 0
        return job.output


@pytest.fixture(params=["stand-ins", pytest.param("cuda", marks=pytest.mark.gpu)])
def nccl(request):
    """The environment of a job whose sums go through NCCL."""
    return {"STAND_INS": "1"} if request.param == "stand-ins" else {"STAND_INS": "", "DEVICE": "cuda"}


GRAPHS = """
meshfuser._runtime.replay.REPLAY_COST = -100
for _ in range(6):
    step()
assert meshfuser._runtime.replay._alive
"""


@pytest.mark.slow
def test_a_job_with_live_graphs_closes_nccl_and_exits(tmp_path, nccl):
    with Job(tmp_path, [*RUN, 2], GRAPHS + "ready()", **nccl) as job:
        job.started(2)
        assert job.ended() == 0, job.output
        assert job.output.count("has destroyed a communicator") == 2 * bool(nccl["STAND_INS"])


FAILS = "ready()\nassert rank == 0, 'only here'\ntime.sleep(99)"


@pytest.mark.slow
def test_a_rank_that_fails_does_not_wait_to_close_nccl(tmp_path, nccl):
    output = failure_of(tmp_path, [*TORCHRUN, "--nproc-per-node=2"], 2, FAILS, **nccl)
    assert "AssertionError: only here" in output and "has destroyed" not in output


@pytest.mark.slow
def test_the_stand_in_holds_a_job_that_closes_nccl_after_a_failure(tmp_path):
    plant = "import atexit\natexit.register(meshfuser._comm.closing._closers[0])\n"
    with Job(tmp_path, [*TORCHRUN, "--nproc-per-node=2"], plant + FAILS, STAND_INS="1") as job:
        job.until(lambda: "only here" in job.output, 180)
        time.sleep(2)
        assert all(map(is_running, job.started(2).values()))


@pytest.mark.slow
def test_a_graph_whose_collective_never_ends(tmp_path, nccl):
    """On a GPU the host goes on, and then waits where no mark shows it."""
    text = """
    (graph,) = meshfuser._runtime.replay._alive
    if rank:
        graph._replay = lambda: time.sleep(99)
    elif os.environ["STAND_INS"]:
        graph._replay = lambda: None
    ready()
    step()
    time.sleep(99)
    """
    output = failure_of(tmp_path, [*RUN, 2], 2, GRAPHS + SHORT_LIMIT + textwrap.dedent(text), **nccl)
    assert " s for rank 1 in a CUDA graph's collectives among ranks 0, 1" in output


def test_an_uncaught_exception(tmp_path):
    output = failure_of(tmp_path, MPIRUN, 2, "ready()\nassert rank == 0, 'only here'\nstep()")
    assert "Traceback" in output and "AssertionError: only here" in output


@pytest.mark.slow
def test_an_exit_with_an_error(tmp_path):
    assert "giving up" in failure_of(
        tmp_path, [*RUN, 2], 2, "ready()\nsys.exit('giving up') if rank else time.sleep(99)"
    )


def test_a_rank_that_leaves_early(tmp_path):
    assert "rank 1: has reached the end of its script" in failure_of(tmp_path, MPIRUN, 2, "ready()\nrank or step()")


def test_a_killed_rank(tmp_path):
    output = failure_of(tmp_path, [*RUN, 2], 2, IN_MID_CALL.format(fault="os.kill(os.getpid(), signal.SIGKILL)"))
    assert "rank 1 was ended by SIGKILL" in output
    assert "for rank 1 in the all_reduce of" in output and "rank 1 has died" in output


def test_a_stopped_rank(tmp_path):
    text = IN_MID_CALL.format(fault=STOP).replace("armed = True", SHORT_LIMIT + "armed = True")
    output = failure_of(tmp_path, [*RUN, 3], 3, text)
    where = "strict_nccl.py" if os.environ.get("STAND_INS") else "job.py"  # the stand-in passes for the user's code
    assert " s for rank 1 in the all_reduce of" in output and f"among ranks 0-2, at {where}:" in output
    assert "rank 1 is stopped" in output and "MESHFUSER_TIMEOUT" in output


@pytest.mark.slow
def test_a_rank_that_hangs_under_torchrun(tmp_path):
    text = SHORT_LIMIT + "ready()\ntime.sleep(99 * (rank == 2))\nstep()"
    output = failure_of(tmp_path, [*TORCHRUN, "--nproc-per-node=3"], 3, text)
    assert " s for rank 2 in the check that starts a call" in output and "rank 2 does not answer" in output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"ready()\nrank and {STOP}\nstep()", "KeyboardInterrupt"),
        (IN_MID_CALL.format(fault=STOP), "Ending the job, since Ctrl-C"),
    ],
    ids=["in a check", "in a collective"],
)
@pytest.mark.slow
def test_ctrl_c_leaves_no_process_behind(tmp_path, text, message):
    with Job(tmp_path, [*RUN, 2], text) as job:
        stopped = job.started(2)[1]
        job.until(lambda: state_of(stopped) == "T", 30)
        time.sleep(1)  # so that the other is deep in its wait
        os.killpg(job.process.pid, signal.SIGINT)
        assert job.ended() != 0
        assert message in job.output


@pytest.mark.slow
def test_a_rank_that_outlasts_the_others_is_left_to_finish(tmp_path):
    """Neither the time limit counts then, nor a Ctrl-C that the script has caught."""
    text = """
        meshfuser._comm.watch.INTERRUPT_SECONDS = 1
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            ready()
        os.environ["MESHFUSER_TIMEOUT"] = "2"
        time.sleep(4 * rank)
    """
    with Job(tmp_path, [*RUN, 2], text) as job:
        job.started(2)
        assert job.ended() == 0, job.output


def listening_addresses(pid):
    links = {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir() if path.is_symlink()}
    tables = [path.read_text() for name in ("tcp", "tcp6") if (path := Path(f"/proc/{pid}/net", name)).exists()]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links]


def test_on_one_host_our_sockets_listen_on_loopback(tmp_path, monkeypatch):
    """With no MPI, every socket is ours: the stores, our gloo groups and the default one."""
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    both = ["sh", "-c", 'RANK=0 "$@" & RANK=1 "$@"', "sh", sys.executable]
    text = """
        assert not torch.distributed.is_initialized()
        meshfuser.init_device_mesh((2,))
        ready()
        time.sleep(99)
    """
    with Job(tmp_path, both, text, MESHFUSER_TIMEOUT="0", **meeting) as job:
        addresses = [address for pid in job.started(2).values() for address in listening_addresses(pid)]
    assert len(addresses) >= 6 and set(addresses) == {"0100007F"}


@pytest.mark.parametrize(("text", "seconds"), [("2.5", 2.5), ("", 600), ("0", 1e8)])
def test_the_time_limit_is_a_setting(monkeypatch, text, seconds):
    monkeypatch.setenv("MESHFUSER_TIMEOUT", text)
    assert watch.timeout() == seconds


@pytest.mark.parametrize("text", ["soon", "-1", "nan"])
def test_a_time_limit_that_is_no_time(monkeypatch, text):
    monkeypatch.setenv("MESHFUSER_TIMEOUT", text)
    with pytest.raises(RuntimeError, match="number of seconds"):
        watch.timeout()
