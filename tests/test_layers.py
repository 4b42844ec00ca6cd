"""A layer that repeats is traced once, and every model still does what it does in eager mode."""

import pytest
import torch
import torch.nn.functional as F

import meshfuser
from support import layers
from support.layers import CALLED, DEPTH, OTHERS, WIDTH, Stack, assert_same_as_eager, count_calls, stack_of
from support.programs import assert_matches


@pytest.mark.parametrize(
    "make", [pytest.param(x, marks=[pytest.mark.slow] if i % 3 else []) for i, x in enumerate(CALLED + OTHERS)]
)
def test_habits(make, without_compiler, monkeypatch):
    calls = count_calls(monkeypatch)
    assert_same_as_eager(make, meshfuser.compile)
    assert calls or make in OTHERS


@pytest.mark.parametrize(
    "target",
    [
        "cpu",
        pytest.param("cuda-shim", marks=[pytest.mark.nvrtc, pytest.mark.slow]),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
    indirect=True,
)
def test_calls_through_kernels(target, monkeypatch):
    calls = count_calls(monkeypatch)
    assert_same_as_eager(layers.the_gradient_of_a_sum, lambda x: meshfuser.compile(x.to(target.device)), target.device)
    assert len(calls) == 2 * (DEPTH - 1) and len(set(calls)) == 2  # with plain sizes, and then with symbols


def test_a_change_to_one_layer_between_calls(without_compiler):
    model, x = Stack(), torch.randn(2, 3, WIDTH)
    compiled = meshfuser.compile(model)
    changes = [
        lambda: None,
        lambda: setattr(model.layers[4], "gain", 3.0),
        lambda: setattr(model.layers[5].norm, "eps", 1.0),
        lambda: model.layers[3].down.register_forward_hook(lambda module, args, y: -y),
        lambda: setattr(model.layers[2].up, "weight", torch.nn.Parameter(torch.randn(10, WIDTH))),
        lambda: setattr(model.layers[4], "branch", torch.sin),
    ]
    for change in changes:
        change()
        assert_matches([compiled(x)], model(x), tolerance=1e-4)


def test_each_call_draws_its_own_values_and_its_backward_knows_them(without_compiler, monkeypatch):
    calls = count_calls(monkeypatch)
    compiled = meshfuser.compile(stack_of(lambda self, x, _: F.dropout(x, 0.25) * self.norm.weight))
    x = torch.ones(100, 50, WIDTH, requires_grad=True)
    y = compiled(x)
    y.sum().backward()
    assert calls and (y != 0).float().mean().item() == pytest.approx(0.75**DEPTH, abs=0.02)
    assert_matches([x.grad], y.detach())
    assert not torch.equal(compiled(x), y)


def test_a_check_within_a_call_raises(without_compiler, monkeypatch):
    def forward(self, x, _):
        return x + F.embedding(self.index, self.up.weight)

    calls = count_calls(monkeypatch)
    model = stack_of(forward, lambda self: self.register_buffer("index", torch.tensor([2])))
    compiled, x = meshfuser.compile(model), torch.randn(2, 3, WIDTH)
    assert_matches([compiled(x)], model(x))
    model.layers[4].index.fill_(10)
    with pytest.raises((IndexError, RuntimeError), match="10"):
        compiled(x)
    assert calls


def test_a_plan_shows_a_body_once():
    plan = meshfuser.compile(Stack()).plan(torch.randn(2, 3, WIDTH))
    assert str(plan).count("steps within Block") == 1 and len(plan.kernels) >= DEPTH
