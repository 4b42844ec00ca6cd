"""Pointwise ops, casts and copies."""

from collections.abc import Callable
from typing import Any

from meshfuser._core import DataType, Val
from meshfuser._dtypes import Kind, kind
from meshfuser._frontends.pytorch.aten.table import Context, rule
from meshfuser._ops.functions import FUNCTIONS
from meshfuser._ops.promotion import common
from meshfuser._ops.reductions import identity

_ARITHMETIC = """
    acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift
    bitwise_xor ceil cos cosh erf erfc exp exp2 expm1 floor fmod frac log log10 log1p log2 maximum minimum mul neg pow
    reciprocal relu remainder rsqrt sigmoid sign silu sin sinh sqrt tan tanh threshold trunc
"""
_PREDICATES = "eq ge gt le lt ne isnan isinf isposinf isneginf logical_and logical_not logical_or abs"


def _in_result_type(name: str) -> Callable[..., Val]:
    def compute(c: Context, *operands: Any) -> Val:
        if kind(c.dtype) not in FUNCTIONS[name].function.kinds:
            return NotImplemented
        return c.b.apply(FUNCTIONS[name], *(c.b.cast(x, c.dtype) for x in operands))

    return compute


def _in_common_type(name: str) -> Callable[..., Val]:
    def compare(c: Context, *operands: Any) -> Val:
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
    return x if factor == 1 else c.b.mul(x, factor) if isinstance(x, Val) else x * factor


@rule("add")
def add(c: Context, x: Any, y: Any, alpha: Any = 1) -> Val:
    return c.b.add(scaled(c, x, 1), scaled(c, y, alpha))


@rule("sub")
def sub(c: Context, x: Any, y: Any, alpha: Any = 1) -> Val:
    return c.b.sub(scaled(c, x, 1), scaled(c, y, alpha))


@rule("rsub")
def rsub(c: Context, x: Any, y: Any, alpha: Any = 1) -> Val:
    return sub(c, y, x, alpha)


@rule("div")
def div(c: Context, x: Any, y: Any, rounding_mode: str | None = None) -> Val:
    b, x, y = c.b, scaled(c, x, 1), scaled(c, y, 1)
    if rounding_mode is None:
        return b.truediv(x, y)
    if kind(c.dtype) is not Kind.INTEGER:
        return NotImplemented
    return b.div(x if rounding_mode == "trunc" else b.sub(x, b.remainder(x, y)), y)


@rule("floor_divide")
def floor_divide(c: Context, x: Any, y: Any) -> Val:
    return div(c, x, y, "floor")


@rule("gelu")
def gelu(c: Context, x: Val, approximate: str = "none") -> Val:
    b = c.b
    return b.tanh_gelu(x) if approximate == "tanh" else b.mul(b.mul(x, 0.5), b.add(b.erf(b.mul(x, 0.5**0.5)), 1))


@rule("round")
def round_(c: Context, x: Val, decimals: int = 0) -> Val:
    return NotImplemented if decimals else c.b.round(x)


@rule("lerp")
def lerp(c: Context, start: Val, end: Val, weight: Any) -> Val:
    return NotImplemented if kind(c.dtype) is Kind.COMPLEX else c.b.lerp(start, end, weight)


@rule("clamp clamp_min")
def clamp(c: Context, x: Val, low: Any = None, high: Any = None) -> Val:
    ends = (
        identity(end, c.dtype) if bound is None else c.b.cast(bound, c.dtype)
        for bound, end in [(low, "max"), (high, "min")]
    )
    return c.b.clamp(c.b.cast(x, c.dtype), *ends)


@rule("clamp_max")
def clamp_max(c: Context, x: Val, high: Any) -> Val:
    return clamp(c, x, None, high)


@rule("where")
def where(c: Context, condition: Val, x: Val, y: Val) -> Val:
    return c.b.where(c.b.cast(condition, DataType.Bool), c.b.cast(x, c.dtype), c.b.cast(y, c.dtype))


@rule("masked_fill")
def masked_fill(c: Context, x: Val, mask: Val, value: Any) -> Val:
    return c.b.where(mask, c.b.cast(value, c.dtype) if isinstance(value, Val) else c.b.full([], value, c.dtype), x)


@rule("clone _to_copy lift_fresh_copy")
def converted(c: Context, x: Val, **options: Any) -> Val:
    return c.b.cast(x, c.dtype)


@rule("copy fill")
def copy(c: Context, x: Val, source: Any, non_blocking: bool = False) -> Val:
    if not isinstance(source, Val):
        return c.b.full(c.shape, source, c.dtype)
    source = c.b.reshape(source, source.shape[max(source.ndim - x.ndim, 0) :])
    return c.b.expand(c.b.cast(source, c.dtype), c.shape)
