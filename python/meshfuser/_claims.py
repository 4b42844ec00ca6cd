"""A plan as a list of facts that are the same on every rank that runs it."""

from collections.abc import Iterator

from meshfuser._core import Cut, Expr, Fusion, Partial, Val
from meshfuser._ops.placing import Relabel
from meshfuser._ops.views import Set
from meshfuser._plan import Arguments
from meshfuser._runtime.agreement import Fact, fact
from meshfuser._sharding.definition import Definition


def _shared(sharded: Fusion, dtensors: set[Val]) -> set[Expr]:
    """The ops that DTensors lead to, and those that feed them. Work on local tensors may differ between ranks."""
    exprs, found, reached = sharded.live_exprs(), set[Expr](), set(dtensors)
    relabels = {expr: op for expr in exprs if isinstance(op := expr.call.op, Relabel)}
    for expr in exprs:
        if expr in relabels:
            layout = relabels[expr].becomes
            reached.update(expr.outputs if any(isinstance(p, Cut | Partial) for p in layout.placements) else ())
        elif reached.intersection(expr.inputs) or getattr(expr.call.op, "sends", False):
            found.add(expr)
            reached.update(expr.outputs)
    for expr in reversed(exprs):
        if expr in found:
            found.update(val.definition for val in expr.inputs if val.definition and val.definition not in relabels)
    return found


def facts(definition: Definition, arguments: Arguments, sharded: Fusion) -> Iterator[Fact]:
    """Names, strides and lines of code are only shown. They may differ without harm."""
    yield fact("makes a call")
    yield fact(f"computes on {arguments.device.type}")
    yield fact(f"is {'in' if arguments.is_explicit else 'outside'} explicit mode")
    yield fact(f"asks for {'DTensors' if arguments.for_dtensors else 'its own layouts'}")
    yield fact("fuses" if arguments.fuses else "runs op by op, to validate")

    exprs, inputs = sharded.live_exprs(), sharded.inputs
    if definition.is_from_torch:
        dtensors = {inputs[position] for position in arguments.arrivals}
        exprs = list(filter(_shared(sharded, dtensors).__contains__, exprs))
        used = dtensors.union(*(expr.inputs for expr in exprs))
        inputs = [val for val in inputs if val in used]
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
