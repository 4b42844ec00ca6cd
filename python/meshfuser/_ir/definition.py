"""A program as the user wrote it: ops in global shapes, some of which are open, and annotations."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from meshfuser._core import Cut, DataType, DeviceMesh, Expr, IterType, Layout, Symbols, Val, Window
from meshfuser._ir.extents import Size
from meshfuser._ir.factors import Factor
from meshfuser._ir.graph import Graph

# Limits, far above real use.
MAX_VALUES, MAX_AXES = 500_000, 32
_ids = itertools.count()


def _without_reductions(val: Val, cut: Cut) -> Cut:
    return cut.on(sum(axis.type is not IterType.reduction for axis in val.domain.logical[: cut.dim]))


class Definition(Graph):
    """Holds a program and its annotations, which are on its values.

    A mesh in a value's `layout` marks the value as fixed, and its scheduled `domain` says how it is sharded.
    """

    def __init__(self) -> None:
        super().__init__()
        # The producers that rfactor made of a result. They only say how its op's work is divided.
        self.rfactors: dict[Val, list[Val]] = {}
        # Rises with each change, so that no plan outlives the definition it was made from.
        self.version = 0
        self.is_class_api = False  # where nvFuser's two APIs differ, which one it was written for
        self.is_from_torch = False  # then only its inputs and its Place ops say how anything lies
        self.symbols: Symbols | None = None  # those of a trace, if its sizes are symbolic
        self.id = next(_ids)
        self.input_positions: dict[Val, int] = {}
        # What a frontend was told of each input, to print it again. Plans go by the tensors that really come.
        self.input_notes: dict[Val, dict[str, object]] = {}

    def _require_room(self) -> None:
        if self.fusion.val_count >= MAX_VALUES:
            raise RuntimeError(
                f"a program has at most {MAX_VALUES:,} tensors and scalars. Compile a part, and call it in a loop"
            )

    def tensor(self, dtype: DataType, axes: Iterable[Factor], name: str | None = None) -> Val:
        self._require_room()
        if len(axes := list(axes)) > MAX_AXES:
            raise RuntimeError(f"a tensor has at most {MAX_AXES} axes, but this one would have {len(axes)}. Merge some")
        return super().tensor(dtype, axes, name)

    def scalar(self, dtype: DataType, name: str | None = None) -> Val:
        self._require_room()
        return super().scalar(dtype, name)

    def add_input(self, val: Val) -> Val:
        self.version += 1
        self.input_positions[val] = len(self.input_positions)
        self.fusion.add_input(val)
        return val

    def meshes(self) -> list[tuple[Val, DeviceMesh]]:
        vals = map(self.fusion.val, range(self.fusion.val_count))
        return [(val, val.layout.mesh) for val in vals if val.layout.mesh]

    def ranks(self, arrivals: Iterable[Layout] = ()) -> set[int]:
        """Gives the ranks that its annotations and ops name, and those of the DTensors that it is given."""
        meshes = {mesh for _, mesh in self.meshes()} | {layout.mesh for layout in arrivals}
        layouts = (getattr(expr.call.op, "result_layout", None) for expr in self.fusion.live_exprs())
        return {rank for mesh in meshes.union(layout.mesh for layout in layouts if layout) for rank in mesh.ranks}

    def depth_first(self) -> list[Expr]:
        """Lists the live ops depth first from the outputs, so that their order of definition does not matter."""
        order: dict[Expr, None] = {}
        stack = [(val.definition, False) for val in reversed(self.fusion.outputs)]
        while stack:
            expr, is_ready = stack.pop()
            if expr is not None and is_ready:
                order[expr] = None
            elif expr is not None and expr not in order:
                stack += [(expr, True), *((val.definition, False) for val in reversed(expr.inputs))]
        return list(order)

    def shaping_inputs(self) -> list[int]:
        """Lists the positions of the scalar inputs that decide a shape, and so are part of a plan's key."""
        needed: set[Val] = set()
        for expr in reversed(self.fusion.live_exprs()):
            needed.update(self.fusion.val(ref.id) for ref in expr.call.op.refs())
            if not isinstance(expr.call.op, Size) and needed.intersection(expr.outputs):
                needed.update(expr.inputs)
        return [position for position, val in enumerate(self.fusion.inputs) if val in needed]

    def title(self, val: Val) -> str:
        """Gives the words by which errors refer to `val`."""
        return f"input {self.input_positions[val]} ({val})" if val in self.input_positions else str(val)

    @contextmanager
    def about(self, val: Val) -> Iterator[None]:
        """Puts the title of `val` before any error that the IR raises about its annotations."""
        try:
            yield
        except RuntimeError as error:
            raise RuntimeError(f"{self.title(val)} {error}") from None

    def _cuts(self, val: Val, holder: Val, extents: Sequence[int], reduced: bool) -> list[tuple[int, Cut]]:
        with self.about(holder):
            return holder.domain.cuts(extents, holder.layout.mesh or val.layout.mesh, reduced)

    def layout(self, val: Val, extents: Sequence[int]) -> Layout:
        """Gives the layout that `val`'s loop domain means, when its logical domain has these extents."""
        layout = Layout(val.layout.mesh)
        for axis, cut in self._cuts(val, val, extents, reduced=False):
            layout = layout.placing(axis, _without_reductions(val, cut))
        return layout

    def stream(self, val: Val, extents: Sequence[int]) -> Window | None:
        with self.about(val):
            window = val.domain.stream(extents)
        return window and window.cutting(_without_reductions(val, window.cut))

    def reduction_cuts(self, val: Val, extents: Sequence[int]) -> dict[int, Cut]:
        """Gives the cuts of `val`'s reduced axes, by mesh axis. A cut's dim is a position in the logical domain."""
        holders = (val, *self.rfactors.get(val, ()))
        return {axis: cut for holder in holders for axis, cut in self._cuts(val, holder, extents, reduced=True)}
