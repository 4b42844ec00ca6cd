"""Leaves a tensor sharded between one compiled call and the next, although its length changes."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh

from meshfuser._base import _torch
from meshfuser._base.symbols import is_symbolic
from meshfuser._compiler import dtensors
from meshfuser._core import Layout
from meshfuser._frontends.pytorch import dtensor_methods
from meshfuser._frontends.pytorch.symints import ours
from meshfuser._frontends.pytorch.values import Traced
from meshfuser._models.sharded import Sharded
from meshfuser._models.spec import Spec, shard_of
from meshfuser._sharding.propagate import cuts
from meshfuser._sharding.reshard import resolved

aten = torch.ops.aten
_spec = lru_cache(1024)(Spec)  # the tensors of a cache share few, and a call's key compares them by identity first


@dataclass(frozen=True)
class _Sharding(dtensors.OwnSpec):
    """Says how a tensor is sharded, whatever the extents of its other axes are."""

    extents: tuple[int | None, ...]  # of the axes that are cut

    @staticmethod
    def of(mesh: DeviceMesh, layout: Layout, shape: tuple[int, ...]) -> "_Sharding":
        dims = {cut.dim for cut in cuts(layout).values()}
        return _Sharding(mesh, layout, tuple(n if dim in dims else None for dim, n in enumerate(shape)))

    def wrap(self, local: Tensor) -> Tensor:
        shape = tuple([own if n is None else n for own, n in zip(local.shape, self.extents, strict=True)])
        x = _torch.make_wrapper(Carried, shape, None, dtype=local.dtype, device=local.device)
        _torch.fill_dtensor(x, local, _spec(self.mesh, self.layout, shape))
        x.sharding = self
        return x


class Carried(Sharded):
    """A tensor of a cache. It stays sharded when beams are reordered or tokens are cropped."""

    sharding: _Sharding

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op in (aten.index_select.default, aten.slice.Tensor) and not kwargs:
            x, dim, *rest = args if len(args) > 1 else (*args, 0)
            if type(x) is Carried and x.sharding.extents[dim] is None and not any(map(dtensors.is_dtensor, rest)):
                return x.sharding.wrap(op(shard_of(x), dim, *rest))
        return super().__torch_dispatch__(op, types, args, kwargs)


def carried(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """Marks a traced result to keep its layout, if it is sharded only along axes of fixed extents."""
    methods = dtensor_methods.active.methods
    if methods is None or not isinstance(x, Traced) or mesh.size() == 1:
        return x
    if id(x) in x.owner.arguments and x.mesh is not None:  # any write to it is made in place
        return x
    layout = resolved(methods.inferred_layout(x))
    sharding = _Sharding.of(mesh, layout, ours(x.shape))
    if not cuts(layout) or any(map(is_symbolic, (*sharding.extents, *layout.numbers))):
        return x
    result = x.clone(memory_format=torch.contiguous_format)  # the model's output may hold `x` too
    x.owner.own_specs[id(result)] = sharding
    return result


def gathered(x: Any) -> Any:
    return x.full_tensor() if isinstance(x, Sharded) else x
