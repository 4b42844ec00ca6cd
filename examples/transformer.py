"""A GPT-style block with dropout, forward and backward, tensor-parallel and optionally sequence-parallel.

Run it with `meshfuser run -n 2 transformer.py [--sequence-parallel]`.
"""

import argparse

import torch
import torch.nn.functional as F

from common import GELU_CUBIC, GELU_SLOPE, all_ranks, gelu, layer_norm, run_and_report, shards_of, split
from meshfuser import DeviceMesh, FusionDefinition, TensorView, ops

BATCH, LENGTH, HEADS, HEAD, DROPOUT, SEED = 2, 16, 4, 8, 0.1, 1234
E = HEADS * HEAD
# The input, then the parameters, each with its shape and the axis that tensor parallelism shares out.
INPUTS = {
    "x": ([BATCH, LENGTH, E], None),
    "gain1": ([E], None),
    "shift1": ([E], None),
    "qkv": ([3 * E, E], 0),  # rows are ordered by head, then query, key and value
    "qkv_bias": ([3 * E], 0),
    "out": ([E, E], 1),
    "out_bias": ([E], None),
    "gain2": ([E], None),
    "shift2": ([E], None),
    "up": ([4 * E, E], 0),
    "up_bias": ([4 * E], 0),
    "down": ([E, 4 * E], 1),
    "down_bias": ([E], None),
}


def dropout_scale(which: int) -> TensorView:
    """Random values follow from the seed and the global index, so every sharding draws this same mask."""
    kept = ops.uniform(0.0, 1.0, [BATCH, LENGTH, E], rng_seed=SEED, rng_offset=which) >= DROPOUT
    return kept * (1 / (1 - DROPOUT))


def gelu_slope(x: TensorView) -> TensorView:
    t = ops.tanh(GELU_SLOPE * (x + GELU_CUBIC * x * x * x))
    return 0.5 * (1 + t) + 0.5 * x * (1 - t * t) * GELU_SLOPE * (1 + 3 * GELU_CUBIC * x * x)


def linear_backward(grad: TensorView, x: TensorView, weight: TensorView) -> list[TensorView]:
    rows, inputs = (ops.reshape(t, [BATCH * LENGTH, -1]) for t in (grad, x))
    return [ops.matmul(grad, weight), ops.matmul(ops.permute(rows, [1, 0]), inputs), ops.sum(grad, [0, 1])]


def layer_norm_backward(grad: TensorView, x: TensorView, gain: TensorView) -> list[TensorView]:
    variance, mean = ops.var_mean(x, [-1], correction=0, keepdim=True)
    inverse = ops.rsqrt(variance + 1e-5)
    unit, scaled = (x - mean) * inverse, grad * gain
    centered = scaled - (ops.sum(scaled, [-1], True) + unit * ops.sum(scaled * unit, [-1], True)) / E
    return [centered * inverse, ops.sum(grad * unit, [0, 1]), ops.sum(grad, [0, 1])]


def define_step(mesh: DeviceMesh, sequence_parallel: bool) -> FusionDefinition:
    """From the inputs and the output's gradient, to the output and the inputs' gradients."""

    def whole(tensor: TensorView) -> TensorView:
        """Pins a copy as replicated, so that its two consumers share one gather."""
        copy = ops.set(tensor)
        copy.set_device_mesh(mesh)
        return copy

    def swap_heads(tensor: TensorView) -> TensorView:
        return ops.permute(tensor, [0, 2, 1, 3])

    with FusionDefinition() as fd:
        inputs = [fd.define_tensor(shape) for shape, _ in INPUTS.values()]
        x, gain1, shift1, qkv, qkv_bias, out, out_bias, gain2, shift2, up, up_bias, down, down_bias = inputs
        grad = fd.define_tensor([BATCH, LENGTH, E])

        normed1 = whole(layer_norm(x, gain1, shift1))
        heads = swap_heads(ops.reshape(ops.linear(normed1, qkv, qkv_bias), [BATCH, LENGTH, HEADS, 3 * HEAD]))
        q, k, v = (ops.slice(heads, [0, 0, 0, i * HEAD], [BATCH, HEADS, LENGTH, (i + 1) * HEAD]) for i in range(3))
        attended, logsumexp, seed, offset = ops.sdpfa_fwd(q, k, v, is_causal=True)
        merged = ops.reshape(swap_heads(attended), [BATCH, LENGTH, E])
        middle = x + ops.linear(merged, out, out_bias) * dropout_scale(0)
        normed2 = whole(layer_norm(middle, gain2, shift2))
        hidden = ops.linear(normed2, up, up_bias)
        active = gelu(hidden)
        fd.add_output(middle + ops.linear(active, down, down_bias) * dropout_scale(1))

        d_active, *d_down = linear_backward(whole(grad * dropout_scale(1)), active, down)
        d_normed2, *d_up = linear_backward(d_active * gelu_slope(hidden), normed2, up)
        d_middle, *d_norm2 = layer_norm_backward(d_normed2, middle, gain2)
        d_middle = d_middle + grad
        d_merged, *d_out = linear_backward(whole(d_middle * dropout_scale(0)), merged, out)
        d_attended = swap_heads(ops.reshape(d_merged, [BATCH, LENGTH, HEADS, HEAD]))
        d_heads = ops.cat(ops.sdpfa_bwd(d_attended, q, k, v, attended, logsumexp, None, True, seed, offset, None), -1)
        d_normed1, *d_qkv = linear_backward(ops.reshape(swap_heads(d_heads), [BATCH, LENGTH, 3 * E]), normed1, qkv)
        d_x, *d_norm1 = layer_norm_backward(d_normed1, x, gain1)
        for gradient in [d_x + d_middle, *d_norm1, *d_qkv, *d_out, *d_norm2, *d_up, *d_down]:
            fd.add_output(gradient)

        for tensor, (_, axis) in zip([*inputs, grad], [*INPUTS.values(), INPUTS["x"]], strict=True):
            tensor.set_device_mesh(mesh)
            if axis is not None:
                split(tensor, axis, mesh)
        for tensor in [x, grad] if sequence_parallel else []:
            split(tensor, 1, mesh)
    return fd


def reference_step(*tensors: torch.Tensor) -> list[torch.Tensor]:
    with FusionDefinition() as masks:
        masks.add_output(dropout_scale(0))
        masks.add_output(dropout_scale(1))
    first, second = masks.execute([])
    inputs = [tensor.clone().requires_grad_() for tensor in tensors[:-1]]
    x, gain1, shift1, qkv, qkv_bias, out, out_bias, gain2, shift2, up, up_bias, down, down_bias = inputs
    heads = F.linear(F.layer_norm(x, [E], gain1, shift1), qkv, qkv_bias).unflatten(-1, (HEADS, -1)).transpose(1, 2)
    attended = F.scaled_dot_product_attention(*heads.chunk(3, -1), is_causal=True)
    middle = x + F.linear(attended.transpose(1, 2).flatten(2), out, out_bias) * first
    active = F.gelu(F.linear(F.layer_norm(middle, [E], gain2, shift2), up, up_bias), approximate="tanh")
    y = middle + F.linear(active, down, down_bias) * second
    return [y.detach(), *torch.autograd.grad(y, inputs, tensors[-1])]


def build(mesh: DeviceMesh, sequence_parallel: bool = False) -> tuple[FusionDefinition, list, list]:
    """The definition, this rank's inputs and its expected results. A gradient is sharded like its input."""
    torch.manual_seed(0)
    shapes = [shape for shape, _ in [*INPUTS.values(), INPUTS["x"]]]
    whole = [torch.randn(shape) / (shape[-1] ** 0.5 if len(shape) == 2 else 1) for shape in shapes]
    fd = define_step(mesh, sequence_parallel)
    y, *gradients = reference_step(*whole)
    *expected_gradients, expected_y = shards_of([*gradients, y], fd)
    return fd, shards_of(whole, fd), [expected_y, *expected_gradients]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequence-parallel", action="store_true")
    run_and_report(*build(all_ranks(), parser.parse_args().sequence_parallel))
