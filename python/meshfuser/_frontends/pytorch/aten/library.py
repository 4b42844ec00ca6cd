"""An op with no rule becomes a call of the op itself."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshfuser import _torch
from meshfuser._core import DataType, Val
from meshfuser._frontends.pytorch.aten.lists import FUSED_OPTIMIZERS
from meshfuser._frontends.pytorch.aten.table import Context, data_type, on_device
from meshfuser._frontends.pytorch.structures import mapped, tensors_in
from meshfuser._frontends.pytorch.values import refuse_values
from meshfuser._ops.foreign import Foreign, Labels
from meshfuser._ops.random import Uniform

# These work along the axis in their `dim` argument, and treat the others alike.
_ALONG_ONE_AXIS = {
    "sort",
    "topk",
    "kthvalue",
    "cummax",
    "cummin",
    "logcumsumexp",
    "scatter",
    "scatter_add",
    "scatter_reduce",
}


def _labels(op: _torch.OpOverload, named: dict[str, Any], shapes: Sequence[Sequence[int]]) -> list[Labels]:
    """For the operands and then the results, the axes along which the op may be divided."""
    name, first = op.overloadpacket.__name__, shapes[0] if shapes else []
    if name in FUSED_OPTIMIZERS:  # beside a parameter and its state come single numbers, such as the step
        return [tuple(range(len(shape))) if math.prod(shape) > 1 else (None,) * len(shape) for shape in shapes]
    if torch.Tag.pointwise in op.tags:
        return [tuple(range(-len(shape), 0)) for shape in shapes]
    if name in _ALONG_ONE_AXIS and first and all(len(shape) == len(first) for shape in shapes):
        free = [dim != named["dim"] % len(first) and all(s[dim] == n for s in shapes) for dim, n in enumerate(first)]
        return [tuple(dim if is_free else None for dim, is_free in enumerate(free))] * len(shapes)
    if name == "convolution" and named["groups"] == 1 and not named["transposed"]:
        rest = (None,) * (len(first) - 2)
        return [("n", None, *rest), ("o", None, *rest), *[("o",)] * (len(shapes) - 3), ("n", "o", *rest)]
    return [(None,) * len(shape) for shape in shapes]


def _inferred(c: Context, op: _torch.OpOverload, arguments: Any, meta_of: Callable[[Tensor], Tensor]) -> Any:
    """Fake tensors know the shapes and types that differ between devices."""

    def like(x: Tensor, device: Any) -> Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    try:
        with _torch.FakeTensorMode():
            args, kwargs = mapped(lambda x: like(meta_of(x), x.device), arguments)
            fakes = op(*args, **kwargs)
    except _torch.DATA_DEPENDENT_ERRORS:
        refuse_values(f"the result of {c.b.origin}")
    return mapped(lambda x: like(x, "meta"), fakes)


def _is_plain(x: Any) -> bool:
    return all(map(_is_plain, x)) if isinstance(x, list | tuple) else isinstance(x, int | float | complex | str)


def foreign(
    c: Context,
    op: _torch.OpOverload,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    meta_of: Callable[[Tensor], Tensor],
    read: Callable[[Tensor], Val],
) -> tuple[Any, list[Val], list[tuple[Tensor, Val]]]:
    """The results on the meta device, their values, and the new value of each operand that the op writes."""
    parameters, operands = _torch.schema(op).arguments, tensors_in([args, kwargs])
    named = (
        {x.name: x.default_value for x in parameters}
        | dict(zip((x.name for x in parameters), args, strict=False))
        | kwargs
    )
    targets = tensors_in([named[x.name] for x in parameters if x.alias_info and x.alias_info.is_write])
    firsts = [next(i for i, other in enumerate(operands) if other is x) for x in operands]  # one may come twice
    written = sorted({firsts[i] for i, x in enumerate(operands) if any(x is target for target in targets)})
    only_writes = written and not _torch.schema(op).returns
    metas = None if only_writes else _inferred(c, op, [args, kwargs], meta_of)
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    template, count = mapped(lambda _: torch.empty(0), [args, kwargs]), len(operands)

    def call(device: torch.device, *given: Tensor) -> list[Tensor]:
        tensors = list(given[:count])
        for position in written:  # in one order, since a fused optimizer pairs elements by their place in memory
            tensors[position] = tensors[position].clone(memory_format=torch.contiguous_format)
        remaining = (tensors[first] for first in firsts)
        args, kwargs = mapped(lambda _: next(remaining), template)
        with torch.random.fork_rng([device] * (device.type == "cuda"), enabled=is_random):
            if is_random:  # every rank draws the same
                generator = (
                    torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
                )
                generator.manual_seed(int(given[-1].item() * 2**53))
            results = tensors_in(op(*args, **on_device(op, kwargs, device)))
        results = [x.clone() if op.is_view else x.resolve_conj().resolve_neg() for x in results]
        return [*results, *(tensors[position] for position in written)] or [torch.zeros((), device=device)]

    outputs = [*tensors_in(metas), *(operands[position] for position in written)]
    results = [(data_type(x.dtype), tuple(x.shape)) for x in outputs] or [(DataType.Float, ())]
    vals = [*map(read, operands), *(c.draw(Uniform((), DataType.Double), 0.0, 1.0) if is_random else ())]
    shapes = [*(val.shape for val in vals), *(shape for _, shape in results)]
    labels = [(None,) * len(shape) for shape in shapes] if is_random else _labels(op, named, shapes)
    title = f"{op.namespace}.{op.overloadpacket.__name__}"
    options = ", ".join(f"{name}={x}" for name, x in named.items() if name != "device" and _is_plain(x))
    found = c.b.apply_many(Foreign(title, call, tuple(results), tuple(labels), options or None), *vals)
    if not outputs:
        c.checks.append(found[0])
    returned = len(tensors_in(metas))
    return (
        metas,
        list(found[:returned]),
        [(operands[i], val) for i, val in zip(written, found[returned:], strict=False)],
    )
