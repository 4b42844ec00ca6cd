"""Defines the dtype rules of pointwise ops. Each gives the type to compute in, and the type of the result."""

from collections.abc import Callable, Sequence
from functools import reduce

import torch

from meshfuser._base.dtypes import DATA_TYPE, TORCH_DTYPE, Kind, itemsize, kind, widened
from meshfuser._core import DataType, Val

Rule = Callable[[Sequence[Val]], tuple[DataType, DataType]]


def _joined(a: DataType, b: DataType) -> DataType:
    if a is b:
        return a
    a, b = (widened(dtype) if itemsize(dtype) == 1 else dtype for dtype in (a, b))  # torch promotes no fp8
    if kind(a) is not kind(b) and Kind.COMPLEX not in (kind(a), kind(b)):
        return max(a, b, key=kind)
    return DATA_TYPE[torch.promote_types(TORCH_DTYPE[a], TORCH_DTYPE[b])]


def common(operands: Sequence[Val]) -> DataType:
    """Promotes as PyTorch does: tensors with axes, then those without, then scalars, each only if of a higher kind."""
    groups = [
        [val.dtype for val in operands if val.ndim],
        [val.dtype for val in operands if not val.ndim and not val.is_scalar],
        [val.dtype for val in operands if val.is_scalar],
    ]
    result = None
    for group in filter(None, groups):
        dtype = reduce(_joined, group)
        if result is None:
            result = dtype
        elif kind(dtype) is Kind.COMPLEX and kind(result) is Kind.FLOAT:
            result = DataType.ComplexDouble if result is DataType.Double else DataType.ComplexFloat
        elif kind(dtype) > kind(result):
            defaults = {DataType.Double: DataType.Float, DataType.ComplexDouble: DataType.ComplexFloat}
            result = defaults.get(dtype, dtype) if group is groups[2] else dtype
    assert result is not None
    return result


def _arithmetic(dtype: DataType) -> DataType:
    return DataType.Int32 if dtype is DataType.Bool else widened(dtype)


def _real(dtype: DataType) -> DataType:
    return DATA_TYPE[TORCH_DTYPE[dtype].to_real()] if kind(dtype) is Kind.COMPLEX else dtype


def promote(operands: Sequence[Val]) -> tuple[DataType, DataType]:
    """Promotes to the operands' common type. As in nvFuser, a small float becomes Float."""
    dtype = widened(common(operands))
    return _arithmetic(dtype), dtype


def to_float(operands: Sequence[Val]) -> tuple[DataType, DataType]:
    dtype = widened(common(operands))
    if kind(dtype) < Kind.FLOAT:
        dtype = DataType.Double if all(val.is_scalar for val in operands) else DataType.Float
    return dtype, dtype


def predicate(operands: Sequence[Val]) -> tuple[DataType, DataType]:
    return _arithmetic(common(operands)), DataType.Bool


def logical(operands: Sequence[Val]) -> tuple[DataType, DataType]:
    return DataType.Bool, DataType.Bool


def bitwise(operands: Sequence[Val]) -> tuple[DataType, DataType]:
    return common(operands), common(operands)


def unchanged(operands: Sequence[Val]) -> tuple[DataType, DataType]:
    return _arithmetic(operands[0].dtype), operands[0].dtype


def to_real(operands: Sequence[Val]) -> tuple[DataType, DataType]:
    return _arithmetic(operands[0].dtype), _real(operands[0].dtype)


def full_precision(operands: Sequence[Val]) -> tuple[DataType, DataType]:
    dtype = common(operands)
    if dtype not in (DataType.Float, DataType.Double):
        raise RuntimeError(f"needs Float or Double operands, but got {list(operands)}. Cast them first")
    return dtype, dtype


def wide_integer(operands: Sequence[Val]) -> tuple[DataType, DataType]:
    return DataType.Int, DataType.Int


def to_complex(operands: Sequence[Val]) -> tuple[DataType, DataType]:
    dtype, _ = full_precision(operands)
    return dtype, DataType.ComplexFloat if dtype is DataType.Float else DataType.ComplexDouble


def selection(operands: Sequence[Val]) -> tuple[DataType, DataType]:
    if operands[0].dtype is not DataType.Bool:
        raise RuntimeError(f"the condition must be Bool, but is {operands[0]}. Compare it, or cast it")
    return common(operands[1:]), common(operands[1:])
