"""Optimizers, and a loop that steps a compiled and an eager one side by side."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch import optim

import meshfuser
from meshfuser._frontends.pytorch import compiled
from support.models import values
from support.programs import assert_matches

OPTIMIZERS = {
    "SGD": optim.SGD,
    "SGD with momentum": partial(optim.SGD, momentum=0.9, dampening=0.1, weight_decay=0.1),
    "SGD with nesterov": partial(optim.SGD, momentum=0.9, nesterov=True, foreach=True, maximize=True),
    "Adam": partial(optim.Adam, weight_decay=0.1, amsgrad=True),
    "AdamW": optim.AdamW,
    "foreach AdamW": partial(optim.AdamW, foreach=True),
    "fused AdamW": partial(optim.AdamW, fused=True),
    "RMSprop": partial(optim.RMSprop, momentum=0.5),
    "RAdam": optim.RAdam,
}


@contextmanager
def counting_traces():
    """Yields a list of the functions that are traced, apart from single ops."""
    meshfuser.compile(torch.neg).plan(torch.ones(1))  # the first trace imports what sets an environment variable
    made, trace = [], compiled.Trace

    def counted(function, *args, **kwargs):
        if not function.__module__.startswith(("meshfuser", "torch._ops")):
            made.append(function)
        return trace(function, *args, **kwargs)

    with mock.patch.object(compiled, "Trace", counted):
        yield made


def clipped_step(parameters, optimizer):
    norm = torch.nn.utils.clip_grad_norm_(parameters, 0.5)
    optimizer.step()
    optimizer.zero_grad()
    return norm


def assert_steps_match(make, parameters, twins, backward, clips):
    """`backward` takes the number of a step, and gives both lists their gradients."""
    ours, eager = optimizers = make(parameters, lr=0.05), make(twins, lr=0.05)
    step = meshfuser.compile((lambda: clipped_step(parameters, ours)) if clips else ours.step)
    schedulers = [optim.lr_scheduler.ExponentialLR(x, 0.8) for x in optimizers]
    for number in range(4):
        backward(number)
        if clips:
            assert_matches(values([step()]), [clipped_step(twins, eager)])
        else:
            step(), eager.step(), ours.zero_grad(), eager.zero_grad()
        assert all(x.grad is None for x in parameters)
        for scheduler in schedulers:
            scheduler.step()
        assert_matches(values(parameters), values(twins))
    found, expected = (x.state_dict() for x in optimizers)
    assert found["param_groups"] == expected["param_groups"]
    assert found["state"].keys() == expected["state"].keys()
    for key, state in expected["state"].items():
        assert_matches(values(found["state"][key][name] for name in state), values(state.values()))
