"""The other launches that a loop nest may need when its outermost size changes, so that one compile covers them."""

from collections.abc import Iterator, Mapping

from meshfuser._codegen.kernel import Generated, Launch, generate
from meshfuser._codegen.tiling import Buffers, Target
from meshfuser._loops.nest import Axis, Nest, Nodes, index_of, rewritten
from meshfuser._lowering.steps import Fused

# Targets choose by powers of two, and by whether a vector divides the extent.
_EXTENTS = sorted({2**power + odd for power in range(1, 21) for odd in (0, 1)})
_covered: set[str] = set()


def _resized(nest: Nest) -> Iterator[Nest]:
    def reach(axis: Axis) -> int:
        return max(abs(index.step(axis)) for _, index in nest.accesses())

    outermost = max(nest.axes, key=reach, default=None)
    for axis in map(Axis, _EXTENTS if outermost else ()):
        parallel, reduced = (
            tuple(axis if a is outermost else a for a in axes) for axes in (nest.parallel, nest.reduced)
        )
        yield Nest(parallel, reduced, rewritten(nest.stores, {outermost or axis: index_of(axis)}, Nodes()))


def spare_launches(kernels: Mapping[Fused, Generated], target: Target, buffers: Buffers) -> list[Launch]:
    spares: dict[str, Launch] = {}
    for step, kernel in kernels.items():
        if kernel.launches[0].name not in _covered:
            variants = [generate(nest, target, buffers).launches for nest in _resized(step.nest)]
            _covered.update(launches[0].name for launches in [kernel.launches, *variants])
            spares.update((launch.name, launch) for launches in variants for launch in launches)
    return list(spares.values())
