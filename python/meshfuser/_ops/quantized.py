"""Ops on quantized weights, whose format is in `packing.py`. A cut along the depth must keep its groups whole."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from meshfuser._base.dtypes import TORCH_DTYPE, Kind, kind
from meshfuser._core import Cut, DataType, Expr, Val
from meshfuser._ir.factors import DYNAMIC, Factor, Factors, match, own_factors
from meshfuser._ir.op import ADDITIVE, Division, Op, Sample, divide_factor
from meshfuser._loops.builder import NestBuilder, Point
from meshfuser._loops.nest import Index, Node
from meshfuser._ops.assembly import one_dtype
from meshfuser._ops.matmul import Contraction, without_stretching
from meshfuser._ops.packing import GROUP, HEIGHTS, bits_of, groups_of, pack, unpack, words_of

_UNPACKED_AT_ONCE = 1 << 20  # by a reference, which thus holds no float copy either


def _require_packed(packed: Val, depth: int, is_stack: bool = False) -> None:
    has_axes = packed.ndim >= 3 if is_stack else packed.ndim == 3
    if packed.dtype is not DataType.Short or not has_axes or packed.shape[-2] not in (DYNAMIC, *HEIGHTS):
        raise RuntimeError(
            f"needs a packed weight, Short [groups, 9 or 17, n], but got {packed}. Use meshfuser.quantize"
        )
    if DYNAMIC not in (depth, packed.shape[-3]) and groups_of(depth) != packed.shape[-3]:
        raise RuntimeError(
            f"{packed} has {packed.shape[-3]} groups of {GROUP}, but a depth of {depth} takes {groups_of(depth)}"
        )


def _require_float(dtype: DataType, what: object) -> None:
    if kind(dtype) is not Kind.FLOAT:
        raise RuntimeError(f"a quantized weight stands for floats, but got {what}")


def divide_packed(expr: Expr, port: int, cut: Cut, packed_port: int, depth: Factor) -> Division | None:
    """Divides an op whose factor `depth` is stored as the groups of a packed operand."""
    factors, packed = expr.call.factors, expr.inputs[packed_port]
    factor, dim = factors.axes(port)[cut.dim], packed.ndim - 3
    if factor is factors.operands[packed_port][dim]:
        periods, block = [period * GROUP for period in cut.periods], cut.block and cut.block * GROUP
        factor, cut = depth, Cut(dim, periods, block, cut.cause).normalized(depth.extent)
    division = divide_factor(factors, factor, cut)
    if division is None or factor is not depth:
        return division
    if not cut.block or any(size % GROUP and size < depth.extent for size in (*cut.periods, cut.block)):
        return None
    grouped = Cut(dim, list(map(groups_of, cut.periods)), groups_of(cut.block), cut.cause)
    operands = list(division.operands)
    operands[packed_port] = grouped.normalized(packed.shape[dim])
    return replace(division, operands=tuple(operands))


def _sample(shape: tuple[int, ...], bits: int) -> torch.Tensor:
    """Packs a weight whose scales are then made powers of two, so that small products are exact."""
    generator = torch.Generator().manual_seed(0)
    packed = pack(torch.randn(shape, generator=generator), bits)
    exponents = torch.randint(-bits - 4, -bits - 1, packed[..., -1, :].shape, generator=generator)
    packed[..., -1, :] = (2.0**exponents).half().view(torch.int16)
    return packed


@dataclass(frozen=True)
class Dequantize(Op):
    """Gives the weight [..., n, depth] that a packed one stands for. A kernel computes just the elements it reads."""

    depth: int
    dtype: DataType

    def factors(self, *operands: Val) -> Factors:
        (packed,) = operands
        _require_packed(packed, self.depth, is_stack=True)
        *stack, groups, words, columns = own_factors(packed, whole=[packed.ndim - 2])
        return Factors([[*stack, groups, words, columns]], [[*stack, columns, Factor(self.depth, self.depth == 1)]])

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        _require_float(self.dtype, self.dtype)
        return [self.dtype]

    def divide(self, expr: Expr, port: int, cut: Cut) -> Division | None:
        return divide_packed(expr, port, cut, 0, expr.call.factors.results[0][-1])

    def localized(self, expr: Expr, shapes: Sequence[Sequence[int]], rank: int) -> Op:
        return replace(self, depth=shapes[0][-1])

    def is_capturable(self, dtype: DataType) -> bool:
        return True

    def computed(self, expr: Expr) -> Sequence[Val]:
        return expr.outputs

    def element(self, builder: NestBuilder, expr: Expr, point: Point) -> Node:
        (packed,), (*stack, column, at) = expr.inputs, point
        bits = bits_of(packed.shape)
        group, within = builder.divmod(at, GROUP)
        field, word = builder.divmod(within, words_of(bits))
        codes, scale = (
            builder.read(packed, [*stack, group, row, column], DataType.Int32) for row in (word, Index(words_of(bits)))
        )
        shift = builder.cast(builder.position(field * bits), DataType.Int32)
        weight = builder.apply(f"dequantized<{bits}>({{0}} >> {{1}}, {{2}})", DataType.Float, codes, shift, scale)
        return builder.cast(weight, self.dtype)

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [(cls(96, dtype), [_sample((19, 96), 4)]), (cls(70, dtype), [_sample((2, 5, 70), 8)])]

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        return unpack(operands[0], self.depth).to(TORCH_DTYPE[self.dtype])


@dataclass(frozen=True)
class QuantizedLinear(Contraction):
    """Computes `x @ weight.T + bias` from `x` [..., k] and a packed weight [n, k].

    With a `depth`, which is k, it computes `x @ weight` from `x` [..., n], as the gradient of that input needs.
    """

    depth: int | None = None

    def factors(self, *operands: Val) -> Factors:
        x, packed, *bias = operands
        if x.ndim < 1 or any(b.ndim != 1 for b in bias) or (bias and self.depth is not None):
            raise RuntimeError(f"needs an input [..., k], a packed weight and a bias [n], but got {list(operands)}")
        _require_packed(packed, x.shape[-1] if self.depth is None else self.depth)
        rows = list(range(x.ndim - 1))
        summed, kept = ("k", "n") if self.depth is None else ("n", Factor(self.depth, self.depth == 1))
        labels: list[list[Hashable]] = [[*rows, summed], ["groups", "words", "n"]]
        labels += [["n"] for _ in bias]
        factors = match(operands, labels, [[*rows, kept, summed]], {summed: "sum"}, whole=["words"])
        return without_stretching(factors, operands, weight=1)

    def dtypes(self, *operands: Val) -> Sequence[DataType]:
        _require_float(operands[0].dtype, operands[0])
        return [one_dtype([operands[0], *operands[2:]])]

    def passes_partial(self, operator: str, partial: Sequence[bool]) -> bool:
        return operator in ADDITIVE and list(partial) == [True, False]

    def precedence(self, count: int) -> Sequence[int]:
        return (1, 2, 0) if count == 3 else (1, 0)

    def addend(self, count: int) -> int | None:
        return 2 if count == 3 else None

    def divide(self, expr: Expr, port: int, cut: Cut) -> Division | None:
        return divide_packed(expr, port, cut, 1, expr.call.factors.results[0][-1 if self.depth is None else -2])

    def localized(self, expr: Expr, shapes: Sequence[Sequence[int]], rank: int) -> Op:
        return self if self.depth is None else replace(self, depth=shapes[0][-1])

    @classmethod
    def samples(cls, dtype: DataType) -> Iterable[Sample]:
        return [
            (cls(), [(2, 3, 96), _sample((53, 96), 4), (53,)]),
            (cls(), [(70,), _sample((19, 70), 8)]),
            (cls(70), [(5, 19), _sample((19, 70), 4)]),
        ]

    def reference(self, *operands: torch.Tensor) -> torch.Tensor:
        x, packed, *bias = operands
        wide = x if x.dtype is torch.float64 else x.float()
        depth = x.shape[-1] if self.depth is None else self.depth
        step = max(_UNPACKED_AT_ONCE // max(depth, 1), 1)
        weights = (unpack(piece, depth).to(wide.dtype) for piece in packed.split(step, -1))
        if self.depth is None:
            product = torch.cat([wide @ weight.T for weight in weights], -1)
        else:
            terms = (part @ weight for part, weight in zip(wide.split(step, -1), weights, strict=True))
            product = functools.reduce(torch.add, terms)
        return sum(bias, product).to(x.dtype)
