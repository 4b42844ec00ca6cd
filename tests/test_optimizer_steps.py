"""An optimizer's step in a compiled function is traced once, and does what the eager one does."""

import copy
import weakref

import pytest
import torch
from torch import nn

import meshfuser
from meshfuser._base.collector import without_garbage_collection
from support.optimizers import OPTIMIZERS, assert_steps_match, clipped_step, counting_traces
from support.programs import assert_matches

pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.usefixtures("without_compiler")]


@pytest.fixture
def traces():
    with counting_traces() as made:
        yield made


def parameters(device="cpu"):
    torch.manual_seed(0)
    tensors = [torch.randn(3, 5), torch.randn(37), torch.randn(()), torch.randn(4, 3).t(), torch.randn(2)]
    return [nn.Parameter(x.to(device)) for x in tensors]


def give_gradients(*lists, seed=0):
    """The last of each list gets none."""
    for each in lists:
        torch.manual_seed(seed)
        for x in each[:-1]:
            x.grad = torch.randn(x.shape).to(x)


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_are_traced_once_and_match_eager_ones(name, clips, device, traces):
    lists = parameters(device.device), parameters(device.device)
    if "fused" in name:  # torch's own kernel overlooks strides
        lists = [[x for x in each if x.is_contiguous()] for each in lists]
    addresses = [x.data_ptr() for x in lists[0]]
    assert_steps_match(OPTIMIZERS[name], *lists, lambda number: give_gradients(*lists, seed=number), clips)
    assert len(traces) == 1 and [x.data_ptr() for x in lists[0]] == addresses


@pytest.mark.parametrize("name", ["SGD with momentum", "AdamW"])
def test_a_parameter_may_get_its_first_gradient_late(name):
    lists = parameters(), parameters()

    def backward(number):
        give_gradients(*(each[:: 1 if number % 2 else -1] for each in lists), seed=number)

    assert_steps_match(OPTIMIZERS[name], *lists, backward, clips=True)


@pytest.mark.parametrize("name", ["SGD", "foreach AdamW"])
def test_parameters_that_do_not_suit_the_fused_kernels_go_along(name):
    dtypes = torch.float32, torch.bfloat16, torch.float64, torch.complex64, torch.float32
    lists = [[nn.Parameter(x.detach().to(to)) for x, to in zip(parameters(), dtypes, strict=True)] for _ in range(2)]

    def backward(number):
        give_gradients(*lists, seed=number)
        for each in lists if name == "SGD" else ():
            each[-1].grad = torch.ones(2).to_sparse()

    assert_steps_match(OPTIMIZERS[name], *lists, backward, clips=False)


def test_step_counts_of_another_type():
    """The counts are then copied for the kernel, as they are for a GPU."""
    torch.set_default_dtype(torch.float64)
    try:
        lists = parameters(), parameters()
        assert_steps_match(torch.optim.Adam, *lists, lambda number: give_gradients(*lists, seed=number), clips=False)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_step_allocates_nothing_like_a_parameter_and_keeps_no_gradient():
    weight = nn.Parameter(torch.randn(64, 64))
    optimizer = torch.optim.AdamW([weight], foreach=True)
    step = meshfuser.compile(optimizer.step)
    weight.grad = torch.randn(64, 64)
    step()
    stale = (weight * weight).sum()
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        step()
    assert max(event.cpu_memory_usage for event in profile.events()) < weight.nbytes
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    gradient, clipped = weakref.ref(weight.grad), meshfuser.compile(lambda: clipped_step([weight], optimizer))
    with without_garbage_collection():
        clipped()
        assert gradient() is None


def test_hooks_schedulers_and_loaded_state_are_seen_by_each_call(traces):
    def run(wrap):
        weights, seen = parameters(), []
        optimizer = torch.optim.AdamW(weights)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)  # it changes the betas too
        optimizer.register_step_pre_hook(lambda *_: seen.append(weights[2].grad.item()))
        step = wrap(lambda: optimizer.step())
        for number in range(6):
            give_gradients(weights, seed=number)
            optimizer.step() if number == 4 else step()
            scheduler.step()
            if number == 1:
                optimizer.register_step_post_hook(lambda *_: seen.append(weights[2].item()))
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return [*weights, torch.tensor(seen)]

    assert_matches(run(meshfuser.compile), run(lambda step: step))
    assert len(traces) == 1


@pytest.mark.filterwarnings("ignore:a compiled function reads")
def test_writes_keep_their_places_around_a_step():
    def run(wrap):
        model = nn.ParameterList(parameters()[:3])
        first, second = torch.optim.SGD(model[:1].parameters(), 0.1), torch.optim.Adam(model[1:].parameters(), 0.1)
        scheduler, order = torch.optim.lr_scheduler.ExponentialLR(first, 0.5), []
        first.register_step_post_hook(lambda *_: order.append(0))

        @wrap
        def step():
            model[0].grad = model[0].grad * 2
            order.append(1)
            first.step(), second.step()
            order.append(len(first.param_groups) + 1)  # so the scheduler is traced
            scheduler.step()
            model.zero_grad(set_to_none=False)
            model[1].grad = None

        for number in range(3):
            give_gradients(list(model), seed=number)
            step()
            assert model[1].grad is None and not model[0].grad.any()
        return [*model, torch.tensor(order)]

    assert_matches(run(meshfuser.compile), run(lambda step: step))


def test_a_scheduler_may_step_inside_the_function(traces):
    def run(wrap):
        weights, schedulers = parameters(), torch.optim.lr_scheduler
        optimizer = torch.optim.AdamW(weights, 0.1)
        phases = [schedulers.LinearLR(optimizer), schedulers.ExponentialLR(optimizer, 0.5)]
        scheduler = schedulers.SequentialLR(optimizer, phases, [2])
        step = wrap(lambda: (clipped_step(weights, optimizer), scheduler.step()))
        for number in range(5):
            give_gradients(weights, seed=number)
            step()
        return [*weights, torch.tensor(scheduler.get_last_lr())]

    assert_matches(run(meshfuser.compile), run(lambda step: step))
    assert len(traces) == 1


def test_an_update_by_hand_is_traced_once(traces):
    weight = nn.Parameter(torch.zeros(3))
    step = meshfuser.compile(torch.no_grad(lambda: weight.sub_(weight.grad)))
    norm = meshfuser.compile(lambda: weight.grad.sum())
    for value in (1.0, 2.0, 4.0):
        weight.grad = torch.full((3,), value)
        step()
        assert norm() == 3 * value
    assert weight.tolist() == [-7] * 3 and len(traces) == 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda optimizer, w: (optimizer.step(), w * 2), "uses w: .* after the optimizer's step at test_"),
        (lambda optimizer, w: (optimizer.step(), len(optimizer.state)), "reads `state.*which its Adam's step changes"),
        (lambda optimizer, w: optimizer.step(lambda: w.sum()), "is given a closure"),
        (
            lambda optimizer, w: (optimizer.step(), optimizer.zero_grad(), optimizer.param_groups[0]["params"][0].grad),
            "reads a gradient after the zero_grad at test_",
        ),
    ],
)
def test_what_would_miss_the_step_is_refused(function, message):
    give_gradients(weights := parameters())
    optimizer = torch.optim.Adam(weights)
    with pytest.raises(RuntimeError, match=message):
        meshfuser.compile(function)(optimizer, weights[0])
