"""Symbolic sizes: their arithmetic, and functions that are traced with them."""

import contextlib
import gc
import math
import operator
import types

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import meshfuser
from meshfuser._base.symbols import maximum, minimum, pinned
from meshfuser._compiler import executable
from meshfuser._core import Symbol, Symbols
from meshfuser._frontends.pytorch import compiled as compiled_module
from support.programs import assert_matches

OPERATORS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, minimum, maximum, min, max]
SIZES = st.lists(st.integers(0, 40), min_size=3, max_size=3)
STEPS = st.lists(st.tuples(st.sampled_from(OPERATORS), st.integers(0, 99), st.integers(0, 99)), max_size=8)


def computed(inputs, steps):
    numbers = [*inputs, 1, 2, 4, -3]
    for function, a, b in steps:
        try:
            numbers.append(function(numbers[a % len(numbers)], numbers[b % len(numbers)]))
        except ZeroDivisionError:
            return None
    return numbers


@settings(max_examples=500)
@given(SIZES, st.lists(SIZES, max_size=10), STEPS)
def test_terms_are_right_wherever_their_conditions_hold(first, others, steps):
    symbols = Symbols(first)
    numbers = computed([symbols.input(position) for position in range(3)], steps)
    assert (numbers is None) == (computed(first, steps) is None)
    for sizes in [first, *others] if numbers else ():
        if (values := symbols.evaluate(sizes)) is not None:
            assert [values[x] if isinstance(x, Symbol) else x for x in numbers] == computed(sizes, steps)


def test_a_comparison_or_a_value_becomes_a_condition():
    symbols = Symbols([5, 7, 9])
    rows, columns = symbols.input(0), symbols.input(1)
    assert rows < 10 and pinned(columns) == 7
    fits = [symbols.evaluate(sizes) is not None for sizes in ([9, 7, 9], [10, 7, 9], [1, 7, 9], [5, 8, 9], [5, 7, 8])]
    assert fits == [True, False, False, False, False]


@pytest.fixture
def work(monkeypatch, without_compiler):
    """Gets an entry for each trace and each plan that is made."""
    done = []
    for module, name in [(compiled_module, "Trace"), (executable, "lower")]:
        make = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, make=make, **k: done.append(make) or make(*a, **k))
    return done


def check(compiled, function, shape):
    x = torch.randn(shape, requires_grad=True)
    results = [one(x) for one in (compiled, function)]
    assert_matches(*([y, *torch.autograd.grad(y.square().sum(), x)] for y in results), tolerance=1e-3)


KERNEL = torch.linspace(-1, 1, 24).view(2, 4, 3)
GENERAL = {
    "mean": lambda x: x - x.mean(1, keepdim=True),
    "a size as a number": lambda x: x.sum(1) / x.shape[1] ** 0.5 + x.size(0),
    "merged axes": lambda x: x.reshape(-1, 4).softmax(0).view(x.shape),
    "shifted": lambda x: torch.cat([x[:, 1:], x[:, :1] * 2], 1),
    "a causal mask": lambda x: (x @ x.mT).masked_fill(torch.ones(x.size(1), x.size(1)).triu(1).bool(), 0),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=True),
    "a convolution": lambda x: F.conv1d(x.mT, KERNEL, padding=1),
    "library calls": lambda x: x.flatten(0, 1).topk(2).values.sort(0).values,
    "steps": lambda x: x[..., ::2] * x[..., 1::2],
    "a check of the type": lambda x: x * (2 if isinstance(x.shape[1], int) else 3),
}


@pytest.mark.parametrize("name", GENERAL)
def test_the_third_shape_costs_no_trace_and_no_plan(name, work):
    compiled = meshfuser.compile(GENERAL[name])
    for number, shape in enumerate([(2, 5, 4), (3, 9, 4), (5, 11, 4), (7, 6, 4), (6, 37, 4)]):
        work.clear()
        check(compiled, GENERAL[name], shape)
        assert number < 2 or not work
    for shape in [(1, 1, 4), (1, 7, 4), (3, 1, 4), (3, 3, 4), (4, 4, 4)]:
        check(compiled, GENERAL[name], shape)


def pairs_if_possible(x):
    try:
        return x.view(len(x[0, 0]), -1, 2 * x.size(0)).sum(1)
    except RuntimeError:
        return x * 3


def broadcast_if_possible(x):
    with contextlib.suppress(RuntimeError):
        return x + torch.ones(6, 4)
    return x * 3


PARTICULAR = {
    "a caught error of a view": pairs_if_possible,
    "a caught error of an op": broadcast_if_possible,
    "a branch": lambda x: x * 2 if x.shape[1] > 8 else x.sin(),
    "a remainder": lambda x: x * 2 if x.shape[1] % 3 else x.sin(),
    "a plain function": lambda x: x / math.sqrt(x.shape[1]),
    "a loop": lambda x: sum(x[:, i] * i for i in range(x.shape[1])),
    "text": lambda x: x * len(str(x.shape[1])),
    "a key": lambda x: x * {9: 2.0, 11: 3.0}.get(x.shape[1], 1.0),
    "a table": lambda x: x * list(range(50))[x.shape[1]],
    "an exact type": lambda x: x * (2 if type(x.shape[1]) is int else 3),
    "a number from a constant": lambda x: x * torch.arange(x.shape[1]).sum().item(),
    "chunks": lambda x: x.chunk(4, 1)[-1],
    "a squeeze": lambda x: x[:, 4:].squeeze(),
}


@pytest.mark.parametrize("name", PARTICULAR)
def test_a_size_that_breaks_a_condition_gets_another_trace(name, without_compiler):
    compiled = meshfuser.compile(PARTICULAR[name])
    for shape in [(2, 7, 4), (3, 9, 4), (3, 11, 4), (5, 6, 4), (2, 5, 4), (3, 9, 4)]:
        check(compiled, PARTICULAR[name], shape)


def test_sizes_that_are_returned_or_stored_are_plain(without_compiler):
    seen, state = [], types.SimpleNamespace()

    def function(x):
        seen.append(x.size(0) * 2)
        state.shape, state.sizes = x.shape, {x.size(0) + 1}
        return x + 1, x.shape, x.numel() / 2

    compiled = meshfuser.compile(function)
    for rows in (3, 4, 9, 6):
        _, shape, half = compiled(torch.ones(rows, 2))
        numbers = [*shape, half, seen[-1], *state.shape, *state.sizes]
        assert numbers == [rows, 2, rows, rows * 2, rows, 2, rows + 1]
        assert list(map(type, numbers)) == [int, int, float, int, int, int, int]
    compiled = meshfuser.compile(lambda x: (x + 1, x.shape, x.numel() / 2))
    for rows in (3, 4, 9, 6):
        assert repr(compiled(torch.ones(rows, 2))[1:]) == f"(torch.Size([{rows}, 2]), {float(rows)})"


def test_a_size_in_a_closure_is_plain(without_compiler):
    compiled = meshfuser.compile(lambda x: (x + 1, (lambda n: lambda: n)(x.size(0))))
    assert [repr([compiled(torch.ones(rows))[1]()]) for rows in (3, 4, 9)] == ["[3]", "[4]", "[9]"]


def test_sizes_that_do_not_fit_raise_as_in_eager_mode(without_compiler):
    compiled = meshfuser.compile(torch.add)
    for rows in (3, 4, 5):
        compiled(torch.ones(rows), torch.ones(rows))
    with pytest.raises(RuntimeError, match=r"7.*6"):
        compiled(torch.ones(6), torch.ones(7))


def test_the_dynamic_graphs_of_torch_compile(work):
    def function(x):
        return x.reshape(x.shape[0] * x.shape[1], -1).softmax(-1) / x.shape[1]

    compiled = torch.compile(function, backend="meshfuser", dynamic=True)
    for number, shape in enumerate([(2, 5, 4), (3, 9, 4), (5, 11, 4), (7, 6, 4)]):
        work.clear()
        check(compiled, function, shape)
        assert number < 2 or not work


@pytest.mark.slow
def test_a_thousand_shapes_leave_no_more_objects_than_half_as_many(without_compiler):
    compiled, counts = meshfuser.compile(lambda x: x.softmax(-1) * 2), []
    for rows in range(1, 1001):
        compiled(torch.ones(rows, 3, requires_grad=True)).sum().backward()
        if rows % 500 == 0:
            for _ in range(4):  # each collection stops tracking only one more level of nested tuples
                gc.collect()
            counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < 100
