"""The native IR: domains, meshes and shard arithmetic."""

import gc
import itertools
import math
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from meshfuser import FusionDefinition, ParallelType, ops
from meshfuser._core import Cut, DeviceMesh, IterType, Layout, Partial, TensorDomain


def line(size):
    return DeviceMesh(range(size), [size])


def owned(layout, shape, dim=0):
    return [[i for run in layout.region(shape, rank)[dim] for i in range(*run)] for rank in layout.mesh.ranks]


def domain(*extents, reduced=()):
    return TensorDomain(
        extents, [IterType.reduction if i in reduced else IterType.iteration for i in range(len(extents))]
    )


def cut_after(extents, parts, axis, *splits):
    loop = domain(*extents)
    for step in splits:
        loop.split(*step) if len(step) == 3 else loop.merge(*step)
    loop.axis(axis).parallel_type = ParallelType.mesh_x
    ((_, cut),) = loop.cuts(extents, line(parts), reduced=False)
    return cut


def test_loop_splits_become_cuts():
    assert cut_after([2], 2, 0) == Cut(0, [], 1)
    assert cut_after([4, 9], 2, 1, (1, 2, False)) == Cut(1, [], 5)
    assert cut_after([9], 2, 1, (0, 2, True)) == Cut(0, [2], 1)
    assert cut_after([9], 2, 1, (0, 2, False), (1, 2, False)) == Cut(0, [5], 3)
    assert cut_after([4, 6], 2, 0, (0, 1), (0, 2, False)) == Cut(0, [], 2)
    # Fused QKV: 3 x 9 heads of 64, with the heads shared out.
    assert cut_after([1728], 2, 1, (0, 3, False), (1, 64, True), (1, 2, False)) == Cut(0, [576], 320)


def test_a_merge_that_no_cut_describes_is_refused():
    with pytest.raises(RuntimeError, match="extents 3 and 4 and cuts the result into blocks of 6"):
        cut_after([3, 4], 2, 0, (0, 1), (0, 2, False))


@pytest.mark.parametrize(("extent", "parts"), list(itertools.product([0, 1, 5, 6, 12], [1, 2, 4])))
def test_the_default_cut_is_torch_chunk(extent, parts):
    chunks = [chunk.tolist() for chunk in torch.arange(extent).chunk(parts)]
    assert owned(Layout(line(parts), [Cut(0)]), [extent]) == chunks + [[]] * (parts - len(chunks))


def test_nested_cuts_by_formula_and_as_dtensor_makes_them():
    square = DeviceMesh(range(4), [2, 2])
    assert list(map(len, owned(Layout(square, [Cut(0), Cut(0, [5], 3)]), [9]))) == [3, 2, 3, 1]
    assert list(map(len, owned(Layout(square, [Cut(0), Cut(0, [5])]), [9]))) == [3, 2, 2, 2]
    assert owned(Layout(line(2), [Cut(0, [3])]), [5]) == [[0, 1, 3], [2, 4]]


@given(st.data())
def test_a_cut_that_survives_a_reshape_leaves_every_element_in_place(data):
    primes = data.draw(st.lists(st.sampled_from([1, 2, 2, 3, 5]), min_size=1, max_size=5))

    def grouping():
        order = data.draw(st.sampled_from([primes, primes[::-1]]))
        ends = sorted({0, len(order), *data.draw(st.lists(st.integers(0, len(order))))})
        return [math.prod(order[a:b]) for a, b in itertools.pairwise(ends)]

    before, after, mesh = grouping(), grouping(), line(data.draw(st.integers(1, 3)))
    dim = data.draw(st.integers(0, len(before) - 1))
    period = data.draw(st.integers(1, before[dim]))
    cut = Cut(dim, [period], -(-period // len(mesh.ranks))).normalized(before[dim])

    def elements(cut, shape):
        numbers = torch.arange(math.prod(shape)).view(shape)
        parts = owned(Layout(mesh, [cut]), shape, cut.dim)
        return [
            numbers.index_select(cut.dim, torch.tensor(part, dtype=torch.long)).flatten().tolist() for part in parts
        ]

    if reshaped := cut.reshaped(before, after):
        assert elements(reshaped, after) == elements(cut, before)


def test_cuts_through_the_usual_reshapes():
    assert Cut(1, [], 384).reshaped([8, 768], [8, 12, 64]) == Cut(1, [], 6)
    assert Cut(1, [], 6).reshaped([8, 12, 64], [8, 768]) == Cut(1, [], 384)
    assert Cut(0, [], 320).reshaped([576], [9, 64]) == Cut(0, [], 5)
    assert Cut(0, [], 288).reshaped([576], [9, 64]) is None
    assert Cut(1, [], 3).reshaped([4, 6], [24]) == Cut(0, [6], 3)
    assert Cut(1, [], 768).reshaped([8, 768], [8, 12, 64]).dim == 1  # on a mesh of one


def test_mesh_axes_count_from_the_end():
    mesh = DeviceMesh(range(6), [2, 3])
    assert mesh.coordinates(4) == [1, 1]
    assert (mesh.peers(4, [-1]), mesh.peers(4, [-2])) == ([3, 4, 5], [1, 4])
    assert (repr(line(2)), repr(mesh)) == ("DeviceMesh{0 1}", "DeviceMesh{{0 1 2} {3 4 5}}")


def test_layouts_print_as_types():
    layout = Layout(DeviceMesh(range(8), [2, 2, 2]), [Cut(1, [6], 3), Partial("sum"), Cut(0)])
    assert layout.describe([8, 18]) == "[8@x, 18@z(%6/3)] sum(y)"


def test_reorder_and_rfactor():
    loop = domain(3, 5, 8, reduced=[2])
    loop.split(-1, 2, False)
    assert repr(loop.rfactor([-1])) == "[3, 5, 2, r{4}]"
    assert repr(loop) == "[3, 5, r{2}]"
    loop.reorder({-1: 0, 0: 2})
    assert repr(loop) == "[r{2}, 5, 3]"
    loop.set_allocation(loop.loop)
    assert loop.memory_order() == [1, 0]


def test_a_used_definition_is_freed():
    with FusionDefinition() as fd:
        fd.add_output(ops.relu(fd.define_tensor([4])))
    fd.execute([torch.ones(4)])
    op = weakref.ref(fd.fusion.outputs()[0]._val.definition.call)
    del fd
    gc.collect()
    assert op() is None
