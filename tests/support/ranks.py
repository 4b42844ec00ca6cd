"""All the ranks of a job as threads of this process."""

import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from unittest import mock

import torch

from meshfuser._comm import job, world
from meshfuser._comm.consistency import caller
from meshfuser._comm.transport import repeatable
from support.programs import assert_matches, define, kinds, shards


class Mailboxes:
    """A transport that is built on the one exchange that every collective is a case of."""

    def __init__(self, queues, rank, group):
        self.queues, self.rank, self.group = queues, rank, group

    def trade(self, pieces, later):
        for peer, piece in zip(self.group, pieces, strict=True):
            self.queues[self.rank, peer].put(((self.group, later), piece.clone()))
        messages = [self.queues[peer, self.rank].get(timeout=120) for peer in self.group]
        assert all(message is not None for message in messages), "another rank failed"
        assert all(call == (self.group, later) for call, _ in messages), (
            "the ranks disagree on the order of collectives"
        )
        return [piece for _, piece in messages]

    def all_reduce(self, source, result, later=False):
        return self.deliver(result, torch.stack(self.trade([source] * len(self.group), later)).sum(0))

    def native_all_reduce(self, count, dtype):
        return None

    def reduce_scatter(self, source, result, counts, later=False):
        return self.deliver(result, torch.stack(self.trade(source.split(counts), later)).sum(0))

    def all_gather(self, source, result, counts, later=False):
        return self.all_to_all(source.repeat(len(counts)), result, [len(source)] * len(counts), counts, later)

    def gatherer(self, source, result):
        return repeatable(lambda: self.all_gather(source, result, [len(source)] * len(self.group), "check"))

    def all_to_all(self, source, result, sent, received, later=False):
        pieces = self.trade(source.split(sent), later)
        assert [len(piece) for piece in pieces] == list(received)
        return self.deliver(result, torch.cat(pieces))

    @staticmethod
    def deliver(result, value):
        """Only at the wait, so that a result which is used before it is wrong."""
        return lambda: result.copy_(value)


class SimulatedWorld(job.World):
    def transport(self, group, device=None):
        return self.connect(group, "data")


def run_ranks(size, function):
    """The results of `function(rank)` on every rank. Raises what the first rank to fail raised."""
    queues = {(a, b): SimpleQueue() for a in range(size) for b in range(size)}
    local, errors = threading.local(), []

    def run(rank):
        caller.name = "MainThread"
        local.world = SimulatedWorld(
            rank, size, lambda group, purpose: Mailboxes(queues, rank, group), lambda: (rank, size), is_one_host=True
        )
        try:
            return function(rank)
        except BaseException as error:
            errors.append(error)
            for peer in range(size):
                queues[rank, peer].put(None)

    with mock.patch.object(world, "world", lambda: local.world), ThreadPoolExecutor(size) as pool:
        results = list(pool.map(run, range(size)))
    if errors:
        raise errors[0]
    assert all(queue.empty() for queue in queues.values()), "a rank skipped a collective"
    return results


def local_part(whole, fd, position, rank):
    """What `rank` should hold of an output, given the layout that the last execution gave it."""
    layout = fd.fec.get_output_shardings()[position]._layout
    if rank not in layout.mesh:
        return whole.new_empty([0] * max(whole.ndim, 1))
    for dim, runs in enumerate(layout.region(whole.shape, rank)):
        whole = whole.index_select(dim, torch.tensor([i for run in runs for i in range(*run)], dtype=torch.long))
    return whole


def check_sharded(function, oracle, *whole, ranks=3):
    """Checks values on every rank. Returns the collectives, and each output's sharding as text."""
    expected = oracle(*whole)
    expected = expected if isinstance(expected, tuple) else [expected]

    def on_rank(rank):
        fd = define(function, *whole, static=True)
        inputs = shards(fd, *whole)
        assert_matches(fd.execute(inputs), [local_part(x, fd, i, rank) for i, x in enumerate(expected)])
        layouts = [s._layout.describe(x.shape) for s, x in zip(fd.fec.get_output_shardings(), expected, strict=True)]
        return kinds(fd.plan(inputs)), " ".join(layouts)

    return run_ranks(ranks, on_rank)[0]
