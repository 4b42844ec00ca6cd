"""Ops that work element by element."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch

from meshfuser._base.dtypes import TORCH_DTYPE, Kind, Number, converted, kind, number_dtype
from meshfuser._base.symbols import is_symbolic
from meshfuser._core import DataType, Expr, Val
from meshfuser._ir.factors import Factors, einsum
from meshfuser._ir.op import Integers, Op, Sample
from meshfuser._loops.builder import NestBuilder, Point
from meshfuser._loops.nest import Node
from meshfuser._ops import promotion as rules

# C, in terms of csrc/kernels/ops.h. A function chooses it from the type computed in and the operands.
Expression = str | Callable[[DataType, Sequence[Val]], str] | None


class Cost(Enum):
    """What computing an element costs, beside keeping it in memory."""

    LOW = auto()  # a few instructions, so it is computed wherever it is read
    MODERATE = auto()  # less than a trip to memory, but more than a read from the cache
    HIGH = auto()  # it is never computed twice


@dataclass(frozen=True, eq=False)
class Function:
    """The declaration of a pointwise op."""

    name: str
    arity: int
    rule: rules.Rule
    reference: Callable[..., torch.Tensor]
    expression: Expression
    kinds: Collection[Kind] = tuple(Kind)  # of the operands it accepts
    # Given a pending reduction's operator and which operands have one, whether it can stay pending.
    linear: Callable[[str, Sequence[bool]], bool] = lambda operator, partial: False
    public: bool = True
    cost: Cost = Cost.LOW
    # The same on positive Python numbers, which keeps arithmetic on symbolic sizes symbolic.
    on_sizes: Callable[..., Any] | None = None


@dataclass(frozen=True)
class Pointwise(Op):
    function: Function = field(repr=False)
    # The type computed in and the type of the result, which binding fixes for `reference`.
    types: tuple[DataType, DataType] | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        return self.function.name

    def factors(self, *operands: Val) -> Factors:
        return einsum(", ".join(["..."] * len(operands)) + " -> ...", operands)

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        for val in operands:
            if kind(val.dtype) not in self.function.kinds:
                accepted = " or ".join(k.name.lower() for k in self.function.kinds)
                raise RuntimeError(f"takes {accepted} operands, but got {val}. Cast it first")
        return [self.function.rule(operands)[1]]

    def gives_scalar(self, *operands: Val) -> bool:
        return all(val.is_scalar for val in operands)

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        for op in FUNCTIONS.values():
            shapes: list[Any] = [(5, 19), (19,), (5, 1), (5, 19)][: op.function.arity]
            if op.function.rule is rules.selection:
                shapes[0] = Integers((5, 19), 2, DataType.Bool)
            yield op, shapes
            if op.function.arity > 1:
                yield op, [*shapes[:-1], 3]

    def passes_partial(self, operator: str, partial: Sequence[bool]) -> bool:
        assert self.types is not None
        truncates = self.name == "div" and kind(self.types[0]) < Kind.FLOAT
        return not truncates and self.function.linear(operator, partial)

    def bound(self, *operands: Val) -> Op:
        return Pointwise(self.function, self.function.rule(operands))

    def _operand_types(self, count: int) -> list[DataType]:
        assert self.types is not None
        is_condition = self.function.rule is rules.selection
        return [DataType.Bool if is_condition and i == 0 else self.types[0] for i in range(count)]

    def reference(self, *operands: torch.Tensor | Number) -> torch.Tensor:
        assert self.types is not None
        device = next((x.device for x in operands if isinstance(x, torch.Tensor)), "cpu")
        types = self._operand_types(len(operands))
        tensors = [converted_operand(x, dtype, device) for x, dtype in zip(operands, types, strict=True)]
        return self.function.reference(*tensors).to(TORCH_DTYPE[self.types[1]])

    def folded(self, *operands: Any) -> Number:
        assert self.types is not None
        is_plain = kind(self.types[0]) in (Kind.INTEGER, Kind.FLOAT) and not any(type(x) is complex for x in operands)
        if self.function.on_sizes and is_plain and any(map(is_symbolic, operands)) and all(x > 0 for x in operands):
            return converted(self.function.on_sizes(*(converted(x, self.types[0]) for x in operands)), self.types[1])
        return super().folded(*operands)

    @property
    def fusible(self) -> bool:
        return self.function.expression is not None

    def element(self, builder: NestBuilder, expr: Expr, point: Point) -> Node:
        assert self.types is not None and self.function.expression is not None
        operands, expression = expr.inputs, self.function.expression
        nodes = [
            builder.read(val, point[len(point) - val.ndim :], dtype)
            for val, dtype in zip(operands, self._operand_types(len(operands)), strict=True)
        ]
        text = expression if isinstance(expression, str) else expression(self.types[0], operands)
        return builder.apply(text, self.types[1], *nodes)


def converted_operand(x: torch.Tensor | Number, dtype: DataType, device: torch.device | str = "cpu") -> torch.Tensor:
    if not isinstance(x, torch.Tensor):
        x = torch.full((), x, dtype=TORCH_DTYPE[number_dtype(x)], device=device)
    if x.is_complex() and kind(dtype) in (Kind.INTEGER, Kind.FLOAT):
        x = x.real
    return x.to(TORCH_DTYPE[dtype])


@dataclass(frozen=True)
class Cast(Op):
    dtype: DataType
    # It takes an op's result back to the type of its operands, which were widened only to compute it.
    only_rounds: bool = field(default=False, repr=False)

    def factors(self, *operands: Val) -> Factors:
        return einsum("... -> ...", operands)

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        return [self.dtype]

    def gives_scalar(self, *operands: Val) -> bool:
        return operands[0].is_scalar

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        targets = DataType.Double, DataType.Half, DataType.Int32, DataType.Bool
        return [(cls(target), [(5, 19)]) for target in targets]

    def passes_partial(self, operator: str, partial: Sequence[bool]) -> bool:
        return True  # but, like any op, only to the same type or a wider float

    def folded(self, *operands: Any) -> Number:
        return converted(operands[0], self.dtype) if is_symbolic(operands[0]) else super().folded(*operands)

    def reference(self, *operands: torch.Tensor | Number) -> torch.Tensor:
        result = converted_operand(operands[0], self.dtype)
        return result.clone() if result is operands[0] else result

    def element(self, builder: NestBuilder, expr: Expr, point: Point) -> Node:
        return builder.apply("{0}", self.dtype, builder.read(expr.inputs[0], point))


FUNCTIONS: dict[str, Pointwise] = {}


def declare(
    name: str,
    arity: int,
    rule: rules.Rule,
    expression: Expression,
    reference: Callable[..., torch.Tensor] | None = None,
    **details: Any,
) -> Pointwise:
    """Adds a pointwise op to `FUNCTIONS`. Its reference defaults to torch's function of the same name."""
    FUNCTIONS[name] = Pointwise(Function(name, arity, rule, reference or getattr(torch, name), expression, **details))
    return FUNCTIONS[name]
