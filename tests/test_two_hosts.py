"""Two hosts, made of network namespaces with a virtual cable between them."""

import os
import shutil
import subprocess
import sys

import pytest

from meshfuser._cli.launcher import find_mpirun
from support.jobs import Job, is_running
from support.processes import needs_mpirun, run

ADDRESSES, LIMIT = ["10.77.0.1", "10.77.0.2"], 8
BLOCK = """
import transformer
block, inputs, expected = transformer.build(all_ranks())
torch.testing.assert_close(block.execute(inputs), expected, rtol=2e-4, atol=2e-4)
assert [collective.kind for collective in block.plan(inputs).collectives] == ["all_reduce"] * 4
assert meshfuser.Communicator.instance().local_size() == 1
# The launcher will be cut off too.
os.dup2(os.open(f"{os.path.dirname(__file__)}/rank{rank}.log", os.O_CREAT | os.O_WRONLY), 2)
meshfuser.Communicator.instance().barrier()
os.environ["MESHFUSER_TIMEOUT"] = "%d"
ready()
while True:
    block.execute(inputs)
"""


@pytest.fixture
def hosts():
    names = [f"meshfuser{os.getpid()}-{number}" for number in range(2)]
    if not shutil.which("ip"):
        pytest.skip("needs `ip`, from iproute2")
    try:
        for name in names:
            run("ip", "netns", "add", name)
        run("ip", "-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
    except AssertionError as error:
        pytest.skip(f"cannot make network namespaces here: {error}")
    else:
        for name, address in zip(names, ADDRESSES, strict=True):
            run("ip", "-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for link in ("lo", "cable"):
                run("ip", "-n", name, "link", "set", link, "up")
        yield names
    finally:
        for name in names:
            for pid in run("ip", "netns", "pids", name, check=False).stdout.split():
                subprocess.run(["kill", "-9", pid], check=False)
            run("ip", "netns", "delete", name, check=False)


def under_mpirun(hosts, folder):
    if "HYDRA" not in run(find_mpirun(), "--version").stdout:
        pytest.skip("starts its hosts through MPICH's launcher")
    remote_shell = folder / "remote-shell"
    cases = " ".join(f"{address}) host={name};;" for address, name in zip(ADDRESSES, hosts, strict=True))
    remote_shell.write_text(f'#!/bin/sh\ncase $1 in {cases} esac\nshift\nexec ip netns exec $host sh -c "$*"\n')
    remote_shell.chmod(0o700)
    options = ["-launcher", "rsh", "-launcher-exec", remote_shell, "-hosts", ",".join(ADDRESSES), "-iface", "cable"]
    launcher = ["ip", "netns", "exec", hosts[0], find_mpirun(), *options, "-n", 2, sys.executable]
    return launcher, {"MPIR_CVAR_NOLOCAL": "1", "FI_PROVIDER": "tcp", "UCX_TLS": "tcp,self"}


def over_gloo(hosts, folder):
    ranks = " & ".join(f'RANK={rank} ip netns exec {name} "$@"' for rank, name in enumerate(hosts))
    meeting = {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
    return ["sh", "-c", ranks, "sh", sys.executable], meeting | {"GLOO_SOCKET_IFNAME": "cable", "LOCAL_RANK": "0"}


def bytes_received(host):
    return int(run("ip", "netns", "exec", host, "cat", "/sys/class/net/cable/statistics/rx_bytes").stdout)


@pytest.mark.slow
@pytest.mark.parametrize("start", [pytest.param(under_mpirun, marks=needs_mpirun), over_gloo])
def test_the_transformer_block_runs_until_the_link_is_cut(hosts, tmp_path, start):
    launcher, environment = start(hosts, tmp_path)
    with Job(tmp_path, launcher, BLOCK % LIMIT, **environment) as job:
        pids, before = job.started(2), bytes_received(hosts[1])
        job.until(lambda: bytes_received(hosts[1]) > before + 100_000, 20)
        run("ip", "-n", hosts[1], "link", "set", "cable", "down")
        job.until(lambda: not any(map(is_running, pids.values())), LIMIT + 10)
    for rank in range(2):
        assert (
            f"rank {rank} has waited {LIMIT} s for rank {1 - rank} in the" in (tmp_path / f"rank{rank}.log").read_text()
        )
