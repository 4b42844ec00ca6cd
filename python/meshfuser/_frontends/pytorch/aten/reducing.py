"""Holds the rules for reductions and scans."""

import math
from collections.abc import Callable, Sequence

import torch

from meshfuser._base.dtypes import Kind, kind, widened
from meshfuser._core import DataType, Val
from meshfuser._frontends.pytorch import own_ops
from meshfuser._frontends.pytorch.aten.table import RULES, Context, rule
from meshfuser._ops.ordering import Scan, Topk
from meshfuser._ops.reductions import Reduction
from meshfuser._ops.statistics import ArgExtreme, VarMean

Dims = int | Sequence[int] | None


def _axes(x: Val, dims: Dims) -> tuple[int, ...]:
    chosen = [dims] if isinstance(dims, int) else dims
    return tuple(sorted(dim % x.ndim for dim in chosen) if chosen and x.ndim else range(x.ndim))


def _kept(c: Context, reduced: Val, axes: Sequence[int]) -> Val:
    return c.b.unsqueeze(reduced, axes) if c.ndim > reduced.ndim else reduced


def _reduction(operator: str) -> Callable[..., Val]:
    def reduce(c: Context, x: Val, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Val:
        axes = _axes(x, dims)
        x = c.b.cast(x, c.dtype)
        return _kept(c, c.b.apply(Reduction(operator, axes, widened(c.dtype)), x), axes) if axes else x

    return reduce


sum_ = rule("sum")(_reduction("sum"))
rule("prod")(_reduction("prod"))
rule("amax")(_reduction("max"))
rule("amin")(_reduction("min"))


@rule("mean")
def mean(c: Context, x: Val, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Val:
    return c.b.truediv(sum_(c, x, dims), math.prod(x.shape[dim] for dim in _axes(x, dims)))


def _logical(operator: str) -> Callable[..., Val]:
    def reduce(c: Context, x: Val, dims: Dims = None, keepdim: bool = False) -> Val:
        axes = () if dims == [] else _axes(x, dims)
        x = c.b.cast(x, DataType.Bool)
        return _kept(c, c.b.apply(Reduction(operator, axes, DataType.Bool), x), axes) if axes else x

    return reduce


rule("any")(_logical("sum"))
rule("all")(_logical("prod"))


def _position_of(operator: str) -> Callable[..., Val]:
    def find(c: Context, x: Val, dim: int | None = None, keepdim: bool = False) -> Val:
        if dim is None or not x.ndim:
            return c.b.reshape(c.b.apply(ArgExtreme(operator, 0), c.b.flatten(x)), c.shape)
        return _kept(c, c.b.apply(ArgExtreme(operator, dim % x.ndim), x), [dim % x.ndim])

    return find


def _extreme(operator: str) -> Callable[..., Val | list[Val]]:
    def reduce(c: Context, x: Val, dim: int | None = None, keepdim: bool = False) -> Val | list[Val]:
        value = _reduction(operator)(c, x, dim)
        return value if dim is None else [value, _position_of(operator)(c, x, dim)]

    return reduce


for _operator in ("max", "min"):
    rule(f"arg{_operator}")(_position_of(_operator))
    rule(_operator)(_extreme(_operator))


def _spread(takes_root: bool, with_mean: bool) -> Callable[..., Val | list[Val]]:
    def spread(
        c: Context, x: Val, dims: Dims = None, correction: float | None = None, keepdim: bool = False
    ) -> Val | list[Val]:
        if not (axes := _axes(x, dims)):
            return NotImplemented
        # Eager's normalizations overflow with their sum of squares too, so ours need not pay for more range.
        rescales = not any("_norm" in op.name() for op in c.within)
        op = VarMean(axes, 1 if correction is None else correction, takes_root, rescales)
        results = [_kept(c, result, axes) for result in c.b.apply_many(op, c.b.wide(x))]
        return results if with_mean else results[0]

    return spread


rule("var")(_spread(takes_root=False, with_mean=False))
rule("std")(_spread(takes_root=True, with_mean=False))
rule("var_mean")(_spread(takes_root=False, with_mean=True))
rule("std_mean")(_spread(takes_root=True, with_mean=True))


def _scan(operator: str) -> Callable[..., Val]:
    def scan(c: Context, x: Val, dim: int, dtype: torch.dtype | None = None) -> Val:
        x = c.b.cast(x, c.dtype)
        if kind(c.dtype) is Kind.BOOL:
            return NotImplemented
        return c.b.apply(Scan(operator, dim % x.ndim), c.b.wide(x)) if x.ndim else x

    return scan


rule("cumsum")(_scan("sum"))
rule("cumprod")(_scan("prod"))


@rule("binary_cross_entropy")
def binary_cross_entropy(c: Context, x: Val, target: Val, weight: Val | None = None, reduction: int = 1) -> Val:
    b = c.b
    c.require_probabilities(x, "input")
    c.require_probabilities(target, "target")
    if_false, if_true = (b.maximum(log, -100) for log in (b.log1p(b.neg(x)), b.log(x)))
    loss = b.sub(b.mul(b.sub(target, 1), if_false), b.mul(target, if_true))
    if weight is not None:
        loss = b.mul(loss, weight)
    if reduction == 0 or not loss.ndim:
        return loss
    total = b.apply(Reduction("sum", _axes(loss, None), loss.dtype), loss)
    return b.truediv(total, math.prod(loss.shape)) if reduction == 1 else total


def largest(c: Context, x: Val, k: int) -> Val:
    return c.b.apply_many(Topk(k, x.ndim - 1, largest=True, sorted=True), x)[0]


RULES[own_ops.largest] = largest
