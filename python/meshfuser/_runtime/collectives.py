"""Runs an exchange on this rank's shard: it packs, calls the transport once, and unpacks."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshfuser._base.dtypes import TORCH_DTYPE
from meshfuser._comm import world
from meshfuser._comm.transport import Wait, done
from meshfuser._comm.watch import Waiting
from meshfuser._core import KernelCall, Patch, PatchKind
from meshfuser._lowering.localize import Exchange
from meshfuser._ops.reductions import REDUCE
from meshfuser._runtime.memory import allocator
from meshfuser._runtime.packing import Pieces
from meshfuser._sharding.overlap import Phase


class Request:
    """Holds a collective in flight. If a run breaks off, it keeps the buffers alive until the collective ends."""

    def __init__(self, wait: Wait, waiting: Waiting, unpacked: Callable[[], Tensor], source: Tensor) -> None:
        self._wait: Wait = wait
        self._waiting, self._unpacked, self._source = waiting, unpacked, source

    def _land(self) -> None:
        wait, self._wait = self._wait, done
        with self._waiting:
            wait()

    def finish(self) -> Tensor:
        self._land()
        return self._unpacked()

    def __del__(self) -> None:
        if self._wait is not done:
            self._land()


def _waiting_for(op: Exchange) -> Waiting:
    return Waiting(op.title, op.group)


def summable(flat: Tensor) -> Tensor:
    """Views a flat tensor in a dtype that transports can sum."""
    if flat.is_complex():
        return torch.view_as_real(flat).view(-1)
    return flat.view(torch.int64) if flat.dtype is torch.uint64 else flat


def summer(op: Exchange, device: torch.device) -> KernelCall | Callable[[Tensor, Tensor], None]:
    """Makes an all-reduce from one dense tensor into another, which the executor calls itself if it can.

    For one token, Python's part would be most of a layer's time.
    """
    transport = world.world().transport(op.group, device)
    waiting = _waiting_for(op)
    count = math.prod(op.shapes[1])
    if device.type == "cpu" and count and (native := transport.native_all_reduce(count, TORCH_DTYPE[op.dtype])):
        function, arguments = native
        function.waiting = waiting
        patches = [Patch(arguments.index(name), n, PatchKind.address) for n, name in enumerate(("source", "result"))]
        return KernelCall(function, [0 if isinstance(x, str) else x for x in arguments], patches)

    def add_up(source: Tensor, result: Tensor) -> None:
        with waiting:
            transport.all_reduce(summable(source.view(-1)), summable(result.view(-1)))()

    return add_up


def exchange(op: Exchange, device: torch.device) -> Callable[..., Any]:
    if op.phase is Phase.FINISH:
        return Request.finish
    dtype = TORCH_DTYPE[op.dtype]
    shape_before, shape = op.shapes
    if op.kind == "slice":
        taken = Pieces(op.sent_regions(), shape_before, device)
        return lambda x: taken.pack(x).view(shape)
    received = Pieces(op.received_regions(), shape, device)
    if op.kind == "join":
        return lambda *chunks: received.unpack(torch.cat([chunk.reshape(-1) for chunk in chunks]))

    sent = Pieces(op.sent_regions(), shape_before, device)
    transport = world.world().transport(op.group, device)
    later = op.phase is Phase.START
    # MPI's max and min may drop a NaN on some ranks and not on others, so only sums are left to a transport.
    sums = op.operator in ("sum", "avg") and dtype is not torch.bool
    sends_whole = op.kind in ("all_reduce", "all_gather")
    allocate = allocator([math.prod(shape) if sums else sum(received.counts)], [1], dtype, device)
    summed_counts = [2 * n if dtype.is_complex else n for n in sent.counts]
    waiting = _waiting_for(op)

    def unpacked(flat: Tensor) -> Tensor:
        if not op.operator:
            return received.unpack(flat)
        total = flat.view(shape) if sums else REDUCE[op.operator](flat.view(len(op.group), *shape), [0])
        return (total / len(op.group) if op.operator == "avg" else total).to(dtype)

    def begin(source: Tensor, result: Tensor) -> Wait:
        if sums and sends_whole:
            return transport.all_reduce(summable(source), summable(result), later=later)
        if sums:
            return transport.reduce_scatter(summable(source), summable(result), summed_counts, later=later)
        if sends_whole:
            return transport.all_gather(source, result, received.counts, later=later)
        return transport.all_to_all(source, result, sent.counts, received.counts, later=later)

    def run(x: Tensor | None = None) -> Request | Tensor:
        result = allocate()
        if x is None:
            source = result[:0]
        elif sends_whole:
            source = x.contiguous().view(-1)
        else:
            source = sent.pack(x)
        with waiting:
            wait = begin(source, result)
            if later:
                return Request(wait, waiting, partial(unpacked, result), source)
            wait()
        return unpacked(result)

    return run
