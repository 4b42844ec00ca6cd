"""Cuts a loop where a concatenation or a padding changes its source, so that no element has to test for one.

For `cat([a, b])` of 32 elements each, a loop of 64 steps that chooses between `a` and `b` becomes a loop of 32 steps
that stores both. Pieces of unequal lengths become nests of their own.
"""

import itertools
from collections import defaultdict
from dataclasses import replace

from meshfuser._base.symbols import may_reach
from meshfuser._core import DataType
from meshfuser._loops.builder import BOTH, CHOICE, WITHIN
from meshfuser._loops.nest import Axis, Form, Index, Nest, Node, Nodes, Store, index_of, points, rewritten

WORTH_A_LAUNCH = 1 << 14  # points
MAX_NESTS = 6
MAX_NODES = 400


def _boundaries(nest: Nest, axis: Axis) -> list[int]:
    """Lists the positions along `axis` at which a range test changes its answer, and both ends."""
    found = {0, axis.extent}
    for node in nest.nodes:
        if node.detail == WITHIN:
            position, limit = node.operands
            index = position.index
            if index.bounds and index.axes[:1] == [axis] and (step := index.step(axis)) > 0:
                found.update(-((index.offset - bound) // step) for bound in (0, limit.detail))
    return sorted(at for at in found if 0 <= at <= axis.extent)


def _decided(node: Node, nodes: Nodes) -> Node | None:
    """Gives something simpler for a node whose range test is known to hold, or to fail."""
    true, false = (nodes.make(Form.CONSTANT, DataType.Bool, value) for value in (1, 0))
    operands = node.operands
    if node.detail == WITHIN and (answer := operands[0].index.is_within(operands[1].detail)) is not None:
        return true if answer else false
    if node.detail == BOTH and node.dtype is DataType.Bool:
        for known, other in (operands, operands[::-1]):
            if known in (true, false):
                return other if known is true else false
    if node.detail == CHOICE and operands[0] in (true, false):
        chosen = operands[1 if operands[0] is true else 2]
        return chosen if chosen.dtype is node.dtype else None
    if node.form is Form.LOAD and operands == (true,):
        return nodes.make(Form.LOAD, node.dtype, node.detail, index=node.index)
    return None


def _piece(nest: Nest, axis: Axis, starts: list[int], length: int) -> Nest:
    """Makes one nest for the stretches of `axis` that have this length."""
    nodes = Nodes()
    stores: list[Store] = []
    short = [Axis(length)] if length > 1 else []
    for start in starts:
        meaning = {axis: (index_of(short[0]) if short else Index()) + start}
        stores += rewritten(nest.stores, meaning, nodes, lambda node: _decided(node, nodes))
    parallel = itertools.chain.from_iterable(short if other is axis else [other] for other in nest.parallel)
    return replace(nest, parallel=tuple(parallel), stores=tuple(stores))


def _cut(nest: Nest, axis: Axis) -> list[Nest]:
    starts = defaultdict(list)
    for start, end in itertools.pairwise(_boundaries(nest, axis)):
        if end > start:  # two symbols may be equal
            starts[end - start].append(start)
    if starts == {axis.extent: [0]}:
        return [nest]
    return [_piece(nest, axis, some, length) for length, some in starts.items()]


def pieces(nest: Nest) -> list[Nest]:
    """Gives nests that together do the work of `nest`, with fewer range tests."""
    most = MAX_NESTS if may_reach(points(nest.axes), WORTH_A_LAUNCH) else 1
    nests = [nest]
    for axis in nest.parallel:
        cut = [piece for whole in nests for piece in _cut(whole, axis)]
        if len(cut) <= most and all(len(piece.nodes) <= MAX_NODES for piece in cut):
            nests = cut
    return nests
