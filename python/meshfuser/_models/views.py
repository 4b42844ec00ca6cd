"""Makes views of a sharded tensor. Each views a replicated copy, which follows the original and writes back to it."""

import weakref
from typing import Any, Protocol, SupportsIndex

import torch
from torch import Tensor

from meshfuser._base import _torch
from meshfuser._frontends.pytorch.structures import mapped, tensors_in
from meshfuser._frontends.pytorch.values import WritesBack
from meshfuser._models.by_shard import written_tensors
from meshfuser._models.spec import shard_of, spec_of


class Source(Protocol):
    """Keeps the values that some views share in step with a sharded tensor."""

    def refresh(self) -> None: ...

    def write_back(self) -> None: ...


class _WholeCopy:
    """Holds a replicated copy of a sharded tensor.

    All ranks gather it when they make a view, and again when they read one after the original has been written.
    """

    def __init__(self, sharded: Tensor) -> None:
        self._spec: Any = spec_of(sharded)
        self._local = shard_of(sharded)
        self._version = -1
        with torch.inference_mode(False):
            self.values = self._local.new_empty_strided(sharded.shape, sharded.stride())

    def gather(self) -> None:
        self.values.copy_(self._spec.wrap(self._local).full_tensor())
        self._version = _torch.version(self._local)

    def refresh(self) -> None:
        if self._version != _torch.version(self._local) or self._local.is_inference():
            self.gather()

    def write_back(self) -> None:
        self._local.copy_(self._spec.part_of(self.values))
        torch.autograd.graph.increment_version(self._local)
        self._version = _torch.version(self._local)


# By the id of a shard, which its copy keeps alive. Many views of one tensor take no more memory than one does.
_copies = weakref.WeakValueDictionary[tuple[int, tuple[int, ...]], _WholeCopy]()


class View(WritesBack):
    _copy: Source
    _plain: Tensor
    __torch_function__ = _torch.no_torch_function

    @staticmethod
    def of(plain: Tensor, copy: Source) -> "View":
        view: View = _torch.with_class(View, plain)
        view._copy = copy
        view._plain = plain
        return view

    def wait(self) -> Tensor:
        """Gives the view's current values. Compiled calls know this method from the results of torch's collectives."""
        self._copy.refresh()
        return self._plain

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op.is_view:
            source = args[0]
            return as_views(op(source._plain, *args[1:], **kwargs), source._copy)
        plain_args, plain_kwargs = mapped(lambda x: x.wait() if isinstance(x, View) else x, [args, kwargs])
        result = op(*plain_args, **plain_kwargs)
        for target in written_tensors(op, args, kwargs):
            if isinstance(target, View):
                _torch.set_data(target, target._plain)  # an op such as `unsqueeze_` has changed its shape
                target._copy.write_back()
                if result is target._plain:
                    result = target
        return result

    def full_tensor(self) -> Tensor:
        return self.clone()

    def tolist(self) -> Any:
        return self.wait().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Gives the values as a read-only array, since nothing would pass a write on to the sharded tensor."""
        array = self.wait().numpy(force=force)
        array.flags.writeable = False
        return array

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.wait().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.wait().clone().requires_grad_(self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.wait())


def as_views(result: Any, copy: Source) -> Any:
    views = [View.of(x, copy) for x in tensors_in(result)]
    return views[0] if isinstance(result, Tensor) else views


def view_of(op: _torch.OpOverload, sharded: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Applies a view op to a sharded tensor."""
    key = id(shard_of(sharded)), sharded.stride()
    if (copy := _copies.get(key)) is None:
        copy = _copies[key] = _WholeCopy(sharded)
    copy.gather()  # always, since the other ranks may have dropped theirs
    return as_views(op(copy.values, *args, **kwargs), copy)
