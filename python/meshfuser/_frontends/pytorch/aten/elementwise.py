"""Holds the rules for pointwise ops, casts and copies."""

import math
from collections.abc import Callable
from typing import Any

import torch

from meshfuser._base.dtypes import TORCH_DTYPE, Kind, Number, converted, itemsize, kind, widened
from meshfuser._core import DataType, Val
from meshfuser._frontends.pytorch.aten.making import full
from meshfuser._frontends.pytorch.aten.ranges import is_never_negative
from meshfuser._frontends.pytorch.aten.table import Context, Operand, rule
from meshfuser._ops.functions import FUNCTIONS
from meshfuser._ops.promotion import common
from meshfuser._ops.reductions import identity

_ARITHMETIC = """
    acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift
    bitwise_xor ceil cos cosh erf erfc exp exp2 expm1 floor frac log log10 log1p log2 maximum minimum neg
    reciprocal relu rsqrt sigmoid sign silu sin sinh sqrt tan tanh trunc
"""
_PREDICATES = "eq ge gt le lt ne isnan isinf isposinf isneginf logical_and logical_not logical_or abs"


def _rounded(c: Context, x: Operand) -> Operand:
    """Converts an operand to the result's type, even a Python number, as most of eager's ops do."""
    if isinstance(x, Val):
        return c.b.cast(x, c.dtype)
    return converted(x, c.dtype) if itemsize(c.dtype) < 4 or kind(c.dtype) is Kind.INTEGER else x


def _term(c: Context, x: Operand) -> Operand:
    """Converts an operand of +, -, * or /. On a GPU, eager does not round a Python number to 16 bits for these."""
    is_exact = c.device.type == "cuda" and kind(c.dtype) is Kind.FLOAT and not isinstance(x, Val)
    return x if is_exact else _rounded(c, x)


def _multiplier(c: Context, x: Operand) -> Operand:
    """Converts the second operand of * or /. Eager does not round a single number to 16 bits, even in a tensor."""
    if widened(c.dtype) is c.dtype:
        return _rounded(c, x)
    if not isinstance(x, Val):
        return x
    is_one_number = all(flag or extent == 1 for flag, extent in zip(x.broadcast, x.shape, strict=True))
    return c.b.cast(x, widened(c.dtype) if is_one_number and x.dtype is not c.dtype else c.dtype)


def _bound(c: Context, x: Operand) -> Operand:
    """Gives `x` back, but raises for a number that the result's type cannot hold, as eager's CPU kernels do."""
    return x if isinstance(x, Val) or c.device.type == "cuda" else c.fitting(x)


def factor_of(c: Context, alpha: Number) -> Operand:
    """Converts the `alpha` of an addition as eager does."""
    return _term(c, _bound(c, alpha))


def _in_result_type(name: str) -> Callable[..., Val]:
    def compute(c: Context, *operands: Operand) -> Val:
        if kind(c.dtype) not in FUNCTIONS[name].function.kinds:
            return NotImplemented
        return c.b.apply(FUNCTIONS[name], *(_rounded(c, x) for x in operands))

    return compute


def _in_common_type(name: str) -> Callable[..., Val]:
    def compare(c: Context, *operands: Operand) -> Val:
        dtype = common([x if isinstance(x, Val) else c.b.constant(x) for x in operands])
        vals = (c.b.cast(x, dtype) if isinstance(x, Val) else c.b.constant(x, dtype) for x in operands)
        return c.b.apply(FUNCTIONS[name], *vals)

    return compare


for _name in _ARITHMETIC.split():
    rule(_name)(_in_result_type(_name))
for _name in _PREDICATES.split():
    rule(_name)(_in_common_type(_name))


def scaled(c: Context, x: Any, factor: Any) -> Any:
    x = c.b.cast(x, c.dtype)
    factor = int(factor) if kind(c.dtype) < Kind.FLOAT else factor
    if factor == 1:
        return x
    return c.b.mul(x, factor) if isinstance(x, Val) else x * factor


@rule("add")
def add(c: Context, x: Operand, y: Operand, alpha: Number = 1) -> Val:
    return c.b.add(_term(c, x), scaled(c, _term(c, y), factor_of(c, alpha)))


@rule("sub")
def sub(c: Context, x: Operand, y: Operand, alpha: Number = 1) -> Val:
    return c.b.sub(_term(c, x), scaled(c, _term(c, y), factor_of(c, alpha)))


@rule("rsub")
def rsub(c: Context, x: Operand, y: Operand, alpha: Number = 1) -> Val:
    return sub(c, y, x, alpha)


@rule("mul")
def mul(c: Context, x: Operand, y: Operand) -> Val:
    return c.b.mul(_term(c, x), _multiplier(c, y))


@rule("pow")
def pow_(c: Context, x: Operand, exponent: Val | float) -> Val:
    if kind(c.dtype) is Kind.INTEGER and not isinstance(exponent, Val) and exponent < 0:
        raise RuntimeError(
            f"{c.b.origin}: Integers to negative integer powers are not allowed, but the exponent is {exponent}. "
            "Convert the base to a float first"
        )
    return c.b.pow(_rounded(c, x), _rounded(c, _bound(c, exponent)))


def _divisor(c: Context, x: Operand) -> Operand:
    """Converts a divisor. For integers on the CPU, it adds eager's check for a division by zero."""
    x = _rounded(c, x)
    if kind(c.dtype) is not Kind.INTEGER or c.device.type != "cpu" or 0 in c.outline.shape:
        return x
    message = "ZeroDivisionError: an integer is divided by 0. Replace such divisors first, as with torch.where"
    if isinstance(x, Val):
        c.require(x, c.b.ne(x, 0), message)
    elif x == 0:
        raise RuntimeError(f"{c.b.origin}: {message}")
    return x


rule("fmod")(lambda c, x, y: _in_result_type("fmod")(c, x, _divisor(c, y)))
rule("remainder")(lambda c, x, y: _in_result_type("remainder")(c, x, _divisor(c, y)))


@rule("div")
def div(c: Context, x: Operand, y: Operand, rounding_mode: str | None = None) -> Val:
    b = c.b
    if rounding_mode is None:
        return b.truediv(_term(c, x), _multiplier(c, y))
    if kind(c.dtype) is not Kind.INTEGER:
        return NotImplemented
    x, y = _rounded(c, x), _divisor(c, y)
    if rounding_mode == "trunc" or (is_never_negative(x) and type(y) is int and y > 0):
        return b.div(x, y)
    # The two remainders differ just where truncation has rounded up. No step here can overflow.
    return b.sub(b.div(x, y), b.ne(b.fmod(x, y), b.remainder(x, y)))


@rule("floor_divide")
def floor_divide(c: Context, x: Operand, y: Operand) -> Val:
    return div(c, x, y, "floor")


@rule("gelu")
def gelu(c: Context, x: Val, approximate: str = "none") -> Val:
    return c.b.tanh_gelu(x) if approximate == "tanh" else c.b.mul(x, c.b.normal_cdf(x))


@rule("gelu_backward")
def gelu_backward(c: Context, gradient: Val, x: Val, approximate: str = "none") -> Val:
    b = c.b
    square = b.mul(x, x)
    if approximate == "tanh":
        linear = 2 * math.sqrt(2 / math.pi)
        cubic = b.mul(square, 0.044715 * linear)
        gate = b.sigmoid(b.mul(x, b.add(cubic, linear)))
        slope = b.mul(b.mul(gate, b.sub(1, gate)), b.add(b.mul(cubic, 3), linear))
    else:
        gate, slope = b.normal_cdf(x), b.mul(b.exp(b.mul(square, -0.5)), math.tau**-0.5)
    return b.mul(gradient, b.add(gate, b.mul(x, slope)))


@rule("silu_backward")
def silu_backward(c: Context, gradient: Val, x: Val) -> Val:
    if kind(c.dtype) is Kind.COMPLEX:
        return NotImplemented
    b = c.b
    gate = b.sigmoid(x)
    return b.mul(b.mul(gradient, gate), b.add(b.mul(x, b.sub(1, gate)), 1))


@rule("round")
def round_(c: Context, x: Val, decimals: int = 0) -> Val:
    return NotImplemented if decimals else c.b.round(x)


@rule("lerp")
def lerp(c: Context, start: Val, end: Val, weight: Operand) -> Val:
    if kind(c.dtype) is Kind.COMPLEX:
        return NotImplemented
    return c.b.lerp(*(c.b.cast(x, c.dtype) for x in (start, end, weight)))


@rule("clamp clamp_min")
def clamp(c: Context, x: Val, low: Operand | None = None, high: Operand | None = None) -> Val:
    if kind(c.dtype) is Kind.INTEGER:  # a bound beyond all of the type's values has no effect
        limits = torch.iinfo(TORCH_DTYPE[c.dtype])
        low = max(low, limits.min) if isinstance(low, int) else low
        high = min(high, limits.max) if isinstance(high, int) else high
    ends = (
        identity(end, c.dtype) if bound is None else c.b.cast(_bound(c, bound), c.dtype)
        for bound, end in [(low, "max"), (high, "min")]
    )
    return c.b.clamp(c.b.cast(x, c.dtype), *ends)


@rule("clamp_max")
def clamp_max(c: Context, x: Val, high: Operand) -> Val:
    return clamp(c, x, None, high)


@rule("threshold")
def threshold(c: Context, x: Val, limit: Number, value: Number) -> Val:
    return c.b.threshold(x, c.fitting(limit) if kind(c.dtype) is Kind.INTEGER else limit, c.fitting(value))


@rule("where")
def where(c: Context, condition: Val, x: Val, y: Val) -> Val:
    return c.b.where(c.b.cast(condition, DataType.Bool), c.b.cast(x, c.dtype), c.b.cast(y, c.dtype))


def _filler(c: Context, value: Operand) -> Val:
    """Converts the value of a `masked_fill`. As in eager, it must fit the result's type even if it is a tensor."""
    b = c.b
    if not isinstance(value, Val):
        return b.full([], c.fitting(value), c.dtype)
    filler = b.cast(value, c.dtype)
    if kind(c.dtype) is Kind.FLOAT and itemsize(c.dtype) < itemsize(value.dtype):
        message = f"{{value}} cannot be converted to {TORCH_DTYPE[c.dtype]} without overflow. Clamp it first"
        c.require(value, b.eq(b.isinf(value), b.isinf(filler)), message)
    return filler


@rule("masked_fill")
def masked_fill(c: Context, x: Val, mask: Val, value: Operand) -> Val:
    return c.b.where(mask, _filler(c, value), x)


@rule("clone _to_copy lift_fresh_copy")
def clone(c: Context, x: Val, **options: object) -> Val:
    return c.b.cast(x, c.dtype)


@rule("fill")
def fill(c: Context, x: Val, value: Operand) -> Val:
    return copy(c, x, value) if isinstance(value, Val) else full(c, value)


@rule("copy")
def copy(c: Context, x: Val, source: Operand, non_blocking: bool = False) -> Val:
    if not isinstance(source, Val):
        return c.b.full(c.shape, source, c.dtype)
    source = c.b.reshape(source, source.shape[max(source.ndim - x.ndim, 0) :])
    return c.b.expand(c.b.cast(source, c.dtype), c.shape)
