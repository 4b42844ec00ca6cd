"""Data types, and their PyTorch counterparts."""

from enum import IntEnum
from typing import Any

import torch

from meshfuser._base.symbols import pinned
from meshfuser._core import DataType, Operator, Symbol, compute

Number = bool | int | float | complex


class Kind(IntEnum):
    BOOL = 0
    INTEGER = 1
    FLOAT = 2
    COMPLEX = 3


_COMPLEX_HALF = DataType["_ComplexHalf"]  # the type stubs leave private members out
TORCH_DTYPE = {
    DataType.Double: torch.float64,
    DataType.Float: torch.float32,
    DataType.Half: torch.float16,
    DataType.BFloat16: torch.bfloat16,
    DataType.Int: torch.int64,
    DataType.Int32: torch.int32,
    DataType.Bool: torch.bool,
    DataType.ComplexFloat: torch.complex64,
    DataType.ComplexDouble: torch.complex128,
    DataType.Float8_e4m3fn: torch.float8_e4m3fn,
    DataType.Float8_e5m2: torch.float8_e5m2,
    DataType.Float8_e8m0fnu: torch.float8_e8m0fnu,
    DataType.Float4_e2m1fn_x2: torch.float4_e2m1fn_x2,
    DataType.UInt64: torch.uint64,
    DataType.Char: torch.int8,
    DataType.Short: torch.int16,
    DataType.Byte: torch.uint8,
    _COMPLEX_HALF: torch.complex32,
}
DATA_TYPE = {theirs: ours for ours, theirs in TORCH_DTYPE.items()}
PYTHON_DTYPE = {
    bool: DataType.Bool,
    int: DataType.Int,
    float: DataType.Double,
    complex: DataType.ComplexDouble,
}


def kind(dtype: DataType) -> Kind:
    theirs = TORCH_DTYPE[dtype]
    if theirs.is_complex:
        return Kind.COMPLEX
    if theirs.is_floating_point:
        return Kind.FLOAT
    return Kind.BOOL if theirs is torch.bool else Kind.INTEGER


def itemsize(dtype: DataType) -> int:
    return TORCH_DTYPE[dtype].itemsize


def widened(dtype: DataType) -> DataType:
    """Gives the type in which arithmetic on `dtype` is done, which is Float for the small floats."""
    if dtype is _COMPLEX_HALF:
        return DataType.ComplexFloat
    return DataType.Float if kind(dtype) is Kind.FLOAT and itemsize(dtype) < 4 else dtype


def number_dtype(value: Number) -> DataType:
    if isinstance(value, Symbol):
        return number_dtype(value.current)
    for python_type, dtype in PYTHON_DTYPE.items():
        if isinstance(value, python_type):
            return dtype
    raise TypeError(f"expected a bool, int, float or complex, but got {type(value).__name__}")


def _converted_symbol(value: Any, source: DataType, dtype: DataType) -> Number:
    if dtype is source or (source is DataType.Int and dtype is DataType.Int32 and -(2**31) <= value < 2**31):
        return value
    if dtype is DataType.Double:
        return value * 1.0
    if dtype is DataType.Float and abs(value) < 2**53:
        return compute(Operator.to_float32, value)
    return bool(value) if dtype is DataType.Bool else converted(pinned(value), dtype)


def converted(value: Number, dtype: DataType) -> Number:
    """Gives `value` as `dtype` holds it, after any rounding or wrapping."""
    source = number_dtype(value)
    if isinstance(value, Symbol):
        return _converted_symbol(value, source, dtype)
    if source is DataType.Int and not -(2**63) <= int(value.real) < 2**63:
        raise TypeError(f"the integer {value} does not fit in 64 bits")
    if source is dtype:
        return value
    return torch.tensor(value, dtype=TORCH_DTYPE[source], device="cpu").to(TORCH_DTYPE[dtype]).item()
