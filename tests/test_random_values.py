"""Random ops, and attention, whose dropout is one."""

import pytest
import torch
import torch.nn.functional as F

from meshfuser import DataType, DeviceMesh, FusionDefinition, ops
from meshfuser._comm import world
from meshfuser._ops.random import Seed, philox
from support.programs import assert_matches, define, shards, split
from support.ranks import check_sharded, local_part, run_ranks


def test_philox_gives_its_published_answer():
    zero = torch.zeros((), dtype=torch.int64)
    assert philox.function.reference(zero, zero, zero).item() % 2**64 == 0xE169C58D_6627E8D5


def test_distributions(device):
    with FusionDefinition() as fd:
        fd.add_output(ops.uniform(2.0, 5.0, [400, 500]))
        fd.add_output(ops.normal(1.0, 3.0, [400, 500]))
        fd.add_output(ops.uniform(0.0, 1.0, [400, 500], dtype=DataType.BFloat16))
    uniform, normal, coarse = device.execute(fd, [])
    assert 2 <= uniform.min() < 2.001 and 4.999 < uniform.max() < 5 and coarse.max() < 1
    moments = torch.stack([uniform.mean(), uniform.var(), normal.mean(), normal.std()])
    assert_matches([moments], torch.tensor([3.5, 0.75, 1, 3]), tolerance=0.01)
    assert abs(torch.corrcoef(torch.stack([uniform.flatten(), normal.flatten()]))[0, 1]) < 0.01


def test_each_run_draws_afresh_from_torchs_generator():
    x = torch.zeros(99)
    fd = define(lambda x: (ops.rand_like(x), ops.rand_like(x)), x)
    first, second = fd.execute([x]), fd.execute([x])
    torch.manual_seed(0)
    assert_matches(fd.execute([x]), first, tolerance=0)
    assert not torch.equal(first[0], second[0]) and not torch.equal(*first)


@pytest.mark.parametrize(("ranks", "axis", "inner"), [(2, 0, False), (3, 1, False), (4, 1, True), (3, None, False)])
def test_values_do_not_depend_on_the_sharding_or_on_the_other_ranks_seeds(monkeypatch, ranks, axis, inner):

    def noisy(x):
        return x + ops.rand_like(x) * ops.randn_like(x)

    x = torch.zeros(5, 7)
    monkeypatch.setattr(Seed, "reference", lambda _: torch.tensor(77 + world.world().rank))
    (expected,) = define(noisy, x).execute([x])
    check_sharded(
        lambda x: noisy(split(x, DeviceMesh(range(ranks)), axis, inner=inner)), lambda _: expected, x, ranks=ranks
    )


def attention_step(grad, q, k, v, dropout_p=None, is_causal=True):
    out, logsumexp, seed, offset = ops.sdpfa_fwd(q, k, v, dropout_p=dropout_p, is_causal=is_causal)
    return out, *ops.sdpfa_bwd(grad, q, k, v, out, logsumexp, dropout_p, is_causal, seed, offset, None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("leading", [(2,), (1, 2)])
def test_attention_matches_autograd_and_keeps_the_layout(device, dtype, leading):
    grad, *qkv = inputs = [torch.randn(*leading, 9, 3, 16, dtype=dtype).transpose(-2, -3) for _ in range(4)]
    results = device.execute(define(attention_step, *inputs), inputs)
    leaves = [x.double().requires_grad_() for x in qkv]
    out = F.scaled_dot_product_attention(*leaves, is_causal=True)
    assert_matches(results, [x.detach().to(dtype) for x in (out, *torch.autograd.grad(out, leaves, grad.double()))])
    assert all(result.transpose(-2, -3).is_contiguous() for result in results)


def test_attention_with_a_mask_and_a_bias(device):
    inputs = *torch.randn(3, 2, 2, 5, 8), torch.randn(1, 2, 5, 5), (torch.rand(2, 1, 5, 5) > 0.5) | torch.eye(5).bool()
    device.check(
        lambda q, k, v, bias, mask: ops.sdpfa_fwd(q, k, v, bias, mask, scale=0.5)[0],
        lambda q, k, v, bias, mask: F.scaled_dot_product_attention(
            q, k, v, torch.where(mask, bias, -torch.inf), scale=0.5
        ),
        *inputs,
    )


def test_attention_dropout_is_one_mask_forward_and_backward_under_any_sharding(monkeypatch):

    monkeypatch.setattr(Seed, "reference", lambda _: torch.tensor(5))
    # With the identity as values, the output is the attention weights themselves, which shows the mask.
    whole = grad, q, k, v = [*torch.randn(3, 2, 3, 8, 8), torch.eye(8).repeat(2, 3, 1, 1)]
    results = define(lambda *xs: attention_step(*xs, 0.25, False), *whole).execute(whole)
    kept = results[0] != 0
    assert 0.65 < kept.float().mean() < 0.85
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    out = ((leaves[0] @ leaves[1].mT / 8**0.5).softmax(-1) * kept / 0.75) @ leaves[2]
    expected = [out.detach(), *torch.autograd.grad(out, leaves, grad)]
    assert_matches(results, expected)

    def on_rank(rank):
        fd = define(
            lambda *xs: attention_step(*(split(x, DeviceMesh([0, 1]), 1) for x in xs), 0.25, False), *whole, static=True
        )
        assert_matches(fd.execute(shards(fd, *whole)), [local_part(x, fd, i, rank) for i, x in enumerate(expected)])
        assert fd.plan(shards(fd, *whole)).collectives == []

    run_ranks(2, on_rank)
