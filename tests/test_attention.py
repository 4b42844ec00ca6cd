"""Attention holds no matrix of scores, and CUDA's own ATen ops are traced as their CPU twins are."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import meshfuser
from meshfuser._frontends.pytorch import attention
from meshfuser._ops import attention_kernels as kernels
from support import cuda_attention
from support.programs import assert_matches

aten = torch.ops.aten
pytestmark = pytest.mark.usefixtures("without_compiler")


def with_gradients(function, *inputs):
    inputs = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
    output = function(*inputs)
    tangent = torch.linspace(-1, 1, output.numel()).view(output.shape).to(output)
    return [output, *torch.autograd.grad(output, [x for x in inputs if x.requires_grad], tangent)]


def assert_same(function, oracle, *inputs, device="cpu"):
    """Compares results and gradients with those of plain arithmetic in float64."""
    with sdpa_kernel(SDPBackend.MATH):
        expected = with_gradients(oracle, *(x.double() if x.is_floating_point() else x for x in inputs))
    compiled = meshfuser.compile(function)
    found = with_gradients(compiled, *(x.to(device) for x in inputs))
    assert_matches([x.cpu() for x in found], [x.to(y.dtype) for x, y in zip(expected, found, strict=True)])
    return str(compiled.plan(*(x.to(device) for x in inputs)))


def operands(dtype=torch.float32, size=8, keys=13, shared=4, value_size=None):
    shapes = (2, 4, 13, size), (2, shared, keys, size), (2, shared, keys, value_size or size)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def padding(keys=13):
    """One sample is padded on the left, and the other has no key at all."""
    return (torch.arange(keys) >= torch.tensor([[3], [keys]]))[:, None, None]


@pytest.fixture(params=["cpu", "cuda's ops", "in blocks", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request, monkeypatch):
    if request.param == "in blocks":
        monkeypatch.setattr(kernels, "chosen", lambda *_: kernels.InBlocks)
        monkeypatch.setattr(kernels, "BLOCK_SCORES", 500)
    if request.param != "cuda's ops":
        yield "cuda" if request.param == "cuda" else "cpu"
        return
    monkeypatch.setattr(attention, "EFFICIENT_DEVICES", ("cpu",))
    with cuda_attention.on_the_cpu(monkeypatch) as calls:
        yield "cpu"
    assert calls


CASES = {
    "plain": ({}, {}),
    "causal": ({}, {"is_causal": True}),
    "causal, with more keys": ({"keys": 20}, {"is_causal": True}),
    "groups": ({"shared": 2}, {"is_causal": True, "enable_gqa": True}),
    "padding": ({}, {"attn_mask": padding()}),
    "odd heads": ({"size": 5}, {"attn_mask": torch.ones(13, 13).bool().tril(2), "scale": 0.3}),
    "wider values": ({"value_size": 16}, {"is_causal": True}),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", CASES)
def test_each_kernel(where, case, dtype):
    sizes, options = CASES[case]

    def attend(*tensors):  # on a GPU, the mask is a tensor that the function moves there
        moved = {name: x.to(tensors[0].device) if torch.is_tensor(x) else x for name, x in options.items()}
        return F.scaled_dot_product_attention(*tensors, **moved)

    plan = assert_same(attend, attend, *operands(dtype, **sizes), device=where)
    assert "matmul" not in plan or (case == "wider values" and where == "cpu")


def test_which_kernel_a_gpu_gets(monkeypatch):
    def chosen(dtype, size=64, card=9, has_bias=False):
        monkeypatch.setattr(kernels, "capability", lambda x: card)
        return kernels.chosen(*operands(dtype, size), True, torch.zeros(1, dtype=dtype) if has_bias else None, False)

    assert chosen(torch.bfloat16) is chosen(torch.float16, 128) is kernels.Flash
    others = chosen(torch.float32), chosen(torch.bfloat16, has_bias=True), chosen(torch.float16, 256)
    assert {*others, chosen(torch.float16, card=7)} == {kernels.Efficient}
    assert chosen(torch.float64) is chosen(torch.bfloat16, card=7) is kernels.InBlocks


def test_a_module_with_padding_under_autocast(device):
    module = nn.MultiheadAttention(16, 2, batch_first=True).to(device.device)
    x, hidden = device.inputs([torch.randn(2, 13, 16), ~padding()[[0, 0], 0, 0]])

    def attend(x, hidden):
        return module(x, x, x, key_padding_mask=hidden, need_weights=False)[0]

    with torch.autocast(device.device, torch.bfloat16):
        assert_matches([(compiled := meshfuser.compile(attend))(x, hidden)], attend(x, hidden))
        assert "attention(" in str(compiled.plan(x, hidden))


def test_dropout_with_padding_is_the_same_in_the_backward(device, monkeypatch):
    """With the identity for values, the output is the weights that dropout has left."""
    monkeypatch.setattr(attention, "EFFICIENT_DEVICES", (device.device,))
    monkeypatch.setattr(kernels, "BLOCK_SCORES", 500)
    query, key, _ = (x.detach().to(device.device).requires_grad_() for x in operands(size=13))
    value, mask = device.inputs([torch.eye(13).repeat(2, 4, 1, 1), padding()[[0, 0]]])
    compiled = meshfuser.compile(lambda *tensors: F.scaled_dot_product_attention(*tensors, dropout_p=0.25))
    found = with_gradients(compiled, query, key, value.requires_grad_(), mask)
    kept = found[0] != 0

    def oracle(query, key, value):
        return (query @ key.mT / 13**0.5).masked_fill(~mask, -math.inf).softmax(-1) * kept / 0.75 @ value

    assert_matches(found, with_gradients(oracle, query, key, value))
    assert kept[..., 3:].float().mean().item() == pytest.approx(0.75, abs=0.05)
    assert "softmax" not in str(compiled.plan(query, key, value, mask))


@pytest.mark.parametrize("lowest", [-1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("how", ["in blocks", "three axes", "math"])
def test_a_row_that_a_huge_finite_bias_masks_takes_the_mean(monkeypatch, how, lowest):
    """Torch's own fused kernels get its gradient wrong, so ours must be used only where eager would use those."""
    bias = torch.zeros([1] * (how == "three axes") + [13, 13]).index_fill(-2, torch.tensor(2), lowest)
    compiled, inputs = meshfuser.compile(lambda *tensors: F.scaled_dot_product_attention(*tensors)), operands()
    if how == "in blocks":
        monkeypatch.setattr(kernels, "chosen", lambda *_: kernels.InBlocks)
    found = with_gradients(compiled, *inputs, bias)
    with sdpa_kernel(SDPBackend.MATH):
        found = with_gradients(compiled, *inputs, bias) if how == "math" else found
        assert_matches(found, with_gradients(F.scaled_dot_product_attention, *inputs, bias))


def test_unusual_arguments():
    query, key, value = (x.detach() for x in operands(keys=20))
    function = partial(F.scaled_dot_product_attention, attn_mask=causal_lower_right(13, 20))
    assert_matches([meshfuser.compile(function)(query, key, value)], function(query, key, value))
    windows = torch.randn(2, 4, 20).unfold(2, 8, 1)
    assert_matches([meshfuser.compile(causal)(windows, key, value)], causal(windows.contiguous(), key, value))


def causal(*tensors):
    return F.scaled_dot_product_attention(*tensors, is_causal=True)


def test_flash_attention_by_name():
    def by_name(*tensors):
        return aten._scaled_dot_product_flash_attention(*tensors, 0.0, True)[0]

    assert "aten." not in assert_same(by_name, causal, *operands(shared=4))


@pytest.mark.parametrize("is_learned", [False, True])
def test_efficient_attention_by_name(monkeypatch, is_learned):
    def by_name(*tensors):
        return aten._scaled_dot_product_efficient_attention(*tensors, True)[0]

    bias = torch.randn(2, 4, 13, 16, requires_grad=is_learned)
    with cuda_attention.on_the_cpu(monkeypatch):
        assert_same(by_name, F.scaled_dot_product_attention, *operands(keys=16), bias)


def test_dropout_by_name():
    x = torch.randn(40, 50, requires_grad=True)
    output, mask = meshfuser.compile(lambda x: aten.native_dropout(x, 0.25, True))(x)
    assert_matches([output, *torch.autograd.grad(output.sum(), x)], [x * mask / 0.75, mask / 0.75])
    assert mask.float().mean().item() == pytest.approx(0.75, abs=0.04)


def test_norms_by_name():
    x, gain, shift = (torch.randn(shape, requires_grad=True) for shape in [(5, 6, 6), (6,), (6,)])
    pairs = [
        (lambda x, g, b: aten._fused_rms_norm(x, [6], g, 1e-5)[0] + b, lambda x, g, b: F.rms_norm(x, [6], g, 1e-5) + b),
        (
            lambda x, g, b: aten.cudnn_batch_norm(x, g, b, None, None, True, 0.1, 1e-5)[0],
            lambda x, g, b: F.batch_norm(x, None, None, g, b, training=True),
        ),
    ]
    for by_name, oracle in pairs:
        assert "aten." not in assert_same(by_name, oracle, x, gain, shift)

    def rms_backward(tangent, x, gain):
        scale = (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        return aten._fused_rms_norm_backward(tangent, x, [6], scale, gain, [True, True])

    expected = torch.autograd.grad(F.rms_norm(x, [6], gain, 1e-5), [x, gain], tangent := torch.randn(5, 6, 6))
    assert_matches(meshfuser.compile(rms_backward)(tangent, x.detach(), gain.detach()), expected)
