"""Ops that work element by element."""

import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F

from meshfuser._core import DataType, Expr, Val
from meshfuser._dtypes import TORCH_DTYPE, Kind, kind, number_dtype
from meshfuser._loops.nest import Node
from meshfuser._loops.tracer import Point, Tracer
from meshfuser._ops import promotion as rules
from meshfuser._ops.factors import Factors, einsum
from meshfuser._ops.op import Op

# C, in terms of csrc/kernels/ops.h. A function chooses it from the type computed in and the operands.
Expression = str | Callable[[DataType, Sequence[Val]], str] | None

REAL = (Kind.BOOL, Kind.INTEGER, Kind.FLOAT)
INTEGRAL = (Kind.BOOL, Kind.INTEGER)


@dataclass(frozen=True, eq=False)
class Function:
    """The declaration of a pointwise op."""

    name: str
    arity: int
    rule: rules.Rule
    reference: Callable[..., torch.Tensor]
    expression: Expression
    kinds: Collection[Kind] = tuple(Kind)  # of the operands it accepts
    slow: bool = False  # a CPU kernel calls the C library for each lane, so it is never recomputed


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

    def bound(self, *operands: Val) -> Op:
        return Pointwise(self.function, self.function.rule(operands))

    def _operand_types(self, count: int) -> list[DataType]:
        assert self.types is not None
        is_condition = self.function.rule is rules.selection
        return [DataType.Bool if is_condition and i == 0 else self.types[0] for i in range(count)]

    def reference(self, *operands: Any) -> Any:
        assert self.types is not None
        tensors = map(converted_operand, operands, self._operand_types(len(operands)))
        return self.function.reference(*tensors).to(TORCH_DTYPE[self.types[1]])

    @property
    def fusible(self) -> bool:
        return self.function.expression is not None

    def element(self, tracer: Tracer, expr: Expr, point: Point) -> Node:
        assert self.types is not None and self.function.expression is not None
        operands, expression = expr.inputs, self.function.expression
        nodes = [
            tracer.read(val, point[len(point) - val.ndim :], dtype)
            for val, dtype in zip(operands, self._operand_types(len(operands)), strict=True)
        ]
        text = expression if isinstance(expression, str) else expression(self.types[0], operands)
        return tracer.apply(text, self.types[1], *nodes)


def converted_operand(x: Any, dtype: DataType) -> torch.Tensor:
    if not isinstance(x, torch.Tensor):
        x = torch.tensor(x, dtype=TORCH_DTYPE[number_dtype(x)], device="cpu")
    if x.is_complex() and kind(dtype) in (Kind.INTEGER, Kind.FLOAT):
        x = x.real
    return x.to(TORCH_DTYPE[dtype])


@dataclass(frozen=True)
class Cast(Op):
    dtype: DataType

    def factors(self, *operands: Val) -> Factors:
        return einsum("... -> ...", operands)

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        return [self.dtype]

    def gives_scalar(self, *operands: Val) -> bool:
        return operands[0].is_scalar

    def reference(self, *operands: Any) -> Any:
        result = converted_operand(operands[0], self.dtype)
        return result.clone() if result is operands[0] else result

    def element(self, tracer: Tracer, expr: Expr, point: Point) -> Node:
        return tracer.apply("{0}", self.dtype, tracer.read(expr.inputs[0], point))


FUNCTIONS: dict[str, Pointwise] = {}


def declare(
    name: str,
    arity: int,
    rule: rules.Rule,
    expression: Expression,
    reference: Callable[..., torch.Tensor] | None = None,
    **details: Any,
) -> Pointwise:
    """The reference defaults to torch's function of the same name."""
    FUNCTIONS[name] = Pointwise(Function(name, arity, rule, reference or getattr(torch, name), expression, **details))
    return FUNCTIONS[name]


def by_kind(floats: str, integers: str) -> Expression:
    return lambda dtype, _: floats if kind(dtype) is Kind.FLOAT else integers


def _power(dtype: DataType, operands: Sequence[Val]) -> str:
    if kind(dtype) is not Kind.FLOAT:
        return "integer_power({0}, {1})"
    shortcuts = {
        1: "{0}",
        2: "product({0}, {0})",
        3: "product({0} * {0}, {0})",
        0.5: "sqrt({0})",
        -0.5: "1 / sqrt({0})",
        -1: "1 / {0}",
        -2: "1 / ({0} * {0})",
    }
    return shortcuts.get(operands[1].value, "pow({0}, {1})")  # type: ignore[arg-type]


def _dividing(divide: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Integer division as the kernels do it: by zero it gives zero, and the least integer by -1 wraps."""

    def reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if a.is_floating_point() or a.is_complex():
            return torch.div(a, b) if divide is torch.div else divide(a, b)
        special = (b == 0) | (b == -1)
        safe = torch.where(special, 1, b)
        if divide is torch.div:
            return torch.where(special, a * b, torch.div(a, safe, rounding_mode="trunc"))
        return divide(a, safe)

    return reference


def _rounding(name: str, function: str) -> Pointwise:
    return declare(name, 1, rules.unchanged, by_kind(function + "({0})", "{0}"), kinds=REAL)


add = declare("add", 2, rules.promote, "{0} + {1}")
sub = declare("sub", 2, rules.promote, "{0} - {1}")
mul = declare("mul", 2, rules.promote, "product({0}, {1})")
div = declare("div", 2, rules.promote, by_kind("{0} / {1}", "quotient({0}, {1})"), _dividing(torch.div))
truediv = declare("truediv", 2, rules.to_float, "{0} / {1}", torch.div)
declare("pow", 2, rules.promote, _power)
neg = declare("neg", 1, rules.promote, "-{0}")
declare("reciprocal", 1, rules.to_float, "1 / {0}")
declare("sqrt", 1, rules.to_float, "sqrt({0})")
rsqrt = declare("rsqrt", 1, rules.to_float, "1 / sqrt({0})")
maximum = declare("maximum", 2, rules.promote, "maximum({0}, {1})", kinds=REAL)
minimum = declare("minimum", 2, rules.promote, "minimum({0}, {1})", kinds=REAL)
declare("fmod", 2, rules.promote, "truncated_remainder({0}, {1})", _dividing(torch.fmod), kinds=REAL)
declare("remainder", 2, rules.promote, "floored_remainder({0}, {1})", _dividing(torch.remainder), kinds=REAL)
declare("abs", 1, rules.to_real, by_kind("fabs({0})", "select({0} < 0, -{0}, {0})"))

declare("exp", 1, rules.to_float, "exp({0})")
declare("log", 1, rules.to_float, "log({0})")
declare("tanh", 1, rules.to_float, "tanh({0})")
declare("erf", 1, rules.to_float, "erf({0})", kinds=REAL)
declare("sigmoid", 1, rules.to_float, "1 / (1 + exp(-{0}))")
declare("silu", 1, rules.unchanged, "{0} / (1 + exp(-{0}))", F.silu, kinds=[Kind.FLOAT])
declare("relu", 1, rules.unchanged, "select({0} < 0, like({0}, 0), {0})", kinds=REAL)
for _name in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "sin", "sinh", "tan"):
    declare(_name, 1, rules.to_float, _name + "({0})", slow=True)
for _name in ("exp2", "expm1", "log10", "log1p", "log2"):
    declare(_name, 1, rules.to_float, _name + "({0})", slow=True)
for _name in ("erfc", "lgamma"):
    declare(_name, 1, rules.to_float, _name + "({0})", kinds=REAL, slow=True)
declare("atan2", 2, rules.to_float, "atan2({0}, {1})", kinds=REAL, slow=True)

_rounding("ceil", "ceil")
_rounding("floor", "floor")
_rounding("round", "rint")
_rounding("trunc", "trunc")

eq = declare("eq", 2, rules.predicate, "{0} == {1}")
ne = declare("ne", 2, rules.predicate, "{0} != {1}")
lt = declare("lt", 2, rules.predicate, "{0} < {1}", kinds=REAL)
le = declare("le", 2, rules.predicate, "{0} <= {1}", kinds=REAL)
gt = declare("gt", 2, rules.predicate, "{0} > {1}", kinds=REAL)
ge = declare("ge", 2, rules.predicate, "{0} >= {1}", kinds=REAL)
where = declare("where", 3, rules.selection, "select({0}, {1}, {2})")

declare("bitwise_and", 2, rules.bitwise, "{0} & {1}", kinds=INTEGRAL)
declare("bitwise_or", 2, rules.bitwise, "{0} | {1}", kinds=INTEGRAL)
declare("bitwise_xor", 2, rules.bitwise, "{0} ^ {1}", kinds=INTEGRAL)
declare("mod", 2, rules.promote, "truncated_remainder({0}, {1})", _dividing(torch.fmod), kinds=INTEGRAL)
declare("bitwise_left_shift", 2, rules.promote, "shifted_left({0}, {1})", kinds=[Kind.INTEGER])
declare("bitwise_right_shift", 2, rules.promote, "shifted_right({0}, {1})", kinds=[Kind.INTEGER])
declare(
    "bitwise_not",
    1,
    rules.bitwise,
    lambda dtype, _: "{0} ^ 1" if dtype is DataType.Bool else "~{0}",
    operator.invert,
    kinds=INTEGRAL,
)
