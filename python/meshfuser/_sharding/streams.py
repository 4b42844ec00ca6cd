"""Infers which ops a stream axis cuts into chunks, and how."""

from dataclasses import dataclass

from meshfuser._core import Cut, Expr, Val, Window
from meshfuser._sharding.bind import Bound
from meshfuser._sharding.propagate import cuts


@dataclass(frozen=True)
class Chunking:
    """Holds the window of each operand, then of each result, in the loop's first step. None is the entire tensor."""

    window: Window
    ports: tuple[Window | None, ...]

    def in_order(self) -> "Chunking":
        return Chunking(self.window.in_order(), tuple(window and window.in_order() for window in self.ports))


def _chunking(expr: Expr, port: int, window: Window) -> Chunking | None:
    """Divides an op into chunks as it would be among ranks, except that chunks never split a reduction or a scan."""
    division = expr.call.op.divide(expr, port, window.cut)
    if division is None or division.reduces or division.carries or division.is_optional:
        return None
    ports = [window.cutting(p) if isinstance(p, Cut) else None for p in (*division.operands, *division.results)]
    return Chunking(window, tuple(ports)) if all(ports[len(division.operands) :]) else None


def chunked_ops(bound: Bound) -> dict[Expr, Chunking]:
    """Spreads the annotated stream axes forward and then backward, and gives the chunking of each op they reach."""
    streams = dict(bound.streams)
    chunkings: dict[Expr, Chunking] = {}
    if not streams:
        return {}

    def spread(expr: Expr, sources: range, targets: range) -> None:
        vals = expr.inputs + expr.outputs
        for port in sources:
            if vals[port] in streams and (chunking := _chunking(expr, port, streams[vals[port]])):
                chunkings[expr] = chunking
                for target in targets:
                    window = chunking.ports[target]
                    if window and _sharers(vals[target], window) <= _sharers(vals[port], chunking.window):
                        streams.setdefault(vals[target], window)
                return

    exprs = bound.fusion.live_exprs()
    ports = {expr: (range(n := len(expr.inputs)), range(n, n + len(expr.outputs))) for expr in exprs}
    for expr in exprs:
        spread(expr, *ports[expr])
    for expr in reversed(exprs):
        spread(expr, *reversed(ports[expr]))
    return chunkings


def _sharers(val: Val, window: Window) -> set[int]:
    """Gives the mesh axes that shard the window's axis. A stream does not spread onto an axis that has more."""
    return {axis for axis, cut in cuts(val.layout).items() if cut.dim == window.cut.dim}
