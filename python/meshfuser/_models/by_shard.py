"""Runs an op on this rank's shards alone, if that gives the shards of its results. Optimizers use little else."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from meshfuser._base import _torch
from meshfuser._compiler import dtensors
from meshfuser._frontends.pytorch.structures import tensors_in
from meshfuser._models.spec import Spec, largest_of_all_ranks, spec_of

aten = torch.ops.aten
_LIKE_POINTWISE = {aten.clone, aten._to_copy, aten.copy_, aten.fill_, aten.zero_, aten.masked_fill_}
_LIKE_POINTWISE |= {aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like}
_UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_
_OPTIMIZERS = {aten._fused_adam_, aten._fused_adamw_, aten._fused_sgd_, aten._fused_adagrad_, _UNSCALE}


@cache
def written_arguments(op: _torch.OpOverload) -> list[tuple[int, str]]:
    """Gives the position and the name of each argument that an op writes."""
    arguments = enumerate(_torch.schema(op).arguments)
    return [(position, x.name) for position, x in arguments if x.alias_info and x.alias_info.is_write]


def written_tensors(op: _torch.OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    return tensors_in([args[i] if i < len(args) else kwargs.get(name) for i, name in written_arguments(op)])


@cache
def _is_pointwise(op: _torch.OpOverload) -> bool:
    others = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output}  # as `equal` has
    is_tagged = torch.Tag.pointwise in op.tags and others.isdisjoint(op.tags)
    return is_tagged or op.overloadpacket in _LIKE_POINTWISE


@cache
def _is_pointwise_on_lists(op: _torch.OpOverload) -> bool:
    name = op.overloadpacket.__name__
    if not name.startswith("_foreach_"):
        return op.overloadpacket in _OPTIMIZERS
    single = getattr(aten, name.removeprefix("_foreach_").removesuffix("_"), None)
    if single is None or single is aten.max:
        return False
    return single in (aten.copy, aten.zero) or any(_is_pointwise(getattr(single, x)) for x in single.overloads())


class _Misfit(Exception):
    """Signals that an operand is not sharded as the others are."""


def _shard(x: Any, spec: Spec | None, is_written: bool) -> Any:
    """Gives the part of an operand that goes with this rank's part of a tensor that is sharded as `spec` says."""
    if spec is None or not isinstance(x, Tensor):
        return x
    if (own := spec_of(x)) is not None:
        if own is spec or own == spec:
            return _torch.local_tensor(x)
        raise _Misfit
    if dtensors.is_dtensor(x) or x.ndim > len(spec.shape):
        raise _Misfit
    if not x.ndim:
        return x
    if is_written or any(n not in (1, m) for n, m in zip(x.shape[::-1], spec.shape[::-1], strict=False)):
        raise _Misfit
    return spec.part_of(x.expand(spec.shape))


def _first_spec(operands: Sequence[object]) -> Spec | None:
    for x in operands:
        if isinstance(x, Tensor) and (spec := spec_of(x)):
            return spec
    return None


def _is_tensor_list(x: object) -> bool:
    return isinstance(x, list | tuple) and bool(x) and isinstance(x[0], Tensor)


def run(op: _torch.OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an op on this rank's shards, or gives NotImplemented if the op needs more than those."""
    operands = dict(enumerate(args)) | kwargs
    written = [key for pair in written_arguments(op) for key in pair if key in operands]
    is_on_lists = _is_pointwise_on_lists(op)
    if not is_on_lists and not _is_pointwise(op):
        return NotImplemented
    try:
        if is_on_lists:
            lists = {key: x for key, x in operands.items() if _is_tensor_list(x)}
            specs = [_first_spec(column) for column in zip(*lists.values(), strict=False)]
            if _first_spec(list(operands.values())) or any(len(x) != len(specs) for x in lists.values()):
                return NotImplemented
            local = operands | {
                key: [_shard(x, spec, key in written) for x, spec in zip(items, specs, strict=True)]
                for key, items in lists.items()
            }
        else:
            specs = [_first_spec(list(operands.values()))]
            if any(not spec_of(operands[key]) for key in written):
                return NotImplemented
            local = {key: _shard(x, specs[0], key in written) for key, x in operands.items()}
    except _Misfit:
        return NotImplemented
    result = op(*(local[position] for position in range(len(args))), **{name: local[name] for name in kwargs})
    if op.overloadpacket is _UNSCALE:  # one rank's infinite gradient makes all skip the step
        args[1].copy_(largest_of_all_ranks(args[1], next(filter(None, specs)).mesh))
    if written:
        torch.autograd.graph.increment_version(tensors_in([local[key] for key in written]))  # for views
        return None if is_on_lists else operands[written[0]]
    if is_on_lists:
        return [spec.wrap(x) if spec else x for x, spec in zip(result, specs, strict=True)]
    assert specs[0] is not None
    return specs[0].wrap(result) if isinstance(result, Tensor) else tuple(map(specs[0].wrap, result))
