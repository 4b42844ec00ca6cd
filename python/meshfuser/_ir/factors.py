"""How the axes of an op's operands and results correspond, in the manner of einsum.

A factor is one letter of an einsum: the axes that share it have one extent, and are sharded together. A matmul is
"m k, k n -> m n k" with k reduced. Sharding n cuts the right operand and the result, while sharding k cuts both
operands and leaves a partial sum.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

from meshfuser._core import Val

DYNAMIC = -1  # an extent that is bound at run time


@dataclass(frozen=True, eq=False)
class Factor:
    extent: int
    broadcast: bool = False
    reduced: str | None = None  # the operator that reduces it
    whole: bool = False  # the op needs all of it on one rank


@dataclass(frozen=True)
class Factors:
    """Holds the factors of an op's operands and results. A result's also include those that were reduced."""

    operands: Sequence[Sequence[Factor]]
    results: Sequence[Sequence[Factor]]
    # (operand, axis) of each broadcast axis that takes its factor's extent. It is never sharded.
    stretched: Collection[tuple[int, int]] = ()

    def axes(self, port: int) -> Sequence[Factor | None]:
        """Gives the factor of each axis at a port, or None if it is stretched. Ports count operands, then results."""
        if port >= len(self.operands):
            return [factor for factor in self.results[port - len(self.operands)] if not factor.reduced]
        return [None if (port, dim) in self.stretched else f for dim, f in enumerate(self.operands[port])]


def own_factors(val: Val, whole: Collection[int] = ()) -> list[Factor]:
    axes = zip(val.shape, val.broadcast, strict=True)
    return [Factor(extent, flag, whole=dim in whole) for dim, (extent, flag) in enumerate(axes)]


def resized(extent: int, whole: bool = True) -> Factor:
    """Makes the factor of an axis whose extent the op chose. At an extent of 1 it is a broadcast axis."""
    return Factor(extent, broadcast=extent == 1, whole=whole)


def _common_extent(axes: Sequence[tuple[Val, int]]) -> tuple[int, bool]:
    full = [(val, dim) for val, dim in axes if not val.broadcast[dim]]
    deciding = full or [(val, dim) for val, dim in axes if val.shape[dim] != 1] or axes
    known = [(val, dim) for val, dim in deciding if val.shape[dim] != DYNAMIC]
    if not known:
        return DYNAMIC, not full
    first, first_dim = known[0]
    for val, dim in known:
        if val.shape[dim] != first.shape[first_dim]:
            hint = ". Only an axis that is declared 1 or made by a broadcast stretches"
            raise RuntimeError(
                f"axis {first_dim} of {first} has extent {first.shape[first_dim]}, but axis {dim} of {val} has "
                f"{val.shape[dim]}{hint if 1 in (val.shape[dim], first.shape[first_dim]) else ''}"
            )
    return first.shape[first_dim], not full


def match(
    operands: Sequence[Val],
    labels: Sequence[Sequence[Hashable]],
    results: Sequence[Sequence[Hashable]],
    reduced: Mapping[Hashable, str] | None = None,
    whole: Collection[Hashable] = (),
) -> Factors:
    """Makes one factor for each label, and checks its axes' extents. A Factor among a result's labels is kept as is."""
    axes: dict[Hashable, list[tuple[Val, int]]] = {}
    for val, names in zip(operands, labels, strict=True):
        for dim, name in enumerate(names):
            axes.setdefault(name, []).append((val, dim))
    factors = {
        name: Factor(*_common_extent(users), (reduced or {}).get(name), name in whole) for name, users in axes.items()
    }
    # The extents are compared first, so that symbolic ones which are equal now must stay so.
    stretched = {
        (position, dim)
        for position, (val, names) in enumerate(zip(operands, labels, strict=True))
        for dim, name in enumerate(names)
        if val.broadcast[dim] and (val.shape[dim] != factors[name].extent or not factors[name].broadcast)
    }
    return Factors(
        [[factors[name] for name in names] for names in labels],
        [[name if isinstance(name, Factor) else factors[name] for name in names] for names in results],
        stretched,
    )


def einsum(
    equation: str, operands: Sequence[Val], reduced: Mapping[Hashable, str] | None = None, whole: str = ""
) -> Factors:
    """Makes factors from an equation such as "... k, n k -> ... n k". The axes under "..." broadcast from the right."""
    inputs, outputs = ([term.split() for term in side.split(",")] for side in equation.split("->"))

    def spelled(names: list[str], count: int) -> list[Hashable]:
        return [label for name in names for label in (range(-count, 0) if name == "..." else [name])]

    counts = [val.ndim - len(names) + ("..." in names) for val, names in zip(operands, inputs, strict=True)]
    for val, names, count in zip(operands, inputs, counts, strict=True):
        if count < 0 or (count and "..." not in names):
            raise RuntimeError(f"{val} has {val.ndim} axes, but must have the form [{', '.join(names)}]")
    labels = [spelled(names, count) for names, count in zip(inputs, counts, strict=True)]
    return match(operands, labels, [spelled(names, max(counts)) for names in outputs], reduced, whole.split())
