"""Propagation and resharding, with all ranks in this process."""

import itertools

import pytest
import torch

from meshfuser import DataType, DeviceMesh, ops
from support.programs import X, Y, assert_matches, define, shards, split
from support.ranks import check_sharded as check
from support.ranks import run_ranks

LINE, SQUARE = DeviceMesh(range(3)), DeviceMesh(torch.arange(4).view(2, 2))


def test_an_output_with_no_mesh_is_inferred_and_one_with_a_mesh_is_gathered():
    x = torch.randn(7, 2)
    assert check(lambda x: ops.relu(split(x, LINE, 0)), torch.relu, x) == ([], "[7@x, 2]")
    assert check(lambda x: split(ops.relu(split(x, LINE, 0)), LINE), torch.relu, x) == (
        ["all_gather"],
        "[7, 2]",
    )


def test_a_replicated_operand_is_sliced():
    assert check(lambda a, b: a + split(b, LINE, 1), torch.add, *torch.randn(2, 4, 5)) == ([], "[4, 5@x]")


def test_the_first_of_equally_parallel_operands_wins():
    result = check(lambda a, b: split(a, LINE, 0) * split(b, LINE, 1), torch.mul, *torch.randn(2, 4, 5))
    assert result == (["all_to_all"], "[4@x, 5]")


def test_matmul_follows_its_right_operand():
    result = check(lambda a, b: ops.matmul(split(a, LINE, 0), split(b, LINE, 1)), torch.matmul, *torch.randn(2, 6, 6))
    assert result == (["all_gather"], "[6, 6@x]")


def test_the_backward_step_shards_outputs_too():
    def ours(a, b):
        h = ops.neg(split(a, LINE))
        return h, h + split(b, LINE, 0)

    assert check(ours, lambda a, b: (-a, b - a), *torch.randn(2, 6, 2)) == ([], "[6@x, 2] [6@x, 2]")


def test_a_pinned_intermediate_is_gathered_there():
    def ours(x):
        return ops.neg(split(ops.relu(split(x, LINE, 0)), LINE))

    assert check(ours, lambda x: -x.relu(), torch.randn(6)) == (["all_gather"], "[6]")


def test_consumers_share_one_gather():
    def ours(x, a, b):
        return ops.linear(split(x, LINE, 0), split(a, LINE, 0)), ops.linear(x, split(b, LINE, 0))

    assert check(ours, lambda x, a, b: (x @ a.t(), x @ b.t()), *torch.randn(3, 6, 6))[0] == ["all_gather"]


@pytest.mark.parametrize("rows", [2, 4, 9])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.bool])
def test_reductions_over_uneven_and_empty_shards(rows, dtype):
    def ours(x):
        return [
            reduce(split(x, LINE, 0) if reduce is ops.sum else x, [0])
            for reduce in (ops.sum, ops.prod, ops.max, ops.min)
        ]

    x = (torch.randn(rows, 5) * 2 - 1).to(dtype)
    result = check(ours, lambda x: (x.sum(0), x.prod(0), x.amax(0), x.amin(0)), x)
    assert result == (["all_reduce"] * 4, "[5] [5] [5] [5]")


def test_variance_divides_by_the_global_count():
    result = check(lambda x: ops.var_mean(split(x, LINE, 1), [1]), lambda x: torch.var_mean(x, 1), torch.randn(2, 7))
    assert result[0] == ["all_reduce"] * 2


def test_partial_sums_of_halves_do_not_overflow():
    x = torch.tensor([60000, 60000, 1, 1, -60000, -60000], dtype=torch.float16)
    check(lambda x: ops.sum(split(x, LINE, 0)), lambda x: x.double().sum().half(), x)


def test_a_sharded_axis_of_extent_one_is_gathered_before_it_stretches():
    result = check(lambda a, b: split(a, LINE) + split(b, LINE, 0), torch.add, torch.randn(4), torch.randn(1))
    assert result == (["all_gather"], "[4]")


def test_an_expanded_operand_takes_the_local_extent():
    def ours(x, row):
        return split(x, LINE, 0) + ops.broadcast_in_dim(row, [7, 2], [1])

    assert check(ours, torch.add, torch.randn(7, 2), torch.randn(2)) == ([], "[7@x, 2]")


@pytest.mark.parametrize(
    ("before", "axis", "after", "expected"),
    [
        ([2, 12], 1, [2, 6, 2], ([], "[2, 6@x, 2]")),
        ([2, 6, 2], 1, [2, 12], ([], "[2, 12@x]")),
        ([2, 6], 1, [12], ([], "[12@x(%6/2)]")),
        ([2, 12], 1, [2, 4, 3], (["all_gather"], "[2, 4, 3]")),
    ],
)
def test_reshape_keeps_a_sharding_when_the_data_is_in_place(before, axis, after, expected):
    assert (
        check(lambda x: ops.reshape(split(x, LINE, axis), after), lambda x: x.view(after), torch.randn(before))
        == expected
    )


def test_fused_qkv_with_nine_heads_on_two_ranks_needs_no_collective():
    def ours(qkv):
        qkv.set_device_mesh(DeviceMesh(range(2)))
        qkv.outer_split(1, 3).inner_split(2, 4).outer_split(2, 2).axis(2).parallelize(X)
        q, k, v = (ops.slice(qkv, [0, 36 * i], [2, 36 * i + 36]) for i in range(3))
        return ops.reshape(q, [2, 9, 4]), ops.cat([v, k], 1)

    def oracle(qkv):
        q, k, v = qkv.chunk(3, 1)
        return q.reshape(2, 9, 4), torch.cat([v, k], 1)

    assert check(ours, oracle, torch.randn(2, 108), ranks=2) == ([], "[2, 9@x, 4] [2, 72@x(%36/20)]")


def test_slicing_across_shards_gathers():
    result = check(lambda x: ops.slice(split(x, LINE, 0), [1], [5]), lambda x: x[1:5], torch.randn(6))
    assert result == (["all_gather"], "[4]")


def nested(tensor):
    split(tensor, SQUARE, 0, Y)
    return split(tensor, SQUARE, 1, X)


PLACEMENTS = {
    "whole": lambda t: split(t, SQUARE),
    "rows on x": lambda t: split(t, SQUARE, 0),
    "columns on y": lambda t: split(t, SQUARE, 1, Y),
    "dealt": lambda t: split(t, SQUARE, 1, inner=True),
    "blocks": lambda t: split(split(t, SQUARE, 1, X), SQUARE, 0, Y),
    "blocks, transposed": lambda t: split(split(t, SQUARE, 1, Y), SQUARE, 0, X),
    "nested": nested,
    "three ranks, shuffled": lambda t: split(t, DeviceMesh([3, 0, 2]), 0),
    "one rank": lambda t: split(t, DeviceMesh([1])),
}


@pytest.mark.parametrize(("source", "destination"), list(itertools.product(PLACEMENTS, repeat=2)))
@pytest.mark.sampled
def test_any_layout_to_any_layout(op_by_op, source, destination):
    def ours(x):
        PLACEMENTS[source](x)
        return PLACEMENTS[destination](ops.set(x)), PLACEMENTS[destination](
            ops.sum(ops.broadcast(x, [False] * 2 + [True]), [2])
        )

    for shape in [(9, 5), (1, 2)]:
        collectives, _ = check(ours, lambda x: (x, x), torch.randn(shape), ranks=4)
        assert not collectives or source != destination


def test_a_pipeline_sends_between_stage_meshes():
    def ours(x, first, second):
        h = ops.matmul(x, split(first, DeviceMesh([0, 1]), 0))
        return ops.matmul(ops.set(h), split(second, DeviceMesh([2, 3]), 1))

    result = check(ours, lambda x, a, b: x @ a @ b, *torch.randn(3, 5, 5), ranks=4)
    assert result == (["all_reduce", "send_recv"], "[5, 5@x]")


def test_uneven_shards_of_a_dynamic_extent_take_global_shapes():
    x = torch.randn(7, 2)

    def on_rank(rank):
        fd = define(lambda x: ops.sum(split(x, LINE, 0), [0]) / ops.cast(x.size(0), DataType.Float), x)
        return fd.execute(shards(fd, x), global_shapes=[x.shape])

    for results in run_ranks(3, on_rank):
        assert_matches(results, x.mean(0))


def test_a_plan_needs_no_other_rank_and_names_its_causes():
    fd = define(lambda x, w: ops.linear(x, split(w, DeviceMesh(range(64)), 1)), torch.ones(8, 128), torch.ones(4, 128))
    plan = fd.plan([torch.ones(8, 128), torch.ones(4, 2)])
    (collective,) = plan.collectives
    assert (collective.kind, collective.bytes, collective.mesh_axes) == ("all_reduce", 128, ("x",))
    assert collective.cause.startswith("tv1, annotated at programs.py:")
    assert "tv1: f32[4, 128@x] = input" in str(plan) and str(collective) in str(plan)


def test_a_sharded_expanded_axis_is_never_sent():
    def ours(x, row):
        return split(x, LINE, 0) + split(ops.broadcast_in_dim(row, [6, 2], [1]), LINE, 0)

    assert check(ours, torch.add, torch.randn(6, 2), torch.randn(2)) == ([], "[6@x, 2]")
