"""Defines the builder through which a trace adds ops to its definition."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from meshfuser._base.dtypes import Number, widened
from meshfuser._base.symbols import current
from meshfuser._core import DataType, Layout, Val
from meshfuser._ir.call import Call
from meshfuser._ir.definition import Definition
from meshfuser._ir.factors import Factor
from meshfuser._ir.op import Op
from meshfuser._ops.factories import Full, positions
from meshfuser._ops.functions import FUNCTIONS
from meshfuser._ops.placing import Place
from meshfuser._ops.pointwise import Cast
from meshfuser._ops.random import Drawing
from meshfuser._ops.views import Broadcast, Expand, Permute, Reshape, Slice


class Builder(Definition):
    """Builds a definition whose sizes are all known, and reuses the results of an op that is applied again.

    Each pointwise function is a method, as in `b.add(x, 1)`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_from_torch = True
        self.applied: dict[Hashable, list[tuple[object, Sequence[Val]]]] = defaultdict(list)

    def __getattr__(self, name: str) -> Callable[..., Val]:
        if name not in FUNCTIONS:
            raise AttributeError(name)
        return lambda *operands: self.apply(FUNCTIONS[name], *operands)

    def apply_many(self, op: Op, *arguments: Val | Number) -> Sequence[Val]:
        if isinstance(op, Drawing | Call):
            return super().apply_many(op, *arguments)
        # Attributes and numbers are compared and not hashed, so that a symbol matches a number that it is equal to.
        numbers = [x for x in arguments if not isinstance(x, Val)]
        details = op, numbers, [(type(current(x)), math.copysign(1, current(x).real)) for x in numbers]
        earlier = self.applied[op.name, *(x.id if isinstance(x, Val) else None for x in arguments)]
        for known, results in earlier:
            if known == details:
                return results
        results = super().apply_many(op, *arguments)
        if isinstance(op, Place) and op.result_layout is not None:
            results[0].layout = Layout(op.result_layout.mesh)
        earlier.append((details, results))
        return results

    def tensor_like(self, dtype: DataType, shape: Sequence[int], name: str | None = None) -> Val:
        """Makes a tensor that no op defines."""
        return self.tensor(dtype, [Factor(extent, extent == 1) for extent in shape], name)

    def input(self, dtype: DataType, shape: Sequence[int], name: str | None = None) -> Val:
        return self.add_input(self.tensor_like(dtype, shape, name))

    def cast(self, x: Any, dtype: DataType) -> Any:
        """Casts a tensor, and gives a Python number back as it is."""
        return x if not isinstance(x, Val) or x.dtype is dtype else self.apply(Cast(dtype), x)

    def wide(self, x: Val) -> Val:
        return self.cast(x, widened(x.dtype))

    def rounded(self, x: Val, dtype: DataType) -> Val:
        """Rounds an op's result to the type that torch gives it."""
        return x if x.dtype is dtype else self.apply(Cast(dtype, only_rounds=x.dtype is widened(dtype)), x)

    def full(self, shape: Sequence[int], value: Number, dtype: DataType) -> Val:
        return self.apply(Full(tuple(shape), dtype), value)

    def positions(self, shape: Sequence[int], dim: int, step: int = 1) -> Val:
        return positions(self, shape, dim, step)

    def numbered(self, shape: Sequence[int]) -> Val:
        """Makes a tensor that holds each element's row-major index."""
        return self.reshape(self.positions([math.prod(shape)], 0), shape)

    def reshape(self, x: Val, shape: Sequence[int]) -> Val:
        return x if x.shape == list(shape) else self.apply(Reshape(tuple(shape)), x)

    def flatten(self, x: Val) -> Val:
        return self.reshape(x, [math.prod(x.shape)])

    def permute(self, x: Val, dims: Sequence[int]) -> Val:
        return x if list(dims) == sorted(dims) else self.apply(Permute(tuple(dims)), x)

    def unpermute(self, x: Val, dims: Sequence[int]) -> Val:
        return self.permute(x, [list(dims).index(dim) for dim in range(x.ndim)])

    def unsqueeze(self, x: Val, dims: Sequence[int]) -> Val:
        """Inserts axes of extent 1 at `dims`, which are positions in the result."""
        return self.apply(Broadcast(tuple(dim in dims for dim in range(x.ndim + len(dims)))), x) if dims else x

    def expand(self, x: Val, shape: Sequence[int]) -> Val:
        x = self.unsqueeze(x, range(len(shape) - x.ndim))
        return x if x.shape == list(shape) else self.apply(Expand(tuple(shape)), x)

    def narrow(self, x: Val, dim: int, start: int, length: int) -> Val:
        if length == x.shape[dim]:
            return x
        starts, ends = [0] * x.ndim, x.shape
        starts[dim], ends[dim] = start, start + length
        return self.apply(Slice(tuple(starts), tuple(ends)), x)
