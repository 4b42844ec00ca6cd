"""What every op declares."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch

from meshfuser._base.dtypes import TORCH_DTYPE, Number, widened
from meshfuser._base.strides import Strides
from meshfuser._base.symbols import current, is_symbolic, pinned
from meshfuser._core import Cut, DataType, Expr, Partial, Replicate, Val
from meshfuser._ir.factors import DYNAMIC, Factor, Factors
from meshfuser._loops.builder import NestBuilder, Point
from meshfuser._loops.nest import Node

if TYPE_CHECKING:
    from meshfuser._ir.graph import Graph

Placement = Replicate | Partial | Cut


@dataclass(frozen=True)
class Ref:
    """Stands for a scalar of the definition in an op's attributes. Binding replaces it by its value."""

    id: int
    is_extent: bool = False  # it must be a whole number, even if the scalar is a float


Extent = int | Ref
ADDITIVE = ("sum", "avg")  # the pending reductions that commute with a linear map


def whole_number(scalar: Val) -> int:
    """Gives a constant as an extent or an index. A float may be off by its rounding, as 49 * (1 / 49) is."""
    value = scalar.value
    if isinstance(current(value), int) and is_symbolic(value):
        return value  # type: ignore[return-value]
    value = pinned(value)
    if not isinstance(value, float):
        return int(value)
    rounding = 8 * torch.finfo(TORCH_DTYPE[widened(scalar.dtype)]).eps * max(abs(value), 1)
    if not abs(value) < 2**63 or abs(value - round(value)) > min(rounding, 0.125):
        raise RuntimeError(
            f"an extent or an index must be a whole number of 64 bits, but is {value:.15g}. "
            "Round it with ops.floor, or divide integers with ops.div"
        )
    return round(value)


def static(extent: Extent) -> int:
    return DYNAMIC if isinstance(extent, Ref) else extent


@dataclass(frozen=True)
class Division:
    """One way to divide an op along a mesh axis: how its operands must lie, and how its results then do."""

    operands: tuple[Placement, ...]
    results: tuple[Placement, ...]
    carries: bool = False  # each piece's result needs a summary of the others, such as the totals before it
    is_joint: bool = False  # the ranks exchange data within the op
    # The op is divided so if an operand or its result lies so. But nvFuser's rules do not infer one from the other.
    is_optional: bool = False

    @property
    def reduces(self) -> bool:
        return any(isinstance(placement, Partial) for placement in self.results)


@dataclass(frozen=True)
class Integers:
    """Stands in a sample for a random tensor of integers below `limit`, or of bools."""

    shape: tuple[int, ...]
    limit: int
    dtype: DataType = DataType.Int


# An op and its operands. A shape stands for a random tensor of the dtype under test.
Sample = tuple["Op", Sequence[tuple[int, ...] | Integers | torch.Tensor | Number]]


@dataclass(frozen=True)
class Op:
    """An op, with its attributes as fields. It needs `factors` and `reference`; the rest has defaults."""

    may_refuse: ClassVar[bool] = False  # it raises for some values, so perhaps on one rank alone
    is_constraint: ClassVar[bool] = False  # it says how its result lies

    @property
    def name(self) -> str:
        return "".join(f"_{c.lower()}" if c.isupper() else c for c in type(self).__name__).lstrip("_")

    def factors(self, *operands: Val) -> Factors:
        """Checks the operands, and says how their axes correspond to the results'. Extents may still be DYNAMIC."""
        raise NotImplementedError

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        return [operands[0].dtype]

    def gives_scalar(self, *operands: Val) -> bool:
        return False

    def reference(self, *operands: Any) -> Any:
        """Computes the results with PyTorch. Scalar operands are Python numbers."""
        raise NotImplementedError

    def folded(self, *operands: Any) -> Number:
        """Gives the result for operands that are all constants, some of which may be symbols."""
        return self.reference(*map(pinned, operands)).item()

    def on(self, device: torch.device) -> Callable[..., Any]:
        """Gives the function that runs the op on a device, which for most ops is `reference`."""
        return self.reference

    def into(self) -> Callable[..., Any] | None:
        """Gives a function that takes the operands and `out=`, a dense tensor that it may return as the result."""
        return None

    def is_capturable(self, dtype: DataType) -> bool:
        """Tells whether its function, for results of this type, only launches work that a CUDA graph can hold."""
        return False

    def bound(self, *operands: Val) -> Op:
        """Gives the op for operands whose sizes are bound, with whatever `reference` and `element` need worked out."""
        return self

    def expand(self, graph: Graph, *operands: Val) -> Sequence[Val] | None:
        """Builds the results from other ops once sizes are bound, or gives None if the op is a primitive."""
        return None

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        """Gives the cases that the generic tests compare with `reference`, on every target and under every layout."""
        return ()

    # Sharding

    def passes_partial(self, operator: str, partial: Sequence[bool]) -> bool:
        """Tells whether the op can run before a reduction across ranks, when the flagged operands are partial."""
        return False

    def addend(self, count: int) -> int | None:
        """Gives the position of the operand, such as a bias, that is added once however the reduction is divided."""
        return None

    def precedence(self, count: int) -> Sequence[int] | None:
        """Gives the order in which the operands' shardings are followed, or None to leave that to the policy."""
        return None

    def divide(self, expr: Expr, port: int, cut: Cut) -> Division | None:
        """Gives the division under which the tensor at `port` has `cut`. Ports count operands, then results."""
        factors: Factors = expr.call.factors
        return divide_factor(factors, factors.axes(port)[cut.dim], cut)

    def divide_jointly(self, placements: Sequence[Placement]) -> Division | None:
        """Gives the joint division, if there is one, that leaves operands and results with these placements."""
        return None

    def joint_factors(self, factors: Factors) -> Factors:
        """Gives the factors of a rank's own operands and results under a joint division."""
        return factors

    def localized(self, expr: Expr, shapes: Sequence[Sequence[int]], rank: int) -> Op:
        """Gives the op as `rank` applies it. `shapes` are those of its local results."""
        return self

    # Kernels

    def memory_orders(self, expr: Expr, strides: Mapping[Val, Strides]) -> Sequence[Sequence[int] | None]:
        """Gives each result's axes from outermost in memory to innermost, or None for row-major."""
        return [None] * len(expr.outputs)

    @property
    def fusible(self) -> bool:
        return type(self).element is not Op.element

    def computed(self, expr: Expr) -> Sequence[Val]:
        """Lists the values in whose types a kernel has to compute."""
        return expr.inputs + expr.outputs

    def element(self, builder: NestBuilder, expr: Expr, point: Point) -> Node:
        """Builds the result's element at `point`. An op without this is not fusible, unless it says otherwise."""
        raise NotImplementedError

    # Attributes

    def attributes(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.repr}

    def refs(self) -> list[Ref]:
        values = self.attributes().values()
        return [x for value in values for x in (value if isinstance(value, tuple) else [value]) if isinstance(x, Ref)]

    def resolved(self, value_of: Callable[[Ref], Number]) -> Self:
        def resolve(x: Any) -> Any:
            return value_of(x) if isinstance(x, Ref) else x

        if not self.refs():
            return self
        attributes = self.attributes().items()
        return replace(
            self, **{k: tuple(map(resolve, x)) if isinstance(x, tuple) else resolve(x) for k, x in attributes}
        )


def divide_factor(factors: Factors, factor: Factor | None, cut: Cut) -> Division | None:
    if factor is None or factor.whole:
        return None
    count = len(factors.operands)
    ports = [factors.axes(port) for port in range(count + len(factors.results))]
    placements: list[Placement] = [cut.on(axes.index(factor)) if factor in axes else Replicate() for axes in ports]
    if factor.reduced:
        placements[count:] = [Partial(factor.reduced, cut.cause)] * len(factors.results)
    return Division(tuple(placements[:count]), tuple(placements[count:]))


@dataclass(frozen=True)
class Application:
    """Holds the op that an Expr applies. It must not refer to a Val, or the graph could never be freed."""

    op: Op
    factors: Factors
    origin: str = ""  # the op and the line that the user wrote, as "linear at model.py:12"

    def describe(self, inputs: Sequence[Val]) -> str:
        operands = [val.name if val.value is None else repr(current(val.value)) for val in inputs]
        attributes = [
            f"{name}={list(value) if isinstance(value, tuple) else getattr(value, 'name', value)}"
            for name, value in self.op.attributes().items()
            if value is not None
        ]
        return f"{self.op.name}({', '.join(operands + attributes)})"


def operands_of(expr: Expr) -> list[Val]:
    """Gives an Expr's inputs, without the scalars at their end that its attributes refer to in a definition."""
    return expr.inputs[: len(expr.call.factors.operands)]
