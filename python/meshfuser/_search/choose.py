"""Chooses the groups that are sharded along each mesh axis, one axis at a time, from the innermost.

Trying every layout of every tensor would take too long, so the search is over groups. A group is one cut and all that
it spreads to. In `linear(relu(linear(x, up)), down)`, cutting the rows of `up` also cuts the hidden values and the
columns of `down`, and costs one all-reduce. Each group is priced by its time relative to the unsharded ops, and the
best that do not overlap are taken. Inputs that still do not fit in memory are stored in parts, as in FSDP.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from meshfuser._base.dtypes import Number
from meshfuser._core import Cut, DeviceMesh, Expr, Fusion, Layout, Val
from meshfuser._ir.definition import Definition
from meshfuser._ops.views import Reshape
from meshfuser._search.costs import Machine, size
from meshfuser._search.groups import Group, grown
from meshfuser._search.samples import sampled
from meshfuser._sharding.bind import bind
from meshfuser._sharding.propagate import cuts

# With no limit given, it shards until a rank holds this much more than an equal share of the inputs.
SLACK = 0.15
# Weights are sharded across hosts as well as within them only if they would take more of a rank's memory than this.
# In training, their gradients and Adam's moments take the rest.
CROWDED = 0.25


@dataclass(frozen=True)
class Pin:
    """Says how an input must lie, except along the `open` mesh axes, which are left to the search."""

    layout: Layout
    open: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Request:
    mesh: DeviceMesh
    machine: Machine
    free: Collection[int]  # the positions of the inputs whose layouts are to be chosen
    pinned: Mapping[int, Pin]
    memory_limit: float | None = None  # on the bytes of the free and the pinned inputs that one rank holds
    reserved: Collection[int] = ()  # the mesh axes along which nothing is to be cut


class _Search:
    def __init__(self, fusion: Fusion, request: Request, leaders: Mapping[int, int]) -> None:
        inputs = fusion.inputs
        self.request = request
        self.exprs = fusion.live_exprs()
        self.outputs = set(fusion.outputs)
        self.first_rank = request.mesh.ranks[0]
        self.free = [
            inputs[position] for position in request.free if not (inputs[position].is_scalar or position in leaders)
        ]
        self.pinned = {inputs[position]: pin for position, pin in request.pinned.items() if position not in leaders}
        self.followers = Counter(inputs[leader] for leader in leaders.values())
        self.stored, self.inputs = {*self.free, *self.pinned}, set(inputs)
        self.layouts: dict[Val, Layout] = defaultdict(lambda: Layout(request.mesh))
        self.shares: dict[Val, float] = defaultdict(lambda: 1.0)  # of the first rank, whose shards are the largest
        self.consumers: dict[Val, list[Expr]] = defaultdict(list)
        for expr in self.exprs:
            for val in dict.fromkeys(expr.inputs):
                self.consumers[val].append(expr)
        for val, pin in self.pinned.items():
            for axis, cut in cuts(pin.layout).items() if pin.open else ():  # so that other cuts nest within these
                self._take(Group({val: cut}), axis)

    def _free_along(self, axis: int) -> list[Val]:
        return self.free + [val for val, pin in self.pinned.items() if axis in pin.open]

    def layout_of(self, val: Val, name: str) -> Layout:
        if val not in self.stored:
            return Layout(self.request.mesh)
        cause = f"the automatic sharding of {name}"
        placements = [
            Cut(p.dim, p.periods, p.block, cause) if isinstance(p, Cut) else p for p in self.layouts[val].placements
        ]
        return Layout(self.request.mesh, placements)

    def _stored_bytes(self, val: Val) -> float:
        """Counts what a rank holds of an input, and of those that it stands for."""
        return size(val) * self.shares[val] * (1 + self.followers[val])

    def held(self) -> float:
        return math.fsum(map(self._stored_bytes, self.stored))  # exact, so in any order the same

    def _share(self, val: Val, axis: int, cut: Cut) -> float:
        shape = val.shape
        local = self.layouts[val].placing(axis, cut).local_shape(shape, self.first_rank)
        return math.prod(local) / max(math.prod(shape), 1)

    def _even_cut(self, val: Val, dim: int, parts: int) -> Cut:
        """Cuts an axis into even blocks, within whatever the inner mesh axes have left of it."""
        blocks = [
            (p.block or 1, p.periods) for p in self.layouts[val].placements if isinstance(p, Cut) and p.dim == dim
        ]
        extent, periods = min(blocks, default=(val.shape[dim], []))
        return Cut(dim, [*periods, max(extent, 1)], max(-(-extent // parts), 1)).normalized(val.shape[dim])

    def _groups(self, axis: int, whole: Collection[Val]) -> Iterator[Group]:
        """Yields the groups that grow from each axis of an input, and of a reshape, which is where heads appear."""
        reshaped = [
            val for expr in self.exprs if isinstance(expr.call.op, Reshape) for val in expr.inputs + expr.outputs
        ]
        seen: dict[Val, list[Cut]] = defaultdict(list)
        for val in [*self._free_along(axis), *reshaped]:
            for dim, extent in enumerate(val.shape):
                cut = self._even_cut(val, dim, self.request.mesh.shape[axis])
                if extent > 1 and val not in whole and cut not in seen[val]:
                    group = grown(val, cut, self.consumers, whole)
                    for member, own in group.cuts.items():
                        seen[member].append(own)
                    yield group

    def _weighed(self, group: Group, axis: int) -> tuple[float, float]:
        """Gives a group's time, collectives included, relative to its unsharded ops, and the bytes it saves a rank."""
        machine, peers = self.request.machine, self.request.mesh.peers(self.first_rank, [axis])
        after = {val: self._share(val, axis, cut) for val, cut in group.cuts.items()}
        saved = sum(size(val) * (self.shares[val] - share) for val, share in after.items() if val in self.stored)
        if saved <= 0:
            return 0, 0
        before = sum(machine.compute(expr, self.shares.__getitem__) for expr in group.divisions)
        seconds = sum(machine.compute(expr, lambda val: after.get(val, self.shares[val])) for expr in group.divisions)
        gathered = [val for val in after if val in group.gathered or val in self.outputs]
        for kind, vals in [("all_reduce", group.reduced), ("all_gather", gathered)]:
            for val in vals:
                seconds += machine.collective(kind, size(val) * self.shares[val], peers)
        return seconds / max(before, saved / machine.memory), saved

    def _ranked(self, axis: int, whole: Collection[Val]) -> list[tuple[tuple[bool, float], list[Group]]]:
        """Sorts the groups by whether they gather, then by relative time. Repeated layers tie, and are one entry."""
        weights = {group: self._weighed(group, axis) for group in self._groups(axis, whole)}
        members = {group: self.stored.intersection(group.cuts) for group, (_, saved) in weights.items() if saved > 0}
        rivals: dict[Val, list[Group]] = defaultdict(list)
        for group in (group for group in members if not group.gathered):
            for val in members[group]:
                rivals[val].append(group)
        ranked: dict[tuple[bool, float], list[Group]] = defaultdict(list)
        for group, own in members.items():
            price, saved = weights[group]
            others = rivals[min(own, key=lambda val: val.id)]
            # Query heads alone give way to key and query heads together, which also shares out a cache.
            is_part = any(
                own < members[x] and weights[x][1] >= 0.95 * saved and len(x.reduced) <= len(group.reduced)
                for x in others
            )
            # A lone last layer gives way to the pair that it ends, or the first would be left with a worse cut.
            is_part |= not self.outputs.isdisjoint(group.cuts) and any(
                own < members[x] and weights[x][0] <= 1.05 * price and len(x.reduced) == 1 for x in others
            )
            # One that loses time must not block a far larger and cheaper one, as an adapter's rank would its layer.
            is_part |= price >= 1 and any(
                weights[x][0] < price and weights[x][1] >= 10 * saved and not own.isdisjoint(members[x])
                for x in members
            )
            if not is_part and self.stored.isdisjoint(group.gathered):
                ranked[bool(group.gathered), float(f"{price:.6g}")].append(group)
        return sorted(ranked.items())

    def _take(self, group: Group, axis: int) -> None:
        for val, cut in group.cuts.items():
            self.shares[val] = self._share(val, axis, cut)
            self.layouts[val] = self.layouts[val].placing(axis, cut)

    def shard_along(self, axis: int, goal: float, limit: float, takes_groups: bool) -> None:
        """Takes the groups that save time and gather nothing, then the best others while a rank holds over `goal`."""
        busy: set[Expr | Val] = set()
        pins = {val: cut for val, pin in self.pinned.items() if isinstance(cut := pin.layout.at(axis), Cut)}
        whole = self.inputs.difference(self._free_along(axis))
        for val, cut in pins.items():
            if val not in busy:
                group = grown(val, cut, self.consumers, whole - pins.keys())
                group.cuts = {member: pins.get(member, own) for member, own in group.cuts.items() if member not in busy}
                self._take(group, axis)
                busy.update(group.cuts, group.divisions)
        for (gathers, price), groups in self._ranked(axis, whole) if takes_groups else ():
            for group in groups if (price < 1 and not gathers) or self.held() > goal else ():
                if busy.isdisjoint(group.cuts) and busy.isdisjoint(group.divisions):
                    self._take(group, axis)
                    busy.update(group.cuts, group.divisions)
        # What still does not fit is stored in parts and gathered for each use, as in FSDP.
        held = self.held()
        for val in sorted(self._free_along(axis), key=lambda val: -size(val) * self.shares[val]):
            if held > limit and val not in busy and val.ndim:
                cuts = [self._even_cut(val, dim, self.request.mesh.shape[axis]) for dim in range(val.ndim)]
                held -= self._stored_bytes(val)
                self._take(Group({val: min(cuts, key=lambda cut: self._share(val, axis, cut))}), axis)
                held += self._stored_bytes(val)


def choose_layouts(
    definition: Definition,
    shapes: Sequence[Sequence[int]],
    request: Request,
    scalars: Mapping[int, Number] | None = None,
) -> list[Layout]:
    """Chooses each input's layout, for replicated outputs. The choice depends on nothing that differs between ranks."""
    sample = sampled(definition, request.pinned)
    fusion = bind(sample.definition, shapes, scalars or {}, {}).fusion
    limit, machine = request.memory_limit, request.machine
    shape = [1 if axis in request.reserved else parts for axis, parts in enumerate(request.mesh.shape)]
    axes = [axis for axis in reversed(range(len(shape))) if shape[axis] > 1]
    # A group may cut unevenly, as it does three heads. If that breaks the limit, the outer axes only store in parts.
    for count in reversed(range(len(axes) + 1)):
        search = _Search(fusion, request, sample.leaders)
        total = search.held()
        for axis in axes:
            # The outer axes can still divide what this one leaves.
            room = math.inf if limit is None else limit * math.prod(shape[:axis])
            goal = min(room, total * (1 + SLACK) / math.prod(shape[axis:]))
            is_far = axis != axes[0] and machine.spans_hosts(request.mesh.peers(search.first_rank, [axis]))
            is_spared = is_far and search.held() <= (CROWDED * machine.capacity if limit is None else room)
            search.shard_along(axis, goal, room, axis in axes[:count] and not is_spared)
        if limit is None or search.held() <= limit:
            inputs = fusion.inputs
            fixed = {position: pin.layout for position, pin in request.pinned.items() if not pin.open}
            return [
                fixed.get(position) or search.layout_of(inputs[sample.leaders.get(position, position)], val.name)
                for position, val in enumerate(inputs)
            ]
    raise RuntimeError(
        f"no sharding over {request.mesh} fits the memory limit of {limit:,.0f} bytes: a rank would still hold "
        f"{search.held():,.0f} of the {total:,.0f}. Raise the limit, pin fewer tensors, or use more ranks"
    )
