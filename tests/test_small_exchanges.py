"""Along a sharded axis, ops exchange partial results and not the tensor, and pending reductions are merged."""

import pytest
import torch
import torch.nn.functional as F

from meshfuser import DataType, DeviceMesh, ops
from support.programs import define, shards, split
from support.ranks import check_sharded, run_ranks

LINE = DeviceMesh(range(3))


def cross_entropy(logits, labels):
    shifted = logits - ops.max(logits, [1], True)
    picked = ops.take_along_axis(shifted, ops.broadcast(labels, [False, True]), 1)
    return ops.sum(ops.log(ops.sum(ops.exp(shifted), [1], True)) - picked) / logits.size(0)


def softmax(x):
    e = ops.exp(x - ops.max(x, [1], True))
    return e / ops.sum(e, [1], True)


ALONG_THE_SHARDS = {
    "variance": (lambda x, _: ops.var(x, [1]), lambda x, _: x.var(1)),
    "softmax": (lambda x, _: softmax(x), lambda x, _: x.softmax(1)),
    "argmax": (lambda x, _: ops.argmax(x, 1), lambda x, _: x.argmax(1)),
    "top 1": (lambda x, _: ops.topk(x, 1), lambda x, _: tuple(x.topk(1))),
    "cumsum": (lambda x, _: ops.cumsum(x, 1), lambda x, _: x.cumsum(1)),
    "cummax": (lambda x, _: ops.cummax(x, 1), lambda x, _: x.cummax(1).values),
    "embedding": (lambda x, i: ops.embedding_fwd(i, ops.permute(x, [1, 0])), lambda x, i: F.embedding(i, x.t())),
    "cross-entropy": (cross_entropy, F.cross_entropy),
}


@pytest.mark.parametrize("columns", [2, 301])
@pytest.mark.parametrize("name", ALONG_THE_SHARDS)
def test_only_partial_results_are_exchanged(name, columns):
    ours, oracle = ALONG_THE_SHARDS[name]
    whole = torch.randn(4, columns), torch.randint(columns, (4,))

    def annotated(x, labels):
        return ours(split(x, LINE, 1), labels)

    def sizes(rank):
        fd = define(annotated, *whole, static=True)
        return [collective.bytes for collective in fd.plan(shards(fd, *whole)).collectives]

    check_sharded(annotated, oracle, *whole)
    assert 0 < max(run_ranks(1, sizes)[0]) <= 64


def row_parallel(x, w):
    return ops.matmul(x, split(w, LINE, 0))


@pytest.mark.parametrize(
    ("combine", "reductions"),
    [
        (lambda a, b: a + b, 1),
        (lambda a, b: (a + b) * 3 - b / 2, 1),
        (lambda a, b: -a * 2 - b + 1, 1),
        (lambda a, b: a + 1 + b, 2),
        (lambda a, b: a * b, 2),
        (lambda a, b: abs(a) + b, 2),
        (lambda a, b: (a + b, abs(a)), 2),
    ],
)
def test_pending_sums_merge_only_through_linear_ops(op_by_op, combine, reductions):
    collectives, _ = check_sharded(
        lambda x, v, w: combine(row_parallel(x, v), row_parallel(x, w)),
        lambda x, v, w: combine(x @ v, x @ w),
        *torch.randn(3, 7, 7),
    )
    assert collectives == ["all_reduce"] * reductions


def test_a_pending_sum_is_reduced_after_it_shrinks():
    x, w = torch.randn(2, 9, 9)
    fd = define(lambda x, w: ops.sum(ops.permute(row_parallel(x, w), [1, 0]) * 2), x, w, static=True)
    assert [collective.bytes for collective in fd.plan([x, w[:3]]).collectives] == [4]


def test_a_pending_sum_is_resolved_before_it_is_rounded(op_by_op):
    def ours(x, y):
        return ops.cast(ops.sum(split(x, LINE, 0), [0]), DataType.Int) + ops.cast(
            ops.sum(split(y, LINE, 0), [0]), DataType.Int
        )

    x = torch.full((3, 2), 0.75)
    assert check_sharded(ours, lambda x, y: x.sum(0).long() + y.sum(0).long(), x, x)[0] == ["all_reduce"] * 2
