"""Implements nvFuser's helpers for PyTorch."""

import functools
import gc
from collections.abc import Callable
from typing import Any

import torch

from meshfuser._base.dtypes import DATA_TYPE, PYTHON_DTYPE, Number, number_dtype
from meshfuser._core import DataType

__all__ = [  # noqa: F822 (DEVICE_PROPERTIES comes from __getattr__)
    "DEVICE_PROPERTIES",
    "python_scalar_to_nvfuser_dtype",
    "retry_on_oom_or_skip_test",
    "torch_dtype_to_nvfuser_dtype",
]


def torch_dtype_to_nvfuser_dtype(dtype: torch.dtype | type) -> DataType:
    """Gives the DataType for a torch dtype, or for one of the types bool, int, float and complex."""
    known: dict[Any, DataType] = {**DATA_TYPE, **PYTHON_DTYPE}
    if dtype not in known:
        raise RuntimeError(f"no DataType stands for {dtype}")
    return known[dtype]


def python_scalar_to_nvfuser_dtype(value: Number) -> DataType:
    return number_dtype(value)


def retry_on_oom_or_skip_test(test: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a test so that, if it runs out of memory, it is tried once more with empty caches and then skipped."""

    @functools.wraps(test)
    def retrying(*args: Any, **kwargs: Any) -> Any:
        for _ in range(2):
            try:
                return test(*args, **kwargs)
            except torch.OutOfMemoryError:
                pass
            gc.collect()
            torch.cuda.empty_cache()
        import pytest

        pytest.skip("out of memory")

    return retrying


def __getattr__(name: str) -> Any:
    # On demand, so that importing meshfuser does not start CUDA.
    if name != "DEVICE_PROPERTIES":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not torch.cuda.is_available():
        return None
    card = torch.cuda.get_device_properties()
    return {
        "gpu_name": card.name,
        "gpu_compute_capability_major": card.major,
        "gpu_compute_capability_minor": card.minor,
        "gpu_gmem_bytes": card.total_memory,
        "gpu_l2_bytes": card.L2_cache_size,
        "gpu_sm_count": card.multi_processor_count,
    }
