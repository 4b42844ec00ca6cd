"""Compares a fusion's outputs with references.

Right results differ by rounding, and how far that carries depends on the data: an element that is the small difference
of large terms is off by their rounding, not by its own. So the fusion is also run op by op a few times, with noise of
the size of a rounding error in each op. An element may be off by a few times what that noise does to it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshfuser._base.dtypes import TORCH_DTYPE, Kind, kind
from meshfuser._compiler.pipeline import Lowered
from meshfuser._core import Expr, Val
from meshfuser._ops.attention import Attention, AttentionBackward
from meshfuser._ops.matmul import Contraction
from meshfuser._ops.ordering import Scan
from meshfuser._ops.pointwise import Cast, Pointwise
from meshfuser._ops.reductions import Reduction

NOISY_RUNS = 8
DEVIATIONS = 3  # the noise is itself about three times a typical rounding error
_FLOAT_STEP = 2**-23  # small floats are summed in float32


def _step(val: Val) -> float:
    """Gives the relative spacing of the numbers in a value's type, or 0 if they are exact."""
    return torch.finfo(TORCH_DTYPE[val.dtype]).eps if kind(val.dtype) >= Kind.FLOAT else 0


def _terms(expr: Expr) -> int:
    """Counts the terms that an op sums for each element of its result."""
    return math.prod({f: f.extent for axes in expr.call.factors.operands for f in axes if f.reduced}.values())


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


def with_noise(expr: Expr, function: Callable[..., Any]) -> Callable[..., Any]:
    """Disturbs the results of an op that rounds, and the terms of one that sums."""
    op = expr.call.op
    sums = isinstance(op, Contraction | Attention | AttentionBackward) or (
        isinstance(op, Reduction | Scan) and op.operator in ("sum", "prod")
    )
    if not (sums or isinstance(op, Pointwise | Cast)) or not (step := _step(expr.outputs[0])):
        return function
    dtype = TORCH_DTYPE[expr.outputs[0].dtype]
    generator = torch.Generator().manual_seed(expr.outputs[0].id)

    def disturbed(x: Tensor, terms: int = 1) -> Tensor:
        size = max(step, 16 * min(step, _FLOAT_STEP) * math.sqrt(terms))
        noise = torch.empty(x.shape, dtype=torch.float64, device="cpu").uniform_(
            1 - size, 1 + size, generator=generator
        )
        return (_wide(x) * noise.to(x.device)).to(x.dtype)

    def call(first: Any, *others: Any) -> Any:
        if sums and (first.is_complex() == dtype.is_complex):
            first = disturbed(first.to(dtype), _terms(expr))
        results = function(first, *others)
        return disturbed(results) if isinstance(results, Tensor) else list(map(disturbed, results))

    return call


def _own_rounding(plan: Lowered) -> dict[Val, float]:
    """Gives each value a relative tolerance, which grows with the longest sum and the coarsest type before it."""
    terms, steps, tolerances = dict[Val, int](), dict[Val, float](), dict[Val, float]()
    for expr in plan.sharded.live_exprs():
        for val in expr.outputs:
            terms[val] = max([_terms(expr), *(terms.get(x, 1) for x in expr.inputs)])
            steps[val] = max([_step(val), *(steps.get(x, 0) for x in expr.inputs)])
            tolerances[val] = max(2 * steps[val], 64 * min(steps[val], _FLOAT_STEP) * math.sqrt(terms[val]))
    return tolerances


def _spread(samples: Sequence[Tensor]) -> Tensor:
    """Gives each element's standard deviation. Few samples may agree by chance, so the neighbours set a floor."""
    own = _wide(torch.stack(list(samples))).std(0).nan_to_num(0, 0)
    return functools.reduce(torch.maximum, (own.median(dim, keepdim=True).values for dim in range(own.ndim)), own)


def _mismatch(output: Tensor, expected: Tensor, tolerance: float, spread: Tensor | float) -> str:
    """Describes the elements that are too far off, or gives nothing if there are none."""
    if output.shape != expected.shape:
        return f"it has the shape {list(output.shape)}, but the reference has {list(expected.shape)}"
    if output.is_floating_point() or output.is_complex():
        output, expected = _wide(output), _wide(expected)
        sizes = expected.abs().nan_to_num(0, 0)
        typical = sizes.square().mean().sqrt().clamp(max=1)
        allowed = tolerance * (sizes + typical) + DEVIATIONS * spread
        is_right = ((output - expected).abs() <= allowed) | (output == expected) | (output.isnan() & expected.isnan())
    else:
        allowed, is_right = torch.zeros_like(output, dtype=torch.float64), output == expected
    if is_right.all():
        return ""
    first = tuple((~is_right).nonzero()[0].tolist())
    return (
        f"{int((~is_right).sum()):,} of {output.numel():,} elements differ by more than rounding explains. At "
        f"{list(first)} it has {output[first].item()}, the reference has {expected[first].item()}, and the bound is "
        f"{allowed[first].item():.3g}"
    )


def compare(
    plan: Lowered,
    outputs: Sequence[Tensor],
    references: Sequence[Tensor],
    noisy_run: Callable[[], list[Tensor]],
    is_alone: bool,
) -> None:
    """Raises if an output is wrong. A rank that `is_alone` makes the noisy runs only if it needs them."""
    noisy_runs = functools.cache(lambda: [noisy_run() for _ in range(NOISY_RUNS)])
    if not is_alone:
        noisy_runs()
    if len(outputs) != len(references):
        raise RuntimeError(f"the fusion has {len(outputs)} outputs, but there are {len(references)} references")
    tolerances = _own_rounding(plan)
    for position, (val, output, reference) in enumerate(zip(plan.returned(), outputs, references, strict=True)):
        # A result that was written into an input is returned as that input.
        written = [x for x, alias in zip(plan.sharded.outputs, plan.sharded.aliases, strict=True) if alias is val]
        tolerance = tolerances.get(written[0] if written else val, 0)
        expected = torch.as_tensor(reference).to(output.device, output.dtype)
        mismatch = _mismatch(output, expected, tolerance, 0)
        if mismatch and _step(val) and output.shape == expected.shape:
            mismatch = _mismatch(output, expected, tolerance, _spread([run[position] for run in noisy_runs()]))
        if mismatch:
            raise RuntimeError(f"output {position} ({val}) does not match its reference: {mismatch}")
