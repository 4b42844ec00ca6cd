"""Stacks of layers with habits that a call of one traced layer could get wrong."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from meshfuser._frontends.pytorch.layers.body import Body
from support.dtensors import whole
from support.programs import assert_matches

DEPTH, WIDTH = 6, 6
SHAPES = [(2, 5), (3, 4), (4, 7)]


class Block(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number, self.gain = number, 0.5
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 10), nn.Linear(10, WIDTH)

    def branch(self, x):
        return self.down(F.gelu(self.up(self.norm(x))))

    def forward(self, x, shared):
        return x + self.gain * self.branch(x * shared)


class Stack(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.layers, self.log = nn.ModuleList(map(block, range(DEPTH))), []

    def forward(self, x):
        shared = x.detach().cos()
        for layer in self.layers:
            x = layer(x, shared)
        return x


def stack_of(forward, setup=lambda self: None, model=Stack):
    """Makes a stack whose layers have that forward."""

    def __init__(self, number):
        Block.__init__(self, number)
        setup(self)

    return model(type("Special", (Block,), {"__init__": __init__, "forward": forward}))


def stack_with(forward, block=Block):
    """Makes a stack with that forward of its own."""
    return type("Special", (Stack,), {"forward": forward})(block)


CALLED, OTHERS = [], []  # functions that make a model. Calls must serve the first kind


def habit(kind):
    return lambda make: kind.append(make) or make


@habit(CALLED)
def plain():
    return Stack()


@habit(CALLED)
def a_layer_with_another_number():
    model = Stack()
    model.layers[3].gain = 2.0
    return model


@habit(CALLED)
def a_layer_with_another_activation():
    def setup(self):
        self.act = partial(F.leaky_relu, negative_slope=0.1)

    model = stack_of(lambda self, x, _: x + self.act(self.branch(x)), setup)
    model.layers[4].act = partial(F.leaky_relu, negative_slope=0.5)
    return model


@habit(CALLED)
def a_layer_with_another_width():
    model = Stack()
    model.layers[4].up, model.layers[4].down = nn.Linear(WIDTH, 14), nn.Linear(14, WIDTH)
    return model


@habit(CALLED)
def a_layer_without_a_bias():
    model = Stack()
    model.layers[3].up.bias = None
    return model


@habit(CALLED)
def a_layer_with_another_epsilon():
    model = Stack()
    model.layers[5].norm.eps = 0.5
    return model


@habit(CALLED)
def a_layer_with_its_own_forward():
    model = Stack()
    model.layers[3].forward = lambda x, shared: x * 3
    return model


@habit(CALLED)
def a_frozen_layer():
    model = Stack()
    model.layers[3].requires_grad_(False)
    model.layers[4].up.weight.requires_grad_(False)
    return model


@habit(CALLED)
def hooks_on_some_layers():
    model = Stack()
    model.layers[3].register_forward_hook(lambda module, args, y: y * 2)
    model.layers[4].up.register_forward_pre_hook(lambda module, args: (args[0] + 1,))
    return model


@habit(OTHERS)
def one_hook_on_every_layer():
    model = Stack()

    def hook(module, args, y):
        return y * 0.75

    for layer in model.layers:
        layer.register_forward_hook(hook)
    return model


@habit(CALLED)
def a_hook_on_a_parameter():
    model = Stack()
    for layer in model.layers[1::2]:
        layer.up.weight.register_hook(lambda gradient: gradient * 3)
    return model


@habit(CALLED)
def a_backward_hook_on_one_layer():
    model = Stack()
    model.layers[3].register_full_backward_hook(lambda module, into, out: (into[0] * 2, None))
    return model


@habit(CALLED)
def tied_parameters():
    model = Stack()
    model.layers[4].up.weight = model.layers[2].up.weight
    model.layers[5].down = model.layers[1].down
    return model


@habit(CALLED)
def a_number_that_is_only_passed_on():
    return stack_of(lambda self, x, shared: (lambda y, number: y)(x + self.branch(x), self.number))


@habit(CALLED)
def two_kinds_in_turn():
    def forward(self, x, _):
        return x + (self.branch(x).sin() if self.is_odd else self.branch(x))

    return stack_of(forward, lambda self: setattr(self, "is_odd", self.number % 2 == 1))


@habit(CALLED)
def buffers_that_differ():
    def setup(self):
        self.register_buffer("offset", torch.randn(WIDTH))

    return stack_of(lambda self, x, _: x + self.branch(x + self.offset), setup)


@habit(CALLED)
def every_layer_twice():
    def forward(self, x):
        for layer in [*self.layers, *self.layers]:
            x = layer(x, x.detach().cos())
        return x

    return stack_with(forward)


@habit(CALLED)
def all_results_are_used():
    def forward(self, x):
        results, shared = [], torch.ones(WIDTH, device=x.device)
        for layer in self.layers:
            results.append(x := layer(x, shared))
        return torch.stack(results).sum(0) * results[2]

    return stack_with(forward)


@habit(CALLED)
def the_last_layers_are_not_used():
    def forward(self, x):
        results = [x := layer(x, torch.ones((), device=x.device)) for layer in self.layers]
        return results[3]

    return stack_with(forward)


@habit(CALLED)
def an_argument_with_a_gradient():
    def forward(self, x):
        shared = x.sin()
        for layer in self.layers:
            x = layer(x, shared)
        return x

    return stack_with(forward)


@habit(CALLED)
def results_are_overwritten_between_layers():
    def forward(self, x):
        shared = x.detach().cos()
        for layer in self.layers:
            x = layer(x, shared).mul_(0.9)
        return x

    return stack_with(forward)


@habit(CALLED)
def an_argument_changes_between_layers():
    def forward(self, x):
        shared = x.detach().cos()
        for layer in self.layers:
            x = layer(x, shared.clone())
            shared += 0.25
        return x

    return stack_with(forward)


@habit(CALLED)
def a_result_without_a_gradient():
    class Pair(Block):
        def forward(self, x, shared):
            return x + self.branch(x * shared), x.detach().tanh(), None

    def forward(self, x):
        shared = x.detach()
        for layer in self.layers:
            x, shared, _ = layer(x, shared)
        return x + shared

    return stack_with(forward, Pair)


@habit(CALLED)
def the_gradient_of_a_sum():
    def forward(self, x):
        return Stack.forward(self, x).sum(1)

    return stack_with(forward)


@habit(CALLED)
def sizes_within_a_layer():
    return stack_of(lambda self, x, _: x + self.branch(x.reshape(-1, WIDTH)).view(x.shape) / x.shape[1])


@habit(CALLED)
def a_lookup_within_a_layer():
    def forward(self, x, shared):
        return x + self.branch(x).gather(-1, shared.argmax(-1, keepdim=True))

    return stack_of(forward)


@habit(OTHERS)
def each_layer_uses_its_number():
    return stack_of(lambda self, x, _: x + self.branch(x) / (self.number + 1))


@habit(OTHERS)
def each_layer_branches_on_its_number():
    return stack_of(lambda self, x, _: x + self.branch(x) * (2 if self.number == 4 else 1))


@habit(OTHERS)
def each_layer_looks_its_number_up():
    gains = [0.1, 0.2, 0.2, 0.2, 0.7, 0.2]
    return stack_of(lambda self, x, _: x + self.branch(x) * gains[self.number])


@habit(OTHERS)
def each_layer_reads_its_number_by_name():
    return stack_of(lambda self, x, _: x + self.branch(x) * vars(self)["number"])


@habit(OTHERS)
def each_layer_looks_itself_up():
    gains = {}
    model = stack_of(lambda self, x, _: x + self.branch(x) * gains.get(self, 1))
    gains[model.layers[4]] = 3
    return model


@habit(OTHERS)
def each_layer_looks_itself_up_in_a_list():
    special = []
    model = stack_of(lambda self, x, _: x + self.branch(x) * (3 if self in special else 1))
    special.append(model.layers[1])
    return model


@habit(OTHERS)
def each_layer_looks_its_id_up():
    gains = {}
    model = stack_of(lambda self, x, _: x + self.branch(x) * gains.get(id(self), 1))
    gains[id(model.layers[4])] = 3
    return model


@habit(OTHERS)
def each_layer_counts_its_calls():
    def forward(self, x, _):
        self.calls += 1
        return x + self.branch(x)

    return stack_of(forward, lambda self: setattr(self, "calls", self.number))


@habit(OTHERS)
def the_layers_share_a_count():
    count = [0]

    def forward(self, x, _):
        count[0] = (count[0] + 1) % DEPTH
        return x + self.branch(x) * count[0]

    return stack_of(forward)


@habit(OTHERS)
def each_layer_updates_a_buffer():
    def forward(self, x, _):
        self.mean.lerp_(x.detach().mean((0, 1)), 0.5)
        return x + self.branch(x - self.mean.clone())

    return stack_of(forward, lambda self: self.register_buffer("mean", torch.zeros(WIDTH)))


@habit(CALLED)
def frozen_layers_that_write():
    def forward(self, x, shared):
        self.mean.lerp_(x.mean((0, 1)), 0.5)
        self.recent.index_copy_(0, self.slot, x[0, :1])
        self.slot.add_(1).remainder_(3)
        shared[0].mul_(0.5)
        return x + self.branch(x - self.mean + shared) * self.recent.sum(0).tanh()

    def setup(self):
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.register_buffer("recent", torch.ones(WIDTH, 3).T if self.number == 4 else torch.ones(3, WIDTH))
        self.register_buffer("slot", torch.tensor([self.number % 3]))

    def whole(self, x):
        with torch.no_grad():
            y = Stack.forward(self, x.detach())
            y = self.layers[3](y.tanh(), y.sin()) + self.layers[2].recent[0]
        return x * y.tanh()

    return stack_of(forward, setup, type("Special", (Stack,), {"forward": whole}))


@habit(OTHERS)
def a_written_buffer_that_is_also_an_argument():
    def forward(self, x, shared):
        self.mean.add_(1)
        return x + self.branch(x) + shared

    def whole(self, x):
        y = x.detach()
        with torch.no_grad():
            for number, layer in enumerate(self.layers):
                y = layer(y, layer.mean[:] if number == 4 else y[0, 0].clone())
        return x * y

    def setup(self):
        self.register_buffer("mean", torch.zeros(WIDTH))

    return stack_of(forward, setup, type("Special", (Stack,), {"forward": whole}))


@habit(OTHERS)
def each_layer_overwrites_its_argument():
    def forward(self, x, shared):
        shared += 0.5
        return x + self.branch(x + shared)

    return stack_of(forward)


@habit(OTHERS)
def each_layer_reads_a_parameter_of_another():
    first = []
    model = stack_of(lambda self, x, _: x + self.branch(x) * first[0].norm.weight)
    first.append(model.layers[1])
    return model


@habit(OTHERS)
def each_layer_has_a_plain_tensor():
    return stack_of(lambda self, x, _: x + self.branch(x) * self.t, lambda self: setattr(self, "t", torch.rand(WIDTH)))


@habit(OTHERS)
def each_layer_has_a_module_in_a_plain_list():
    def setup(self):
        self.hidden = [nn.Linear(WIDTH, WIDTH).requires_grad_(False)]

    return stack_of(lambda self, x, _: x + self.hidden[0](self.branch(x)), setup)


@habit(OTHERS)
def the_model_changes_a_setting_between_layers():
    settings = {"gain": 1.0}

    class Reading(Block):
        def forward(self, x, shared):
            return x + self.branch(x) * settings["gain"]

    def forward(self, x):
        for number, layer in enumerate(self.layers):
            settings["gain"] = 2.0 if number > 3 else 1.0
            x = layer(x, None)
        settings["gain"] = 1.0
        return x

    return stack_with(forward, Reading)


@habit(OTHERS)
def hooks_that_collect():
    model = Stack()
    for layer in model.layers:
        layer.register_forward_hook(lambda module, args, y: model.log.append(y.detach().sum()))
    return model


@habit(OTHERS)
def a_result_that_is_a_view():
    return stack_of(lambda self, x, _: (x + self.branch(x)).transpose(0, 1))


@habit(OTHERS)
def a_layer_that_returns_its_argument():
    return stack_of(lambda self, x, _: x if self.skips else x + self.branch(x), _skip_most)


def _skip_most(self):
    self.skips = self.number > 0


def _with_skips(self, x):
    x = x * 1
    for layer in self.layers:
        x = layer(x, None).mul_(0.5) + x
    return x


_Skipping = type("Skipping", (Stack,), {"forward": _with_skips})


@habit(OTHERS)
def each_layer_overwrites_an_argument_that_has_a_gradient():
    return stack_of(lambda self, x, _: self.branch(x.mul_(0.5).clone()), model=_Skipping)


@habit(OTHERS)
def the_caller_overwrites_an_argument_that_a_layer_returned():
    return stack_of(lambda self, x, _: x, model=_Skipping)


@habit(OTHERS)
def a_later_layer_hooks_its_argument():
    def forward(self, x, _):
        if self.number == 1:
            x.register_hook(lambda gradient: gradient * 2)
        return self.branch(x)

    return stack_of(forward, model=_Skipping)


@habit(OTHERS)
def only_the_backward_reads_what_differs():
    def forward(self, x, _):
        y = self.branch(x)
        y.register_hook(lambda gradient: gradient * self.gain)
        return x + y

    model = stack_of(forward)
    model.layers[4].gain = 3.0
    return model


@habit(OTHERS)
def checkpoints():
    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, x.detach(), use_reentrant=False)
        return x

    return stack_with(forward)


@habit(OTHERS)
def a_gradient_within_the_forward():
    def forward(self, x):
        y = Stack.forward(self, x)
        return y + torch.autograd.grad(y.square().sum(), x, create_graph=True)[0] / 100

    return stack_with(forward)


@habit(OTHERS)
def some_layers_without_gradients():
    def forward(self, x):
        for number, layer in enumerate(self.layers):
            with torch.set_grad_enabled(number not in (2, 3)):
                y = layer(x, x.detach())
            x = x + y / 4
        return x

    return stack_with(forward)


def count_calls(monkeypatch):
    """Gives a list that gets an entry for each call of a body that is traced."""
    calls, record = [], Body.record
    monkeypatch.setattr(Body, "record", lambda self, operands: calls.append(self) or record(self, operands))
    return calls


def _state(model):
    numbers = [torch.tensor(getattr(layer, "calls", 0)) for layer in model.layers]
    gradients = [torch.tensor(-1.0) if x.grad is None else x.grad for x in model.parameters()]
    return [whole(x).detach().cpu() for x in (*gradients, *model.buffers(), *model.log, *numbers)]


def assert_same_as_eager(make, compile, device="cpu"):
    """Runs the forward and the backward at several shapes."""
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(make())
    eager, model = models
    compiled = compile(model)
    for shape in SHAPES:
        x, found = torch.randn(*shape, WIDTH), []
        for function, owner, given in [(eager, eager, x.clone()), (compiled, model, x.to(device, copy=True))]:
            owner.zero_grad()
            y = function(given.requires_grad_())
            y.backward(torch.linspace(-1, 1, y.numel(), device=y.device).view(y.shape))
            found.append([y.detach().cpu(), given.grad.cpu(), *_state(owner)])
        assert_matches(found[1], found[0], tolerance=2e-3)
