"""The transports over gloo and over a strict stand-in for NCCL. tests/mpi runs over both too."""

from functools import partial

import pytest
import torch

from meshfuser import DeviceMesh, ops
from meshfuser._comm import closing, distributed, nccl, stores, world
from meshfuser._comm.job import World
from meshfuser._comm.transport import Staged
from meshfuser._sharding.reshard import LARGE_SUM
from support import graphs, strict_nccl
from support.programs import assert_matches, define, shards, split
from support.ranks import SimulatedWorld, run_ranks

CPU = torch.device("cpu")


def check_each_collective(transport, rank, size, device):
    def call(method, source, count, *counts):
        result = source.new_empty(count, device=device)
        source = source.to(device)
        getattr(transport, method)(source, result, *counts, later=True)()
        return result.tolist()

    assert call("all_gather", torch.full((3, 3), rank).short()[:1, 1], size, [1] * size) == list(range(size))
    for counts in ([3] * size, list(range(size)), [0] * size):
        mine, start, total = counts[rank], sum(counts[:rank]), sum(counts)
        numbers = torch.arange(total, dtype=torch.float32)
        summed = (numbers * size + sum(range(size))).tolist()
        assert call("all_reduce", numbers + rank, total) == summed
        assert call("reduce_scatter", numbers + rank, mine, counts) == summed[start : start + mine]
        assert call("all_gather", numbers[start : start + mine].bfloat16(), total, counts) == numbers.tolist()
        assert call("all_reduce", (numbers + rank).short(), total) == summed
        assert call("reduce_scatter", (numbers + rank).half(), mine, counts) == summed[start : start + mine]
        traded = call("all_to_all", numbers + 100 * rank, mine * size, counts, [mine] * size)
        assert traded == [i + 100 * peer for peer in range(size) for i in range(start, start + mine)]


@pytest.mark.parametrize("wrap", [lambda transport: transport, Staged])
def test_gloo_over_the_store_that_nccl_would_use(wrap):
    def on_rank(rank):
        store, _ = stores.shared_store(world.world().transport((0, 1, 2)), rank, 3)
        assert store.host == "127.0.0.1"
        check_each_collective(wrap(distributed.gloo(store, rank, (0, 1, 2), "data")), rank, 3, "cpu")
        world.world().barrier()

    run_ranks(3, on_rank)


def on_the_stand_in(monkeypatch, size, function, card_of=str):
    """Runs `function(job)` on ranks that are threads."""
    strict_nccl.StandIn(monkeypatch, torch.distributed.HashStore(), card_of)
    monkeypatch.setattr(closing, "register", lambda holder, close: None)
    monkeypatch.setattr(SimulatedWorld, "transport", World.transport)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    return run_ranks(size, lambda rank: function(world.world()))


@pytest.mark.parametrize("size", [2, 3])
def test_each_collective_obeys_nccls_rules(monkeypatch, size):
    def on_rank(job):
        transport = job.transport(job.everyone, CPU)
        assert type(transport) is nccl.Nccl
        check_each_collective(transport, job.rank, size, "cpu")

    on_the_stand_in(monkeypatch, size, on_rank)


def test_ranks_that_share_a_gpu_stage_through_the_host_and_say_so(monkeypatch):
    def on_rank(job):
        transport = job.transport(job.everyone, CPU)
        assert type(transport) is Staged
        check_each_collective(transport, job.rank, 3, "cpu")

    with pytest.warns(UserWarning, match="ranks 0, 2 share GPU-0. Call torch.cuda.set_device"):
        on_the_stand_in(monkeypatch, 3, on_rank, lambda rank: f"GPU-{rank % 2}")


def test_one_ranks_large_part_is_not_copied_for_each_of_the_others(monkeypatch):
    sizes, start = [], strict_nccl.Communicator._start
    monkeypatch.setattr(strict_nccl.Communicator, "_start", lambda *args: sizes.append(args[3].nbytes) or start(*args))

    def on_rank(job):
        result = torch.empty(1000)
        job.transport(job.everyone, CPU).all_gather(torch.arange(1000.0)[job.rank * 1000 :], result, [1000, 0, 0])()
        assert torch.equal(result, torch.arange(1000.0))

    on_the_stand_in(monkeypatch, 3, on_rank)
    assert max(sizes) == 4000


def gather_shorts(job):
    job.transport(job.everyone, CPU).all_gather(torch.ones(2).short(), torch.empty(4).short(), [2, 2])()


def sum_in_either_order(job):
    sums = [nccl.Nccl(job.store(job.everyone)[0], job.rank, 2) for _ in range(2)]
    for transport in sums[:: 1 - 2 * job.rank]:
        transport.all_reduce(torch.ones(2), torch.empty(2))()


def capture_on_one_rank(job):
    start = partial(job.transport(job.everyone, CPU).all_reduce, torch.ones(2), torch.empty(2))
    start()() if job.rank else graphs.Graphs().capture(lambda: start()())


def overlap_two_communicators(job):
    transports, totals = [nccl.Nccl(job.store(job.everyone)[0], job.rank, 2) for _ in range(2)], torch.empty(2, 2)
    for wait in [x.all_reduce(torch.ones(2) + i, totals[i], later=True) for i, x in enumerate(transports)]:
        wait()
    return totals.flatten().tolist()


def test_collectives_of_two_communicators_are_put_in_order(monkeypatch):
    assert on_the_stand_in(monkeypatch, 2, overlap_two_communicators) == [[2, 2, 4, 4]] * 2


BREACHES = {
    "cannot send a tensor of torch.int16": (gather_shorts, distributed, "_bytes", lambda x: x),
    "Duplicate GPU": (gather_shorts, World, "suits_nccl", lambda *_: True),
    "either order": (overlap_two_communicators, nccl.Nccl, "_start", distributed.Distributed._start),
    "launches a sum .* but rank . launches a sum": (sum_in_either_order,),
    "launches a capture of": (capture_on_one_rank,),
}


@pytest.mark.parametrize("message", BREACHES)
def test_the_stand_in_catches_a_planted_breach(monkeypatch, message):
    function, *plant = BREACHES[message]
    if plant:
        monkeypatch.setattr(*plant)
    with pytest.raises(strict_nccl.Breach, match=message):
        on_the_stand_in(monkeypatch, 2, function, (lambda rank: "GPU-0") if "Duplicate" in message else str)


def test_a_result_that_is_read_before_its_wait_is_wrong_on_the_stand_in(monkeypatch):
    def on_rank(job):
        wait = job.transport(job.everyone, CPU).all_reduce(torch.ones(2), total := torch.empty(2), later=True)
        assert total.isnan().all()
        wait()
        assert total.tolist() == [2, 2]

    on_the_stand_in(monkeypatch, 2, on_rank)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("size", "count", "width"), [(2, LARGE_SUM, 2), (3, LARGE_SUM + 1, 2), (3, 100, 4)])
def test_large_sums_travel_in_16_bits_and_are_rounded_once(monkeypatch, size, count, width, dtype):
    terms, widths, start = torch.randn(size, count).to(dtype), set(), strict_nccl.Communicator._start

    def noted(self, call, result, source, run):
        widths.add(2 if source.dtype is torch.uint8 else source.itemsize)  # only the sums of floats are wider
        return start(self, call, result, source, run)

    def on_rank(job):
        mesh, whole = DeviceMesh(range(size)), (torch.ones(size, dtype=dtype), terms)
        fd = define(lambda a, b: split(ops.matmul(split(a, mesh, 0), split(b, mesh, 0)), mesh), *whole, static=True)
        assert [x.bytes for x in fd.plan(shards(fd, *whole)).collectives] == [count * width]
        return fd.execute(shards(fd, *whole))[0]

    monkeypatch.setattr(strict_nccl.Communicator, "_start", noted)
    totals = on_the_stand_in(monkeypatch, size, on_rank)
    assert_matches(totals, [terms.float().sum(0).to(dtype)] * size, tolerance=0)
    assert widths == {width}


@pytest.mark.gpu
def test_nccl_in_a_group_of_one():
    def on_rank(rank):
        check_each_collective(nccl.Nccl(world.world().store((0,))[0], 0, 1), 0, 1, "cuda")

    run_ranks(1, on_rank)
    assert not torch.distributed.is_initialized()
