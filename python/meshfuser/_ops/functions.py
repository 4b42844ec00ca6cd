"""Declares the table of pointwise ops."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F

from meshfuser._base.dtypes import Kind, kind
from meshfuser._base.symbols import current
from meshfuser._core import DataType, Expr, Val
from meshfuser._ir.op import ADDITIVE
from meshfuser._ops import promotion as rules
from meshfuser._ops.pointwise import FUNCTIONS as FUNCTIONS
from meshfuser._ops.pointwise import Cost, Expression, Pointwise, declare

REAL = (Kind.BOOL, Kind.INTEGER, Kind.FLOAT)
INTEGRAL = (Kind.BOOL, Kind.INTEGER)


def by_kind(floats: str, integers: str) -> Expression:
    return lambda dtype, _: floats if kind(dtype) is Kind.FLOAT else integers


_SIMPLE_POWERS = {
    1: "{0}",
    2: "product({0}, {0})",
    3: "product({0} * {0}, {0})",
    0.5: "sqrt({0})",
    -0.5: "1 / sqrt({0})",
    -1: "1 / {0}",
    -2: "1 / ({0} * {0})",
}


def cost(expr: Expr) -> Cost:
    """Gives the cost of a pointwise op, with these operands."""
    function = expr.call.op.function
    is_simple_power = function.name == "pow" and expr.inputs[1].value in _SIMPLE_POWERS
    return Cost.MODERATE if is_simple_power else function.cost


def _power(dtype: DataType, operands: Sequence[Val]) -> str:
    if kind(dtype) is not Kind.FLOAT:
        return "integer_power({0}, {1})"
    return _SIMPLE_POWERS.get(operands[1].value, "pow({0}, {1})")  # type: ignore[arg-type]


def _dividing(divide: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Makes a reference that divides integers as the kernels do: by zero gives zero, the least integer by -1 wraps."""

    def reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if a.is_floating_point() or a.is_complex():
            return torch.div(a, b) if divide is torch.div else divide(a, b)
        special = (b == 0) | ((b == -1) & (b < 0))  # an unsigned 255 compares equal to -1
        safe = torch.where(special, 1, b)
        if divide is torch.div:
            return torch.where(special, a * b, torch.div(a, safe, rounding_mode="trunc"))
        return divide(a, safe)

    return reference


def _quotient(a: float, b: float) -> float:
    return a / b if isinstance(current(a), float) else a // b


def _rounding(name: str, function: str) -> Pointwise:
    return declare(name, 1, rules.unchanged, by_kind(function + "({0})", "{0}"), kinds=REAL)


def _in_all(operator: str, partial: Sequence[bool]) -> bool:
    return operator == "avg" or (operator == "sum" and all(partial))


def _in_one(operator: str, partial: Sequence[bool]) -> bool:
    return operator in ADDITIVE and sum(partial) == 1


def _in_numerator(operator: str, partial: Sequence[bool]) -> bool:
    return operator in ADDITIVE and not partial[1]


add = declare("add", 2, rules.promote, "{0} + {1}", linear=_in_all, on_sizes=operator.add)
sub = declare("sub", 2, rules.promote, "{0} - {1}", linear=_in_all, on_sizes=operator.sub)
mul = declare("mul", 2, rules.promote, "product({0}, {1})", linear=_in_one, on_sizes=operator.mul)
_QUOTIENT = by_kind("{0} / {1}", "quotient({0}, {1})")
div = declare(
    "div",
    2,
    rules.promote,
    _QUOTIENT,
    _dividing(torch.div),
    linear=_in_numerator,
    on_sizes=_quotient,
    cost=Cost.MODERATE,
)
truediv = declare(
    "truediv",
    2,
    rules.to_float,
    "{0} / {1}",
    torch.div,
    linear=_in_numerator,
    on_sizes=operator.truediv,
    cost=Cost.MODERATE,
)
declare("pow", 2, rules.promote, _power, cost=Cost.HIGH)
neg = declare("neg", 1, rules.promote, "-{0}", linear=_in_one, on_sizes=operator.neg)
declare("reciprocal", 1, rules.to_float, "1 / {0}", cost=Cost.MODERATE, on_sizes=lambda x: 1 / x)
sqrt = declare("sqrt", 1, rules.to_float, "sqrt({0})", cost=Cost.MODERATE, on_sizes=lambda x: x**0.5)
rsqrt = declare("rsqrt", 1, rules.to_float, "1 / sqrt({0})", cost=Cost.MODERATE)
maximum = declare("maximum", 2, rules.promote, "maximum({0}, {1})", kinds=REAL, linear=lambda op, _: op == "max")
minimum = declare("minimum", 2, rules.promote, "minimum({0}, {1})", kinds=REAL, linear=lambda op, _: op == "min")
declare("fmod", 2, rules.promote, "truncated_remainder({0}, {1})", _dividing(torch.fmod), kinds=REAL, cost=Cost.HIGH)
declare(
    "remainder", 2, rules.promote, "floored_remainder({0}, {1})", _dividing(torch.remainder), kinds=REAL, cost=Cost.HIGH
)
declare("abs", 1, rules.to_real, by_kind("fabs({0})", "select({0} < 0, -{0}, {0})"))

declare("exp", 1, rules.to_float, "exp({0})", cost=Cost.MODERATE)
declare("log", 1, rules.to_float, "log({0})", cost=Cost.MODERATE)
declare("tanh", 1, rules.to_float, "tanh({0})", cost=Cost.MODERATE)
declare("erf", 1, rules.to_float, "erf({0})", kinds=REAL, cost=Cost.MODERATE)
declare("sigmoid", 1, rules.to_float, "damped(like({0}, 1), -{0})", cost=Cost.MODERATE)
declare("silu", 1, rules.unchanged, "damped({0}, -{0})", F.silu, kinds=[Kind.FLOAT], cost=Cost.MODERATE)
# x (1 + tanh(u)) / 2 is x / (1 + exp(-2u)), which takes a third fewer instructions and does not cancel.
_EXPONENT = "{0} * (like({0}, -1.5957691216057308) - like({0}, 0.07135481627260025) * {0} * {0})"
_TANH_GELU = partial(F.gelu, approximate="tanh")
declare(
    "tanh_gelu",
    1,
    rules.unchanged,
    "damped({0}, " + _EXPONENT + ")",
    _TANH_GELU,
    kinds=[Kind.FLOAT],
    public=False,
    cost=Cost.MODERATE,
)
declare(
    "normal_cdf", 1, rules.to_float, "normal_cdf({0})", torch.special.ndtr, kinds=REAL, public=False, cost=Cost.MODERATE
)
declare("relu", 1, rules.unchanged, "select({0} < 0, like({0}, 0), {0})", kinds=REAL)
for _name in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "sin", "sinh", "tan"):
    declare(_name, 1, rules.to_float, _name + "({0})", cost=Cost.HIGH)
for _name in ("exp2", "expm1", "log10", "log1p", "log2"):
    declare(_name, 1, rules.to_float, _name + "({0})", cost=Cost.HIGH)
for _name in ("erfc", "lgamma"):
    declare(_name, 1, rules.to_float, _name + "({0})", kinds=REAL, cost=Cost.HIGH)
declare("atan2", 2, rules.to_float, "atan2({0}, {1})", kinds=REAL, cost=Cost.HIGH)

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
declare("mod", 2, rules.promote, "truncated_remainder({0}, {1})", _dividing(torch.fmod), kinds=REAL, cost=Cost.HIGH)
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
declare("gcd", 2, rules.promote, None, kinds=[Kind.INTEGER])
declare("logical_not", 1, rules.logical, "{0} == 0")
declare("logical_and", 2, rules.logical, "{0} & {1}")
logical_or = declare("logical_or", 2, rules.logical, "{0} | {1}")


def _shifted_in_zeros(a: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    size = 8 * a.itemsize
    kept = torch.where((count >= 0) & (count < size), ~(torch.full_like(count, -1) << (size - count)), 0)
    return (a >> count) & kept


declare("logical_right_shift", 2, rules.promote, "shifted_in_zeros({0}, {1})", _shifted_in_zeros, kinds=[Kind.INTEGER])

declare("isnan", 1, rules.predicate, "{0} != {0}")
declare("isinf", 1, rules.predicate, by_kind("fabs({0}) == infinity({0})", "like({0}, 0)"))
declare("isfinite", 1, rules.predicate, by_kind("fabs({0}) < infinity({0})", "like({0}, 1)"))
declare("isposinf", 1, rules.predicate, by_kind("{0} == infinity({0})", "like({0}, 0)"), kinds=REAL)
declare("isneginf", 1, rules.predicate, by_kind("{0} == -infinity({0})", "like({0}, 0)"), kinds=REAL)
declare("isreal", 1, rules.predicate, "like({0}, 1)")
declare("signbit", 1, rules.predicate, by_kind("copysign(like({0}, 1), {0}) < 0", "{0} < 0"), kinds=REAL)
declare(
    "sign",
    1,
    rules.unchanged,
    "select({0} > 0, like({0}, 1), select({0} < 0, like({0}, -1), like({0}, 0)))",
    kinds=REAL,
)
declare("frac", 1, rules.unchanged, by_kind("{0} - trunc({0})", "like({0}, 0)"), lambda x: x - x.trunc(), kinds=REAL)
declare("nextafter", 2, rules.full_precision, "nextafter({0}, {1})", cost=Cost.HIGH)
declare("erfinv", 1, rules.to_float, None, kinds=REAL)
declare("erfcinv", 1, rules.to_float, None, lambda x: torch.special.ndtri(x / 2) / -math.sqrt(2), kinds=REAL)


def _binade(x: torch.Tensor) -> torch.Tensor:
    least = torch.finfo(x.dtype).tiny
    size = x.abs().nan_to_num(1 / least).clamp(least, 1 / least)
    return size / (2 * size.frexp().mantissa)


# The power of two at or below a float's size, kept to where its reciprocal is a normal number too.
binade = declare("binade", 1, rules.full_precision, "binade({0})", _binade, public=False)

declare("real", 1, rules.to_real, "{0}", lambda x: x.real.clone())
declare("imag", 1, rules.to_real, None, lambda x: x.imag.clone(), kinds=[Kind.COMPLEX])
declare("complex", 2, rules.to_complex, None)


def _lerp(start: torch.Tensor, end: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if start.is_floating_point() or start.is_complex():
        return start.lerp(end, weight)
    return start + weight * (end - start)


_FROM_START = "{0} + {2} * ({1} - {0})"
# Working from the nearer end makes lerp exact at both.
_FROM_NEARER = "select(fabs({2}) < 0.5f, " + _FROM_START + ", {1} - ({1} - {0}) * (1 - {2}))"
declare("lerp", 3, rules.promote, by_kind(_FROM_NEARER, _FROM_START), _lerp)
declare("addcmul", 4, rules.promote, "{0} + {3} * {1} * {2}", lambda x, a, b, value: x + value * a * b)
clamp = declare("clamp", 3, rules.unchanged, "minimum(maximum({0}, {1}), {2})", kinds=REAL, public=False)
declare(
    "threshold",
    3,
    rules.unchanged,
    "select({0} <= {1}, {2}, {0})",
    lambda x, limit, value: torch.where(x <= limit, value, x),
    kinds=REAL,
)
