"""Kernels store an input's new value straight into it, wherever nothing could tell."""

import pytest
import torch

import meshfuser
from meshfuser import FusionDefinition, ops
from support.programs import assert_matches


def adam(p, m, v, g):
    m.lerp_(g, 0.1)
    v.mul_(0.9).add_(g * g / 10)
    p.sub_(m / (v.abs().sqrt() + 1))


def swap(p, m, v, g):
    old = p.clone()
    p.copy_(m * 2), m.copy_(old + 1)


def read_before_and_after(p, m, v, g):
    before = p @ g
    p.mul_(2)
    return before, p @ g, p.sum(0)


def read_the_old_value_later(p, m, v, g):
    old = p.clone()
    p.mul_(2)
    return (p @ g) @ old


def return_a_copy(p, m, v, g):
    return p.add_(1).clone()


PROGRAMS = {  # with the number of copies that remain
    adam: 0,
    swap: None,
    read_before_and_after: None,
    read_the_old_value_later: 1,
    return_a_copy: None,
    lambda p, m, v, g: p.add_(g[0]): 0,
    lambda p, m, v, g: p.copy_(p.T.clone()): 1,
    lambda p, m, v, g: (p.add_(m.T), v.add_(p.T)): None,
    lambda p, m, v, g: p.copy_(p.roll(1, 1) + 1): 1,
    lambda p, m, v, g: p.sub_(p[0].clone()): 1,
    lambda p, m, v, g: p.sub_(p.mean(1, keepdim=True)): None,
    lambda p, m, v, g: p[3:].mul_(g[3:]): None,
    lambda p, m, v, g: (p.add_(1), m.copy_(p)): None,
}


@pytest.mark.parametrize("function", PROGRAMS, ids=range(len(PROGRAMS)))
def test_writes(function, device, large_forms):
    compiled = meshfuser.compile(function)
    for size in (70, 37, 131):
        theirs = [torch.randn(size, size) / 4 for _ in range(4)]
        ours = [x.to(device.device, copy=True) for x in theirs]
        for _ in range(2):
            torch.testing.assert_close(compiled(*ours), function(*theirs), rtol=1e-3, atol=1e-3, check_device=False)
        assert_matches([x.cpu() for x in ours], theirs, tolerance=1e-4)
    assert PROGRAMS[function] in (None, len(compiled.plan(*ours)._lowered.host.write_backs))


def test_a_definition_whose_inputs_overlap(target):
    with FusionDefinition() as fd:
        x, y = (fd.define_tensor([-1], contiguity=True) for _ in range(2))
        fd.add_output(ops.add(x, y), alias_input=x)
    for first, second in [(slice(500), slice(500, 1000)), (slice(100, 600), slice(500))]:
        whole = torch.arange(1000.0, device=target.device)
        expected, given = whole[first] + whole[second], [whole[first], whole[second]]
        for inputs in ([x.clone() for x in given], given):
            fd.execute(inputs)
            assert_matches(inputs[:1], expected)
    assert not fd.plan([torch.ones(500), torch.ones(500)])._lowered.host.write_backs or target.name == "op-by-op"


def test_a_call_that_raises_writes_nothing():
    compiled, x = meshfuser.compile(lambda x, index: x.add_(1)[index]), torch.zeros(5)
    with pytest.raises((IndexError, RuntimeError), match="9"):
        compiled(x, torch.tensor([9]))
    assert not x.any()
