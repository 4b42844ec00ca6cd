"""Repeated programs as CUDA graphs, on a stand-in for those and on a GPU."""

import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import meshfuser
from meshfuser import FusionDefinition
from meshfuser._ops.checks import Require
from meshfuser._runtime import replay
from support import graphs
from support.programs import assert_matches

CALLS = 8


class Watched:
    """Counts the replays, which every program is made to seem worth."""

    def __init__(self, patch, device):
        self.device, self.replays, run = device, 0, replay._Graph.replay

        def counted(graph, inputs):
            self.replays += 1
            return run(graph, inputs)

        patch.setattr(replay._Graph, "replay", counted)
        patch.setattr(replay, "REPLAY_COST", -100)

    def randn(self, *shape, **options):
        return torch.randn(shape, device=self.device, **options)

    def capture(self, work):
        """Captures a graph as a user would."""
        if self.device == "cpu":
            return graphs.Graphs().capture(work)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            return graph.replay, work()


@pytest.fixture
def on(device, monkeypatch, recwarn):
    if device.device == "cpu":
        graphs.install(monkeypatch)
    yield Watched(monkeypatch, device.device)
    assert not [x for x in recwarn if "CUDA graph" in str(x.message)]


def mlp(x, up, down):
    return F.linear(F.gelu(F.linear(x, up)), down).softmax(-1) + x


@pytest.mark.parametrize("rows", [3, 40])
def test_inputs_are_read_afresh_and_results_are_kept(on, rows):
    compiled, weights = meshfuser.compile(mlp), [on.randn(24, 16), on.randn(16, 24)]
    xs, results, expected = [on.randn(rows, 16) for _ in range(CALLS)], [], []
    for x in xs:
        weights[0].neg_()
        results.append(compiled(x, *weights))
        expected.append(mlp(x, *weights))
    assert_matches(results, expected)
    assert on.replays == CALLS - 1 - replay.RUNS_BEFORE_CAPTURE


def test_weights_that_move_are_noticed_and_then_copied(on):
    compiled, x = meshfuser.compile(mlp), on.randn(3, 16)
    all_weights = [[on.randn(24, 16), on.randn(16, 24)] for _ in range(2)]
    for turn in [0] * CALLS + [1] * 2 * CALLS:
        assert_matches([compiled(x, *all_weights[turn])], mlp(x, *all_weights[turn]))
    before = on.replays
    for weights in all_weights:
        assert_matches([compiled(x, *weights)], mlp(x, *weights))
    assert on.replays == before + 2


def test_numbers_are_not_frozen(on):
    with FusionDefinition() as fd:
        fd.add_output(1 / (fd.define_tensor([-1]) * fd.define_scalar()))
    x = on.randn(5)
    for number in [0.0] * CALLS + [-0.0, 2.0, 3.0] * CALLS:
        assert_matches(fd.execute([x, number]), 1 / (x * number))
    assert on.replays == CALLS - 1 - replay.RUNS_BEFORE_CAPTURE


def test_a_cpu_scalar_is_not_frozen(on):
    compiled, x, scale = meshfuser.compile(torch.mul), on.randn(5), torch.tensor(1.0)
    for _ in range(CALLS):
        assert_matches([compiled(x, scale.add_(1))], x * scale)


@pytest.mark.parametrize("moves", [False, True])
def test_each_write_happens_once(on, moves):
    compiled = meshfuser.compile(lambda total, x: total.add_(x.exp()).sum())
    totals = [on.randn(7) for _ in range(1 + moves)]
    twins = [x.clone() for x in totals]
    for call in range(CALLS):
        x, version = on.randn(7), totals[call % len(totals)]._version
        assert_matches([compiled(totals[call % len(totals)], x)], twins[call % len(totals)].add_(x.exp()).sum())
        assert totals[call % len(totals)]._version > version
    assert_matches(totals, twins)
    assert bool(on.replays) != moves


def test_state_that_is_replaced_now_and_then_is_captured_again(on):
    """This is how a model generates one text after another."""
    compiled, counts = meshfuser.compile(lambda cache, x: cache.add_(x).sum()), []
    with torch.inference_mode():
        for cache in [torch.zeros(7, device=on.device) for _ in range(4)]:
            before = on.replays
            totals = [compiled(cache, torch.ones_like(cache)).item() for _ in range(20)]
            assert totals == list(range(7, 141, 7))
            counts.append(on.replays - before)
    assert counts == [19 - replay.RUNS_BEFORE_CAPTURE] * 4


def test_a_result_that_views_an_input_still_does(on):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True)
        fd.add_output(fd.ops.permute(x, [1, 0]))
        fd.add_output(fd.ops.exp(x))
    for x in [on.randn(3, 4) for _ in range(CALLS)]:
        results = fd.execute([x])
        assert_matches(results, [x.T, x.exp()])
        assert results[0].data_ptr() == x.data_ptr()


def noisy(x):
    return F.dropout(x, 0.5) + torch.rand_like(x)


def test_random_values_are_fresh_and_those_of_plain_runs(on, monkeypatch):
    def draws():
        torch.manual_seed(5)
        compiled = meshfuser.compile(lambda x: noisy(x))
        return torch.stack([compiled(x) for _ in range(CALLS)])

    x = on.randn(50)
    replayed, replays = draws(), on.replays
    monkeypatch.setenv("MESHFUSER_CUDA_GRAPHS", "0")
    assert torch.equal(replayed, draws()) and len(replayed.unique(dim=0)) == CALLS
    assert on.replays == replays > 0


def test_random_values_are_fresh_in_a_users_own_graph(on):
    compiled, x = meshfuser.compile(noisy), on.randn(50)
    for _ in range(CALLS):
        compiled(x)
    run, result = on.capture(lambda: compiled(x))
    draws = torch.stack([(run(), result.clone())[1] for _ in range(3)])
    assert len(draws.unique(dim=0)) == 3


def test_training_with_dropout_lookups_and_checkpoints(on, monkeypatch):
    def block(table, tokens):
        x = F.dropout(F.embedding(tokens, table), 0.2).view(2, 9, 2, 8).transpose(1, 2)
        return F.scaled_dot_product_attention(x, x, x, is_causal=True).tanh()

    def train():
        torch.manual_seed(1)
        compiled, table = meshfuser.compile(lambda *args: block(*args)), on.randn(11, 16, requires_grad=True)
        for tokens in torch.randint(11, (CALLS, 2, 9)).to(on.device):
            losses = [checkpoint(compiled, table, tokens.clone(), use_reentrant=False).sum() for _ in range(2)]
            table.data.sub_(torch.autograd.grad(losses[0] - losses[1], table)[0] / 10)
        return [table.detach()]

    replayed = train()
    assert on.replays > 2 * CALLS
    monkeypatch.setenv("MESHFUSER_CUDA_GRAPHS", "0")
    assert_matches(replayed, train())


def test_a_graph_serves_every_mode_of_autograd(on):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.exp(fd.define_tensor([-1])))
    xs = [on.randn(5) for _ in range(CALLS)]
    with torch.inference_mode():
        assert_matches([fd.execute([x])[0] for x in xs], [x.exp() for x in xs])
    before, (result,) = on.replays, fd.execute([xs[0]])
    assert on.replays == before + 1 and not result.is_inference() and result._base is None


def test_threads_share_a_graph(on):
    compiled, weights, results = meshfuser.compile(mlp), [on.randn(24, 16), on.randn(16, 24)], {}
    xs = [on.randn(3, 16) for _ in range(100)]

    def work(some):
        results.update((i, compiled(xs[i], *weights)) for i in some)

    work(range(CALLS))
    threads = [threading.Thread(target=work, args=[range(first, 100, 4)]) for first in range(4)]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    assert_matches([results[i] for i in range(100)], [mlp(x, *weights) for x in xs])


def test_a_profile_sees_each_op(on):
    compiled, inputs = meshfuser.compile(mlp), [on.randn(40, 16), on.randn(24, 16), on.randn(16, 24)]
    for _ in range(CALLS):
        compiled(*inputs)
    before = on.replays
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        compiled(*inputs)
    assert on.replays == before > 0


def test_ops_that_may_wait_for_the_gpu_are_not_captured(on):
    compiled, x = meshfuser.compile(lambda x: torch.linalg.inv(x + 9 * torch.eye(3, device=x.device))), on.randn(3, 3)
    results = [compiled(x) for _ in range(CALLS)]
    assert torch.equal(results[0], results[-1]) and not on.replays


def test_only_what_saves_time_is_captured(on, monkeypatch):
    def replays(function, *inputs):
        compiled, before = meshfuser.compile(function), on.replays
        for _ in range(CALLS):
            compiled(*inputs)
        return on.replays - before

    def deep(x, weight):
        for _ in range(8):
            x = (x @ weight).tanh()
        return x

    monkeypatch.setattr(replay, "REPLAY_COST", 4)
    assert not replays(torch.exp, on.randn(9))
    assert replays(deep, on.randn(40, 4), on.randn(4, 4))
    assert not replays(deep, on.randn(1 << 20, 4), on.randn(4, 4))


def test_a_graph_goes_with_its_function_and_holds_no_input(on):
    compiled, weights = meshfuser.compile(lambda *args: mlp(*args)), [on.randn(24, 16), on.randn(16, 24)]
    gc.collect()
    before = len(replay._alive)
    for _ in range(CALLS):
        compiled(x := on.randn(3, 16), *weights)
    assert len(replay._alive) == before + 1
    held = [weakref.ref(x), *map(weakref.ref, weights)]
    del x, weights
    assert not any(reference() is not None for reference in held)
    del compiled
    gc.collect()
    assert len(replay._alive) == before


def test_a_capture_that_fails_says_so_once(monkeypatch):
    graphs.install(monkeypatch)
    Watched(monkeypatch, "cpu")
    monkeypatch.setattr(Require, "reference", lambda self, x, holds: holds if holds.all() else None)
    compiled, x = meshfuser.compile(lambda x: x // x), torch.arange(1, 5)
    with pytest.warns(UserWarning, match="could not capture a CUDA graph") as caught:
        assert_matches([compiled(x) for _ in range(5 * CALLS)], [x // x] * 5 * CALLS)
    assert len(caught) == 1
