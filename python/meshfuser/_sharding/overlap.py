"""Orders the sharded program so that collectives run while matrix products do.

This is decided on the graph that all ranks share, because they must start their collectives in one order,
and MPI does not match a blocking collective with a non-blocking one.
"""

from enum import Enum, auto

from meshfuser._core import Expr, Fusion, Val
from meshfuser._ops.matmul import Contraction
from meshfuser._ops.views import View
from meshfuser._sharding.reshard import Reshard


class Phase(Enum):
    WHOLE = auto()
    START = auto()
    FINISH = auto()


def sends(expr: Expr) -> bool:
    return isinstance(expr.call.op, Reshard) and expr.call.op.sends


def _hoisted(exprs: list[Expr]) -> list[Expr]:
    """Moves each collective up to its operand, but not past the last one to fetch data: one at most is prefetched."""
    place: dict[Expr, float] = {expr: position for position, expr in enumerate(exprs)}
    previous = -1
    for position, expr in enumerate(exprs):
        if not sends(expr):
            continue
        moving, source = [expr], expr.inputs[0].definition
        while source and isinstance(source.call.op, View | Reshard) and place[source] > previous + 0.5:
            moving.append(source)
            source = source.inputs[0].definition
        place.update(dict.fromkeys(moving, int(max(previous, place[source] if source else -1) // 1) + 0.5))
        previous = previous if expr.call.op.reduces else position
    return sorted(exprs, key=place.__getitem__)


def overlapped(sharded: Fusion) -> list[tuple[Expr, Phase]]:
    order: list[tuple[Expr, Phase]] = []
    flying: dict[Val, tuple[Expr, int, int]] = {}  # with its place in `order`, and the count of products by then
    postponed: list[Expr] = []  # cheap work on a result in flight waits until the next product is done
    awaited: set[Val] = set()
    matmuls = 0

    def land(val: Val) -> None:
        expr, start, matmuls_then = flying.pop(val)
        if matmuls > matmuls_then:
            order.append((expr, Phase.FINISH))
        else:
            order[start] = expr, Phase.WHOLE

    def emit(expr: Expr) -> None:
        # One that has had a product to hide behind makes way for the next, so that its buffers do not pile up.
        stale = [val for val, (_, _, then) in flying.items() if then < matmuls] if sends(expr) else []
        for val in [*expr.inputs, *stale]:
            if val in flying:
                land(val)
        if sends(expr):
            flying[expr.outputs[0]] = expr, len(order), matmuls
        order.append((expr, Phase.START if sends(expr) else Phase.WHOLE))

    def catch_up() -> None:
        for expr in postponed:
            emit(expr)
        postponed.clear()
        awaited.clear()

    for expr in _hoisted(sharded.live_exprs()):
        is_matmul, inputs = isinstance(expr.call.op, Contraction), expr.inputs
        if not (is_matmul or sends(expr)) and any(val in flying or val in awaited for val in inputs):
            postponed.append(expr)
            awaited.update(expr.outputs)
            continue
        if awaited.intersection(inputs):
            catch_up()
        emit(expr)
        if is_matmul:
            matmuls += 1
            catch_up()
    catch_up()
    for val in list(flying):
        land(val)
    return order
