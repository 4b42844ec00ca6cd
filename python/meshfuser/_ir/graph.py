"""Builds a Fusion, op by op."""

import itertools
from collections.abc import Iterable, Sequence

from meshfuser._base.dtypes import Number, converted, number_dtype
from meshfuser._base.symbols import current
from meshfuser._core import DataType, Fusion, IterType, Layout, TensorDomain, Val
from meshfuser._ir.factors import Factor, Factors
from meshfuser._ir.op import Application, Op


def in_domain(factor: Factor) -> bool:
    """Tells whether a result's domain has an axis for this factor. A reduced broadcast axis leaves none."""
    return not (factor.reduced and factor.broadcast)


class Graph:
    def __init__(self, prefix: str = "tv") -> None:
        self.fusion = Fusion()
        self.origin = ""  # of the ops that are applied next
        self._prefix = prefix
        self._tensors, self._scalars = itertools.count(), itertools.count()

    def tensor(self, dtype: DataType, axes: Iterable[Factor], name: str | None = None) -> Val:
        axes = [axis for axis in axes if in_domain(axis)]
        types = [
            IterType.reduction if axis.reduced else IterType.broadcast if axis.broadcast else IterType.iteration
            for axis in axes
        ]
        domain = TensorDomain([axis.extent for axis in axes], types)
        return self.fusion.add_tensor(dtype, domain, name or self.new_name())

    def new_name(self) -> str:
        return f"{self._prefix}{next(self._tensors)}"

    def scalar(self, dtype: DataType, name: str | None = None) -> Val:
        return self.fusion.add_scalar(dtype, None, name or f"s{next(self._scalars)}")

    def constant(self, value: Number, dtype: DataType | None = None) -> Val:
        dtype = dtype or number_dtype(value)
        value = converted(value, dtype)
        return self.fusion.add_scalar(dtype, value, repr(current(value)))

    def like(
        self,
        val: Val,
        *,
        shape: Sequence[int] | None = None,
        dtype: DataType | None = None,
        layout: Layout | None = None,
        name: str | None = None,
    ) -> Val:
        """Makes a value in this graph that is like `val`, except as given. `val` may belong to another graph."""
        if val.is_scalar:
            return self.fusion.add_scalar(val.dtype, val.value, val.name)
        axes = map(Factor, val.shape if shape is None else shape, val.broadcast)
        result = self.tensor(dtype or val.dtype, axes, name or val.name)
        result.layout = layout or Layout()
        return result

    def infer(self, op: Op, operands: Sequence[Val]) -> tuple[Factors, Sequence[DataType]]:
        try:
            return op.factors(*operands), op.dtypes(*operands)
        except RuntimeError as error:
            raise RuntimeError(f"{op.name}({', '.join(val.name for val in operands)}): {error}") from None

    def apply_many(self, op: Op, *arguments: Val | Number) -> Sequence[Val]:
        operands = [x if isinstance(x, Val) else self.constant(x) for x in arguments]
        factors, dtypes = self.infer(op, operands)
        if op.gives_scalar(*operands):
            results = [self.scalar(dtype) for dtype in dtypes]
        else:
            results = [self.tensor(dtype, axes) for dtype, axes in zip(dtypes, factors.results, strict=True)]
        referred = [self.fusion.val(ref.id) for ref in op.refs()]
        self.fusion.add_expr(Application(op, factors, self.origin), operands + referred, results)
        return results

    def apply(self, op: Op, *arguments: Val | Number) -> Val:
        (result,) = self.apply_many(op, *arguments)
        return result
