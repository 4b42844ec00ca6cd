"""Writes the backward of cross entropy as pointwise ops, so that no rank works on more than its own classes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshfuser._base import _torch
from meshfuser._frontends.pytorch.values import current

aten = torch.ops.aten
_MEAN = 1  # among torch's reductions


def _nll_backward(
    gradient: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    """Gives a matrix with one element in each row, and notes those elements, which are the rows' sums."""
    if x.ndim != 2 or weight is not None or not x.numel():
        general = _torch.decomposition_table[aten.nll_loss_backward.default]
        return general(gradient, x, target, weight, reduction, ignored, total)
    scaled = gradient / total if reduction == _MEAN else gradient
    rows = torch.where(target != ignored, -scaled, 0).unsqueeze(1)
    result = torch.where(torch.arange(x.shape[1], device=x.device) == target.unsqueeze(1), rows, 0)
    current.recorder.row_sums[current.recorder.read(result)] = rows
    return result


def _log_softmax_backward(gradient: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    sums = current.recorder.row_sums.get(current.recorder.read(gradient))
    if sums is None or dim not in (1, -1) or dtype.itemsize < 4 or not gradient.dtype == output.dtype == dtype:
        return _torch.decomposition_table[aten._log_softmax_backward_data.default](gradient, output, dim, dtype)
    return gradient - output.exp() * sums


LOSS_DECOMPOSITIONS: dict[_torch.OpOverload, Callable[..., Any]] = {
    aten.nll_loss_backward.default: _nll_backward,
    aten._log_softmax_backward_data.default: _log_softmax_backward,
}
