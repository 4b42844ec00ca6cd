"""Runs the updates of Adam, AdamW and SGD as one pass over each shard, in place and with no temporaries.

Torch's optimizers keep the state, and hand lists of tensors to the functions `adam` and `sgd`. Those are wrapped here,
to give torch's fused kernels the shards that suit them. Any other parameter is updated as its optimizer was told to.
"""

import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from meshfuser._base import _torch
from meshfuser._compiler import dtensors

_ADAM, _SGD = (importlib.import_module(f"torch.optim.{name}") for name in ("adam", "sgd"))
_DTYPES = torch.float32, torch.float64  # with 16 bits, one pass would round otherwise than the optimizer's several do


def _placing(x: Any) -> object:
    return dtensors.own_spec(x) or (x.device_mesh, x.placements, x.shape)


def _shards(tensors: Sequence[Any]) -> list[Tensor] | None:
    """Gives the shards of a parameter, its gradient and its state, if their elements correspond in memory."""
    shards = list(tensors)
    if all(x is not None and dtensors.is_dtensor(x) for x in tensors):
        placing = _placing(tensors[0])
        if any(_placing(x) != placing for x in tensors[1:]) or any(p.is_partial() for p in tensors[0].placements):
            return None
        shards = list(map(_torch.local_tensor, tensors))
    first = shards[0]
    for x in shards:
        if type(x) not in (Tensor, torch.nn.Parameter) or x.layout is not torch.strided or not x.is_contiguous():
            return None
        if x.dtype is not first.dtype or x.device != first.device or x.shape != first.shape:
            return None
    return shards if first.dtype in _DTYPES and (first.is_cpu or first.is_cuda) else None


def _is_plain(options: dict[str, Any]) -> bool:
    """Tells whether an update has only numbers for settings, and no needs that fusing it here would overlook."""
    is_special = options.get("capturable") or options.get("differentiable")
    return not is_special and not any(isinstance(x, Tensor) for x in options.values())


def _fuse(update: Callable[..., None], lists: Sequence[list[Any]], steps: Sequence[Tensor] | None) -> list[bool]:
    """Updates the parameters that suit the fused kernels, and tells which are left. An empty list is unused state."""
    used = [x for x in lists if x]
    found = list(map(_shards, zip(*used, strict=True)))
    is_taken = [shards is not None for shards in found]
    if any(is_taken):
        columns = map(list, zip(*filter(None, found), strict=True))
        local = [next(columns) if x else [] for x in lists]
        counts = [] if steps is None else [_advanced_apart(list(itertools.compress(steps, is_taken)), local[0])]
        update(*local, *counts, fused=True, foreach=False)
        for tensors in (lists[0], *lists[2:]):  # all but the gradients
            torch.autograd.graph.increment_version(list(itertools.compress(tensors, is_taken)))
        torch.autograd.graph.increment_version([x for tensors in (local[0], *local[2:]) for x in tensors])
    return [not x for x in is_taken]


def _advanced_apart(steps: list[Tensor], parameters: Sequence[Tensor]) -> list[Tensor]:
    """Gives step counts as the kernels need them. If those are copies, the optimizer's own are advanced here."""
    if all(x.device == y.device and x.dtype is torch.float32 for x, y in zip(steps, parameters, strict=True)):
        return steps
    counts = [x.item() for x in steps]
    copies = {to: torch.tensor(counts, dtype=torch.float32, device=to) for to in {x.device for x in parameters}}
    for x in steps:
        x.add_(1)
    return [copies[x.device][position] for position, x in enumerate(parameters)]


def _update(original: Callable[..., None], count: int, *lists: list[Any], **options: Any) -> None:
    """Stands in for `original`, whose first `count` lists hold tensors of the parameters' shapes."""
    if len(lists) < count or not lists[0] or not _is_plain(options):
        original(*lists, **options)
        return
    settings = {name: x for name, x in options.items() if name not in ("fused", "foreach", "has_sparse_grad")}
    is_left = _fuse(partial(original, **settings), lists[:count], lists[count] if lists[count:] else None)
    if any(is_left):
        rest = [list(itertools.compress(x, is_left)) for x in lists]
        original(*rest, **options)
        for whole, part in zip(lists, rest, strict=True):  # SGD puts the state that it makes into its list
            for position, x in zip(itertools.compress(itertools.count(), is_left), part, strict=False):
                whole[position] = x


@contextmanager
def fused_updates() -> Iterator[None]:
    """Fuses the updates of the steps in this block. The caller must keep other threads from entering it meanwhile."""
    with (
        mock.patch.object(_ADAM, "adam", partial(_update, _ADAM.adam, 5)),
        mock.patch.object(_SGD, "sgd", partial(_update, _SGD.sgd, 3)),
    ):
        yield
