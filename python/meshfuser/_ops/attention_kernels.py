"""Runs attention and its backward through torch's fused kernels, or else in blocks of rows. None holds all the scores.

Every tensor has the axes [batch, heads, length, size], except that the logsumexp has no size.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfuser._base.strides import without_repeats

aten = torch.ops.aten
ACCESS_BYTES = 16
BLOCK_SCORES = 1 << 24
HUGE_BIAS = 1000


@dataclass(frozen=True)
class Kernel:
    """Holds what one call's forward and backward share. `keep` says which scores dropout leaves."""

    is_causal: bool
    scale: float
    bias: Tensor | None = None
    keep: Tensor | None = None
    dropout_p: float = 0

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        """Gives the output and the logsumexp. A row with no allowed key gives zeros in both."""
        raise NotImplementedError

    def backward(self, tensors: Sequence[Tensor], logsumexp: Tensor) -> Sequence[Tensor]:
        """Takes the output's gradient, query, key, value and output, and gives the gradients of the middle three."""
        raise NotImplementedError


class CpuFlash(Kernel):
    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        flash = aten._scaled_dot_product_flash_attention_for_cpu
        if query.stride(2) == 1:  # with rows that overlap, it would misjudge the strides of its output
            query = query.contiguous()
        return flash(query, key, value, 0.0, self.is_causal, attn_mask=self.bias, scale=self.scale)

    def backward(self, tensors: Sequence[Tensor], logsumexp: Tensor) -> Sequence[Tensor]:
        flash = aten._scaled_dot_product_flash_attention_for_cpu_backward
        logsumexp = logsumexp.double() if tensors[0].dtype is torch.float64 else logsumexp
        return flash(*tensors, logsumexp, 0.0, self.is_causal, attn_mask=self.bias, scale=self.scale)


def _aligned(x: Tensor) -> Tensor:
    """Gives a tensor whose rows a GPU can read 16 bytes at a time. It pads them with zeros if it must."""
    lanes = ACCESS_BYTES // x.itemsize
    if not any(n % lanes for n in (x.shape[-1], x.storage_offset(), *x.stride()[:-1])):
        return x
    padded = x.new_zeros(*x.shape[:-1], x.shape[-1] + -x.shape[-1] % lanes)
    padded[..., : x.shape[-1]] = x
    return padded


class Flash(Kernel):
    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        flash = aten._scaled_dot_product_flash_attention
        return flash(*map(_aligned, (query, key, value)), 0.0, self.is_causal, scale=self.scale)[:2]

    def backward(self, tensors: Sequence[Tensor], logsumexp: Tensor) -> Sequence[Tensor]:
        _, query, key, *_ = tensors
        state = [query.new_empty(shape, dtype=torch.uint64) for shape in [(2,), ()]]  # read only for dropout
        lengths = None, None, query.shape[2], key.shape[2]
        return aten._scaled_dot_product_flash_attention_backward(
            *map(_aligned, tensors), logsumexp, *lengths, 0.0, self.is_causal, *state, scale=self.scale
        )


class Efficient(Kernel):
    """Uses torch's memory-efficient kernel, which also takes float32, a bias and heads of any size."""

    ROWS = 32  # it keeps the logsumexp of a multiple of so many

    def _bias(self) -> Tensor | None:
        if self.bias is None:
            return None
        distinct = self.bias[without_repeats(self.bias.stride()[:-1])]
        return _aligned(distinct)[..., : self.bias.shape[-1]].expand(self.bias.shape)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        output, logsumexp, *_ = aten._scaled_dot_product_efficient_attention(
            *map(_aligned, (query, key, value)), self._bias(), True, 0.0, self.is_causal, scale=self.scale
        )
        return output[..., : value.shape[-1]], logsumexp[..., : query.shape[2]]

    def backward(self, tensors: Sequence[Tensor], logsumexp: Tensor) -> Sequence[Tensor]:
        *others, output = map(_aligned, tensors)
        output = output.transpose(1, 2).contiguous().transpose(1, 2)  # it assumes the strides that it gave
        logsumexp = F.pad(logsumexp, (0, -logsumexp.shape[-1] % self.ROWS), value=math.inf)
        state = [torch.empty((), dtype=torch.int64, device="cpu")] * 2  # read only for dropout
        wanted = [True, True, True, False]
        gradients = aten._scaled_dot_product_efficient_attention_backward(
            *others, self._bias(), output, logsumexp, *state, 0.0, wanted, self.is_causal, scale=self.scale
        )
        return [gradient[..., : x.shape[-1]] for gradient, x in zip(gradients, tensors[1:4], strict=False)]


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float64 else x.float()


class InBlocks(Kernel):
    """Serves dropout, since the mask of torch's kernels would depend on the sharding, and whatever else they refuse."""

    def _blocks(self, query: Tensor, key: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Gives some rows at a time, with their scores."""
        batch, heads, length, _ = query.shape
        step = max(BLOCK_SCORES // max(batch * heads * key.shape[2], 1), 1)
        for first in range(0, length, step):
            rows = slice(first, first + step)
            scores = query[:, :, rows] @ key.mT * self.scale
            if self.is_causal:
                scores.masked_fill_(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(first + 1), -math.inf)
            yield rows, scores if self.bias is None else scores.add_(self.bias[:, :, rows])

    def _weights(self, scores: Tensor, logsumexp: Tensor) -> Tensor:
        """Gives the softmax of the scores.

        If a whole row has a huge bias, its logsumexp has lost the number of terms to rounding, so this normalizes it.
        """
        weights = (scores - logsumexp.unsqueeze(-1)).exp()
        if self.bias is None:  # then these may be only some of the row's scores
            return weights
        return weights / weights.sum(-1, keepdim=True).where(logsumexp.abs().unsqueeze(-1) > HUGE_BIAS, 1)

    def _dropped(self, x: Tensor, rows: slice) -> Tensor:
        if self.keep is None:
            return x
        return x * self.keep[:, :, rows] * (1 / (1 - self.dropout_p) if self.dropout_p < 1 else 0)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        query, key, value = map(_wide, (query, key, value))
        logsumexp = query.new_empty(query.shape[:-1])
        for rows, scores in self._blocks(query, key):
            logsumexp[:, :, rows] = scores.logsumexp(-1).nan_to_num(math.nan, math.inf, 0)
            output[:, :, rows] = self._dropped(self._weights(scores, logsumexp[:, :, rows]), rows) @ value
        return output, logsumexp

    def backward(self, tensors: Sequence[Tensor], logsumexp: Tensor) -> Sequence[Tensor]:
        gradient, query, key, value, output = map(_wide, tensors)
        of_query, of_key, of_value = gradients = [x.new_zeros(x.shape) for x in (query, key, value)]
        for rows, scores in self._blocks(query, key):
            weights, of_output = self._weights(scores, logsumexp[:, :, rows]), gradient[:, :, rows]
            mean = (of_output * output[:, :, rows]).sum(-1, keepdim=True)
            of_scores = weights * (self._dropped(of_output @ value.mT, rows) - mean) * self.scale
            of_query[:, :, rows] = of_scores @ key
            of_key += of_scores.mT @ query[:, :, rows]
            of_value += self._dropped(weights, rows).mT @ of_output
        return [x.to(tensors[0].dtype) for x in gradients]


def capability(x: Tensor) -> int | None:
    """Gives the major compute capability of a tensor's GPU, if it is on one."""
    return torch.cuda.get_device_capability(x.device)[0] if x.is_cuda else None


def chosen(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, bias: Tensor | None, drops: bool
) -> type[Kernel]:
    size, card = query.shape[-1], capability(query)
    if drops or not (query.numel() and key.numel() and value.numel()):
        return InBlocks
    if card is None:
        return CpuFlash if size == value.shape[-1] else InBlocks
    if query.dtype is torch.float64 or (query.dtype is torch.bfloat16 and card < 8) or len(query) >= 1 << 16:
        return InBlocks
    if bias is not None and bias.dtype is not query.dtype:
        return InBlocks
    fits = query.itemsize == 2 and size == value.shape[-1] and size % 8 == 0 and size <= 128
    # Flash attention aligns a causal mask that is not square with the other corner.
    is_square = not is_causal or query.shape[2] == key.shape[2]
    return Flash if card >= 8 and fits and is_square and bias is None else Efficient
