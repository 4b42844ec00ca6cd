"""Builds the sharded graph, and moves its values between layouts."""

from collections.abc import Sequence

from meshfuser._core import DataType, Layout, Replicate, Val
from meshfuser._ir.graph import Graph
from meshfuser._ir.op import Application, Op
from meshfuser._ops.pointwise import Cast
from meshfuser._ops.views import Expand, Set
from meshfuser._sharding.propagate import cuts
from meshfuser._sharding.reshard import plan_reshard


class Emitter(Graph):
    def __init__(self) -> None:
        super().__init__(prefix="r")
        # Every other layout in which a value already exists.
        self.copies: dict[Val, dict[Layout, Val]] = {}

    def emit(
        self,
        op: Op,
        operands: Sequence[Val],
        layout: Layout,
        *,
        dtype: DataType | None = None,
        shape: Sequence[int] | None = None,
        like: Val | None = None,
    ) -> Val:
        """Adds an op whose result is like its first operand, except as given."""
        result = self.like(like or operands[0], shape=shape, dtype=dtype, layout=layout, name=self.new_name())
        self.fusion.add_expr(Application(op.bound(*operands), op.factors(*operands), self.origin), operands, [result])
        return result

    def cast(self, val: Val, dtype: DataType) -> Val:
        return val if val.dtype is dtype else self.emit(Cast(dtype), [val], val.layout, dtype=dtype)

    def combined(self, op: Op, val: Val, other: Val) -> Val:
        """Applies a pointwise op to two values, and gives a result with the shape, dtype and layout of `val`."""
        return self.cast(self.emit(op, [val, other], val.layout, dtype=op.dtypes(val, other)[0]), val.dtype)

    def _without_cuts_of_repeats(self, val: Val, wanted: Layout) -> Val:
        """Replicates the expanded axes that `wanted` cuts otherwise. Their elements are equal, so nothing is sent."""
        layout = val.layout
        for axis, cut in cuts(layout).items():
            if val.broadcast[cut.dim] and wanted.mesh == layout.mesh and wanted.at(axis) != cut:
                layout = layout.placing(axis, Replicate())
        if layout == val.layout or not all(all(val.layout.local_shape(val.shape, rank)) for rank in layout.mesh.ranks):
            return val
        return self.emit(Expand(tuple(val.shape)), [val], layout)

    def moved(self, val: Val, layout: Layout) -> Val:
        if val.is_scalar or val.layout == layout:
            return val
        copies = self.copies.setdefault(val, {})
        if layout not in copies:
            val = self._without_cuts_of_repeats(val, layout)
            for step, after in plan_reshard(val.shape, val.layout, layout):
                if after not in copies:
                    copies[after] = self.emit(step, [val], after)
                val = copies[after]
            copies[layout] = val if val.layout == layout else self.emit(Set(copies=False), [val], layout)
        return copies[layout]
