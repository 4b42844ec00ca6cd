"""Small torch functions that sharding tends to get wrong, with their inputs."""

import torch
import torch.nn.functional as F


def floats(*shape):
    return lambda: torch.randn(shape, requires_grad=True)


def constants(*shape):
    """Floats that need no gradient."""
    return lambda: torch.randn(shape)


def integers(limit, *shape):
    return lambda: torch.randint(limit, shape)


def fused_attention(x, weight):
    query, key, value = (t.unflatten(-1, (3, 2)).transpose(1, 2) for t in F.linear(x, weight).chunk(3, -1))
    return F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)


def writes_through_views(x, rows):
    x[1:3, ::2] = 7
    x.t()[0].mul_(2)
    view = x.view(-1)[3:9]
    x[torch.tensor([4, -5], device=x.device)] += rows
    x.diagonal().neg_()
    x[x > 1] = 0
    return view + 0, x


def writes_with_gradients(x, y):
    z = x * 2
    z[:, 1] = y
    z[2:].sigmoid_()
    return (z + 1).unsqueeze_(0).transpose_(0, 1)


def batch_norm(x, weight, mean, variance):
    return F.batch_norm(x, mean, variance.abs_(), weight, training=True)


# By kind, each function and the makers of its inputs.
PROGRAMS = {
    "partial: sums plus numbers": (lambda x: (x.sum() + 7, 1 - x.mean(0), x.amax(0) * -2), floats(5, 3)),
    "partial: nonlinear": (lambda a, b: (a * b + a.relu(), a / (a.norm() + 1)), floats(3, 4), floats(3, 4)),
    "partial: casts": (lambda x: ((x.sum(0) * 3).int(), x.sum(0).bool()), lambda: torch.randint(-4, 4, (5, 3)) / 4),
    "partial: integers": (lambda x, y: (x.sum(0) + y, x.sum(1) // 3), integers(9, 5, 3), integers(9, 3)),
    "uneven: statistics": (lambda x: (x.mean(), x.var(0), x.softmax(1), x.logsumexp(0)), floats(2, 7)),
    "uneven: norms": (lambda x, w: F.layer_norm(x, (5,), w) + F.rms_norm(x, (5,), w), floats(3, 5), floats(5)),
    "uneven: broadcasts": (lambda x, y: F.mse_loss(x * y, x.tanh()), floats(5, 2), floats(1)),
    "reshape: views": (lambda x: (x.reshape(6, 4), x.t().flatten(), x[1, 1::2], x.repeat(2, 1)), floats(4, 6)),
    "reshape: pieces": (lambda a, b: torch.cat([a, F.pad(b, (1, 0))]).roll(2, 0).split(3), floats(2, 4), floats(5, 3)),
    "reshape: fused attention": (fused_attention, floats(2, 3, 4), floats(18, 4)),
    "reshape: grouped attention": (
        lambda q, k, m: F.scaled_dot_product_attention(q, k, k, m, enable_gqa=True),
        *(floats(1, 4, 3, 8), floats(1, 2, 5, 8), constants(3, 5)),
    ),
    "order: positions": (lambda x: (*x.max(1), x.argmin(), x.cumsum(1), x.triu(1), x.flip(0)), floats(4, 7)),
    "order: sorting": (lambda x: (*x.topk(2), x.sort(0).values), floats(4, 6)),
    "vocab: embedding": (lambda i, w: F.embedding(i, w, padding_idx=2).mean(1) @ w.T, integers(7, 3, 4), floats(7, 4)),
    "vocab: loss": (
        lambda x, t, w: F.cross_entropy(x, t, w.abs(), ignore_index=1, label_smoothing=0.1),
        *(floats(6, 5), integers(5, 6), constants(5)),
    ),
    "vocab: indices": (lambda x, i: (x[i, i], x[:, i - 3], x.gather(1, i.view(2, 2))), floats(4, 5), integers(4, 4)),
    "inplace: views": (writes_through_views, constants(5, 4), constants(2, 4)),
    "inplace: gradients": (writes_with_gradients, floats(4, 3), floats(4)),
    "inplace: a product": (lambda t, a, b: t.add_(a @ b).clamp_(max=1), *map(constants, (2, 2, 5), (3, 5, 3))),
    "inplace: statistics": (batch_norm, floats(3, 4, 2), floats(4), constants(4), constants(4)),
    "bias: linear": (lambda x, w, b: F.gelu(F.linear(x, w, b)), floats(2, 3, 5), floats(4, 5), floats(4)),
    "coverage: no rule": (lambda x: (x.unfold(1, 3, 2).sum(-1), x.renorm(2, 0, 1), x.i0()), floats(3, 7)),
    "coverage: convolution": (lambda x, w: F.conv1d(x, w, padding=1), floats(3, 2, 6), floats(4, 2, 3)),
    "coverage: small integers": (lambda x: (x.to(torch.uint8) * 77, x.to(torch.int8).sum(0)), integers(9, 5, 3)),
}
