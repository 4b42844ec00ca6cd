"""Tensor-parallel layers, written once for every contender. `ways` says how ranks exchange data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

HEAD = 64


class Unsharded:
    """What meshfuser is given: no exchange is written."""

    linear, attention = staticmethod(F.linear), staticmethod(F.scaled_dot_product_attention)

    def enter(self, x):
        """Before a layer whose weight has its rows shared out."""
        return x

    def leave(self, x):
        """After one whose weight has its columns shared out."""
        return x

    def norm(self, x, gain, shift):
        return F.layer_norm(x, gain.shape, gain, shift)

    def gelu(self, x):
        return F.gelu(x, approximate="tanh")

    def attend(self, *projections):
        heads = (x.unflatten(-1, (-1, HEAD)).transpose(1, 2) for x in projections)
        return self.attention(*heads, is_causal=True).transpose(1, 2).flatten(2)


def linear(ways, x, weight, bias):
    return ways.linear(x, weight, bias)


def mlp(ways, x, gain, shift, up, up_bias, down, down_bias):
    hidden = ways.gelu(ways.linear(ways.enter(ways.norm(x, gain, shift)), up, up_bias))
    return x + ways.leave(ways.linear(hidden, down)) + down_bias


def block(ways, x, gain, shift, query, key, value, mix, *rest):
    normed = ways.enter(ways.norm(x, gain, shift))
    attended = ways.attend(*(ways.linear(normed, weight) for weight in (query, key, value)))
    return mlp(ways, x + ways.leave(ways.linear(attended, mix)), *rest)


def norm_chain(ways, x, residual, bias, gain, shift):
    return ways.norm(ways.gelu(x + bias) + residual, gain, shift)


@dataclass(frozen=True)
class Layer:
    function: Callable
    inputs: Sequence[tuple[tuple[int, ...], int | None]]  # each shape, and the axis that the ranks share out
    dtype: torch.dtype = torch.float32
    trains: bool = False

    @property
    def by_sequence(self) -> bool:
        return self.inputs[0][1] == 1

    def wholes(self) -> list[torch.Tensor]:
        torch.manual_seed(0)
        x, *rest = (torch.randn(shape) for shape, _ in self.inputs)
        return [t.to(self.dtype) for t in [x, *(t / t.shape[-1] ** (0.5 * (t.ndim - 1)) for t in rest)]]


def layers(width: int, ranks: int) -> dict[str, Layer]:
    def norm(n):
        return [((n,), None)] * 2

    def feed_forward(n):
        return [*norm(n), ((4 * n, n), 0), ((4 * n,), 0), ((n, 4 * n), 1), ((n,), None)]

    def tokens(*shape, axis=None):
        return (*shape, width), axis

    one_mlp, wide = feed_forward(width), ranks * width
    one_block = [*norm(width), *(((width, width), axis) for axis in (0, 0, 0, 1)), *one_mlp]
    return {
        "tiny MLP, 1 token": Layer(mlp, [((1, 1, 64), None), *feed_forward(64)]),
        "MLP, 1 token": Layer(mlp, [tokens(1, 1), *one_mlp]),
        "MLP, 8 tokens": Layer(mlp, [tokens(8, 1), *one_mlp]),
        "MLP, 1 token, bfloat16": Layer(mlp, [tokens(1, 1), *one_mlp], torch.bfloat16),
        "MLP, 64 tokens, bfloat16": Layer(mlp, [tokens(1, 64), *one_mlp], torch.bfloat16),
        "norm chain, 4096 rows": Layer(norm_chain, [*[tokens(4096, axis=0)] * 2, ((width,), None), *norm(width)]),
        "linear, 2048 tokens": Layer(linear, [tokens(2, 1024), ((wide, width), 0), ((wide,), 0)]),
        "block, 256 tokens": Layer(block, [tokens(1, 256), *one_block]),
        "block, sequence-parallel": Layer(block, [tokens(1, 256, axis=1), *one_block]),
        "block, training step": Layer(block, [tokens(1, 256), *one_block], trains=True),
    }
