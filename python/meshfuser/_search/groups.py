"""A group is all that one cut spreads to: the values that have it, and the ops that are divided by it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from meshfuser._core import Cut, Expr, Val
from meshfuser._ir.op import Division
from meshfuser._ops.grouped import GroupedProduct
from meshfuser._ops.views import Slice


@dataclass(eq=False)
class Group:
    cuts: dict[Val, Cut] = field(default_factory=dict)
    divisions: dict[Expr, Division] = field(default_factory=dict)
    gathered: set[Val] = field(default_factory=set)  # some op needs these otherwise

    @property
    def reduced(self) -> list[Val]:
        """Lists the partial sums. Of a layer's matmuls that are cut by expert, only the last leaves one."""
        last: dict[Expr | Val, Expr] = {}
        for expr in sorted(self.divisions, key=lambda expr: expr.outputs[0].id):
            if self.divisions[expr].reduces:
                is_by_expert = isinstance(expr.call.op, GroupedProduct) and expr.inputs[2] in self.cuts
                last[expr.inputs[2] if is_by_expert else expr] = expr
        return [val for expr in last.values() for val in expr.outputs]


def _division(expr: Expr, port: int, cut: Cut) -> Division | None:
    op = expr.call.op
    division = op.divide(expr, port, cut)
    if division and division.is_optional:  # it shares out tokens, and no weight
        return None
    if division is None and isinstance(op, Slice) and port == 1:
        # One of several equal pieces, as of a fused QKV: the whole is cut in the same way within each.
        whole, piece = (val.shape[cut.dim] for val in (*expr.inputs, *expr.outputs))
        division = op.divide(expr, 0, cut.repeated(piece).normalized(whole))
        return division if division and division.results == (cut,) else None
    return division


def grown(seed: Val, cut: Cut, consumers: Mapping[Val, Sequence[Expr]], whole: Collection[Val]) -> Group:
    """Spreads a cut from `seed` through producers and consumers, and gives the group that it reaches.

    Where it cannot go back to a producer, or to an input that stays `whole`, a slice makes it for free.
    """
    group, stack = Group({seed: cut}), [seed]
    while stack:
        val = stack.pop()
        for expr in [*filter(None, [val.definition]), *consumers.get(val, ())]:
            ports = expr.inputs + expr.outputs
            division = group.divisions.get(expr) or _division(expr, ports.index(val), group.cuts[val])
            placements = (*division.operands, *division.results) if division else ()
            if expr is not val.definition and (not division or placements[ports.index(val)] != group.cuts[val]):
                group.gathered.add(val)
            if not division or expr in group.divisions:
                continue
            group.divisions[expr] = division
            for other, placement in zip(ports, placements, strict=True):
                if isinstance(placement, Cut) and other not in group.cuts and other not in whole:
                    group.cuts[other] = placement
                    stack.append(other)
    return group
