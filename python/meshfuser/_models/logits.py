"""Leaves the logits of a call with labels sharded until the caller reads them, since most callers want only the loss.

One rank may read them by itself, so the first reading needs nothing of the others' scripts. Later calls gather at once.
"""

import math
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from meshfuser._comm.lending import Loan, lender
from meshfuser._comm.world import world
from meshfuser._compiler import dtensors
from meshfuser._frontends.pytorch.values import Traced
from meshfuser._models.spec import Spec, shard_of
from meshfuser._runtime.packing import Pieces
from meshfuser._sharding.propagate import cuts

_PENDING = "_meshfuser_logits"
_REVEALING = {"logits", "items", "values", "to_tuple", "copy", "popitem", "__dict__", "__reduce__", "__reduce_ex__"}


def leave_sharded(output: Any) -> None:
    """Marks the logits that a language model gives beside its loss, if it is being traced."""
    if isinstance(output, ModelOutput) and list(output)[:2] == ["loss", "logits"]:
        logits = output["logits"]
        if isinstance(logits, Traced) and logits.ndim > 2:
            logits.owner.left_sharded.add(logits.val)


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sharded: Tensor, gather: Callable[[], Tensor]) -> Tensor:
        return gather()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _whole(sharded: Any, gather: Callable[[], Tensor]) -> Tensor:
    """Gives what `gather` does, in the place that the sharded logits have in autograd's graph."""
    with torch.inference_mode(sharded.is_inference()), torch.set_grad_enabled(sharded.requires_grad):
        whole = _Whole.apply(sharded, gather)
    if sharded.output_nr in getattr(sharded.grad_fn, "inner", ()):
        sharded.grad_fn.inner[sharded.output_nr] = weakref.ref(whole)  # a hook on it would miss the loss's gradient
    return whole


def _reveal(output: Any) -> None:
    """Gives an output its logits, and with them its own class."""
    state = object.__getattribute__(output, "__dict__")
    if _PENDING in state:
        logits = state[_PENDING]()
        del state[_PENDING]
        object.__setattr__(output, "__class__", type(output).__bases__[0])
        output["logits"] = logits


@cache
def _unread(kind: type[ModelOutput]) -> type:
    """Makes a class of outputs that turn into a `kind` when anything could see their logits."""

    def get_attribute(self: Any, name: str) -> Any:
        if name in _REVEALING:
            _reveal(self)
        return object.__getattribute__(self, name)

    def revealing(method: str, harmless: tuple[Any, ...] = ()) -> Callable[..., Any]:
        def call(self: Any, *args: Any) -> Any:
            if not (args and isinstance(args[0], str) and args[0] in harmless):
                _reveal(self)
            return getattr(kind, method)(self, *args)

        return call

    def get_item(self: Any, key: Any) -> Any:
        if isinstance(key, int | str) and key in (0, "loss"):
            return dict.__getitem__(self, "loss")
        _reveal(self)
        return kind.__getitem__(self, key)

    methods = {name: revealing(name, ("loss",)) for name in ("get", "__setitem__", "__setattr__")}
    methods |= {name: revealing(name) for name in ("__eq__", "__ne__", "__repr__", "__or__", "__ror__")}
    methods |= {"__getattribute__": get_attribute, "__getitem__": get_item}
    return type(kind.__name__, (kind,), methods | {"__module__": kind.__module__})


class Logits:
    """Gives the outputs of one model their logits, now or when they are read."""

    def __init__(self, mesh: Any) -> None:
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
        """Takes an output whose logits are a DTensor."""
        sharded, has_gradients = output["logits"], torch.is_grad_enabled()
        spec = Spec(self._mesh, dtensors.layout_of("logits", sharded), tuple(sharded.shape))
        shard = shard_of(sharded).detach()
        if not cuts(spec.layout):
            output["logits"] = _whole(sharded, shard.detach)
        elif self._are_wanted(has_gradients):
            output["logits"] = _whole(sharded, lambda: spec.wrap(shard).full_tensor().detach())  # type: ignore[attr-defined]
        else:
            loan = lender(self._group).lend(shard)
            vars(output)[_PENDING] = lambda: _whole(sharded, lambda: self._collected(loan, spec, shard, has_gradients))
            object.__setattr__(output, "__class__", _unread(type(output)))
