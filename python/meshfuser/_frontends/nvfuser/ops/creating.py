"""Defines the ops that make tensors."""

from collections.abc import Sequence
from typing import Any

from meshfuser._base.dtypes import Kind, kind
from meshfuser._core import DataType
from meshfuser._frontends.nvfuser import arguments
from meshfuser._frontends.nvfuser.ops.reshaping import Shape
from meshfuser._frontends.nvfuser.values import TensorView, apply, definition_of, extent, extents, tensor
from meshfuser._ops import factories, random

__all__ = ["full", "iota", "normal", "rand_like", "randn_like", "uniform"]


def full(shape: Shape, fill_value: Any, dtype: DataType) -> TensorView:
    return apply(factories.Full(extents(shape, definition_of(fill_value)), arguments.data_type(dtype)), fill_value)


def iota(length: Any, start: Any = None, step: Any = None, dtype: DataType = DataType.Int) -> TensorView:
    dtype = arguments.data_type(dtype)
    zero, one = (0.0, 1.0) if kind(dtype) is Kind.FLOAT else (0, 1)
    op = factories.Iota(extent(length, definition_of(start, step)), dtype)
    return apply(op, zero if start is None else start, one if step is None else step)


def _draw(
    op: type[random.Distribution], parameters: Sequence[Any], shape: Shape, state: Sequence[Any], dtype: DataType
) -> TensorView:
    given = [value for value in state if value is not None]
    if len(given) == 1:
        raise RuntimeError("rng_seed and rng_offset go together: pass both, or neither")
    shaped = op(extents(shape, definition_of(*parameters)), arguments.data_type(dtype), seeded=bool(given))
    return apply(shaped, *parameters, *given)


def uniform(
    minval: Any,
    maxval: Any,
    shape: Shape,
    *,
    rng_seed: Any = None,
    rng_offset: Any = None,
    dtype: DataType = DataType.Float,
) -> TensorView:
    return _draw(random.Uniform, (minval, maxval), shape, (rng_seed, rng_offset), dtype)


def normal(
    mean: Any, std: Any, shape: Shape, *, rng_seed: Any = None, rng_offset: Any = None, dtype: DataType = DataType.Float
) -> TensorView:
    return _draw(random.Normal, (mean, std), shape, (rng_seed, rng_offset), dtype)


def rand_like(x: TensorView) -> TensorView:
    return uniform(0.0, 1.0, tensor(x).shape(), dtype=x.dtype())


def randn_like(x: TensorView) -> TensorView:
    return normal(0.0, 1.0, tensor(x).shape(), dtype=x.dtype())
