"""Brings each tensor of a save to the host memory of the one rank that writes it."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshfuser._comm import failures
from meshfuser._comm.transport import gather_text
from meshfuser._comm.watch import Waiting
from meshfuser._comm.world import world
from meshfuser._compiler import dtensors
from meshfuser._core import Layout
from meshfuser._models.checkpoints.deferred import Region
from meshfuser._models.spec import shard_of
from meshfuser._runtime.packing import Pieces


def from_all(ranks: Sequence[int], value: object) -> list[Any]:
    """Gives each rank's value, which JSON must be able to hold."""
    job = world()
    if not (group := job.group(ranks)):
        return [value]
    with job.turn(group):
        transport = job.transport(group)
        with Waiting("a save", group):
            return list(map(json.loads, gather_text(transport, len(group), json.dumps(value))))


def from_rank(source: int, ranks: Sequence[int], value: object) -> Any:
    return from_all(ranks, value if world().rank == source else None)[ranks.index(source)]


def is_split(x: Any) -> bool:
    """Tells whether a rank needs others to know a tensor's values."""
    if not dtensors.is_dtensor(x):
        return False
    is_cut = any(not p.is_replicate() and x.device_mesh.size(axis) > 1 for axis, p in enumerate(x.placements))
    return is_cut or is_split(shard_of(x))


def on_every_rank(x: Any) -> Tensor:
    """Gives the whole tensor. Only if it is split must all the ranks of its mesh ask for it."""
    x = x.detach()
    while dtensors.is_dtensor(x):
        x = x.full_tensor() if is_split(x) else shard_of(x)
    return x


def _layout(x: Any) -> Layout | None:
    """Gives the layout of a split tensor whose parts are regions of it. Those of a partial sum, say, are not."""
    if is_split(x) and not any(p.is_partial() for p in x.placements) and not dtensors.is_dtensor(shard_of(x)):
        with suppress(dtensors.ForeignPlacement):
            return dtensors.layout_of("a tensor to save", x)
    return None


def describe(x: Tensor) -> str:
    """Says what the ranks must agree on about a tensor."""
    if layout := _layout(x):
        return f"a DTensor of {x.dtype} {layout.describe(x.shape)}"
    return "a DTensor" if is_split(x) else "a tensor"


def _as_bytes(x: Tensor) -> Tensor:
    flat = x.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8)


@dataclass(frozen=True)
class _Source:
    """Describes a tensor as the leader has it. Elsewhere a buffer may have another shape, or a mesh other ranks."""

    shape: list[int]
    dtype: torch.dtype
    holders: list[int]  # the ranks of its mesh. With none, it is sent whole by the leader


class Gatherer:
    """Sends tensors, which all of `ranks` have under the same names, to their writers."""

    def __init__(self, tensors: Mapping[str, Tensor], ranks: Sequence[int], leader: int) -> None:
        self._tensors = tensors
        self._ranks = ranks
        self._leader = leader
        self._layouts = {name: layout for name, x in tensors.items() if (layout := _layout(x))}
        meshes = {name: list(x.mesh.ranks) for name, x in self._layouts.items() if set(x.mesh.ranks) <= set(ranks)}
        mine = {name: [x.shape, str(x.dtype), meshes.get(name, [])] for name, x in tensors.items()}
        self._sources = {
            name: _Source(list(shape), getattr(torch, dtype.removeprefix("torch.")), holders)
            for name, (shape, dtype, holders) in from_rank(leader, ranks, mine).items()
        }
        self.sizes = {name: math.prod(x.shape) * x.dtype.itemsize for name, x in self._sources.items()}

    def _senders(self, name: str, writer: int) -> dict[int, Region]:
        """Chooses one rank for each part of a tensor. Of several that hold a part, the writer itself comes first."""
        source = self._sources[name]
        if not source.holders:
            return {self._leader: [[(0, extent)] for extent in source.shape]}
        layout = self._layouts[name]
        parts: dict[str, tuple[int, Region]] = {}
        for holder, counterpart in zip(source.holders, layout.mesh.ranks, strict=True):
            region = layout.region(source.shape, counterpart)
            if all(region) and (holder == writer or str(region) not in parts):
                parts[str(region)] = holder, region
        return dict(parts.values())

    def _exchange(self, wanted: Mapping[int, str]) -> Tensor | None:
        """Gives each of some ranks the tensor that it wants, in one all-to-all."""
        job = world()
        parts = {
            to: shard_of(self._tensors[name]) if self._sources[name].holders else on_every_rank(self._tensors[name])
            for to, name in wanted.items()
        }
        if not (group := job.group(self._ranks)):
            return parts[job.rank].detach().cpu()
        nothing = torch.empty(0, dtype=torch.uint8, device="cpu")
        with failures.together(group) as agreed:
            agreed.append("is in the middle of a save")
            senders = {to: self._senders(name, to) for to, name in wanted.items()}
            sent = [_as_bytes(parts[to]) if job.rank in senders.get(to, ()) else nothing for to in group]
            outgoing = torch.cat(sent)
            source = self._sources[wanted[job.rank]] if job.rank in wanted else _Source([0], torch.uint8, [])
            regions = [senders.get(job.rank, {}).get(rank) for rank in group]
            pieces = Pieces(regions, source.shape, nothing.device)
            incoming = nothing.new_empty(sum(pieces.counts), dtype=source.dtype)
        with job.turn(group):
            transport = job.transport(group)
            with Waiting("a save", group):
                received = [count * source.dtype.itemsize for count in pieces.counts]
                transport.all_to_all(outgoing, _as_bytes(incoming), list(map(len, sent)), received)()
        return pieces.unpack(incoming) if job.rank in wanted else None

    def gather(self, wanted: Mapping[int, Sequence[str]]) -> dict[str, Tensor]:
        """Takes the names that each writer wants, and gives this rank's tensors. All the ranks call it."""
        wholes = {}
        for names in itertools.zip_longest(*wanted.values()):
            step = {to: name for to, name in zip(wanted, names, strict=True) if name is not None}
            if (whole := self._exchange(step)) is not None:
                wholes[step[world().rank]] = whole
        return wholes
