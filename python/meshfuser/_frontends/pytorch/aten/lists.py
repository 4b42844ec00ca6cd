"""Decomposes ops on lists of tensors into one op per position, so each tensor stays sharded and the work fuses."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshfuser._base import _torch

aten = torch.ops.aten

# Their kernels take lists too, and work element by element.
FUSED_OPTIMIZERS = "_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"

_FOREACH = """
    abs acos asin atan ceil cos cosh erf erfc exp expm1 floor frac lgamma log log10 log1p log2 neg reciprocal round
    rsqrt sigmoid sign sin sinh sqrt tan tanh trunc add sub mul div pow lerp addcmul addcdiv clamp_min clamp_max
    maximum minimum copy zero clone max norm
"""
_RENAMED = {"maximum": "clamp_min", "minimum": "clamp_max", "norm": "linalg_vector_norm"}


def _by_position(op: _torch.OpOverload, args: Sequence[Any]) -> Iterator[list[Any]]:
    """Yields the arguments for each position. An empty list stands for state that is not in use."""
    lengths = [len(x) for x in args if isinstance(x, list | tuple) and x]
    if len(set(lengths)) != 1:
        raise RuntimeError(f"{op.overloadpacket.__name__} needs lists of one length above 0, but got {lengths or 0}")
    for i in range(lengths[0]):
        yield [x[i : i + 1] if isinstance(x, list | tuple) else x for x in args]


def _for_each(op: _torch.OpOverload, single: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
    parameters, results = _torch.schema(op).arguments, []
    if parameters[-1].name == "scalars" and isinstance(args[-1], Tensor):
        return NotImplemented
    # The op on one tensor takes these by keyword only.
    keywords = {"value": "value", "scalars": "value", "dtype": "dtype"} if len(parameters) > 2 else {}
    for lists in _by_position(op, args):
        operands = [x[0] if isinstance(x, list | tuple) else x for x in lists]
        if keyword := keywords.get(parameters[len(args) - 1].name):
            kwargs[keyword] = operands.pop()
        results.append(single(*operands, **kwargs))
    return results if _torch.schema(op).returns else None


def _multiply_in_place(x: Tensor, factor: Tensor | complex) -> Tensor:
    """Does `_foreach_mul_` for one tensor. On the CPU that rounds a number to 16 bits, which `x.mul_` does not."""
    if x.device.type == "cpu" and x.is_floating_point() and isinstance(factor, int | float):
        factor = torch.scalar_tensor(factor, dtype=x.dtype, device=x.device)
    return x.mul_(factor)


def _step_each(op: _torch.OpOverload, *args: Any, **kwargs: Any) -> Any:
    if len(args[0]) == 1:
        return NotImplemented
    for lists in _by_position(op, args):
        op(*lists, **kwargs)
    return None


def _check_and_unscale(gradients: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    # Unlike flags, the counts of sharded tensors add up before one all-reduce.
    counts = [x.isfinite().logical_not().sum() for x in gradients]
    if counts:
        found_inf.masked_fill_(sum(counts[1:], counts[0]) > 0, 1)
    for x in gradients:
        x.mul_(inverse_scale.reshape(()))


def _overloads(name: str) -> list[_torch.OpOverload]:
    """Lists an op's overloads, except those with `out=`, which the recorder handles. This torch may lack the op."""
    packet = getattr(aten, name, None)
    return [getattr(packet, x) for x in packet.overloads() if not x.endswith("out")] if packet else []


def _table() -> Iterator[tuple[_torch.OpOverload, Callable[..., Any]]]:
    for name in _FOREACH.split():
        for suffix in ("", "_"):
            for op in _overloads(f"_foreach_{name}{suffix}"):
                single = getattr(aten, _RENAMED.get(name, name) + suffix)
                yield op, partial(_for_each, op, _multiply_in_place if single is aten.mul_ else single)
    for name in FUSED_OPTIMIZERS:
        for op in _overloads(name):
            yield op, partial(_step_each, op)
    yield aten._amp_foreach_non_finite_check_and_unscale_.default, _check_and_unscale


LIST_DECOMPOSITIONS = dict(_table())
