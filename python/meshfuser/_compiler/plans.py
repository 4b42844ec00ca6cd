"""Defines a plan as plain data, which refers to no graph and can be stored."""

from dataclasses import dataclass

from meshfuser._comm.checksums import Replica
from meshfuser._compiler import facts
from meshfuser._compiler.facts import Digest
from meshfuser._compiler.pipeline import Arguments, Lowered
from meshfuser._compiler.replicas import replicas
from meshfuser._core import Layout, Symbols
from meshfuser._ir.definition import Definition
from meshfuser._runtime.instructions import Listing
from meshfuser._runtime.linearize import linearize


@dataclass(frozen=True)
class Returned:
    """Holds the global shape and the layout of an output."""

    shape: tuple[int, ...]
    layout: Layout


@dataclass(frozen=True)
class CompiledPlan:
    """Holds all that a rank needs to run a definition, at any sizes that meet the conditions of its `symbols`."""

    symbols: Symbols
    listing: Listing
    kinds: tuple[Returned, ...]  # of its outputs, each once
    returned: tuple[int, ...]  # for each output, which of those it is
    # These three are only for a call on several ranks.
    digest: Digest | None = None
    replicas: tuple[Replica, ...] = ()
    all_replicas: tuple[Replica, ...] = ()  # for when all values are to be compared


def compiled_plan(definition: Definition, arguments: Arguments, lowered: Lowered, symbols: Symbols) -> CompiledPlan:
    listing = linearize(lowered.host, lowered.generated, arguments.unresolved, arguments.copied, arguments.wrapper)
    kinds: dict[Returned, int] = {}
    returned = tuple(kinds.setdefault(Returned(tuple(x.shape), x.layout), len(kinds)) for x in lowered.returned())
    if len(arguments.ranks) < 2:
        return CompiledPlan(symbols, listing, tuple(kinds), returned)
    digest = facts.digest(facts.facts(definition, arguments, lowered.sharded))
    shared, _ = facts.shared_part(definition, arguments, lowered.sharded)
    return CompiledPlan(symbols, listing, tuple(kinds), returned, digest, *replicas(lowered.sharded, shared, arguments))
