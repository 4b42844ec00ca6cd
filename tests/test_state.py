"""A compiled function follows the Python state that it reads, and repeats what it writes."""

import argparse
import array
import collections
import concurrent.futures
import contextvars
import copy
import dataclasses
import functools
import itertools
import operator
import os
import pickle
import random
import sys
import threading
import types
import warnings

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune

import meshfuser
from meshfuser._frontends.pytorch import compiled as compiled_module
from support.programs import assert_matches

X = torch.tensor([1.0, -2.0, 3.0])
GAIN = 1.0


@pytest.fixture
def traces(monkeypatch):
    meshfuser.compile(torch.neg).plan(X)  # the first trace imports a part of torch that sets an environment variable
    made, trace = [], compiled_module.Trace
    monkeypatch.setattr(compiled_module, "Trace", lambda *args, **named: made.append(None) or trace(*args, **named))
    return made


# Each of these gives a function of no arguments that reads a number, and a change that makes the number differ.


def class_attribute_of_a_base():
    base = type("Base", (), {"gain": 1.0})
    x = type("Derived", (base,), {})()
    return lambda: x.gain, lambda: setattr(base, "gain", 2.0)


def attribute_added_later():
    x = nn.Module()
    return lambda: getattr(x, "gain", 1.0), lambda: setattr(x, "gain", 2.0)


def attribute_deleted():
    x = argparse.Namespace(gain=2.0)
    return lambda: 3.0 if hasattr(x, "gain") else 1.0, lambda: delattr(x, "gain")


def attribute_by_a_computed_name():
    x = types.new_class("Holder")()
    x.inner = type("Inner", (), {"level7": 1.0})
    return lambda: getattr(x.inner, f"level{3 + 4}"), lambda: setattr(x.inner, "level" + str(7), 2.0)


def attributes_in_a_loop():
    items = [type("Item", (), {})() for _ in range(3)]
    return lambda: sum(sum(vars(x).values()) for x in items), lambda: setattr(items[1], "anything", 2.0)


def attribute_through_a_getter():
    x, get = type("Holder", (), {"depth": 1.0})(), operator.attrgetter("".join(["de", "pth"]))
    return lambda: get(x), lambda: setattr(type(x), "depth", 2.0)


def slot():
    x = dataclasses.make_dataclass("Slotted", ["gain"], slots=True)(1.0)
    return lambda: x.gain, lambda: setattr(x, "gain", 2.0)


def swapped_class():
    x = type("One", (), {"gain": 1.0})()
    return lambda: x.gain, lambda: setattr(x, "__class__", type("Two", (), {"gain": 2.0}))


def replaced_method():
    kind = type("Kind", (), {"gain": lambda self: 1.0})
    x = kind()
    return lambda: x.gain(), lambda: setattr(kind, "gain", lambda self: 2.0)


def global_in_a_property():
    x = type("Holder", (), {"gain": property(lambda self: GAIN)})()
    return lambda: x.gain, lambda: globals().update(GAIN=GAIN + 1)


def closure_of_a_special_method():
    gains = [1.0]
    x = type("Holder", (), {"__getitem__": lambda self, i: gains[i]})()
    return lambda: x[0], lambda: gains.insert(0, 2.0)


def default_argument():
    def gain(options={"gain": 1.0}):  # noqa: B006
        return options["gain"]

    return gain, lambda: gain.__defaults__[0].update(gain=2.0)


def attribute_of_a_function():
    def gain():
        return gain.value

    gain.value = 1.0
    return gain, lambda: setattr(gain, "value", 2.0)


def variable_of_another_module():
    settings = types.ModuleType("settings")
    settings.gain = 1.0
    return lambda: settings.gain, lambda: setattr(settings, "gain", 2.0)


def import_within_the_function():
    sys.modules["settings_of_a_test"] = settings = types.ModuleType("settings_of_a_test")
    settings.gain = 1.0

    def gain():
        from settings_of_a_test import gain

        return gain

    return gain, lambda: vars(sys.modules["settings_of_a_test"]).update(gain=2.0)


def environment():
    os.environ["GAIN_OF_A_TEST"] = "1"
    return lambda: float(os.environ["GAIN_OF_A_TEST"]), lambda: os.environ.update(GAIN_OF_A_TEST="2")


def set_of_the_same_size():
    chosen = {1}
    return lambda: sum(chosen), lambda: chosen.symmetric_difference_update({1, 2})


def long_list():
    gains = [1.0] * 10_000
    return lambda: gains[9000], lambda: operator.setitem(gains, 9000, 2.0)


def order_of_a_dict():
    gains = collections.OrderedDict(a=1.0, b=2.0)
    return lambda: next(iter(gains.values())), lambda: gains.move_to_end("a")


def full_deque():
    gains = collections.deque([1.0], maxlen=1)
    return lambda: gains[0], lambda: gains.append(2.0)


def numpy_array():
    gains = numpy.ones((2, 2))[:, 1]
    return lambda: float(gains.sum()), lambda: gains.fill(2)


def array_of_numbers():
    gains = array.array("d", [1.0])
    return lambda: gains[0], lambda: operator.setitem(gains, 0, 2.0)


def negative_zero():
    x = types.SimpleNamespace(zero=0.0)
    return lambda: numpy.copysign(1.0, x.zero).item(), lambda: setattr(x, "zero", -0.0)


def context_variable():
    gain = contextvars.ContextVar("gain", default=1.0)
    return gain.get, lambda: gain.set(2.0)


def thread_local():
    local = threading.local()
    return lambda: getattr(local, "gain", 1.0), lambda: setattr(local, "gain", 2.0)


def cached_singleton():
    settings = functools.cache(lambda: types.SimpleNamespace(gain=1.0))
    settings()
    return lambda: settings().gain, lambda: setattr(settings(), "gain", 2.0)


def shape_of_a_tensor():
    table = torch.ones(1)
    return lambda: len(table), lambda: setattr(table, "data", torch.ones(2))


def list_of_a_tensors_values():
    table = torch.ones(2)
    return lambda: sum(table.tolist()), lambda: table.add_(1)


def attribute_of_a_parameter():
    weight = nn.Parameter(torch.ones(1))
    return lambda: getattr(weight, "gain", 1.0), lambda: setattr(weight, "gain", 2.0)


def gradient_that_appears():
    weight = nn.Parameter(torch.ones(1))
    return lambda: 1.0 if weight.grad is None else 2.0, lambda: weight.sum().backward()


def getenv():
    os.environ.pop("ANOTHER_GAIN_OF_A_TEST", None)
    return lambda: float(os.getenv("ANOTHER_GAIN_OF_A_TEST", "1")), lambda: os.environ.update(
        ANOTHER_GAIN_OF_A_TEST="2"
    )


def view_of_a_dict():
    gains = {"a": 1.0}
    view = types.MappingProxyType(gains).values()
    return lambda: sum(view), lambda: gains.update(a=2.0)


def format_string():
    x = type("Holder", (), {"lone_name": 1.0})
    return lambda: float("{0.lone_name}".format(x)), lambda: setattr(x, "lone_name", 2.0)  # noqa: UP030, UP032


def event():
    is_on = threading.Event()
    return lambda: 1.0 + is_on.is_set(), is_on.set


def cleared_cache():
    gains = [1.0, 2.0]
    gain = functools.cache(gains.pop)
    gain()
    return lambda: gain() * 1, lambda: gain.cache_clear()


def array_of_a_tensor():
    table = torch.ones(2)
    return lambda: float(numpy.sqrt(table.numpy()).sum()), lambda: table.mul_(4)


def tensor_of_tensors():
    entry = torch.tensor(1.0)
    return lambda: torch.tensor([entry, entry]).sum(), lambda: entry.add_(1)


READS = [
    *(getenv, view_of_a_dict, format_string, event, cleared_cache, array_of_a_tensor, tensor_of_tensors),
    *(class_attribute_of_a_base, attribute_added_later, attribute_deleted, attribute_by_a_computed_name),
    *(attributes_in_a_loop, attribute_through_a_getter, slot, swapped_class, replaced_method, global_in_a_property),
    *(closure_of_a_special_method, default_argument, attribute_of_a_function, variable_of_another_module),
    *(import_within_the_function, environment, set_of_the_same_size, long_list, order_of_a_dict, full_deque),
    *(numpy_array, array_of_numbers, negative_zero, context_variable, thread_local, cached_singleton),
    *(shape_of_a_tensor, list_of_a_tensors_values, attribute_of_a_parameter, gradient_that_appears),
]


@pytest.mark.parametrize("case", READS)
def test_a_change_of_what_was_read_starts_one_new_trace(case, traces):
    read, change = case()
    compiled, before = meshfuser.compile(lambda x: x * read()), read()
    for _ in range(3):
        assert_matches([compiled(X)], X * before)
    change()
    assert read() != before
    for _ in range(3):
        assert_matches([compiled(X)], X * read())
    assert len(traces) == 2


def test_a_librarys_config_and_a_patched_function(monkeypatch):
    transformers = pytest.importorskip("transformers")
    config, layer = transformers.LlamaConfig(), nn.ReLU()
    compiled = meshfuser.compile(lambda x: layer(x) * config.rope_parameters["rope_theta"] + config.hidden_size)
    changes = [
        lambda: config.rope_parameters.update(rope_theta=2.0),
        lambda: setattr(config, "hidden_size", 64),
        lambda: monkeypatch.setattr(F, "relu", lambda x, inplace: -x),
    ]
    for change in changes:
        compiled(X), change()
        assert_matches([compiled(X)], layer(X) * config.rope_parameters["rope_theta"] + config.hidden_size)


def test_an_attribute_of_an_argument():
    compiled, x = meshfuser.compile(lambda x: x * getattr(x, "gain", 1)), X.clone()
    assert_matches([compiled(x), compiled(x)], [X, X])
    x.gain = 2
    assert_matches([compiled(x), compiled(X)], [X * 2, X])


def test_an_attribute_of_the_compiled_function_and_of_a_result():
    @meshfuser.compile
    def function(x):
        (y := x * function.gain).tag = "scaled"
        return y

    for function.gain in 1, 2:
        assert_matches([function(X)], X * function.gain)
        assert function(X).tag == "scaled"


def test_state_that_is_looked_up_by_an_argument():
    def stepper(wrap):
        weights = [nn.Parameter(torch.zeros(3)) for _ in range(2)]
        momenta, rates = collections.defaultdict(dict), {id(weights[0]): 0.5}

        def step(weight, gradient):
            momentum = momenta[weight].setdefault("sum", torch.zeros(3))
            weight.sub_(momentum.add_(gradient) * rates.get(id(weight), 1) * isinstance(weight, nn.Parameter))

        step = torch.no_grad(wrap(step))
        for weight in weights * 3:
            step(weight, X)
        return weights

    assert_matches(stepper(meshfuser.compile), stepper(lambda f: f))


def test_what_a_cache_keeps_is_made_once():
    noise, total = functools.cache(lambda: torch.randn(3)), functools.cache(lambda: torch.zeros(3))
    compiled = meshfuser.compile(lambda x: total().add_(x) + noise())
    assert_matches([compiled(X), compiled(X), total() * 1], [X + noise(), 2 * X + noise(), 2 * X])


def test_threads_that_append_to_one_list():
    log = []
    compiled = meshfuser.compile(lambda x: log.append(x + 1) or x * 2)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda length: [compiled(torch.ones(length)) for _ in range(10)], [2, 3, 4, 5]))
    assert collections.Counter(map(len, log)) == dict.fromkeys([2, 3, 4, 5], 10)


def test_what_was_not_read_or_is_equal_starts_no_trace(traces):
    module = nn.LeakyReLU(0.5)
    module.trainer, module.epoch_number = types.SimpleNamespace(history=[]), 0
    compiled = meshfuser.compile(module)
    for epoch in range(3):
        module.trainer.history.append(epoch)
        module.epoch_number, module.negative_slope = epoch, float("0.5")
        assert_matches([compiled(X)], F.leaky_relu(X, 0.5))
    assert len(traces) == 1


def test_a_trace_function_goes_on_working():
    lines, previous = [], sys.gettrace()

    def function(x):
        return x + GAIN

    def tracer(frame, event, argument):
        if frame.f_code is function.__code__:
            lines.append(event)
            return tracer
        return None

    sys.settrace(tracer)
    try:
        meshfuser.compile(function)(X)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(previous)
    assert lines == ["call", "line", "return"]


class Recording(nn.Module):
    """Writes, at each call, state that does not decide what it computes."""

    def __init__(self):
        super().__init__()
        self.linear, self.count, self.log, self.by_name = nn.Linear(3, 3), 0, [], {}
        self.linear.register_forward_hook(self.keep)

    def keep(self, module, args, out):
        self.by_name["linear"] = out.detach()

    def forward(self, x):
        self.count += 1
        self.penalties = []
        hidden = self.linear(x)
        self.penalties.append(hidden.square().sum())
        self.log.append(("sum", hidden.sum().detach()))
        self.latest = torch.distributions.Normal(hidden, 1.0, validate_args=False)
        return hidden.relu() + len(self.penalties)


def test_state_that_is_only_written_is_kept_without_new_traces(traces):
    plain = Recording()
    module = copy.deepcopy(plain)
    compiled = meshfuser.compile(module)
    compiled.plan(X)
    assert module.count == 0 and not module.log and not hasattr(module, "latest")
    for step in range(5):
        for each, call in (plain, plain), (module, compiled):
            (call(X * step).sum() + each.penalties[0] + each.latest.mean.sum()).backward()
        assert (module.count, len(module.log)) == (plain.count, len(plain.log))
        found, expected = ([x.by_name["linear"], x.log[-1][1], x.linear.weight.grad] for x in (module, plain))
        assert_matches(found, expected)
    assert len(traces) <= 3


def counter():
    state = {"steps": 0}

    def function(x):
        state["steps"] += 1
        return x * state["steps"]

    return function, r"state\['steps'\]"


def average():
    holder = types.SimpleNamespace(mean=torch.zeros(3))

    def function(x):
        holder.mean = holder.mean * 0.5 + x
        return holder.mean

    return function, "mean"


def growing_list():
    seen = []
    return lambda x: seen.append(x * 2) or torch.stack(seen).sum(0), "seen"


def numpy_counter():
    steps = numpy.zeros(1)
    return lambda x: x * float(numpy.add(steps, 1, out=steps)[0]), "steps"


def python_random():
    random.seed(0)
    return lambda x: x * random.random(), "random"


def numpy_random():
    numpy.random.seed(0)
    return lambda x: x * numpy.random.rand(), "rand"


def numpy_generator():
    rng = numpy.random.default_rng(0)
    return lambda x: x * rng.random(), "rng"


@pytest.mark.parametrize(
    "case", [counter, average, growing_list, numpy_counter, python_random, numpy_random, numpy_generator]
)
def test_state_that_feeds_the_next_call_is_right_and_named_as_slow(case):
    function, _ = case()
    expected = [function(X) for _ in range(5)]
    function, name = case()
    compiled = meshfuser.compile(function)
    with pytest.warns(UserWarning, match=f"reads and changes `{name}`"):
        assert_matches([compiled(X) for _ in range(5)], expected)


def test_tables_that_are_made_and_grown_lazily(traces):
    class Rotary(nn.Module):
        length = 0

        def forward(self, x):
            if len(x) > self.length:
                self.length = 2 * len(x)
                self.register_buffer("table", torch.arange(self.length).sin(), persistent=False)
            return x * self.table[: len(x)] * self.offset + powers(len(x))

        @functools.cached_property
        def offset(self):
            return torch.tensor(2.0).exp()

    powers = functools.cache(lambda count: 2.0 ** torch.arange(count))
    plain, module = Rotary(), Rotary()
    compiled = meshfuser.compile(module)
    with warnings.catch_warnings(action="error"):
        for length in [2, 2, 3, 9, 9, 2, 9, 2]:
            assert_matches([compiled(x := torch.randn(length))], [plain(x)])
    assert_matches([module.table], [plain.table])
    assert type(module.table) is torch.Tensor and len(traces) == 6


@pytest.mark.parametrize(
    "reparametrize",
    [
        nn.utils.spectral_norm,
        nn.utils.parametrizations.weight_norm,
        lambda module: prune.l1_unstructured(module, "weight", 0.5),
        lambda module: parametrize.register_parametrization(module, "weight", nn.Tanh()),
    ],
)
def test_weights_that_are_made_anew_at_each_call(reparametrize, traces):
    modules = []
    for _ in range(2):
        torch.manual_seed(0)
        modules.append(nn.Sequential(reparametrize(nn.Linear(3, 3))))
    for call in modules[0], meshfuser.compile(modules[1]):
        for _ in range(4):
            call(X).square().sum().backward()
    assert_matches(*([x.grad for x in module.parameters()] for module in modules))
    assert len(traces) <= 2


def test_assigning_to_data_within_the_function():
    weight = nn.Parameter(torch.ones(3))

    def function(x):
        weight.data = weight.data * 2
        return x * weight

    compiled = meshfuser.compile(function)
    assert_matches([compiled(X), compiled(X), weight], [X * 2, X * 4, torch.full((3,), 4.0)])


def test_a_failed_trace_leaves_the_state_as_it_was():
    holder = types.SimpleNamespace(count=0)

    def function(x):
        holder.count, holder.latest = 1, x * 2
        return x if x.sum() > 0 else -x

    with pytest.raises(RuntimeError, match="depends on the values"):
        meshfuser.compile(function)(X)
    assert vars(holder) == {"count": 0}


def test_state_that_cannot_be_kept_is_refused_by_name():
    numbers, module, kept = itertools.count(), nn.Module(), functools.cache(lambda: pending.pop())
    pending = []
    with pytest.raises(RuntimeError, match="the iterator `numbers`"):
        meshfuser.compile(lambda x: x * next(numbers))(X)
    with pytest.raises(RuntimeError, match="gives `layer` tensors in a Linear"):
        meshfuser.compile(lambda x: setattr(module, "layer", nn.Linear(3, 3)))(X)
    with pytest.raises(RuntimeError, match="gives `text` tensors as text"):
        meshfuser.compile(lambda x: setattr(module, "text", f"{x.sum()}"))(X)
    assert next(numbers) == 0 and not hasattr(module, "layer")
    meshfuser.compile(lambda x: pending.append(x * 2) or kept())(X)
    with pytest.raises(RuntimeError, match="from mul at test_state.py:.* was kept from inside"):
        kept() + 1


def doubled(x):
    return x * 2


@meshfuser.compile
def tripled(x):
    return x * 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_copies_are_their_own(duplicate):
    patched = nn.Linear(3, 3)
    patched.forward = meshfuser.compile(patched.forward)
    for original in meshfuser.compile(nn.Linear(3, 3)), nn.Sequential(meshfuser.compile(nn.Linear(3, 3))), patched:
        before, twin = original(X), duplicate(original)
        for x in twin.parameters():
            nn.init.ones_(x)
        twin(X).sum().backward()
        assert_matches([twin(X), original(X)], [torch.full((3,), 3.0), before])
        assert all(x.grad is None for x in original.parameters()) and all(x.grad.any() for x in twin.parameters())
    assert_matches([copy.copy(meshfuser.compile(nn.ReLU()))(X)], X.relu())
    assert_matches([duplicate(meshfuser.compile(doubled))(X), duplicate(tripled)(X)], [X * 2, X * 3])


def test_state_that_only_another_thread_reads(op_by_op):
    settings = types.SimpleNamespace(pooled=1, started=1)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # so that its worker is older than the trace

        def function(x):
            found = [pool.submit(lambda: settings.pooled).result()]
            thread = threading.Thread(target=lambda: found.append(settings.started))
            thread.start()
            thread.join()
            return x * found[0] + found[1]

        compiled = meshfuser.compile(function)
        for settings.pooled, settings.started in [(1, 1), (1, 1), (2, 1), (2, 5)]:
            assert compiled(torch.ones(())) == settings.pooled + settings.started


def test_objects_in_an_array(op_by_op):
    objects = numpy.array([types.SimpleNamespace(scale=1)])
    compiled = meshfuser.compile(lambda x: x * objects[0].scale)
    for objects[0].scale in (1, 1, 5):
        assert compiled(torch.ones(())) == objects[0].scale
