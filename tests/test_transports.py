"""The torch.distributed transport by itself. tests/mpi also runs over it, under torchrun."""

from types import SimpleNamespace

import pytest
import torch

from meshfuser._comm import distributed, stores, world
from meshfuser._comm.transport import Staged
from support.ranks import run_ranks


def check_each_collective(transport, rank, size, device):
    def call(method, source, count, *counts):
        result = source.new_empty(count, device=device)
        source = source.to(device)
        getattr(transport, method)(source, result, *counts, later=True)()
        return result.tolist()

    for counts in ([3] * size, list(range(size)), [0] * size):
        mine, start, total = counts[rank], sum(counts[:rank]), sum(counts)
        numbers = torch.arange(total, dtype=torch.float32)
        summed = (numbers * size + sum(range(size))).tolist()
        assert call("all_reduce", numbers + rank, total) == summed
        assert call("reduce_scatter", numbers + rank, mine, counts) == summed[start : start + mine]
        assert call("all_gather", numbers[start : start + mine].bfloat16(), total, counts) == numbers.tolist()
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


@pytest.mark.parametrize(("cards", "expected"), [("ab", distributed.Distributed), ("aa", Staged)])
def test_ranks_use_nccl_unless_they_share_a_gpu(monkeypatch, cards, expected):
    """With mock cards, and gloo in NCCL's place."""
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid=cards[device.index]))
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(distributed, "nccl", lambda store, rank, size: distributed.gloo(store, rank, (0, 1), "data"))

    def on_rank(rank):
        transport = world.World(rank, 2, connect=world.world().connect).transport((0, 1), torch.device("cuda", rank))
        assert type(transport) is expected
        check_each_collective(transport, rank, 2, "cpu")

    run_ranks(2, on_rank)


@pytest.mark.gpu
def test_nccl_in_a_group_of_one():
    def on_rank(rank):
        transport = distributed.nccl(stores.shared_store(world.world().transport((0,)), 0, 1)[0], 0, 1)
        check_each_collective(transport, 0, 1, "cuda")
        transport.close()

    run_ranks(1, on_rank)
    assert not torch.distributed.is_initialized()
