"""Stream loops, the overlap of collectives with products, and how long buffers live."""

import weakref

import pytest
import torch
import torch.nn.functional as F

import fsdp
from meshfuser import DeviceMesh, ParallelType, ops
from support.programs import X, assert_matches, define, shards, split
from support.ranks import Mailboxes, check_sharded, run_ranks

LINE = DeviceMesh(range(3))


def chunked(tensor, axis, count):
    tensor.outer_split(axis, count).axis(axis).parallelize(ParallelType.stream)
    return tensor


def products(function, oracle, *inputs):
    fd = define(function, *inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        results = fd.execute(inputs)
    assert_matches(results, oracle(*inputs))
    return [event.input_shapes for event in profile.events() if event.name == "aten::mm"]


def test_a_stream_on_the_result_chunks_the_product():
    inputs = torch.randn(5, 7), torch.randn(7, 6)
    assert (
        products(lambda a, b: chunked(ops.matmul(a, b), 1, 3), torch.matmul, *inputs) == [[[5, 7], [7, 2], [5, 2]]] * 3
    )


def test_a_stream_on_an_input_runs_through_a_chain_chunk_by_chunk():
    def ours(x, v, w, bias):
        return ops.linear(ops.relu(ops.linear(chunked(x, 0, 2), v, bias)), w)

    inputs = torch.randn(6, 4), torch.randn(5, 4), torch.randn(7, 5), torch.randn(5)
    shapes = products(ours, lambda x, v, w, bias: F.linear(x, v, bias).relu() @ w.T, *inputs)
    assert shapes == [[[3, 4], [4, 5], [3, 5]], [[3, 5], [5, 7], [3, 7]]] * 2


def test_a_stream_along_an_expanded_weight_whose_bias_is_added_later():
    def ours(x, row, bias):
        weight = ops.expand(ops.broadcast(row, [True, False]), [6, 4])
        return chunked(ops.linear(split(x, LINE, 1), weight, bias), 1, 3)

    def theirs(x, row, bias):
        return F.linear(x, row.expand(6, 4), bias)

    assert check_sharded(ours, theirs, torch.randn(5, 4), torch.randn(4), torch.randn(6))[0] == ["all_reduce"] * 3


def test_streams_on_different_axes_make_two_loops():
    def ours(x, v, w):
        return chunked(ops.matmul(ops.matmul(x, chunked(v, 1, 2)), w), 0, 2)

    shapes = products(ours, lambda x, v, w: x @ v @ w, torch.randn(4, 3), torch.randn(3, 10), torch.randn(10, 7))
    assert shapes == [[[4, 3], [3, 5], [4, 5]]] * 2 + [[[2, 10], [10, 7], [2, 7]]] * 2


def gather_then_linear(ring):
    def function(x, w):
        gathered = chunked(split(ops.set(split(x, LINE, 0)), LINE), 0, 3)
        if ring:
            gathered.swizzle1d(0, X)
        return ops.linear(gathered, split(w, LINE, 0))

    return function


def linear_then_reduce(x, w):
    return ops.linear(split(chunked(x, 0, 3), LINE, 2), split(w, LINE, 1), ops.full([9], 0, x.dtype()))


@pytest.mark.parametrize(
    ("function", "collectives", "order"),
    [
        (
            gather_then_linear(ring=False),
            ["all_gather"] * 3,
            "all_gather start linear finish start linear finish linear",
        ),
        (gather_then_linear(ring=True), ["send_recv"] * 2, "start linear finish start linear finish linear"),
        (linear_then_reduce, ["all_reduce"] * 3, "linear start linear finish start linear finish all_reduce"),
    ],
)
def test_collectives_overlap_with_the_products_of_other_chunks(function, collectives, order):
    whole = torch.randn(8, 6), torch.randn(9, 6)
    assert check_sharded(function, F.linear, *whole)[0] == collectives

    def steps(rank):
        fd = define(function, *whole, static=True)
        calls = [
            step.expr.call.op.name for step in fd.plan(shards(fd, *whole))._lowered.host.steps if hasattr(step, "expr")
        ]
        return " ".join(call.split()[0] for call in calls)

    assert run_ranks(3, steps) == [order] * 3


def attention_by_sequence(query, key, value):
    output, logsumexp, *_ = ops.sdpfa_fwd(*(split(x, LINE, 2) for x in (query, key, value)), is_causal=True)
    split(logsumexp, LINE, 2)
    return split(output, LINE, 2)


@pytest.mark.parametrize("ring", [False, True])
@pytest.mark.parametrize(
    ("ours", "theirs", "count"),
    [
        (lambda x: split(ops.cumsum(x, 2), LINE, 2), lambda x: x.cumsum(2), 1),
        (lambda x: split(ops.topk(split(x, LINE, 2), 2, 2, sorted=True)[0], LINE), lambda x: x.topk(2, 2).values, 1),
        (attention_by_sequence, lambda *operands: F.scaled_dot_product_attention(*operands, is_causal=True), 3),
    ],
    ids=["scan", "topk", "attention"],
)
def test_ranks_that_finish_an_op_together_are_at_the_same_chunk(op_by_op, ours, theirs, count, ring):
    def function(*operands):
        result = chunked(ours(*operands), 0, 3)
        if ring:
            result.swizzle1d(0, X)
        return result

    collectives, _ = check_sharded(function, theirs, *torch.randn(count, 6, 2, 37, 8))
    assert collectives and "send_recv" not in collectives


def test_a_whole_axis_can_be_a_stream():
    def ours(x, w):
        x.set_device_mesh(LINE)
        x.axis(0).parallelize(X)
        out = split(ops.linear(x, w), LINE)
        out.axis(0).parallelize(ParallelType.stream)
        return out

    assert check_sharded(ours, F.linear, torch.randn(3, 2, 4), torch.randn(5, 4)) == (["all_gather"] * 3, "[3, 2, 5]")


def test_fsdp_holds_one_gathered_weight_and_the_one_being_fetched(monkeypatch):
    monkeypatch.setattr(fsdp, "LAYERS", 6)
    buffers, most = {"all_gather": [], "reduce_scatter": []}, {}

    def watch(name):
        call = getattr(Mailboxes, name)

        def watched(self, source, result, *args, **kwargs):
            if self.rank == 0 and source.is_floating_point():  # not the ranks' checks
                buffers[name].append(weakref.ref((result if name == "all_gather" else source).untyped_storage()))
                most[name] = max(most.get(name, 0), sum(buffer() is not None for buffer in buffers[name]))
            return call(self, source, result, *args, **kwargs)

        monkeypatch.setattr(Mailboxes, name, watched)

    watch("all_gather"), watch("reduce_scatter")
    examples = [
        run_ranks(2, lambda rank, me=me: fsdp.build(DeviceMesh(range(2))) if rank == me else None)[me]
        for me in range(2)
    ]
    run_ranks(2, lambda rank: assert_matches(examples[rank][0].execute(examples[rank][1]), examples[rank][2]))
    assert len(buffers["all_gather"]) == 10
    assert most["all_gather"] == 2 and most["reduce_scatter"] <= 2


@pytest.mark.parametrize(("step", "added"), [(lambda x: x + 1, 10_000), (lambda x: ops.permute(x, [1, 0]), 0)])
@pytest.mark.slow
def test_a_chain_of_ten_thousand_ops_hits_no_recursion_limit(step, added):
    def chain(x):
        x = split(x, DeviceMesh([0]), 0)
        for _ in range(10_000):
            x = step(x)
        return x

    x = torch.arange(12.0).view(3, 4)
    fd = define(chain, x)
    assert_matches(fd.execute([x]), x + added)
    assert repr(fd).count("fd.ops.") == 10_000
