"""Stands in for torch's NCCL backend, over gloo, and raises where NCCL's documented rules are broken.

- Each rank of a communicator has a GPU of its own.
- Tensors are contiguous, and of a type that NCCL has.
- Ranks launch their collectives in one order, also across communicators, and nothing leaves that order open.
- All ranks of a collective capture it in a graph, or none does, and they replay the graphs of one capture.
- A result is there only after its wait.
- Destroying a communicator waits, with no limit, for all its ranks and for every graph that has captured it.
"""

import itertools
import os
import threading
import time
import weakref
from collections import Counter
from functools import partial

import torch
import torch.distributed as dist

from meshfuser._comm import distributed, nccl, world
from meshfuser._comm.stores import FOREVER
from support import graphs

DTYPES = {torch.int8, torch.uint8, torch.bool, torch.int32, torch.int64}
DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


class Breach(AssertionError):
    pass


class _Rank:
    """What all the communicators of one rank share."""

    def __init__(self):
        self.in_flight, self.shared_so_far = set(), Counter()


class _Work:
    def __init__(self, communicator, deliver):
        self.communicator, self._deliver = communicator, deliver

    def wait(self):
        if self in self.communicator.mine.in_flight:
            self.communicator.mine.in_flight.remove(self)
            graphs.launch(self._deliver)


class Communicator:
    def __init__(self, stand_in, store, position, size):
        self._job, self._store, self._position = stand_in.store, store, position
        self._rank = world.world().rank
        self.mine = stand_in.ranks.setdefault(self._rank, _Rank())
        store.set(f"member {position}", f"{self._rank} {stand_in.card_of(self._rank)}")
        ranks, cards = zip(*(store.get(f"member {peer}").decode().split() for peer in range(size)), strict=True)
        if len(set(cards)) < size:
            raise Breach(f"Duplicate GPU detected: the ranks {ranks} have {cards}")
        self._ranks = list(map(int, ranks))
        if not position:
            store.set("number", str(self._job.add("communicators", 1)))
        self._name = f"communicator {store.get('number').decode()}"
        self._gloo = distributed.gloo_backend(store, position, size)
        self._captures, self._graphs = itertools.count(), weakref.WeakSet()

    def rank(self):
        return self._position

    def size(self):
        return len(self._ranks)

    def _agree(self, call):
        """Each two ranks compare the collectives that they share, one by one."""
        call, peers = f"{call} on {self._name}", [peer for peer in self._ranks if peer != self._rank]
        self.mine.shared_so_far.update(peers)
        for peer in peers:
            self._job.set(f"{self._rank} {peer} {self.mine.shared_so_far[peer]}", call)
        for peer in peers:
            key = f"{peer} {self._rank} {self.mine.shared_so_far[peer]}"
            self._job.wait([key], FOREVER)
            if (theirs := self._job.get(key).decode()) != call:
                raise Breach(f"rank {self._rank} launches {call}, but rank {peer} launches {theirs}")

    def _start(self, call, result, source, run):
        """`run` takes a copy of the source, and a tensor for the result."""
        for x in (result, source):
            if x.dtype not in DTYPES or not x.is_contiguous():
                raise Breach(f"NCCL cannot send a tensor of {x.dtype} with the strides {x.stride()}")
        if any(work.communicator is not self for work in self.mine.in_flight):
            raise Breach("two communicators have work in flight, so their kernels may start in either order")
        call, arrived = f"{call} of {result.dtype}", []
        if capture := graphs.current():
            self._graphs.add(capture)
            self._agree(f"a capture of {call}")
            call = f"a replay of capture {next(self._captures)}, {call}"

        def launch():
            self._agree(call)
            arrived.append(torch.empty_like(result))
            run(arrived[-1], source.clone())
            result.view(torch.uint8).fill_(255)

        graphs.launch(launch)
        work = _Work(self, lambda: result.copy_(arrived.pop()))
        self.mine.in_flight.add(work)
        return work

    def allreduce(self, tensors):
        (x,) = tensors
        return self._start(f"a sum of {x.numel()}", x, x, lambda out, x: self._gloo.allreduce([out.copy_(x)]).wait())

    def broadcast(self, tensors, options):
        def run(out, x):
            self._gloo.broadcast([out.copy_(x)], options).wait()

        (x,) = tensors
        return self._start(f"a broadcast of {x.numel()} from {options.rootRank}", x, x, run)

    def _call(self, method, result, source, *counts):
        def run(out, x):
            getattr(self._gloo, method)(out, x, *counts).wait()

        return self._start(method if counts else f"{method} of {source.numel()}", result, source, run)

    def __getattr__(self, method):
        if method not in ("_reduce_scatter_base", "_allgather_base", "alltoall_base"):
            raise AttributeError(method)
        return partial(self._call, method)

    def shutdown(self):
        self._store.add("leavers", 1)
        while self._store.add("leavers", 0) < self.size() or any(graph.steps for graph in self._graphs):
            time.sleep(0.01)
        if "PYTEST_CURRENT_TEST" in os.environ:  # a test has started this job, and reads its output
            os.write(2, f"rank {self._rank} has destroyed a communicator\n".encode())


class StandIn:
    """Makes meshfuser send CPU tensors as it would those of GPUs. All ranks share the `store`."""

    def __init__(self, patch, store, card_of=lambda rank: f"GPU-{rank}"):
        self.store, self.card_of, self.ranks = store, card_of, {}
        patch.setattr(nccl, "serves", lambda device: True)
        patch.setattr(nccl, "card", lambda device: card_of(world.world().rank))
        patch.setattr(nccl, "backend", partial(Communicator, self))
        patch.setattr(nccl.Nccl, "_in_flight", _OfEachRank())
        patch.setattr(dist, "is_nccl_available", lambda: True)


class _OfEachRank(threading.local):
    """A class's dict that ranks do not share, though they may be threads."""

    def __get__(self, instance, owner):
        return vars(self).setdefault("value", {})


def install(patch):
    """Puts this process's job on the stand-ins for NCCL and for CUDA graphs. All ranks must call it together."""
    job = world.world()
    if job.size > 1:
        StandIn(patch, job.store(job.everyone)[0])
    graphs.install(patch)
