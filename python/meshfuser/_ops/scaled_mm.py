"""The matmul of fp8 matrices that have a scale each, or one for each row of the first and column of the second."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from meshfuser._base.dtypes import TORCH_DTYPE
from meshfuser._core import DataType, Val
from meshfuser._ir.factors import DYNAMIC, Factors, match
from meshfuser._ir.graph import Graph
from meshfuser._ir.op import Op, Sample
from meshfuser._ops.functions import add, mul
from meshfuser._ops.matmul import Contraction, Matmul
from meshfuser._ops.pointwise import Cast, converted_operand

FP8 = (DataType.Float8_e4m3fn, DataType.Float8_e5m2)
FLOATS = (DataType.Float, DataType.BFloat16, DataType.Half, DataType.Double)
# For each operand after the matrices, the labels of its axes by their number, and those forms in words.
# The axes "1" and "1'" have one element.
_ONE_ELEMENT: dict[int, list[Hashable]] = {0: [], 1: ["1"], 2: ["1", "1'"]}
_FORMS: dict[str, tuple[dict[int, list[Hashable]], str]] = {
    "scale1": (_ONE_ELEMENT | {2: ["m", "1"]}, "one element or the shape [m, 1]. Block scales are not supported"),
    "scale2": (_ONE_ELEMENT | {2: ["1", "n"]}, "one element or the shape [1, n]. Block scales are not supported"),
    "alpha": (_ONE_ELEMENT, "one element"),
    "bias": ({1: ["n"], 2: ["m", "n"]}, "the shape [n] or [m, n]"),
    "beta": (_ONE_ELEMENT, "one element"),
}


def _labels(name: str, val: Val) -> list[Hashable]:
    forms, words = _FORMS[name]
    labels = forms.get(val.ndim)
    if labels is None or any(
        x in ("1", "1'") and n not in (1, DYNAMIC) for x, n in zip(labels, val.shape, strict=True)
    ):
        raise RuntimeError(f"{name} is {val}, but must have {words}")
    return labels


@dataclass(frozen=True)
class ScaledMm(Contraction):
    """Computes `alpha * (mat1 @ mat2) * scale1 * scale2 + beta * bias` in float32, and rounds it once to `dtype`.

    The operands are the two matrices, their scales, and then those that `extras` names. Only the scaled product is a
    primitive. The rest is pointwise work after it, so partial sums stay float32 and the bias is added once.
    """

    dtype: DataType = DataType.Float
    extras: tuple[str, ...] = field(default=(), repr=False)  # some of alpha, bias and beta, in that order

    def _named(self, operands: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(("scale1", "scale2", *self.extras), operands[2:], strict=True))

    def factors(self, *operands: Val) -> Factors:
        a, b = operands[:2]
        if DataType.Float4_e2m1fn_x2 in (a.dtype, b.dtype):  # their shapes count pairs, so this comes first
            raise RuntimeError(f"fp4 operands are not supported, but got {a} and {b}. Use Float8_e4m3fn or Float8_e5m2")
        if a.ndim != 2 or b.ndim != 2:
            raise RuntimeError(f"needs matrices [m, k] and [k, n], but got {a} and {b}")
        Matmul().factors(a, b)  # it checks the contracted axis
        others = [_labels(name, val) for name, val in self._named(operands).items()]
        factors = match(operands, [["m", "k"], ["k", "n"], *others], [["m", "n", "k"]], {"k": "sum"}, whole=["1", "1'"])
        product = [a.shape[0], b.shape[1]]
        for have, factor in zip(product, factors.results[0], strict=False):
            if DYNAMIC not in (have, factor.extent) and have != factor.extent:
                raise RuntimeError(f"the product has the shape {product}, which {list(operands[2:])} do not all fit")
        return factors

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        for val in operands[:2]:
            if val.dtype not in FP8:
                raise RuntimeError(
                    f"needs Float8_e4m3fn or Float8_e5m2 matrices, but got {val}. Cast it, or use matmul"
                )
        for name, val in self._named(operands).items():
            if val.dtype not in FLOATS and not (val.is_scalar and val.dtype is DataType.Int):
                raise RuntimeError(f"{name} must be Float, Double, Half or BFloat16, but is {val}. Cast it first")
        if self.dtype not in FLOATS + FP8:
            raise RuntimeError(f"dtype must be Float, Double, Half, BFloat16 or fp8, but is {self.dtype.name}")
        if "beta" in self.extras and "bias" not in self.extras:
            raise RuntimeError("beta multiplies the bias, but there is none. Pass a bias, or leave beta out")
        return [self.dtype]

    def precedence(self, count: int) -> Sequence[int]:
        return 1, 0, *range(2, count)

    def expand(self, graph: Graph, *operands: Val) -> Sequence[Val] | None:
        if self.dtype is DataType.Float and not self.extras:
            return None

        def cast(val: Val, dtype: DataType) -> Val:
            return val if val.dtype is dtype else graph.apply(Cast(dtype), val)

        given = {name: cast(val, DataType.Float) for name, val in zip(self.extras, operands[4:], strict=True)}
        result = graph.apply(ScaledMm(), *operands[:4])
        if "alpha" in given:
            result = graph.apply(mul, result, given["alpha"])
        if "beta" in given:
            given["bias"] = graph.apply(mul, given["bias"], given["beta"])
        if "bias" in given:
            result = graph.apply(add, result, given["bias"])
        return [cast(result, self.dtype)]

    def reference(self, *operands: Any) -> torch.Tensor:
        a, b = operands[:2]
        given = {name: converted_operand(x, DataType.Float, a.device) for name, x in self._named(operands).items()}
        result = (a.float() @ b.float()) * given["scale1"] * given["scale2"]
        if "alpha" in given:
            result = result * given["alpha"]
        if "bias" in given:
            result = result + given["bias"] * given.get("beta", 1)
        return result.to(TORCH_DTYPE[self.dtype])

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        def matrix(rows: int, columns: int, fp8: torch.dtype = torch.float8_e4m3fn) -> torch.Tensor:
            return ((torch.arange(rows * columns) * 7 % 13 - 6) / 4).view(rows, columns).to(fp8)

        a, b = matrix(6, 19), matrix(7, 19, torch.float8_e5m2).t()
        forms: list[tuple[Op, list[Any]]] = [
            (cls(dtype), [a, b, (), (1,)]),
            (cls(dtype), [a, b, (6, 1), (1, 7)]),
            (cls(dtype, ("bias",)), [matrix(1, 5), matrix(5, 3), (1, 1), (1, 3), (3,)]),
            (cls(dtype, ("alpha", "bias", "beta")), [a, b, (6, 1), (1, 1), (), (6, 7), 0.5]),
        ]
        return forms
