"""A plan as a list of facts that are the same on every rank that runs it."""

from collections.abc import Iterator

from meshfuser._comm.consistency import Fact, fact
from meshfuser._compiler.pipeline import Arguments
from meshfuser._core import Expr, Fusion, Val
from meshfuser._ir.definition import Definition
from meshfuser._lowering.confirms import with_confirms
from meshfuser._ops.placing import Relabel, is_replicated
from meshfuser._ops.random import Seed
from meshfuser._ops.views import Set
from meshfuser._sharding.overlap import Phase, sends


def _shared(sharded: Fusion, dtensors: set[Val]) -> set[Expr]:
    """The ops that DTensors lead to, and those that feed them. Work on local tensors may differ between ranks."""
    exprs, found, reached = sharded.live_exprs(), set[Expr](), set(dtensors)
    relabels = {expr: op for expr in exprs if isinstance(op := expr.call.op, Relabel)}
    for expr in exprs:
        if expr in relabels:
            reached.update(() if is_replicated(relabels[expr].becomes) else expr.outputs)
        elif (
            reached.intersection(expr.inputs)
            or not all(is_replicated(val.layout) for val in expr.outputs)
            or sends(expr)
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


def facts(definition: Definition, arguments: Arguments, sharded: Fusion) -> Iterator[Fact]:
    """Names and lines of code are only shown. Strides count only where they have led torch to trace other ops."""
    yield fact("makes a call")
    yield fact(f"computes on {arguments.device.type}")
    yield fact(f"is {'in' if arguments.is_explicit else 'outside'} explicit mode")
    yield fact(f"asks for {'DTensors' if arguments.for_dtensors else 'its own layouts'}")
    yield fact("fuses" if arguments.fuses else "runs op by op, to validate")

    inputs, exprs = shared_part(definition, arguments, sharded)
    numbers, meshes = dict[Val, str](), dict[object, int]()

    def placed(val: Val) -> str:
        return f"{val.type} on mesh {meshes.setdefault(val.layout.mesh, len(meshes))}"

    for position, val in enumerate(inputs):
        numbers[val] = f"input {position}"
        yield placed(val), f"has the input {val}"
    yield fact(f"has {len(inputs)} inputs")
    for mesh in meshes:
        yield fact(f"uses {mesh}")
    for position, number in arguments.scalars.items():
        yield fact(f"has {number} for input {position}, which decides a shape")

    count = 0
    for expr in exprs:
        for val in (val for val in expr.inputs if val not in numbers and val.value is None):
            numbers[val], count = str(count), count + 1
            yield placed(val), f"makes {val} from its local tensors"
        op, operands = expr.call.op, [numbers.get(val, repr(val.value)) for val in expr.inputs]
        if isinstance(op, Set) and placed(expr.inputs[0]) == placed(expr.outputs[0]):
            numbers[expr.outputs[0]] = operands[0]  # whether a copy is needed depends on strides
            continue
        numbers.update((val, f"{count}.{port}") for port, val in enumerate(expr.outputs))
        count += 1
        origin = f", from {expr.call.origin}" if expr.call.origin else ""
        yield (
            str([op.name, op.attributes(), operands, list(map(placed, expr.outputs))]),
            f"computes {', '.join(map(str, expr.outputs))} = {expr.call.describe(expr.inputs)}{origin}",
        )
    for mesh in meshes:
        yield fact(f"uses {mesh}")
    pairs = [(val, alias) for val, alias in zip(sharded.outputs, sharded.aliases, strict=True) if val in numbers]
    for val, alias in pairs:
        yield (
            f"{numbers[val]} to {alias and numbers.get(alias)}",
            f"writes {val} into {alias}" if alias else f"returns {val}",
        )
    # Local work can still change these.
    for step in with_confirms(sharded):
        if step is None:
            yield fact("checks for an op that may refuse its values")
        elif isinstance(step[0].call.op, Seed):
            yield fact("draws random values")
        elif sends(step[0]):
            yield fact(f"has {'a' if step[1] is Phase.WHOLE else 'an overlapped'} collective")
