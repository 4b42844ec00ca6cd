"""How `meshfuser run` shares out a host, on topologies that are described in files like those of /sys and /proc."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from meshfuser._cli import doctor, launcher
from meshfuser._comm import cores
from support.processes import needs_mpirun, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="binds only on Linux")
LAUNCHER = 1  # its process id


@pytest.fixture
def describe(tmp_path, monkeypatch):
    """Describes a machine by each node's list of CPUs. Nodes are the nearer, the closer their numbers are."""
    monkeypatch.setattr(cores, "SYSTEM", tmp_path)
    monkeypatch.setattr(cores, "PROCESS", tmp_path)
    monkeypatch.setattr(cores, "MEMBERSHIP", tmp_path / "no cgroup")
    settings = ("OMP_", "GOMP_", "KMP_", "MESHFUSER_BIND", "MPI_LOCAL", "OMPI_COMM")
    monkeypatch.setattr(os, "environ", {name: x for name, x in os.environ.items() if not name.startswith(settings)})

    def write(nodes, memory=None, allowed="0-63", siblings=None, policy="default"):
        nodes = nodes if isinstance(nodes, dict) else dict(enumerate(nodes))
        online = ",".join(map(str, nodes))
        files = {"node/online": online, "node/has_memory": memory or online}
        files |= {"status": f"Name:\tpython\nMems_allowed_list:\t{allowed}", "numa_maps": f"55f7c000 {policy} anon=1"}
        for node, listed in nodes.items():
            files[f"node/node{node}/cpulist"] = listed
            files[f"node/node{node}/distance"] = " ".join(str(10 + abs(node - other)) for other in nodes)
        cpus = {cpu for listed in nodes.values() for cpu in cores._numbers(listed)}
        for cpu in cpus:
            first = cpu % siblings if siblings else cpu
            files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{first},{first + siblings}" if siblings else cpu
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return cpus

    return write


def started(monkeypatch, cpus, local_ranks, launchers_cpus=None, names=("MPI_LOCALRANKID", "MPI_LOCALNRANKS"), **env):
    """Gives the CPUs and the threads of each rank of one host, in a job of two such hosts."""
    found = []
    for rank in range(local_ranks):
        masks = {0: cpus, LAUNCHER: launchers_cpus or cpus}
        with monkeypatch.context() as patch:
            patch.setattr(
                os, "environ", os.environ | dict(zip(names, map(str, [rank, local_ranks]), strict=True)) | env
            )
            patch.setattr(os, "sched_getaffinity", masks.__getitem__)
            patch.setattr(os, "sched_setaffinity", masks.__setitem__)
            cores.take_share(2 * local_ranks, LAUNCHER)
            found.append((masks[0], int(os.environ.get("OMP_NUM_THREADS", 0))))
    return found


def shares(*pairs):
    return [(set(cores._numbers(cpus)), threads) for cpus, threads in pairs]


TWO = ["0-3", "4-7"]
CASES = {
    "a rank for each node": (TWO, {}, [("0-3", 4), ("4-7", 4)]),
    "more ranks": (TWO, {}, [("0-3", 2), ("0-3", 2), ("4-7", 2), ("4-7", 2)]),
    "an odd number": (TWO, {}, [("0-3", 2), ("0-3", 2), ("4-7", 4)]),
    "more ranks than cores": (["0", "1"], {}, [("0", 1), ("0", 1), ("1", 1), ("1", 1)]),
    "one rank": (TWO, {}, [("0-7", 8)]),
    "fewer ranks": (["0-1", "2-3", "4-5", "6-7"], {}, [("0-3", 4), ("4-7", 4)]),
    "fewer ranks, on unequal nodes": (["0-13", "14", "15"], {}, [("0-15", 8), ("0-15", 8)]),
    "a node too small for a rank": (["0-6", "7"], {}, [("0-6", 3), ("0-6", 3)]),
    "SMT": (["0-1,4-5", "2-3,6-7"], {"siblings": 4}, [("0-1,4-5", 2), ("2-3,6-7", 2)]),
    "nodes with no CPUs": ({0: "0-3", 1: "", 8: "4-7", 9: ""}, {}, [("0-3", 4), ("4-7", 4)]),
    "nodes with no memory": (["0", "1", "2", "3"], {"memory": "0,3"}, [("0-1", 1)] * 2 + [("2-3", 1)] * 2),
    "a cgroup with one node's memory": (TWO, {"allowed": "1"}, [("0-7", 4), ("0-7", 4)]),
    "interleaved memory": (TWO, {"policy": "interleave:0-1"}, [("0-7", 4), ("0-7", 4)]),
}


@pytest.mark.parametrize("case", CASES)
def test_topologies(describe, monkeypatch, case):
    nodes, details, expected = CASES[case]
    assert started(monkeypatch, describe(nodes, **details), len(expected)) == shares(*expected)


def test_only_the_cpus_that_the_job_was_given_are_divided(describe, monkeypatch):
    describe(["0-3", "4-7", "8-11"])
    assert started(monkeypatch, {2, 3, 8, 9}, 2) == shares(("2-3", 2), ("8-9", 2))


def test_a_launchers_binding_is_kept(describe, monkeypatch):
    assert started(monkeypatch, {3, 4}, 2, launchers_cpus=describe(TWO)) == shares(("3-4", 0), ("3-4", 0))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"names": ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE")}, [("0-3", 4), ("4-7", 4)]),
        ({"names": ("UNKNOWN_RANK", "UNKNOWN_SIZE")}, [("0-7", 2)] * 2),
        ({"OMP_NUM_THREADS": "3"}, [("0-3", 3), ("4-7", 3)]),
        ({"OMP_NUM_THREADS": "6"}, [("0-7", 6)] * 2),
        ({"OMP_PLACES": "cores"}, [("0-7", 4)] * 2),
        ({"MESHFUSER_BIND": "0"}, [("0-7", 4)] * 2),
    ],
)
def test_the_environment(describe, monkeypatch, options, expected):
    assert started(monkeypatch, describe(TWO), 2, **options) == shares(*expected)


@pytest.mark.parametrize("name", ["node/online", "node/node1/distance", "node/node1/cpulist", "status"])
def test_a_system_that_does_not_say_is_one_node(describe, tmp_path, name):
    cpus = describe(TWO)
    (tmp_path / name).unlink()
    assert cores.numa_nodes(cpus) == [cpus]


def test_doctor_suggests_a_rank_for_each_node(describe, monkeypatch):
    cpus = describe(["0-1,4-5", "2-3,6-7", ""], siblings=4)
    monkeypatch.setattr(cores, "available_cores", lambda: cpus)
    found = dict(doctor._placement())
    assert found["NUMA"] == "2 nodes of 2 cores; 8 hardware threads in all"
    assert "`meshfuser run -n 2` for CPU tensors, with 2 threads a rank" in found["suggested ranks"]
    monkeypatch.setattr(cores, "_quotas", lambda: [1.5])
    assert "-n 1` for CPU tensors, with 1 thread a rank" in dict(doctor._placement())["suggested ranks"]


@needs_mpirun
@pytest.mark.parametrize("launcher_binds", [False, True])
def test_real_ranks_are_bound(describe, tmp_path, monkeypatch, launcher_binds):
    if len(cpus := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("needs two CPUs")
    if launcher_binds and "HYDRA" not in run(launcher.find_mpirun(), "--version").stdout:
        pytest.skip("binds through MPICH's launcher")
    nodes = [cpus[len(cpus) // 2 :], cpus[: len(cpus) // 2]]
    describe([",".join(map(str, node)) for node in nodes])
    source = Path(cores.__file__).read_text()
    for real in ('"/sys/devices/system"', '"/proc/self"'):
        source = source.replace(real, repr(str(tmp_path)))
    (tmp_path / "described.py").write_text(source)
    monkeypatch.setattr(cores, "__file__", str(tmp_path / "described.py"))
    if launcher_binds:
        os.environ["HYDRA_BINDING"] = f"user:{cpus[0]},{cpus[1]}"
        nodes = [cpus[:1], cpus[1:2]]

    def execve(path, command, environment):
        lines = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60, check=True).stdout
        assert sorted(lines.splitlines()) == [f"{rank} {node}" for rank, node in enumerate(nodes)]

    monkeypatch.setattr(os, "execve", execve)
    rank = "os.environ.get('PMI_RANK') or os.environ['OMPI_COMM_WORLD_RANK']"
    code = f"import os; print(end='%s %s\\n' % ({rank}, sorted(os.sched_getaffinity(0))))"
    launcher.launch(2, ["-c", code], aborts_on_exit=False)
