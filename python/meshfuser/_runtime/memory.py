"""Allocates the tensors that steps write."""

import ctypes
import itertools
import mmap
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from meshfuser import _torch

# From here on, fresh memory is asked for in huge pages, as NumPy does. Faulting it in 4 KiB at a time takes longer
# than most kernels do, and unlike a pool this keeps nothing after a tensor is gone.
HUGE_BYTES = 4 << 20
PROGRAMS_PER_RELEASE = 32
_programs = itertools.count(1)
_libc = ctypes.CDLL(None)
_madvise = _libc.madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def release_holes() -> None:
    """For each new program. They settle in the holes that tensors leave, so ever new shapes would grow the heap."""
    if next(_programs) % PROGRAMS_PER_RELEASE == 0 and hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    allocate = partial(torch.empty_strided, tuple(shape), tuple(strides), dtype=dtype, device=device)
    if device.type == "cpu":
        allocate = partial(_torch.empty_strided_on_cpu, tuple(shape), tuple(strides), dtype)
    size = max((extent * stride for extent, stride in zip(shape, strides, strict=True)), default=1) * dtype.itemsize
    if device.type != "cpu" or size < HUGE_BYTES or 0 in shape or not hasattr(mmap, "MADV_HUGEPAGE"):
        return allocate

    def allocate_huge() -> Tensor:
        tensor = allocate()
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() + skipped, (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
        return tensor

    return allocate_huge
