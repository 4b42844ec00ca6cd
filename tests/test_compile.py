"""meshfuser.compile in one process, on plain tensors."""

import collections
import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshfuser
from support.dtensors import check, through_dynamo, through_thunder
from support.programs import assert_matches
from support.torch_programs import PROGRAMS

SCALE = 2


def on(device, tensors):
    return [x.detach().to(device.device, copy=True).requires_grad_(x.requires_grad) for x in tensors]


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sampled
def test_programs_through_kernels(device, name):
    function, *makers = PROGRAMS[name]
    wholes = [make() for make in makers]
    assert all(type(x) is torch.Tensor for x in check(function, wholes, on(device, wholes)))


@pytest.mark.filterwarnings("error:meshfuser runs")
@pytest.mark.parametrize("frontend", [meshfuser.compile, through_dynamo, through_thunder])
def test_each_frontend_fuses_forward_and_backward(device, frontend):
    if frontend is through_thunder:
        pytest.importorskip("meshfuser.thunder", exc_type=ImportError)
    wholes = [torch.randn(shape, requires_grad=True) for shape in [(5, 8), (6, 8), (6,)]]
    with meshfuser.PythonProfiler() as profiler:
        check(lambda x, w, b: F.gelu(F.linear(x, w, b)).softmax(-1), wholes, on(device, wholes), frontend)
    assert any(step.name.startswith("kernel_") for step in profiler.profile.kernel_profiles)


def test_nested_arguments_and_results():
    Pair = collections.namedtuple("Pair", "left right")
    Box = dataclasses.make_dataclass("Box", ["x", "name"])

    def function(items, *, box, scale=1):
        return {"pair": Pair(items[0] * scale, None), "box": Box(box.x + items[1]["y"], box.name), "n": len(items)}

    x, y = torch.randn(2, 3)
    result = meshfuser.compile(function)([x, {"y": y}], box=Box(x, "b"), scale=3)
    assert (result["pair"].right, result["box"].name, result["n"]) == (None, "b", 2)
    assert_matches([result["pair"].left, result["box"].x], [x * 3, x + y])


def test_an_argument_that_cannot_be_hashed_is_followed(op_by_op):
    class Settings(tuple):
        pass

    compiled, x, settings = meshfuser.compile(lambda x, given: x * given[0][0]), torch.randn(3), Settings([[2]])
    assert_matches([compiled(x, settings)], [x * 2])
    settings[0][0] = 3
    assert_matches([compiled(x, settings), compiled(x, Settings([[4]]))], [x * 3, x * 4])


def test_no_change_of_an_argument_reuses_a_wrong_plan(device, without_compiler):
    def function(x, scale):
        return (x * scale).reciprocal().cumsum(-1)

    compiled, x = meshfuser.compile(function), torch.randn(4, 4, device=device.device)
    for tensor in [x, x.T, x[1:], x[:, 1:], x[0].expand(4, 4), x.double(), x.abs().long() + 1, x[0]]:
        for scale in [1, 1.0, True, 2, 0.0, -0.0]:
            assert_matches([compiled(tensor, scale)], function(tensor, scale))


def test_a_repeated_call_is_not_traced_again(capsys):
    compiled = meshfuser.compile(lambda x: print(len(x)) or x + 1)
    for size in [2, 3, 2, 3]:
        compiled(torch.ones(size))
    assert capsys.readouterr().out.split() == ["2", "3"]


def test_what_a_function_reads_from_outside_is_watched(monkeypatch, without_compiler):
    layer, shift = nn.Sequential(nn.Linear(3, 3), nn.Dropout(1.0)), torch.ones(3)
    function, x = lambda x: layer(x) * SCALE + shift, torch.randn(2, 3)
    compiled = meshfuser.compile(function)
    changes = [
        layer.eval,
        lambda: layer[0].weight.data.mul_(2),
        lambda: setattr(layer[0], "bias", nn.Parameter(torch.ones(3))),
        lambda: layer.register_forward_hook(lambda module, args, out: -out),
        lambda: monkeypatch.setitem(globals(), "SCALE", 5),
        lambda: layer.requires_grad_(False),
    ]
    for change in changes:
        compiled(x)
        change()
        assert_matches([compiled(x)], function(x))
        assert compiled(x).requires_grad == function(x).requires_grad
    shift = torch.zeros(3)
    assert_matches([compiled(x)], function(x))


def test_a_module_keeps_its_names_hooks_and_tied_weights(device):
    model = nn.Sequential(nn.Embedding(7, 4), nn.LayerNorm(4), nn.Linear(4, 7, bias=False)).to(device.device)
    model[2].weight = model[0].weight
    plain, ids = copy.deepcopy(model), torch.tensor([1, 5, 5], device=device.device)
    compiled = meshfuser.compile(model)
    assert compiled.state_dict().keys() == plain.state_dict().keys() and "0.weight" in str(compiled.plan(ids))
    for module in (compiled, plain):
        module[0].weight.register_hook(lambda gradient: gradient * 3)
        F.cross_entropy(module(ids), ids).backward()
    assert_matches([x.grad for x in model.parameters()], [x.grad for x in plain.parameters()])


def test_a_compiled_optimizer_step_sees_new_gradients_and_rates(without_compiler):
    weight = nn.Parameter(torch.zeros(3))
    optimizer = torch.optim.SGD([weight], lr=1.0, foreach=False)
    step = meshfuser.compile(lambda: optimizer.step())
    for rate, gradient in [(1.0, 1.0), (1.0, 2.0), (10.0, 2.0)]:
        optimizer.param_groups[0]["lr"], weight.grad = rate, torch.full((3,), gradient)
        step()
    assert weight.tolist() == [-23] * 3


def test_results_share_memory_only_where_eager_ones_do():
    x = torch.randn(2, 3)
    same, view, copied, first, second, wide = meshfuser.compile(
        lambda x: (x, x.t(), x.clone(), x + 1, x + 1, x[:1].expand(4, 3) * 2)
    )(x)
    assert same is x and view.data_ptr() == x.data_ptr() and wide.is_contiguous()
    assert len({t.data_ptr() for t in (x, copied, first, second)}) == 4


def test_inputs_that_are_swapped_or_saved_and_then_written(device):
    def function(a, b, weight):
        product = (a * 1 * weight).sum()
        kept = a.clone()
        a.copy_(b)
        b.copy_(kept)
        return product

    wholes = [torch.randn(3), torch.randn(3), torch.randn(3, requires_grad=True)]
    check(function, wholes, on(device, wholes))


def test_a_write_with_a_gradient_and_a_captured_result_join_autograd(without_compiler):
    def loss(wrap):
        weight = torch.tensor([1.0, -2.0], requires_grad=True)
        doubled, hidden = weight * 2, weight + 1
        wrap(lambda h: h.mul_(doubled + weight).sum())(hidden)
        return torch.autograd.grad(hidden.square().sum(), weight)

    assert_matches(loss(meshfuser.compile), loss(lambda f: f))


def test_an_unused_output_gets_no_gradient(without_compiler):
    x = torch.zeros(3, requires_grad=True)
    used, _ = meshfuser.compile(lambda x: (x * 2, x.log()))(x)
    assert torch.autograd.grad(used.sum(), x)[0].tolist() == [2] * 3


def test_changing_a_saved_input_is_noticed(without_compiler):
    x, y = torch.ones(3, requires_grad=True), torch.ones(3)
    product = meshfuser.compile(torch.mul)(x, y)
    meshfuser.compile(lambda y: y.add_(1))(y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_custom_functions_and_checkpoints_with_dropout(device):
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: -gradient)

    x = torch.ones(4000, device=device.device, requires_grad=True)
    compiled = meshfuser.compile(
        lambda x: checkpoint(lambda x: F.dropout(Reversed.apply(x), 0.5), x, use_reentrant=False)
    )
    y = compiled(x)
    assert_matches(torch.autograd.grad(y.sum(), x), -y)
    assert 0.9 < y.mean() < 1.1 and not torch.equal(y, compiled(x))


def test_autocast(device, without_compiler):
    x, weight = torch.randn(2, 4, 4, device=device.device)
    compiled = meshfuser.compile(F.linear)
    with torch.autocast(device.device, torch.bfloat16):
        assert_matches([compiled(x, weight)], F.linear(x, weight))
    assert compiled(x, weight).dtype is torch.float32


def test_numbers_that_no_input_went_into_may_be_read():
    compiled = meshfuser.compile(lambda x: x[: int(torch.arange(3).max())] * torch.tensor([1.0, 4.0]).sum().item())
    assert compiled(torch.ones(5)).tolist() == [5, 5]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "condition at test_compile.py:.* depends on the values"),
        (lambda x: x[x > 0], "shape of index at test_compile.py:.* depends on the values"),
        (lambda x: x.nonzero(), "nonzero at .* Use torch.where"),
        (lambda x: x.tolist(), "depends on the values"),
        (lambda x: torch.rand(()).item(), "depends on the values"),
        (lambda x: (x * x).sum().backward(), "Call it on the compiled function's result"),
        (lambda x: torch.rand(3, generator=torch.Generator()), "generator of its own"),
        (lambda x: {x + 1}, "returns tensors in a set"),
        (lambda x: torch.manual_seed(0) and torch.rand(3), "calls torch.manual_seed"),
        (lambda x: setattr(x, "data", x[:2]), "gives a tensor's .data another shape"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(RuntimeError, match=message):
        meshfuser.compile(function)(torch.randn(3, requires_grad=True))


def test_a_written_tensor_may_only_lie_beside_the_others():
    x, add = torch.ones(9), meshfuser.compile(lambda a, b, c: a.add_(b.sum() + c.sum()))
    add(x[:2], x[2:8], x[3:4])
    assert x.tolist() == [8, 8] + [1] * 7
    with pytest.raises(RuntimeError, match="writes to a: f32.2., which shares memory with b"):
        add(x[4:6], x[:6], x[1:2])


def test_effects_that_later_calls_would_lack_are_refused():
    x = torch.ones(3)
    with pytest.raises(RuntimeError, match="changes a list"):
        meshfuser.compile(lambda items: items.append(items[0] + 1))([x])
    with pytest.raises(RuntimeError, match="writes to a: f32.2., which shares memory with b"):
        meshfuser.compile(lambda a, b: a.add_(b))(x[1:], x[:2])
    assert x.tolist() == [1] * 3


def test_bad_values_raise_as_in_eager_mode():
    with pytest.raises(IndexError, match="embedding at test_compile.py:.* index 7 is out of range for an axis of 7"):
        meshfuser.compile(lambda i, w: F.embedding(i, w))(torch.tensor([0, 7]), torch.ones(7, 2))
    with pytest.raises(torch.linalg.LinAlgError):
        meshfuser.compile(torch.linalg.inv)(torch.zeros(2, 2))


def test_sizes_that_vary_compile_no_new_kernels(device, tmp_path, monkeypatch):
    def function(x, gain):
        return F.layer_norm(F.linear(x, gain.expand(64, 64) / 9).tanh(), (64,), gain).square().mean()

    def kernels_after(*sizes):
        for rows in sizes:
            wholes = [torch.randn(rows, 64, requires_grad=True), torch.randn(64, requires_grad=True)]
            check(function, wholes, on(device, wholes), lambda _: compiled)
        return set(tmp_path.glob("*.kernel"))

    monkeypatch.setenv("MESHFUSER_CACHE_DIR", str(tmp_path))
    compiled = meshfuser.compile(function)
    assert kernels_after(40, 24) == kernels_after(3, 8, 77, 1000) != set()


def test_torch_compile_runs_as_traced_what_it_cannot_take(without_compiler):
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, [x])

    with pytest.warns(UserWarning, match="runs a graph as it was traced"):
        assert_matches([through_dynamo(function)(torch.ones(3))], torch.ones(3).sin())


@pytest.mark.filterwarnings("error:meshfuser runs")
def test_torch_compile_follows_sizes_and_numbers_that_change(without_compiler):
    def function(x, scale, shift):
        return x.view(x.shape[0] * 2, -1) * scale + shift

    compiled = through_dynamo(function)
    for rows in range(2, 6):
        arguments = torch.randn(rows, 4), rows / 3, rows
        assert_matches([compiled(*arguments)], function(*arguments))


def test_a_call_with_several_results_runs_natively(monkeypatch):
    def function(x, y):
        return {"sum": x + y, "others": [x * y, (x - y).T]}

    compiled, inputs = meshfuser.compile(function), torch.randn(2, 3, 4)
    compiled(*inputs)
    monkeypatch.setattr(compiled, "prepare", lambda *_: pytest.fail("it went through Python"))
    torch.testing.assert_close(compiled(*inputs * 2), function(*inputs * 2))


def test_a_repeated_call_runs_natively_until_anything_changes(monkeypatch):
    module, x = torch.nn.Linear(4, 4).requires_grad_(False), torch.randn(3, 4)
    compiled = meshfuser.compile(lambda x: module(x) * (2 if module.training else 3))

    def assert_right(x):
        for _ in range(2):
            found, expected = compiled(x), module(x) * (2 if module.training else 3)
            assert_matches([found], expected)
            assert found.requires_grad == expected.requires_grad

    assert_right(x)
    with monkeypatch.context() as patch:
        patch.setattr(compiled, "prepare", lambda *_: pytest.fail("it went through Python"))
        assert_right(x + 1)
    for change in (module.eval, lambda: setattr(module.weight, "data", torch.randn(4, 4).t()), module.bias.zero_):
        change()
        assert_right(x)
    for other in (torch.randn(4, 3).t(), x[:2], x._neg_view(), x.clone().requires_grad_()):
        assert_right(other), assert_right(x)
    with torch.autocast("cpu"):
        assert_right(x)
    module.requires_grad_()
    with torch.no_grad():
        assert_right(x)
    assert_right(x)


def test_a_library_op_gets_dense_operands_where_eager_would():
    """This one reads its gradient as if it were dense."""

    def gradients(gradient, v, g):
        norms = torch.ops.aten._weight_norm_interface(v, g, 2)[1]
        return torch.ops.aten._weight_norm_interface_backward(gradient.mT.contiguous(), v, g, norms, 2)

    given = torch.randn(6, 5, 4), torch.randn(6, 4, 5), torch.randn(1, 1, 5)
    torch.testing.assert_close(meshfuser.compile(gradients)(*given), gradients(*given))
