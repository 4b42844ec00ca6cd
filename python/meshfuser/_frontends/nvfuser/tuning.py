"""Defines the names that tune nvFuser's kernels within one GPU. They are accepted, and change nothing."""

from enum import Enum

MemoryType = Enum("MemoryType", "local shared global tensor symmetric")
CacheOp = Enum("CacheOp", "unspecified all_levels streaming global")
LoadStoreOpType = Enum("LoadStoreOpType", "set load_matrix cp_async tma")
SchedulerType = Enum(
    "SchedulerType",
    "none no_op pointwise matmul reduction inner_persistent inner_outer_persistent outer_persistent transpose "
    "expr_eval resize",
)
