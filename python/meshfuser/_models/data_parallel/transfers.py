"""Gathers buckets of parameters and reduces their gradients, while the rank goes on computing.

Each transfer is a generator, which starts its collectives and yields before it waits for them.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from meshfuser._comm.transport import Group, Transport, Wait
from meshfuser._comm.watch import Waiting
from meshfuser._comm.world import world
from meshfuser._models.data_parallel import experts
from meshfuser._models.data_parallel.members import Member
from meshfuser._runtime.collectives import summable
from meshfuser._runtime.memory import allocator

LARGE_BYTES = 256 << 10  # a tensor of this size travels alone, since copying it would cost more than a message

Transfer = Generator[None, None, None]


def parcels(members: Iterable[Member]) -> list[list[Member]]:
    """Groups the parameters that share a collective."""
    found = defaultdict(list)
    for x in members:
        is_large = x.working_bytes >= LARGE_BYTES
        found[x.cut_axes, x.parameter.dtype, x.number if is_large else None].append(x)
    return list(found.values())


@lru_cache(1024)
def _allocator(count: int, dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    return allocator([count], [1], dtype, device)


def _empty(count: int, like: Tensor) -> Tensor:
    return _allocator(count, like.dtype, like.device)()


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _parted(flat: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Undoes `_joined`. Each part gets memory of its own."""
    if len(shapes) == 1:
        return [flat.view(shapes[0])]
    parts = flat.split([shape.numel() for shape in shapes])
    return [part.view(shape).clone() for part, shape in zip(parts, shapes, strict=True)]


def _regrouped(flat: Tensor, counts: Sequence[Sequence[int]]) -> list[list[Tensor]]:
    """Takes rows of parts that lie end to end, and gives their columns."""
    parts = flat.split([count for row in counts for count in row])
    return [list(parts[column :: len(counts[0])]) for column in range(len(counts[0]))]


def _connection(what: str, parcel: Sequence[Member], axes: Sequence[int]) -> tuple[Transport, Group, Waiting]:
    first = parcel[0]
    group = first.axes.group(axes)
    return world().transport(group, first.parameter.device), group, Waiting(f"the {what} of {first.name}", group)


def _gather(parcel: Sequence[Member], results: dict[int, Tensor]) -> Transfer:
    transport, _, waiting = _connection("all_gather", parcel, parcel[0].cut_axes)
    by_rank = list(zip(*(x.pieces.counts for x in parcel), strict=True))
    counts = list(map(sum, by_rank))
    source = _joined([x.shard.contiguous().view(-1) for x in parcel])
    flat = _empty(sum(counts), source)
    with waiting:
        wait = transport.all_gather(source, flat, counts, later=True)
    yield
    with waiting:
        wait()
    flats = [flat] if len(parcel) == 1 else map(torch.cat, _regrouped(flat, by_rank))
    results.update((x.number, x.pieces.unpack(own)) for x, own in zip(parcel, flats, strict=True))


def _mean(
    start: Callable[[Tensor, Tensor], Wait], source: Tensor, count: int, size: int, waiting: Waiting
) -> Generator[None, None, Tensor]:
    """Averages over `size` ranks with the sum that `start` begins, whose result has `count` elements."""
    may_overflow = source.dtype is torch.float16
    if may_overflow:
        source = source / size
    result = _empty(count, source)
    with waiting:
        wait = start(summable(source), summable(result))
    yield
    with waiting:
        wait()
    return result if may_overflow else result.div_(size)


def _scatter(parcel: Sequence[Member], gradients: Sequence[Tensor]) -> Transfer:
    """Adds to each parameter's gradient this rank's part of the mean along the cut axes."""
    transport, group, waiting = _connection("reduce_scatter", parcel, parcel[0].cut_axes)
    by_member = [x.pieces.counts for x in parcel]
    source = _joined([x.pieces.pack(gradient) for x, gradient in zip(parcel, gradients, strict=True)])
    if len(parcel) > 1:
        source = torch.cat([part for parts in _regrouped(source, by_member) for part in parts])
    counts = [sum(column) * (1 + source.is_complex()) for column in zip(*by_member, strict=True)]
    shapes = [x.shard.shape for x in parcel]

    def start(source: Tensor, result: Tensor) -> Wait:
        return transport.reduce_scatter(source, result, counts, later=True)

    mean = yield from _mean(start, source, sum(shape.numel() for shape in shapes), len(group), waiting)
    for x, piece in zip(parcel, _parted(mean, shapes), strict=True):
        x.accumulate(piece)


def _synchronize(parcel: Sequence[Member], new: Sequence[Tensor | None]) -> Transfer:
    """Makes each parameter's gradient the mean, along the replicated axes, of what it is plus what is `new`."""
    transport, group, waiting = _connection("all_reduce", parcel, parcel[0].replicated_axes)
    terms = []
    for x, term in zip(parcel, new, strict=True):
        if x.parameter.grad is not None:
            if term is not None:
                x.accumulate(term)
            term = x.gradient()
        terms.append(torch.zeros_like(x.shard) if term is None else term)
    source = _joined([term.contiguous().view(-1) for term in terms])

    def start(source: Tensor, result: Tensor) -> Wait:
        return transport.all_reduce(source, result, later=True)

    mean = yield from _mean(start, source, len(source), len(group), waiting)
    for x, piece in zip(parcel, _parted(mean, [term.shape for term in terms]), strict=True):
        if x.parameter.grad is None:
            x.accumulate(piece)
        else:
            x.gradient().copy_(piece)


def _reduce(parcel: Sequence[Member], gradients: Mapping[int, Tensor], syncs: bool) -> Transfer:
    new = [gradients.get(x.number) for x in parcel]
    if parcel[0].cut_axes:
        yield from _scatter(parcel, [x.zeros() if term is None else term for x, term in zip(parcel, new, strict=True)])
        new = [None] * len(parcel)
    if parcel[0].replicated_axes and syncs:
        yield from _synchronize(parcel, new)


def _reduce_routed(member: Member, rows: experts.Rows | None, syncs: bool) -> Transfer:
    member.accumulate(experts.mean_gradient(member, rows))
    if member.replicated_axes and syncs:
        yield from _synchronize([member], [None])


def _in_step(transfers: list[Transfer]) -> Iterator[None]:
    while transfers := [transfer for transfer in transfers if advance(transfer)]:
        yield


def advance(transfer: Iterator[None]) -> bool:
    """Waits for what a transfer has in flight, and starts its next collectives. It tells whether there were any."""
    with torch.no_grad():
        return next(transfer, NotImplemented) is None


def gather(members: Iterable[Member], results: dict[int, Tensor]) -> Iterator[None]:
    """Puts each parameter's working tensor into `results`."""
    return _in_step([_gather(parcel, results) for parcel in parcels(members)])


def reduce(
    members: Sequence[Member], gradients: Mapping[int, Any], routed: Collection[int], syncs: bool
) -> Iterator[None]:
    """Adds the replicas' mean gradient to each parameter's. A gradient that this rank lacks counts as zeros.

    Those whose numbers are `routed` are still rows, which go to their experts.
    """
    dense = [_reduce(parcel, gradients, syncs) for parcel in parcels(x for x in members if x.number not in routed)]
    return _in_step(dense + [_reduce_routed(x, gradients.get(x.number), syncs) for x in members if x.number in routed])
