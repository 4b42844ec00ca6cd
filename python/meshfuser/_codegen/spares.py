"""The launches that a program may need when its outermost size changes, so that one compile covers them all."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from meshfuser._codegen.kernel import Launch, generate
from meshfuser._codegen.tiling import Buffers, Target
from meshfuser._loops.columns import can_run
from meshfuser._loops.matmuls import MatmulProblem, matmul_of
from meshfuser._loops.nest import Axis, Form, Nest, Node, Nodes, index_of, rewritten

# Targets choose by powers of two, and by whether a vector divides the extent.
_EXTENTS = sorted({2**power + odd for power in range(1, 21) for odd in (0, 1)})
FEW_AND_MANY_ROWS = 2, 2**30  # of a matrix product


def _with_other_rows(nest: Nest, matmul: Node, target: Target) -> Iterator[Nest]:
    for rows in FEW_AND_MANY_ROWS if matmul.detail.rows > 1 else ():
        if target.multiplies(other := replace(matmul.detail, rows=rows)):

            def override(node: Node, other: MatmulProblem = other) -> Node | None:
                return replace(node, detail=other) if node.form is Form.MATMUL else None

            yield replace(nest, stores=rewritten(nest.stores, {}, Nodes(), override))


def _resized(nest: Nest, target: Target) -> Iterator[Nest]:
    def reach(axis: Axis) -> int:
        return max(abs(index.step(axis)) for _, index in nest.accesses())

    if matmul := matmul_of(nest):
        yield from _with_other_rows(nest, matmul, target)
    if matmul or not nest.axes:
        return
    outermost = max(nest.axes, key=reach)
    for axis in map(Axis, _EXTENTS):
        parallel, reduced = (
            tuple(axis if a is outermost else a for a in axes) for axes in (nest.parallel, nest.reduced)
        )
        resized = Nest(parallel, reduced, rewritten(nest.stores, {outermost: index_of(axis)}, Nodes()))
        if can_run(resized):
            yield resized


def spare_launches(nests: Iterable[tuple[Nest, Buffers]], target: Target) -> list[Launch]:
    spares: dict[str, Launch] = {}
    for nest, buffers in nests:
        own = generate(nest, target, buffers).launches
        if any(launch.name not in spares for launch in own):
            others = (
                launch for other in _resized(nest, target) for launch in generate(other, target, buffers).launches
            )
            spares.update((launch.name, launch) for launch in (*own, *others))
    return list(spares.values())
