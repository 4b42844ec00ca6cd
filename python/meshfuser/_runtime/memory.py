"""Allocates the tensors that steps write."""

import ctypes
import itertools
import mmap
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from meshfuser._base import _torch
from meshfuser._runtime.heap import HEAP
from meshfuser._runtime.pool import MAX_BYTES, POOL

POOLED_BYTES = 1 << 20  # the C library keeps smaller blocks for reuse itself
# From here on, fresh memory is asked for in huge pages, as NumPy does. Faulting it in 4 KiB at a time takes longer
# than most kernels do.
HUGE_BYTES = 4 << 20
MAPPED_BYTES = 32 << 20  # glibc faults in a block of this size anew each time
HEAPED_BYTES = 128 << 10  # in training. Beside the work on a smaller tensor, the heap's Python would take long
PROGRAMS_PER_RELEASE = 32
_programs = itertools.count(1)
_libc = ctypes.CDLL(None)
_madvise = _libc.madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def release_holes() -> None:
    """Trims the C heap once in a number of calls. It is called for each program that is made for a new size.

    Such programs settle in the holes that freed tensors leave, so the heap would otherwise keep growing.
    """
    if next(_programs) % PROGRAMS_PER_RELEASE == 0 and hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def _fresh_storage(size: int) -> UntypedStorage:
    storage = _torch.empty_strided_on_cpu((size,), (1,), torch.uint8).untyped_storage()
    if size >= HUGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -storage.data_ptr() % mmap.PAGESIZE
        _madvise(storage.data_ptr() + skipped, (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
    return storage


def is_worth_allocating(size: int) -> bool:
    """Tells whether a library on the CPU had better write a result of this size into memory of ours."""
    return size >= (HEAPED_BYTES if HEAP.is_open else MAPPED_BYTES)


def allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device, lasts: bool = False
) -> Callable[[], Tensor]:
    """Gives a function that makes such tensors. Unless one `lasts`, as a parameter does, its memory is for reuse.

    Once a model trains, that comes from the heap. Otherwise large ones come from the pool, from the second call on.
    """
    shape, strides = tuple(shape), tuple(strides)
    if device.type != "cpu":
        return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    size = (1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))) * dtype.itemsize
    is_heaped = HEAP.is_open and not lasts
    if size < (HEAPED_BYTES if is_heaped else POOLED_BYTES) or 0 in shape:
        return partial(_torch.empty_strided_on_cpu, shape, strides, dtype)
    fresh, calls = partial(_fresh_storage, size), itertools.count()

    def allocate() -> Tensor:
        if is_heaped and (flat := HEAP.take(size, dtype)) is not None:
            return flat.as_strided_(shape, strides)
        is_pooled = next(calls) > 0 and size <= MAX_BYTES
        return _torch.tensor_on(POOL.take(size, fresh) if is_pooled else fresh(), shape, strides, dtype)

    return allocate
