"""Restates a plan as a list of facts that are the same on every rank that runs it."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from meshfuser._base.symbols import current, is_symbolic
from meshfuser._compiler.pipeline import Arguments
from meshfuser._core import Cut, DataType, Expr, Fusion, Symbol, Val, Values
from meshfuser._ir.call import PlannedCall
from meshfuser._ir.definition import Definition
from meshfuser._ir.op import Op, Placement
from meshfuser._loops.builder import word
from meshfuser._lowering.confirms import with_confirms
from meshfuser._ops.placing import Relabel, is_replicated
from meshfuser._ops.random import Seed
from meshfuser._ops.views import Set
from meshfuser._sharding.overlap import Phase, communicates

# What must be the same on all ranks, and a function that gives it as a sentence which follows "rank 1".
Fact = tuple[object, Callable[[], str]]

_MODULUS, _MULTIPLIER = 2**89 - 1, 0x9E3779B97F4A7C15F39CC1


def _shared(sharded: Fusion, dtensors: set[Val]) -> set[Expr]:
    """Finds the ops that DTensors lead to, and those that feed them. Other work may differ between ranks."""
    exprs = sharded.live_exprs()
    found: set[Expr] = set()
    reached = set(dtensors)
    relabels = {expr: op for expr in exprs if isinstance(op := expr.call.op, Relabel)}
    for expr in exprs:
        if expr in relabels:
            reached.update(() if is_replicated(relabels[expr].becomes) else expr.outputs)
        elif (
            reached.intersection(expr.inputs)
            or not all(is_replicated(val.layout) for val in expr.outputs)
            or communicates(expr)
        ):
            found.add(expr)
            reached.update(expr.outputs)
    for expr in reversed(exprs):
        if expr in found:
            found.update(val.definition for val in expr.inputs if val.definition and val.definition not in relabels)
    return found


def shared_part(definition: Definition, arguments: Arguments, sharded: Fusion) -> tuple[list[Val], list[Expr]]:
    """Gives the inputs and the ops that every rank must have, in order."""
    exprs, inputs = sharded.live_exprs(), sharded.inputs
    if not definition.is_from_torch:
        return inputs, exprs
    dtensors = {inputs[position] for position in arguments.arrivals}
    exprs = list(filter(_shared(sharded, dtensors).__contains__, exprs))
    # Plain tensors go by their first use, since ranks may have come upon them in another order.
    used = dict.fromkeys(val for expr in exprs for val in expr.inputs)
    plain = set(inputs) - dtensors
    return [*(val for val in inputs if val in dtensors), *(val for val in used if val in plain)], exprs


def _said(*parts: object) -> Fact:
    """Makes a fact of a sentence, whose parts may be symbols."""
    return parts, lambda: " ".join(map(str, parts))


def _about(compared: object, template: str, *vals: Val) -> Fact:
    return compared, lambda: template.format(*vals)


def _computes(expr: Expr) -> str:
    origin = f", from {expr.call.origin}" if expr.call.origin else ""
    return f"computes {', '.join(map(str, expr.outputs))} = {expr.call.describe(expr.inputs)}{origin}"


def _placement(placement: Placement, extents: Sequence[int], parts: int) -> tuple[object, ...]:
    if isinstance(placement, Cut):
        is_chunked = placement.block is None and not placement.periods
        return placement.dim, placement.periods, -(-extents[placement.dim] // parts) if is_chunked else placement.block
    return (repr(placement),)


def facts(definition: Definition, arguments: Arguments, sharded: Fusion) -> Iterator[Fact]:
    """Lists the facts. Names and lines are only shown, and strides count only if they have led to other ops."""
    yield _said("makes a call")
    yield _said(f"computes on {arguments.device.type}")
    yield _said(f"is {'in' if arguments.is_explicit else 'outside'} explicit mode")
    yield _said(f"asks for {'DTensors' if arguments.for_dtensors else 'its own layouts'}")
    yield _said("fuses" if arguments.fuses else "runs op by op, to validate")
    for position, number in arguments.scalars.items():
        yield _said("has", number, f"for input {position}, which decides a shape")
    yield from _graph_facts(sharded, *shared_part(definition, arguments, sharded))


def _graph_facts(sharded: Fusion, inputs: Sequence[Val], exprs: Sequence[Expr]) -> Iterator[Fact]:
    numbers, meshes = dict[Val, str](), dict[object, int]()

    def placed(val: Val) -> tuple[object, ...]:
        layout, shape = val.layout, val.shape
        mesh, window = layout.mesh, layout.window
        placements = [_placement(p, shape, parts) for p, parts in zip(layout.placements, mesh.shape, strict=True)]
        chunk = window and (window.cut.dim, window.ring, window.step, window.parts)
        return val.dtype.name, val.is_scalar, shape, placements, chunk, meshes.setdefault(mesh, len(meshes))

    for position, val in enumerate(inputs):
        numbers[val] = f"input {position}"
        yield _about(placed(val), "has the input {}", val)
    yield _said(f"has {len(inputs)} inputs")
    for mesh in meshes:
        yield _said(f"uses {mesh}")
    count = 0
    bodies: dict[Op, int] = {}
    for expr in exprs:
        for val in (val for val in expr.inputs if val not in numbers and val.value is None):
            numbers[val] = str(count)
            count += 1
            yield _about(placed(val), "makes {} from its local tensors", val)
        op, operands = expr.call.op, [numbers.get(val, val.value) for val in expr.inputs]
        if isinstance(op, Set) and placed(expr.inputs[0]) == placed(expr.outputs[0]):
            numbers[expr.outputs[0]] = numbers[expr.inputs[0]]  # whether a copy is needed depends on strides
            continue
        numbers.update((val, f"{count}.{port}") for port, val in enumerate(expr.outputs))
        count += 1
        if isinstance(op, PlannedCall):
            if op not in bodies:
                bodies[op] = len(bodies)
                yield from _graph_facts(op.body, op.body.inputs, op.body.live_exprs())
            yield (bodies[op], operands), partial(_computes, expr)
            continue
        compared = op.name, list(op.attributes().items()), operands, list(map(placed, expr.outputs))
        yield compared, partial(_computes, expr)
    for mesh in meshes:
        yield _said(f"uses {mesh}")
    for val, alias in zip(sharded.outputs, sharded.aliases, strict=True):
        if val in numbers and alias:
            yield _about((numbers[val], numbers.get(alias, "")), "writes {} into {}", val, alias)
        elif val in numbers:
            yield _about(numbers[val], "returns {}", val)
    # Local work can still change these.
    for step in with_confirms(sharded):
        if step is None:
            yield _said("checks for an op that may refuse its values")
        elif isinstance(step[0].call.op, Seed):
            yield _said("draws random values")
        elif communicates(step[0]):
            yield _said(f"has {'a' if step[1] is Phase.WHOLE else 'an overlapped'} collective")


@dataclass(frozen=True)
class Digest:
    """A hash of facts that is quick to work out for other sizes, and the same whichever of their numbers are symbols.

    The facts' text is hashed with the numbers left out. Each number is multiplied by a random weight for its place,
    and the products are added up. So all places of one symbol need only one multiplication.

    With the weights w1, w2 and w3, the numbers (n, 64, n) give 64 * w2 + n * (w1 + w3). At n = 8, that is also the sum
    of a rank that has planned for the fixed sizes (8, 64, 8).
    """

    text: str
    constant: int
    terms: tuple[tuple[Symbol, int], ...]

    def at(self, values: Values) -> bytes:
        total = self.constant + sum(_bits(values[symbol]) * weight for symbol, weight in self.terms)
        return f"{self.text} {total % _MODULUS}".encode()


def _bits(number: float) -> int:
    return word(number, DataType.Double) if isinstance(number, float) else int(number)


def digest(found: Iterable[Fact]) -> Digest:
    words: list[str] = []
    weights: dict[Symbol, int] = defaultdict(int)
    constant, weight = 0, 1

    def add(x: Any) -> None:
        nonlocal constant, weight
        if type(x) in (tuple, list):
            words.append(f"({len(x)}")
            for item in x:
                add(item)
        elif type(x) in (int, float, Symbol):
            words.append(type(current(x)).__name__)
            weight = weight * _MULTIPLIER % _MODULUS
            if is_symbolic(x):
                weights[x.simplified] += weight
            else:
                constant += _bits(current(x)) * weight
        else:
            words.append(repr(x))

    for compared, _ in found:
        add(compared)
    return Digest(hashlib.blake2b(" ".join(words).encode()).hexdigest(), constant % _MODULUS, tuple(weights.items()))
