"""Calls on one rank are safe from any number of threads. tests/mpi/test_rank_checks.py has those on several."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import meshfuser
from meshfuser import FusionDefinition, ops
from meshfuser._compiler import executable
from support.programs import assert_matches


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def in_threads(check, count):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(count)))


def test_one_definition_that_is_defined_compiled_and_evicted_meanwhile(monkeypatch):
    class Centered(FusionDefinition):
        def definition(self):
            x = self.define_tensor([-1, -1])
            self.add_output(ops.matmul(x - ops.sum(x, [1], keepdim=True), ops.permute(x, [1, 0])))

    def check(number):
        x = torch.randn(2 + number % 5, 8)
        assert_matches(fd.execute([x]), (x - x.sum(1, keepdim=True)) @ x.t())

    monkeypatch.setattr(executable, "MAX_PROGRAMS", 4)
    fd = Centered()
    in_threads(check, 200)


def test_one_compiled_module_forward_and_backward():
    def check(number):
        x = torch.randn(1 + number % 3, 8, requires_grad=True)
        results = [[y := f(x), *torch.autograd.grad(y.sum(), [x])] for f in (compiled, module)]
        assert_matches(*results)

    module = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())
    compiled = meshfuser.compile(module)
    in_threads(check, 60)
