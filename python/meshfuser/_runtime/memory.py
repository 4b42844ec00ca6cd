"""Allocates the tensors that steps write."""

import ctypes
import itertools
import mmap
import os
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor, UntypedStorage

from meshfuser._base import _torch
from meshfuser._runtime.pool import MAX_BYTES, POOL

POOLED_BYTES = 1 << 20  # the C library keeps smaller blocks for reuse itself
# From here on, fresh memory is asked for in huge pages, as NumPy does. Faulting it in 4 KiB at a time takes longer
# than most kernels do.
HUGE_BYTES = 4 << 20
MAPPED_BYTES = 32 << 20  # glibc maps blocks of this size afresh, whatever it is told
STEP_SECONDS = 30  # a training step on a CPU may take as long
PROGRAMS_PER_RELEASE = 32
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_heap_keeps = POOLED_BYTES
_programs = itertools.count(1)
_libc = ctypes.CDLL(None)
_madvise = _libc.madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def release_holes() -> None:
    """Is called for each new size. Its program settles in the holes that tensors leave, and would grow the heap."""
    if next(_programs) % PROGRAMS_PER_RELEASE == 0 and hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


@cache
def keep_freed_memory(model_bytes: int) -> None:
    """Makes the pool keep the memory of dropped tensors for longer, and glibc too unless the user has tuned that.

    A training step frees all its activations and gradients. Faulting them in again would take a tenth of the next.
    """
    global _heap_keeps
    POOL.extra_bytes, POOL.extra_seconds = max(POOL.extra_bytes, model_bytes), STEP_SECONDS
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ) or "malloc" in os.getenv("GLIBC_TUNABLES", "")
    if not is_tuned and hasattr(_libc, "gnu_get_libc_version") and _libc.mallopt(_M_MMAP_THRESHOLD, MAPPED_BYTES):
        _libc.mallopt(_M_TRIM_THRESHOLD, -1)
        _heap_keeps = MAPPED_BYTES


def _fresh_storage(size: int) -> UntypedStorage:
    storage = _torch.empty_strided_on_cpu((size,), (1,), torch.uint8).untyped_storage()
    if size >= HUGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -storage.data_ptr() % mmap.PAGESIZE
        _madvise(storage.data_ptr() + skipped, (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
    return storage


def allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """Gives a function that makes such tensors. Large ones come from the pool, once it is called a second time."""
    shape, strides = tuple(shape), tuple(strides)
    if device.type != "cpu":
        return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    size = (1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))) * dtype.itemsize
    if size < POOLED_BYTES or 0 in shape:
        return partial(_torch.empty_strided_on_cpu, shape, strides, dtype)
    fresh, calls = partial(_fresh_storage, size), itertools.count()

    def allocate() -> Tensor:
        is_pooled = next(calls) > 0 and _heap_keeps <= size <= MAX_BYTES + POOL.extra_bytes
        return _torch.tensor_on(POOL.take(size, fresh) if is_pooled else fresh(), shape, strides, dtype)

    return allocate
