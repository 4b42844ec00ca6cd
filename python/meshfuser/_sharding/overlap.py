"""Orders the sharded program so that collectives run while matmuls do.

This is decided on the graph that all ranks share, because they must start their collectives in one order,
and MPI does not match a blocking collective with a non-blocking one.
"""

from collections.abc import Iterator
from enum import Enum, auto

from meshfuser._core import Expr, Fusion, Val
from meshfuser._ir.call import PlannedCall
from meshfuser._ops.matmul import Contraction
from meshfuser._ops.views import View
from meshfuser._sharding.joint import Joint
from meshfuser._sharding.reshard import Reshard


class Phase(Enum):
    WHOLE = auto()
    START = auto()
    FINISH = auto()


def sends(expr: Expr) -> bool:
    return isinstance(expr.call.op, Reshard) and expr.call.op.sends


def communicates(expr: Expr) -> bool:
    return sends(expr) or isinstance(expr.call.op, Joint)


def written_out(sharded: Fusion) -> Iterator[Expr]:
    """Yields a graph's ops, with those of the body in place of each call."""
    for expr in sharded.live_exprs():
        if isinstance(expr.call.op, PlannedCall):
            yield from written_out(expr.call.op.body)
        else:
            yield expr


def _hoisted(exprs: list[Expr]) -> list[Expr]:
    """Moves each collective earlier, so that there is work to overlap it with.

    A collective that sits just before its consumer overlaps with nothing. But if all of them started as soon as their
    operands were ready, every gathered weight would be in memory at once. So a collective moves up to its operand,
    with the views and reshards that lead to it, but not past the original place of the previous fetch. A fetch is a
    collective that does not reduce. At most one is thus prefetched:

        before                  after
        w1 = all_gather(s1)     w1 = all_gather(s1)
        h1 = linear(x, w1)      w2 = all_gather(s2)
        w2 = all_gather(s2)     h1 = linear(x, w1)
        h2 = linear(h1, w2)     w3 = all_gather(s3)
        w3 = all_gather(s3)     h2 = linear(h1, w2)
        h3 = linear(h2, w3)     h3 = linear(h2, w3)
    """
    place: dict[Expr, float] = {expr: position for position, expr in enumerate(exprs)}
    previous = -1
    for position, expr in enumerate(exprs):
        if not sends(expr):
            continue
        moving = [expr]
        source = expr.inputs[0].definition
        while source and isinstance(source.call.op, View | Reshard) and place[source] > previous + 0.5:
            moving.append(source)
            source = source.inputs[0].definition
        place.update(dict.fromkeys(moving, int(max(previous, place[source] if source else -1) // 1) + 0.5))
        if not expr.call.op.reduces:
            previous = position
    return sorted(exprs, key=place.__getitem__)


def overlapped(sharded: Fusion) -> list[tuple[Expr, Phase]]:
    """Gives the ops in the order in which they run, with collectives split around the matmuls that can hide them.

    A blocking collective leaves the rank idle. So each one starts early, and finishes when its result is needed, or
    when another starts after a matmul has run. Cheap ops on a result in flight wait until after the next matmul. A
    collective with no matmul between its start and its finish stays one blocking step, `Phase.WHOLE`, like other ops.

        before                 after
        a = all_reduce(p)      START  a = all_reduce(p)
        b = relu(a)            WHOLE  c = linear(x, w)
        c = linear(x, w)       FINISH a
        d = add(b, c)          WHOLE  b = relu(a)
                               WHOLE  d = add(b, c)
    """
    order: list[tuple[Expr, Phase]] = []
    flying: dict[Val, tuple[Expr, int, int]] = {}  # with its place in `order`, and the count of matmuls by then
    postponed: list[Expr] = []  # cheap work on a result in flight waits until the next matmul is done
    awaited: set[Val] = set()
    matmuls = 0

    def land(val: Val) -> None:
        expr, start, matmuls_then = flying.pop(val)
        if matmuls > matmuls_then:
            order.append((expr, Phase.FINISH))
        else:
            order[start] = expr, Phase.WHOLE

    def emit(expr: Expr) -> None:
        # A collective that has had a matmul to hide behind makes way for the next, so that buffers do not pile up.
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
        is_matmul = isinstance(expr.call.op, Contraction | PlannedCall | Joint)
        inputs = expr.inputs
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
