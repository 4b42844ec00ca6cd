"""Records an op that has no rule as a library call, which runs torch's own kernel on the shards."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from meshfuser._base import _torch
from meshfuser._base.strides import dense_strides, same_strides
from meshfuser._base.symbols import current, is_symbolic, pinned
from meshfuser._core import DataType, Val
from meshfuser._frontends.pytorch.aten.batching import Batching, batching
from meshfuser._frontends.pytorch.aten.lists import FUSED_OPTIMIZERS
from meshfuser._frontends.pytorch.aten.table import Context, data_type, on_device, rule
from meshfuser._frontends.pytorch.geometry import Geometry, geometries_in, replaced
from meshfuser._frontends.pytorch.structures import mapped, tensors_in
from meshfuser._frontends.pytorch.symints import ours
from meshfuser._frontends.pytorch.values import refuse_values
from meshfuser._ops.foreign import Foreign, Labels, Shapes
from meshfuser._ops.random import Uniform
from meshfuser._ops.reductions import Reduction

_CODES = 2**32  # how many values the `info` of a linear algebra op can have
_NO_FAILURE = 2**63 - 1


@contextmanager
def _seeded(device: torch.device, uniform: Tensor) -> Iterator[None]:
    """Seeds torch's generator for a while by a number that all ranks have alike, so that they draw the same."""
    is_cuda = device.type == "cuda"
    with torch.random.fork_rng([device] if is_cuda else []):
        generator = torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator
        generator.manual_seed(int(uniform.item() * 2**53))
        yield


def _batching(
    op: _torch.OpOverload, named: dict[str, Any], order: Sequence[str], metas: Any, shapes: Shapes
) -> Batching:
    """Finds the axes along which a call may be divided. `shapes` are those of the operands and then the results."""
    gathered = Batching([(None,) * len(shape) for shape in shapes])
    if torch.Tag.nondeterministic_seeded in op.tags:
        return gathered
    if op.overloadpacket.__name__ in FUSED_OPTIMIZERS:  # beside a parameter and its state come single numbers
        return Batching([tuple(range(len(x))) if math.prod(x) > 1 else (None,) * len(x) for x in shapes])
    if torch.Tag.pointwise in op.tags:
        return Batching([tuple(range(-len(shape), 0)) for shape in shapes])
    return batching(op, named, order, metas) or gathered


@rule("_linalg_check_errors")
def check_errors(c: Context, info: Val, api_name: str, is_matrix: bool) -> list[Val]:
    """Reduces a batch's error codes to its first failure, so that every rank raises just what eager does."""
    b, count = c.b, math.prod(info.shape)
    if is_matrix or not count:
        return NotImplemented

    count = pinned(count)

    def check(device: torch.device, shapes: Shapes, first: Tensor) -> list[Tensor]:
        if (failure := int(first)) != _NO_FAILURE:
            position, code = divmod(failure, _CODES)
            codes = torch.zeros(count, dtype=torch.int32, device="cpu")
            codes[position] = code - _CODES // 2
            torch.ops.aten._linalg_check_errors(codes, api_name, is_matrix=False)
        return [torch.zeros((), dtype=torch.float32, device=device)]

    failures = b.add(b.mul(b.numbered(info.shape), _CODES), b.add(b.cast(info, DataType.Int), _CODES // 2))
    failures = b.where(b.eq(info, 0), _NO_FAILURE, failures)
    first = b.apply(Reduction("min", tuple(range(info.ndim)), DataType.Int), failures)
    c.checks.append(b.apply(Foreign("aten._linalg_check_errors", check, ((DataType.Float, ()),), ((), ())), first))
    return []


def _inferred(c: Context, op: _torch.OpOverload, arguments: Any, geometry_of: Callable[[Tensor], Geometry]) -> Any:
    """Gives the results at the current sizes, from fake tensors, which know what differs between devices."""

    def like(x: Tensor, device: torch.device | str) -> Tensor:
        now = (Geometry.of(x) if device == "meta" else geometry_of(x)).mapped(current)
        return torch.empty_strided(now.shape, now.strides, dtype=now.dtype, device=device)

    try:
        with _torch.FakeTensorMode():
            args, kwargs = mapped(lambda x: like(x, x.device), arguments)
            fakes = op(*args, **kwargs)
    except _torch.DATA_DEPENDENT_ERRORS:
        refuse_values(f"the result of {c.b.origin}")
    return mapped(lambda x: like(x, "meta"), fakes)


def _symbolic_shapes(c: Context, now: Shapes, vals: Sequence[Val], labels: Sequence[Labels]) -> Shapes:
    """Gives the results' shapes, which are `now` at the current sizes. Their labelled axes follow the operands'."""
    pairs = (pair for val, names in zip(vals, labels, strict=False) for pair in zip(val.shape, names, strict=True))
    unlabelled = [extent for extent, label in pairs if label is None and is_symbolic(extent)]
    if unlabelled:
        with suppress(RuntimeError, AttributeError, TypeError):  # the op may have no kernel for the meta device
            shapes = [x.shape for x in geometries_in(c.out)]
            if [tuple(map(current, shape)) for shape in shapes] == now:
                return shapes
    for extent in unlabelled:
        pinned(extent)
    return now


def _is_plain(x: object) -> bool:
    return all(map(_is_plain, x)) if isinstance(x, list | tuple) else isinstance(x, int | float | complex | str)


def foreign(
    c: Context,
    op: _torch.OpOverload,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    geometry_of: Callable[[Tensor], Geometry],
    read: Callable[[Tensor], Val],
) -> tuple[Any, list[Val], list[tuple[Tensor, Val]]]:
    """Gives the results' current geometries, their values, and the new value of each operand that the op writes."""
    args, kwargs = replaced(ours([args, kwargs]), id, pinned)
    parameters = _torch.schema(op).arguments
    operands = tensors_in([args, kwargs])
    passed = dict(zip((x.name for x in parameters), args, strict=False)) | kwargs
    named = {x.name: x.default_value for x in parameters} | passed
    targets = tensors_in([named[x.name] for x in parameters if x.alias_info and x.alias_info.is_write])
    firsts = [next(i for i, other in enumerate(operands) if other is x) for x in operands]  # one may come twice
    written = sorted({firsts[i] for i, x in enumerate(operands) if any(x is target for target in targets)})
    only_writes = written and not _torch.schema(op).returns
    metas = None if only_writes else _inferred(c, op, [args, kwargs], geometry_of)
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    template = mapped(lambda _: torch.empty(0), passed)
    count = len(operands)
    by_position = list(passed)[: len(args)]

    outputs = [*tensors_in(metas), *(operands[position] for position in written)]
    now = [tuple(map(current, ours(x.shape))) for x in outputs]
    returned = len(tensors_in(metas))
    vals = [*map(read, operands), *(c.draw(Uniform((), DataType.Double), 0.0, 1.0) if is_random else ())]
    axes = _batching(op, named, list(passed), metas, [*(val.shape for val in vals), *(now or [()])])
    shapes = [*_symbolic_shapes(c, now[:returned], vals, axes.labels), *(vals[i].shape for i in written)]
    results = [(data_type(x.dtype), tuple(shape)) for x, shape in zip(outputs, shapes, strict=True)]

    geometries = [geometry_of(x).mapped(current) for x in operands]
    were_dense = [same_strides(x.shape, x.strides, dense_strides(x.shape)) for x in geometries]

    def call(device: torch.device, shapes: Shapes, *given: Tensor) -> list[Tensor]:
        # Some of torch's kernels take for granted that an operand is dense, as it was for the caller.
        tensors = [x.contiguous() if is_dense else x for x, is_dense in zip(given, were_dense, strict=False)]
        for position in written:  # in one order, since a fused optimizer pairs elements by their place in memory
            tensors[position] = tensors[position].clone(memory_format=torch.contiguous_format)
        # A tensor that comes twice and is only read may be sharded in two ways.
        remaining = (tensors[first if first in written else i] for i, first in enumerate(firsts))
        kwargs = mapped(lambda _: next(remaining), template)
        if axes.sizes:
            for dim, label in enumerate(axes.labels[count]):
                if label is not None:
                    kwargs[axes.sizes][dim] = shapes[0][dim]
        args = [kwargs.pop(name) for name in by_position]
        with _seeded(device, given[-1]) if is_random else nullcontext():
            results = tensors_in(op(*args, **on_device(op, kwargs, device)))
        results = [x.clone() if op.is_view else x.resolve_conj().resolve_neg() for x in results]
        return [*results, *(tensors[position] for position in written)] or [torch.zeros((), device=device)]

    title = f"{op.namespace}.{op.overloadpacket.__name__}"
    options = ", ".join(f"{name}={x}" for name, x in named.items() if name != "device" and _is_plain(x))
    found = c.b.apply_many(
        Foreign(
            title, call, tuple(results or [(DataType.Float, ())]), tuple(axes.labels), options or None, axes.summed
        ),
        *vals,
    )
    if not outputs:
        c.checks.append(found[0])
    return (
        mapped(Geometry.of, metas),
        list(found[:returned]),
        [(operands[i], val) for i, val in zip(written, found[returned:], strict=False)],
    )
