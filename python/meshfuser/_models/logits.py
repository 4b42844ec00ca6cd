"""Leaves the logits of a call with labels sharded until the caller reads them, since most callers want only the loss.

One rank may read them by itself, so the first reading needs nothing of the others' scripts. Later calls gather at once.
"""

import math
import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh
from transformers.utils import ModelOutput

from meshfuser._base import _torch
from meshfuser._base.dtypes import DATA_TYPE
from meshfuser._comm.lending import Loan, lender
from meshfuser._comm.world import world
from meshfuser._compiler import dtensors
from meshfuser._core import Layout
from meshfuser._frontends.pytorch.values import Traced
from meshfuser._lowering.localize import Exchange
from meshfuser._models.spec import Spec, shard_of
from meshfuser._runtime.collectives import exchange
from meshfuser._runtime.packing import Pieces
from meshfuser._sharding.propagate import cuts

_PENDING = "_meshfuser_logits"
_REVEALING = {"logits", "items", "values", "to_tuple", "copy", "popitem", "__dict__", "__reduce__", "__reduce_ex__"}


def leave_sharded(output: object) -> None:
    """Marks the logits that a language model gives beside its loss, if it is being traced."""
    if isinstance(output, ModelOutput) and list(output)[:2] == ["loss", "logits"]:
        logits = output["logits"]
        if isinstance(logits, Traced) and logits.ndim > 2:
            logits.owner.left_sharded.add(logits.val)


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, sharded: Tensor, gather: Callable[[], Tensor]) -> Tensor:
        return gather()

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _whole(sharded: Any, gather: Callable[[], Tensor]) -> Tensor:
    """Gives what `gather` does, in the place that the sharded logits have in autograd's graph."""
    with torch.inference_mode(sharded.is_inference()), torch.set_grad_enabled(sharded.requires_grad):
        whole = _Whole.apply(sharded, gather)
    if sharded.output_nr in getattr(sharded.grad_fn, "inner", ()):
        sharded.grad_fn.inner[sharded.output_nr] = weakref.ref(whole)  # a hook on it would miss the loss's gradient
    return whole


def _reveal(output: Any) -> Any:
    """Gives an output its logits, and with them its own class."""
    state = object.__getattribute__(output, "__dict__")
    logits = state[_PENDING]() if _PENDING in state else None  # a new instance of the class has its own
    state.pop(_PENDING, None)
    object.__setattr__(output, "__class__", type(output).__bases__[1])
    if logits is not None:
        output["logits"] = logits
    return output


class _Unread:
    """Turns into the class of outputs that it is mixed into, as soon as anything could see the logits."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        """Keeps transformers from noting the class in a global, which every trace of a model has read."""
        _torch.PYTREE_NODES[cls] = _torch.PYTREE_NODES[cls.__bases__[1]]

    def __getattribute__(self, name: str) -> Any:
        return getattr(_reveal(self), name) if name in _REVEALING else object.__getattribute__(self, name)

    def __getitem__(self, key: Any) -> Any:
        return self.loss if isinstance(key, int | str) and key in (0, "loss") else _reveal(self)[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self.loss if key == "loss" else _reveal(self).get(key, default)

    def __setitem__(self, key: str, value: object) -> None:
        _reveal(self)[key] = value

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_reveal(self), name, value)

    def __eq__(self, other: object) -> bool:
        return _reveal(self) == other

    def __repr__(self) -> str:
        return repr(_reveal(self))


@cache
def _unread(kind: type) -> type:
    return type(kind.__name__, (_Unread, kind), {"__module__": kind.__module__})


def converted(output: Any, convert: Callable[[Any], Any]) -> Any:
    """Applies a conversion of tensors to an output, and to its logits only when those are read."""
    if not isinstance(output, _Unread):
        return convert(output)
    state = object.__getattribute__(output, "__dict__")
    gather = state[_PENDING]
    state[_PENDING] = lambda: convert(gather())
    names: list[str] = list(OrderedDict.keys(output))  # type: ignore[arg-type]
    for name in (name for name in names if name != "logits"):
        state[name] = convert(state[name])
        OrderedDict.__setitem__(output, name, state[name])  # type: ignore[index]
    return output


class Logits:
    """Gives the outputs of one model their logits, now or when they are read."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh, self._group = mesh, tuple(sorted(dtensors.mesh_of(mesh).ranks))
        self._read_here: set[bool] = set()  # with gradients, or without
        self._read_anywhere: set[bool] = set()

    def _are_wanted(self, has_gradients: bool) -> bool:
        if has_gradients not in self._read_anywhere:
            with world().turn(self._group) as check:
                check.wish(int(has_gradients not in self._read_here))
                world().confirm(self._group, "has computed a loss")
                if not check.common_wish():
                    self._read_anywhere.add(has_gradients)
        return has_gradients in self._read_anywhere

    def _gathered(self, spec: Spec, shard: Tensor) -> Tensor:
        """Runs the collective with no trace or plan, since the shape may be new at each call."""
        job, layout = world(), spec.layout
        holders = tuple(sorted(layout.mesh.peers(job.rank, list(cuts(layout)))))
        between = spec.shape, (layout,), Layout(layout.mesh), job.rank
        with job.turn(self._group):
            op = Exchange("all_gather", holders, DATA_TYPE[shard.dtype], *between, tensor="logits")
            return exchange(op, shard.device)(shard).detach()

    def _collected(self, loan: Loan, spec: Spec, shard: Tensor, has_gradients: bool) -> Tensor:
        self._read_here.add(has_gradients)
        layout, shape = spec.layout, spec.shape
        holders = layout.mesh.peers(world().rank, list(cuts(layout)))
        sizes = {rank: math.prod(layout.local_shape(shape, rank)) * shard.itemsize for rank in holders}
        parts = lender(self._group).collect(loan, {rank: size for rank, size in sizes.items() if size})
        flat = torch.cat([shard.new_empty(0, device="cpu"), *(part.view(shard.dtype) for part in parts.values())])
        pieces = Pieces([layout.region(shape, rank) for rank in parts], shape, shard.device)
        return pieces.unpack(flat.to(shard.device)).detach()

    def fill(self, output: ModelOutput) -> None:
        """Replaces an output's DTensor of logits by the full tensor: now, or else when it is read."""
        sharded, has_gradients = output["logits"], torch.is_grad_enabled()
        spec = Spec(self._mesh, dtensors.layout_of("logits", sharded), tuple(sharded.shape))
        shard = shard_of(sharded).detach()
        if len(spec.layout.mesh.peers(world().rank, list(cuts(spec.layout)))) == 1:
            output["logits"] = _whole(sharded, shard.detach)
        elif self._are_wanted(has_gradients):
            output["logits"] = _whole(sharded, lambda: self._gathered(spec, shard))
        else:
            loan = lender(self._group).lend(shard)
            vars(output)[_PENDING] = lambda: _whole(sharded, lambda: self._collected(loan, spec, shard, has_gradients))
            object.__setattr__(output, "__class__", _unread(output.__class__))
