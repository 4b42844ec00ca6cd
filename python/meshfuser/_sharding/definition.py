"""A program as the user wrote it: ops in global shapes, some of which are open, and annotations."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from meshfuser._core import Cut, DeviceMesh, IterType, Layout, Val
from meshfuser._ops.graph import Graph
from meshfuser._ops.shapes import Size


class Definition(Graph):
    """Annotations are on the values: a mesh in `layout`, which marks one as fixed, and a scheduled `domain`."""

    def __init__(self) -> None:
        super().__init__()
        # The producers that rfactor made of a result. They only say how its op's work is divided.
        self.rfactors: dict[Val, list[Val]] = {}
        # Rises with each change, so that no plan outlives the definition it was made from.
        self.version = 0
        self.input_positions: dict[Val, int] = {}

    def add_input(self, val: Val) -> Val:
        self.version += 1
        self.input_positions[val] = len(self.input_positions)
        self.fusion.add_input(val)
        return val

    def meshes(self) -> list[tuple[Val, DeviceMesh]]:
        vals = map(self.fusion.val, range(self.fusion.val_count))
        return [(val, val.layout.mesh) for val in vals if val.layout.mesh]

    def shaping_inputs(self) -> list[int]:
        """The positions of the scalar inputs that decide a shape, and so are part of a plan's key."""
        needed: set[Val] = set()
        for expr in reversed(self.fusion.live_exprs()):
            needed.update(self.fusion.val(ref.id) for ref in expr.call.op.refs())
            if not isinstance(expr.call.op, Size) and needed.intersection(expr.outputs):
                needed.update(expr.inputs)
        return [position for position, val in enumerate(self.fusion.inputs) if val in needed]

    def title(self, val: Val) -> str:
        """How errors refer to `val`."""
        return f"input {self.input_positions[val]} ({val})" if val in self.input_positions else str(val)

    @contextmanager
    def about(self, val: Val) -> Iterator[None]:
        """Makes `val` the subject of the IR's complaints about its annotations."""
        try:
            yield
        except RuntimeError as error:
            raise RuntimeError(f"{self.title(val)} {error}") from None

    def _cuts(self, val: Val, holder: Val, extents: Sequence[int], reduced: bool) -> list[tuple[int, Cut]]:
        with self.about(holder):
            return holder.domain.cuts(extents, holder.layout.mesh or val.layout.mesh, reduced)

    def layout(self, val: Val, extents: Sequence[int]) -> Layout:
        """The layout that `val`'s loop domain gives it, when its logical domain has these extents."""
        layout = Layout(val.layout.mesh)
        stored = [axis.type is not IterType.reduction for axis in val.domain.logical]
        for axis, cut in self._cuts(val, val, extents, reduced=False):
            layout = layout.placing(axis, cut.on(sum(stored[: cut.dim])))
        return layout

    def reduction_cuts(self, val: Val, extents: Sequence[int]) -> dict[int, Cut]:
        """By mesh axis. A cut's dim is a position in `val`'s logical domain."""
        holders = (val, *self.rfactors.get(val, ()))
        return {axis: cut for holder in holders for axis, cut in self._cuts(val, holder, extents, reduced=True)}
