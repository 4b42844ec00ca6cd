"""Lists the sizes of a call in a row, and makes the arguments of a plan from such a row of numbers or symbols.

The row holds the inputs of the definition's own symbols, the global shapes that the call states, the periods and blocks
of its DTensors' layouts, each tensor's extents and strides, and then the integers that decide a shape.
"""

import itertools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace

from meshfuser._base.strides import Strides, dense_strides, memory_order
from meshfuser._base.symbols import current, is_symbolic
from meshfuser._compiler.inputs import CallOptions, global_shape
from meshfuser._compiler.pipeline import Arguments
from meshfuser._core import Cut, Layout, Symbols
from meshfuser._ir.definition import Definition
from meshfuser._ir.subgraphs import resized
from meshfuser._loops.builder import ON_HOST


def form_and_sizes(signature: tuple[Hashable, ...], options: CallOptions) -> tuple[Hashable, list[int]]:
    """Splits what describes a call into its row of sizes and the rest."""
    stated = options.global_shapes or ()
    sizes = [*options.symbol_values, *itertools.chain.from_iterable(filter(None, stated))]
    layouts = []
    for position, layout in options.arrivals:
        numbers = layout.numbers
        sizes += numbers
        layouts.append((position, layout.with_numbers([1] * len(numbers))))
    ndims = None if options.global_shapes is None else tuple(None if x is None else len(x) for x in stated)
    *rest, packed = signature
    assert isinstance(packed, bytes)
    sizes += memoryview(packed).cast("q")
    return (*rest, *layouts, ndims, replace(options, global_shapes=None, arrivals=(), symbol_values=())), sizes


def symbolic_strides(symbols: Symbols, positions: Sequence[int], now: Strides, shape: Sequence[int]) -> Strides:
    """Gives strides that follow from `shape` where they are dense now, and that are free to vary elsewhere."""
    strides = []
    for position, stride, dense in zip(positions, now, dense_strides(shape, memory_order(now)), strict=True):
        symbol = symbols.input(position)
        strides.append(dense if stride == current(dense) and symbol == dense else symbol)
    return tuple(strides)


class Row:
    """Reads a row of sizes. It makes symbols of those that have `changed`, and of those that go with them."""

    def __init__(self, sizes: Sequence[int], changed: Collection[int] | None) -> None:
        """With None for `changed`, it makes no symbol at all."""
        self.symbols = Symbols(sizes)
        self._sizes, self._changed, self._next = sizes, changed, 0
        self._layouts: dict[Hashable, Layout] = {}

    def _take(self, count: int) -> range:
        self._next += count
        return range(self._next - count, self._next)

    def _has_changed(self, positions: range) -> bool:
        return self._changed is not None and any(position in self._changed for position in positions)

    def _numbers(self, positions: range, varies: bool) -> list[int]:
        if varies and self._changed is not None:
            return list(map(self.symbols.input, positions))
        return list(self._sizes[positions.start : positions.stop])

    def _layout(self, layout: Layout, positions: range, shape: Sequence[int]) -> Layout:
        """Gives a cut of a symbolic extent symbolic numbers, which tensors that are alike share."""
        varies = [isinstance(p, Cut) and is_symbolic(shape[p.dim]) for p in layout.placements]
        if not any(varies):
            return layout.with_numbers(self._numbers(positions, False))
        numbers: list[int] = []
        for cut, is_varying in zip(layout.placements, varies, strict=True):
            if isinstance(cut, Cut):
                numbers += self._numbers(positions[len(numbers) :][: len(cut.periods) + bool(cut.block)], is_varying)
        mine = layout.with_numbers(numbers)
        first = self._layouts.setdefault((tuple(shape), layout), mine)
        return first if first == mine else mine

    def read(self, definition: Definition, checked: Arguments, options: CallOptions) -> tuple[Definition, Arguments]:
        """Gives the definition and its arguments at these sizes.

        `checked` and `options` may come from any call of the same form.
        """
        if definition.symbols:
            inputs = self._numbers(self._take(len(options.symbol_values)), varies=True)
            definition = resized(definition, inputs)
        vals = definition.fusion.inputs
        stated = [None if x is None else self._take(len(x)) for x in options.global_shapes or [None] * len(vals)]
        arrivals = {position: (layout, self._take(len(layout.numbers))) for position, layout in options.arrivals}
        shapes: list[Sequence[int]] = []
        strides: list[Strides] = []
        layouts: dict[int, Layout] = {}
        for position, (val, ndim) in enumerate(zip(vals, checked.ndims, strict=True)):
            extents, steps, whole = self._take(ndim), self._take(ndim), stated[position]
            varies = any(map(is_symbolic, val.shape)) or self._has_changed(extents) or self._has_changed(steps)
            varies |= whole is not None and self._has_changed(whole)
            local = self._numbers(extents, varies)
            shape = None if whole is None else self._numbers(whole, varies)
            if position in arrivals:
                layouts[position] = self._layout(*arrivals[position], shape or val.shape)
            if val.is_scalar:
                shapes.append([])
            else:
                shapes.append(global_shape(definition, val, local, shape, layouts.get(position), checked.rank))
            now = tuple(self._numbers(steps, False))
            if checked.strides[position] == ON_HOST or position in checked.copied:
                strides.append(checked.strides[position])
            elif varies and self._changed is not None:
                strides.append(symbolic_strides(self.symbols, steps, now, local))
            else:
                strides.append(now)
        scalars = dict(checked.scalars)
        for position, number in checked.scalars.items():
            if type(number) is int:
                place = self._take(1)
                (scalars[position],) = self._numbers(place, self._has_changed(place))
        return definition, replace(checked, shapes=shapes, arrivals=layouts, scalars=scalars, strides=strides)
