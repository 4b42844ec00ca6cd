"""Holds the rule for scaled matmuls of fp8 matrices."""

import torch

from meshfuser._core import DataType, Val
from meshfuser._frontends.pytorch.aten.table import Context, rule
from meshfuser._ops.scaled_mm import FLOATS, FP8, ScaledMm


@rule("_scaled_mm")
def scaled_mm(
    c: Context,
    x: Val,
    y: Val,
    scale_a: Val,
    scale_b: Val,
    bias: Val | None = None,
    scale_result: Val | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Val:
    """Leaves fp4 and block scales to the library, and also `scale_result`, whose effect depends on the device."""
    scales = [scale_a, scale_b]
    if scale_result is not None or {x.dtype, y.dtype} - set(FP8) or {s.dtype for s in scales} != {DataType.Float}:
        return NotImplemented
    if c.dtype not in FLOATS + FP8 or (bias is not None and (bias.shape != y.shape[1:] or bias.dtype not in FLOATS)):
        return NotImplemented
    if all(extent == 1 for scale in scales for extent in scale.shape):
        scales = [c.b.reshape(scale, []) for scale in scales]
    elif scale_a.shape != [x.shape[0], 1] or scale_b.shape != [1, y.shape[1]]:
        return NotImplemented
    if bias is None:
        return c.b.apply(ScaledMm(), x, y, *scales)
    return c.b.apply(ScaledMm(extras=("bias",)), x, y, *scales, bias)
