"""Compares a fusion's outputs with references."""

import math
from collections.abc import Sequence

import torch

from meshfuser._core import Val
from meshfuser._dtypes import TORCH_DTYPE
from meshfuser._plan import Plan


def compare(plan: Plan, outputs: Sequence[torch.Tensor], references: Sequence[torch.Tensor]) -> None:
    """The tolerance grows with the longest reduction, and with the coarsest type on the way to each output."""
    if len(outputs) != len(references):
        raise RuntimeError(f"the fusion has {len(outputs)} outputs, but there are {len(references)} references")
    terms, rounding = dict[Val, int](), dict[Val, float]()
    for expr in plan._sharded.live_exprs():
        reduced = {factor for axes in expr.call.factors.operands for factor in axes if factor.reduced}
        for val in expr.outputs:
            dtype = TORCH_DTYPE[val.dtype]
            own = torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0
            terms[val] = max([math.prod(f.extent for f in reduced), *(terms.get(x, 1) for x in expr.inputs)])
            rounding[val] = max([own, *(rounding.get(x, 0) for x in expr.inputs)])
    for position, (val, output, reference) in enumerate(zip(plan._returned(), outputs, references, strict=True)):
        is_exact = not (output.is_floating_point() or output.is_complex())
        step = 0 if is_exact else rounding.get(val, 0)
        # Small floats are computed in float32, so they are off by about their own rounding and no more.
        tolerance = max(2 * step, 64 * min(step, 2**-23) * math.sqrt(terms.get(val, 1)))
        actual, expected = output, torch.as_tensor(reference).to(output.device, output.dtype)
        if output.itemsize == 1 and not is_exact:
            actual, expected = actual.float(), expected.float()
        try:
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
        except AssertionError as error:
            raise RuntimeError(f"output {position} ({val}) does not match its reference: {error}") from None
