"""CPU kernels for CUDA's attention ops. They refuse what the real ones would refuse or misread."""

import math
from contextlib import contextmanager

import torch
import torch.nn.functional as F

from meshfuser._ops import attention_kernels


def _check_rows(*tensors, is_bias=False):
    for x in tensors:
        sizes = [] if is_bias else [x.shape[-1]]
        assert x.ndim == 4 and x.stride(-1) == 1 and x.dtype is not torch.float64
        assert not any(n * x.itemsize % 16 for n in (*sizes, x.storage_offset(), *x.stride()[:-1]))


def _scale(query, scale):
    return query.shape[-1] ** -0.5 if scale is None else scale


def _scores(query, key, bias, is_causal, scale):
    scores = query.float() @ key.float().mT * _scale(query, scale)
    if bias is not None:
        _check_rows(bias, is_bias=True)
        assert bias.shape == scores.shape and bias.dtype is query.dtype
        scores += bias
    return scores.masked_fill(torch.ones_like(scores).triu(1).bool() & is_causal, -math.inf)


def _forward(query, key, value, bias, is_causal, scale):
    _check_rows(query, key, value)
    scores = _scores(query, key, bias, is_causal, scale)
    logsumexp = scores.logsumexp(-1).nan_to_num(neginf=0)
    return ((scores - logsumexp[..., None]).exp() @ value.float()).to(query.dtype), logsumexp


def _backward(gradient, query, key, value, bias, output, logsumexp, is_causal, scale):
    _check_rows(gradient, query, key, value, output)
    assert logsumexp.is_contiguous() and logsumexp.dtype is torch.float32
    weights = (_scores(query, key, bias, is_causal, scale) - logsumexp[..., : query.shape[2], None]).exp()
    gradient, scale = gradient.float(), _scale(query, scale)
    of_scores = weights * (gradient @ value.float().mT - (gradient * output).sum(-1, keepdim=True))
    found = of_scores @ key.float() * scale, of_scores.mT @ query.float() * scale, weights.mT @ gradient, of_scores
    return [x.to(query.dtype) for x in found]


def flash_attention(query, key, value, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    assert query.itemsize == 2 and query.shape[-1] == value.shape[-1] and not dropout_p
    assert not is_causal or query.shape[2] == key.shape[2]
    none = torch.empty(0)
    return *_forward(query, key, value, None, is_causal, scale), none, none, 0, 0, none, none, none


def flash_attention_backward(gradient, query, key, value, output, logsumexp, *rest, scale=None):
    return tuple(_backward(gradient, query, key, value, None, output, logsumexp, rest[5], scale)[:3])


def efficient_attention(query, key, value, bias, has_logsumexp, dropout_p=0.0, is_causal=False, *, scale=None):
    assert has_logsumexp and not dropout_p
    output, logsumexp = _forward(query, key, value, bias, is_causal, scale)
    padded = F.pad(logsumexp, (0, -query.shape[2] % 32), value=math.inf)
    return output.transpose(1, 2).contiguous().transpose(1, 2), padded, *torch.zeros(2).long()


def efficient_attention_backward(gradient, query, key, value, bias, output, logsumexp, *rest, scale=None):
    _, _, _, wanted, *is_causal = rest
    assert logsumexp.shape[-1] % 32 == 0
    assert query.itemsize == 4 or output.transpose(1, 2).is_contiguous()
    found = _backward(gradient, query, key, value, bias, output, logsumexp, any(is_causal), scale)
    return tuple(x if is_wanted else None for x, is_wanted in zip(found, wanted, strict=True))


@contextmanager
def on_the_cpu(patch):
    """Makes CPU tensors take the kernels that a recent GPU would. It gives a list of the calls that those get."""
    calls = []

    def counted(kernel):
        return lambda *args, **kwargs: calls.append(kernel.__name__) or kernel(*args, **kwargs)

    patch.setattr(attention_kernels, "capability", lambda x: 9)
    with torch.library._scoped_library("aten", "IMPL") as library:
        for kernel in (flash_attention, flash_attention_backward, efficient_attention, efficient_attention_backward):
            library.impl(f"_scaled_dot_product_{kernel.__name__}", counted(kernel), "CPU")
        yield calls
