"""Compiled functions among autograd's other features."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import meshfuser
from support.programs import assert_matches


def checkpointed(function, reentrant):
    return lambda x: checkpoint(function, x, use_reentrant=reentrant)


def gradients(function, module, x):
    x = x.detach().requires_grad_()
    module.zero_grad()
    function(x).square().sum().backward()
    return [x.grad, *(p.grad for p in module.parameters())]


@pytest.mark.parametrize("outer", [None, False, True])
@pytest.mark.parametrize("inner", [None, False, True])
def test_checkpoints_inside_and_around(inner, outer):
    module, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(3, 4)
    function = meshfuser.compile(module if inner is None else checkpointed(module, inner))
    function = function if outer is None else checkpointed(function, outer)
    for _ in range(2):
        assert_matches(gradients(function, module, x), gradients(module, module, x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_mask_again(reentrant):
    def drop(x):
        return F.dropout(x * 2, 0.5)

    for function in meshfuser.compile(checkpointed(drop, reentrant)), checkpointed(meshfuser.compile(drop), reentrant):
        x = torch.ones(64, requires_grad=True)
        (y := function(x)).sum().backward()
        assert torch.equal(x.grad, y) and 0 < y.count_nonzero() < 64


def test_the_callers_hooks_see_only_real_tensors():
    packed, x = [], torch.randn(4, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(x) or x.clone(), lambda x: x):
        y = meshfuser.compile(lambda x: (x * x).sum())(x)
    assert packed and all(type(x) is torch.Tensor for x in packed)
    assert_matches(torch.autograd.grad(y, x), x * 2)


def test_second_and_forward_derivatives_are_refused():
    x, function = torch.tensor([2.0], requires_grad=True), meshfuser.compile(lambda x: (x * x * x).sum())
    (slope,) = torch.autograd.grad(function(x * 1), x, create_graph=True)
    assert slope.tolist() == [12]
    for attempt in (
        lambda: (slope.sum() + x.sum()).backward(retain_graph=True),
        lambda: torch.autograd.grad(slope.sum(), x, allow_unused=True),
        lambda: torch.autograd.functional.hessian(function, x),
    ):
        with pytest.raises(RuntimeError, match="no second derivative"):
            attempt()
    function(plain := x.detach()), function(plain)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        function(forward_ad.make_dual(plain, torch.ones(1)))


def test_state_that_only_the_backward_touches():
    settings, seen = types.SimpleNamespace(reversal=1.0), []

    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient * -settings.reversal

    x, function = torch.ones(1, requires_grad=True), meshfuser.compile(lambda x: Reversed.apply(x))
    for settings.reversal in (1.0, 2.0):
        assert torch.autograd.grad(function(x), x)[0] == -settings.reversal
    y, settings.reversal = function(x), 3.0
    with pytest.raises(RuntimeError, match="reads `reversal`, which has changed since its forward"):
        y.backward()

    def hooked(x):
        (hidden := x * 2).register_hook(lambda gradient: seen.append(gradient))
        return hidden + 1

    with pytest.raises(RuntimeError, match="backward of a compiled function writes to `seen`"):
        meshfuser.compile(hooked)(x).backward()
    assert not seen


def test_a_parameter_that_is_resized_or_cast_and_back():
    weight = nn.Parameter(torch.ones(2))
    function = meshfuser.compile(lambda: (weight.sum(), (weight * 2).sum()))
    sum(function()).backward()
    for data in weight.data.double(), weight.data, torch.ones(3):
        weight.data, weight.grad = data, None
        function()[1].backward()
        assert_matches([weight.grad], torch.full_like(data, 2))


def test_a_backward_that_writes_into_tensors():
    def totals(wrap):
        total, norm = torch.zeros(3), nn.BatchNorm1d(3)

        def add_up(gradient):
            total.add_(gradient.sum(0))

        def function(x):
            (hidden := checkpoint(norm, x, use_reentrant=False)).register_hook(add_up)
            return hidden * x

        function, x = wrap(function), torch.linspace(0, 1, 6).view(2, 3).requires_grad_()
        (function(x) + function(x * 2)).sum().backward()
        return [total, norm.running_mean, norm.num_batches_tracked, x.grad]

    assert_matches(totals(meshfuser.compile), totals(lambda f: f), 1e-3)


def test_a_checkpoint_around_the_call_that_makes_a_table():
    tables, x = {}, torch.ones(4, requires_grad=True)
    function = meshfuser.compile(lambda x: x * tables.setdefault("ramp", torch.arange(4.0)))
    checkpoint(function, x, use_reentrant=False).sum().backward()
    assert x.grad.tolist() == [0, 1, 2, 3]


def test_a_gradient_from_inside_the_function_is_refused():
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="retain_grad.. at test_autograd.py"):
        meshfuser.compile(lambda x: (x * 2).retain_grad())(x)
    hidden, loss = meshfuser.compile(lambda x: (hidden := x * 2, hidden.square().sum()))(x)
    hidden.register_hook(lambda gradient: None)
    with pytest.raises(RuntimeError, match="result 0 of a compiled function has a hook"):
        loss.backward()


def test_an_lstm(without_compiler):
    module, x = nn.LSTM(3, 4), torch.randn(2, 1, 3)
    compiled = meshfuser.compile(module)
    assert_matches(gradients(lambda x: compiled(x)[0], module, x), gradients(lambda x: module(x)[0], module, x))


def saved_bytes(function, *inputs):
    """Counts what the forward saves beside its inputs."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        function(*inputs)
    return sum(x.nbytes for x in saved if x.data_ptr() not in [given.data_ptr() for given in inputs])


def test_cheap_values_are_computed_again_and_costly_ones_are_saved(without_compiler):
    x, y = torch.randn(2, 6, 8, requires_grad=True).unbind()
    assert saved_bytes(meshfuser.compile(lambda x, y: F.silu(x) * y), x, y) == 0
    assert saved_bytes(meshfuser.compile(lambda x, y: x * y[0].detach().sin()), x, y) == y[0].nbytes


def test_an_input_that_eager_does_not_save_may_change_before_the_backward(without_compiler):
    def gradient(function):
        weight, buffer = torch.ones(8, requires_grad=True), torch.linspace(0, 1, 8)
        out = function(weight, buffer)
        buffer.fill_(99)
        return torch.autograd.grad(out.sum(), weight)

    def function(weight, buffer):
        return F.silu(buffer * 2 + weight) * (buffer + 1)

    assert_matches(gradient(meshfuser.compile(function)), gradient(function))


def test_leaves_with_equal_gradients_do_not_share_them(without_compiler):
    x, y = torch.ones(4, requires_grad=True), torch.ones(4, requires_grad=True)
    meshfuser.compile(lambda x, y: (x + y).square())(x, y).sum().backward()
    x.grad.zero_()
    assert y.grad.eq(4).all()


@pytest.mark.parametrize(
    "copy", [torch.clone, lambda x: x.T.contiguous(), lambda x: x.repeat(2, 1), lambda x: torch.cat([x])]
)
def test_a_reused_buffer_may_change_once_the_function_has_copied_it(without_compiler, copy):
    def gradient(function):
        weight, buffer, total = torch.ones(3, requires_grad=True), torch.empty(3, 3), 0
        for value in (1, 2, 3):
            buffer.numpy().fill(value)
            total = total + function(buffer, weight)
        buffer.zero_()
        return torch.autograd.grad(total, weight)

    def function(x, weight):
        return (copy(x) * weight).sum() + (copy(x) @ weight).sum()

    assert_matches(gradient(meshfuser.compile(function)), gradient(function))


def test_a_result_that_is_a_view_of_another_shares_its_memory(without_compiler):
    def function(x):
        y = (x * 2).T
        return y[1:, ::2], y, y.T.view(-1), y.detach()

    def written(function):
        part, whole, *others = function(torch.arange(12.0).view(3, 4))
        whole.add_(1), part.mul_(3)
        return [part, whole, *others]

    assert_matches(written(meshfuser.compile(function)), written(function))
    x = torch.randn(3, 4, requires_grad=True)
    got, want = (sum(y.square().sum() for y in f(x)) for f in (meshfuser.compile(function), function))
    assert_matches(torch.autograd.grad(got, x), torch.autograd.grad(want, x))
    part, whole, *_ = meshfuser.compile(function)(x)
    with pytest.raises(RuntimeError, match="modified inplace"):
        (whole.add_(1).sum() + part.sum()).backward()
