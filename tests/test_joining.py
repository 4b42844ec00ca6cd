"""What a rank concludes from its launcher, its host and its GPUs."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from meshfuser._base import _torch
from meshfuser._comm import closing, cores, stores, world
from meshfuser._comm.watch import Watch
from support.ranks import run_ranks


@pytest.fixture
def unlaunched(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "")  # so that what a test sets is undone
        monkeypatch.delenv(name)
    monkeypatch.setattr(Watch, "start", lambda self: None)
    monkeypatch.setattr(closing, "close_at_clean_exit", lambda: None)


def test_ranks_find_their_hosts_if_the_launcher_does_not_say(unlaunched, monkeypatch):
    store, jobs, hosts = dist.HashStore(), [], "abab"
    for rank, host in enumerate(hosts):
        monkeypatch.setattr(stores, "network", lambda host=host: host)
        jobs.append(world._gloo_world(rank, len(hosts), store))
    assert jobs[3].place() == (1, 2) and not any(job.is_one_host for job in jobs)


@pytest.mark.parametrize(("group", "interface"), [((0, 1), None), ((0, 1, 2), "lo")])
def test_nccl_is_kept_on_loopback_only_if_the_whole_job_is_on_one_host(unlaunched, group, interface):
    def on_rank(rank):
        job = world.World(rank, 3, world.world().connect)
        store = job.store(group) if rank in group else None
        job.barrier()
        return store

    run_ranks(3, on_rank)
    assert os.environ.get("NCCL_SOCKET_IFNAME") == interface


@pytest.mark.parametrize(("has_context", "expected"), [(False, [1]), (True, [])])
def test_asking_about_a_gpu_does_not_choose_it(monkeypatch, has_context, expected):
    chosen = []
    for name, answer in [("is_available", True), ("is_initialized", True), ("device_count", 2), ("current_device", 0)]:
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(_torch, "_native", SimpleNamespace(_cuda_hasPrimaryContext=lambda index: has_context))
    world._choose_gpu(3)
    assert chosen == expected


def test_each_attempt_at_a_job_meets_in_a_part_of_the_store_of_its_own():
    store = dist.HashStore()
    store.add("questions", 1)  # from a rank of an attempt that failed half way
    for attempt in range(2):
        with ThreadPoolExecutor(3) as pool:
            first, *others = pool.map(lambda rank: stores.fresh_store(store, rank, 3), range(3))
        assert not first.check(["address"])
        first.set("address", str(attempt))
        assert [int(x.get("address")) for x in others] == [attempt] * 2


def test_a_launchers_only_task_may_start_workers_of_its_own(unlaunched, monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "1")
    monkeypatch.setattr(stores, "users_group", lambda: (1, 2, dist.HashStore()))
    assert ((job := world._launched()).rank, job.size) == (1, 2)


def test_srun_without_mpi_gets_its_own_advice(monkeypatch):
    library = SimpleNamespace(Mpi=lambda: SimpleNamespace(size=1))
    monkeypatch.setitem(sys.modules, "meshfuser._comm.mpi", library)
    monkeypatch.setattr(sys.modules["meshfuser._comm"], "mpi", library, raising=False)
    with pytest.raises(RuntimeError, match="started 4 ranks, but the MPI library sees 1: srun .* --mpi=pmix"):
        world._wait_for_all_ranks_to_start_mpi(4)


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/job/step", {"job/cpu.max": "600000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("4:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 1),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 32),
    ],
)
def test_ranks_share_out_a_containers_quota_of_cores(tmp_path, monkeypatch, membership, files, threads):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cores, "CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "MEMBERSHIP", tmp_path / "membership")
    assert cores.threads_for_each(64, 2, 2) == threads
