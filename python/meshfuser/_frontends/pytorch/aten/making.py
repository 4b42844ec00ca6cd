"""Holds the rules for factory ops, including the random ones."""

import math
from typing import Any

from meshfuser._base.dtypes import Kind, converted, kind
from meshfuser._core import DataType, Val
from meshfuser._frontends.pytorch.aten.table import Context, rule
from meshfuser._ops.factories import Iota
from meshfuser._ops.random import Normal, Uniform


@rule("zeros zeros_like new_zeros zero _efficientzerotensor")
@rule("empty empty_like new_empty empty_strided new_empty_strided empty_permuted")
def zeros(c: Context, *args: object, **options: object) -> Val:
    return c.b.full(c.shape, 0, c.dtype)


@rule("ones ones_like new_ones")
def ones(c: Context, *args: object, **options: object) -> Val:
    return c.b.full(c.shape, 1, c.dtype)


@rule("full full_like new_full scalar_tensor")
def full(c: Context, *args: Any, **options: object) -> Val:
    is_checked = math.prod(c.shape) > 1  # eager fills a single element by a shortcut, which lets a float overflow
    return c.b.full(c.shape, c.fitting(args[-1]) if is_checked else args[-1], c.dtype)


@rule("arange")
def arange(c: Context, *args: Any, **options: object) -> Val:
    start = args[0] if len(args) > 1 else 0
    step = args[2] if len(args) > 2 else 1
    exact = DataType.Double if kind(c.dtype) is Kind.FLOAT else DataType.Int
    return c.b.apply(Iota(c.shape[0], c.dtype), converted(start, exact), converted(step, exact))


def _drawn(c: Context, distribution: type[Uniform | Normal], dtype: DataType, first: float, second: float) -> Val:
    if kind(dtype) is not Kind.FLOAT:
        return NotImplemented
    return c.draw(distribution(tuple(c.shape), dtype), float(first), float(second))[0]


@rule("uniform")
def uniform(c: Context, like: object, low: float = 0, high: float = 1, **options: object) -> Val:
    if low > high:
        raise RuntimeError(f"{c.b.origin}: the range from {low} to {high} is empty. Give the lower end first")
    return _drawn(c, Uniform, c.dtype, low, high)


@rule("normal_functional")
def normal(c: Context, like: object, mean: float = 0, deviation: float = 1, **options: object) -> Val:
    if deviation < 0:
        raise RuntimeError(f"{c.b.origin}: std must be 0 or more, but is {deviation}")
    return _drawn(c, Normal, c.dtype, mean, deviation)


rule("rand rand_like")(lambda c, like, **options: uniform(c, like))
rule("randn randn_like")(lambda c, like, **options: normal(c, like))


@rule("bernoulli")
def bernoulli(c: Context, x: Val, p: Val | float | None = None, **options: object) -> Val:
    p = x if p is None else p
    c.require_probabilities(p, "p")
    return c.b.lt(_drawn(c, Uniform, DataType.Float, 0, 1), p)


@rule("native_dropout")
def dropout(c: Context, x: Val, p: float, train: bool | None) -> list[Val]:
    if train is False:
        return [x, c.b.full(c.shape, True, DataType.Bool)]
    kept = bernoulli(c, x, 1 - p)
    return [c.b.mul(c.b.mul(x, kept), 1 / (1 - p) if p < 1 else 0.0), kept]
