"""Functions whose numbers are easy to get wrong, for the tests on one rank and on several."""

import math

import torch
import torch.nn.functional as F

SIZES = 1e-40, 1e-30, 1e-19, 1, 1e19, 1e30, 3e38
CONSTANTS = 0, 1e-41, -0.3, 777.7, 1.1e9, -1e30, torch.finfo(torch.float32).max


def rows_of_every_size(length):
    """Random rows of each size, constant rows, and one that is far from zero for its spread."""
    random = torch.randn(len(SIZES), length).tanh() * torch.tensor(SIZES).unsqueeze(1)
    constant = torch.tensor(CONSTANTS).unsqueeze(1).expand(-1, length)
    return torch.cat([random, constant, 3e6 + torch.randn(1, length)])


def statistics(x):
    return x.var(1), *torch.std_mean(x, 1, correction=0), *torch.var_mean(x.t(), 0, keepdim=True), x[5].std()


def assert_statistics(found, x):
    """A mean is off by the rounding of its terms. A spread is held to its own size, so a zero must be exact."""
    expected, sizes = [y.float() for y in statistics(x.double())], x.abs().amax(1)
    for position, (result, want) in enumerate(zip(found, expected, strict=True)):
        slack = 1e-6 * sizes if position in (2, 4) else 1e-5 * want.abs().nan_to_num(0, 0)
        assert ((result == want) | ((result - want).abs() <= slack + 3e-45)).all(), (position, result, want)


def normalizations(x, weight):
    return (
        F.layer_norm(x, x.shape[1:]),
        F.group_norm(x, 2, weight),
        F.batch_norm(x, None, None, weight, training=True),
        F.instance_norm(x, weight=weight),
    )


def divisions(a, b):
    return a // b, torch.div(a, b, rounding_mode="trunc"), a % b, a.fmod(b), a // 100, a % 7, 99 // b


def near_the_limits(dtype):
    """Every pair of such integers, except the one whose quotient overflows: eager's trap ends the process."""
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    values = [x for x in (least, least + 1, -101, -2, -1, 1, 3, 100, most - 1, most) if x >= least]
    pairs = [(a, b) for a in [0, *values] for b in values if b and (a, b) != (least, -1)]
    return torch.tensor(pairs, dtype=dtype).t().contiguous().unbind()


def optimizer_state():
    """Parameters, gradients and two moments; then the steps, a flag and a scale."""
    lists = [[torch.rand(shape) + 0.1 for shape in [(5, 3), (2,), (1,)]] for _ in range(4)]
    lists[1][0] = lists[1][0].t().contiguous().t()  # not laid out as its parameter is
    steps = [torch.tensor(step) for step in (1.0, 2.0, 3.0)]
    return *lists, steps, torch.zeros(1), torch.tensor(0.25)


def optimizer_steps(parameters, gradients, first, second, steps, found_inf, scale):
    gradients = [x.contiguous() for x in gradients]
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, found_inf, scale)
    torch._foreach_add_(steps, 1)
    options = {"lr": 0.1, "weight_decay": 0.1, "maximize": False}
    adam = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "amsgrad": False, "grad_scale": scale}
    torch._fused_adamw_(parameters, gradients, first, second, [], steps, **options, **adam)
    torch._fused_sgd_(
        parameters, gradients, first, momentum=0.9, dampening=0, nesterov=True, is_first_step=False, **options
    )
    torch._foreach_addcdiv_(parameters, first, torch._foreach_sqrt(second), [0.1, 0.2, 0.3])
    torch._foreach_lerp_(first, gradients, 0.3)
    torch._foreach_maximum_(second, 0.5)
    torch._amp_foreach_non_finite_check_and_unscale_([second[0] * 1, gradients[1] * math.inf], found_inf, scale)
    return gradients


# A function, an operand that it takes, a value that it refuses in that operand, and words of the error.
REFUSALS = {
    "floor_divide": (lambda x: 7 // x, torch.ones(5).long(), 0, "ZeroDivisionError"),
    "unused remainder": (lambda x: (x % x, x + 1)[1], torch.ones(5).byte(), 0, "ZeroDivisionError"),
    "fmod in place": (lambda x: (x + 1).fmod_(x), torch.ones(5).int(), 0, "ZeroDivisionError"),
    "one_hot": (lambda x: F.one_hot(x, 3), torch.ones(5).long(), 3, "num_classes, 3, but got 3"),
    "negative one_hot": (lambda x: F.one_hot(x, num_classes=3), torch.ones(5).long(), -1, "but got -1"),
    "cross_entropy": (
        lambda x: F.cross_entropy(x.float().outer(torch.arange(3.0, device=x.device)), x, ignore_index=7),
        torch.tensor([0, 7, 2, 1, 1]),
        -100,
        "index -100 is out of range",
    ),
    "nll_loss": (
        lambda x: F.nll_loss(x.float().view(1, 1, 5).expand(1, 3, 5), x.view(1, 5), reduction="none"),
        torch.tensor([0, -100, 2, 1, 1]),
        3,
        "index 3 is out of range",
    ),
    "probabilities": (lambda x: F.binary_cross_entropy(x, x * 0), torch.linspace(0, 1, 5), 1.5, "input .* got 1.5"),
    "targets": (lambda x: F.binary_cross_entropy(x * 0, x), torch.linspace(0, 1, 5), -0.5, "target .* got -0.5"),
    "bernoulli": (torch.bernoulli, torch.ones(5), math.nan, "between 0 and 1, but got nan"),
    "filler": (lambda x: x.half().masked_fill(x > 0, x[-1]), torch.ones(5), 1e5, "without overflow"),
}


def with_last(x, value):
    return torch.cat([x[:-1], torch.tensor([value], dtype=x.dtype)])
