"""The op that runs another definition, so that a layer which repeats is planned and generated once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from meshfuser._core import DataType, Expr, Fusion, Val
from meshfuser._ir.definition import Definition
from meshfuser._ir.factors import Factor, Factors, own_factors
from meshfuser._ir.op import Op


def _entire(val: Val) -> list[Factor]:
    return own_factors(val, whole=range(val.ndim))


@dataclass(frozen=True)
class Call(Op):
    """Runs the definition `body`, whose inputs are the call's operands and whose outputs are its results.

    Where the body writes to an input, the call leaves that operand as it is, and its result is the new value.
    Each pass handles a body once for every way in which operands arrive, and the last writes it out at each call.
    """

    body: Definition = field(repr=False)
    title: str = ""
    streams: int = field(default=0, repr=False)  # of random values, which each call draws afresh

    @cached_property
    def _factors(self) -> Factors:
        return Factors(list(map(_entire, self.body.fusion.inputs)), list(map(_entire, self.body.fusion.outputs)))

    def factors(self, *operands: Val) -> Factors:
        tensors = self._factors.operands
        numbers: list[list[Factor]] = [[] for _ in operands[len(tensors) :]]  # a seed and streams, once it is bound
        return Factors([*tensors, *numbers], self._factors.results)

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        return [val.dtype for val in self.body.fusion.outputs]


@dataclass(frozen=True)
class PlannedCall(Op):
    """A call whose body is a sharded graph or, later, one rank's."""

    body: Fusion = field(repr=False)
    title: str
    sends: bool = field(repr=False)  # the body has collectives
    annotated: tuple[Val, ...] = field(repr=False)  # those of its values that lie as the user said
    written: tuple[int, ...] = field(repr=False)  # the positions of the operands whose new values are its last results
    in_place: tuple[int, ...] = field(default=(), repr=False)  # those of them that need not be copied first

    @property
    def name(self) -> str:
        return "call"

    def updates(self, expr: Expr) -> list[tuple[int, Val]]:
        """Pairs the position of each operand that the body writes to with the result that is its new value."""
        return list(zip(self.written, expr.outputs[len(expr.outputs) - len(self.written) :], strict=True))
