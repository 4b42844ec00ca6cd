"""Prints a definition as the Python that defines it again."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from meshfuser._base.dtypes import number_dtype
from meshfuser._core import DataType, Expr, Val
from meshfuser._ir.definition import Definition
from meshfuser._ir.graph import Graph
from meshfuser._ir.op import Ref, operands_of
from meshfuser._ops import assembly, attention, factories, matmul, random, reductions, scaled_mm, views


def _number(value: Any) -> str:
    if isinstance(value, complex):
        return f"complex({_number(value.real)}, {_number(value.imag)})"
    if not isinstance(value, float):
        return repr(value)
    if not math.isfinite(value):
        return f'float("{value}")'
    return f"{value:#.6g}" if float(f"{value:.6g}") == value else repr(value)


class _Script:
    def __init__(self, definition: Definition) -> None:
        self.fusion = definition.fusion
        vals = list(map(self.fusion.val, range(self.fusion.val_count)))
        tensors, scalars = itertools.count(), itertools.count()
        self.names = {
            val: f"c{next(scalars)}" if val.is_scalar else f"tv{next(tensors)}" for val in vals if val.value is None
        }

    def text(self, x: Any) -> str:
        if isinstance(x, Ref):
            return self.text(self.fusion.val(x.id))
        if isinstance(x, Val):
            return self.names[x] if x.value is None else _number(x.value)
        if isinstance(x, tuple | list):
            return f"[{', '.join(map(self.text, x))}]"
        if isinstance(x, DataType):
            return f"DataType.{x.name}"
        return x if isinstance(x, str) else _number(x)

    def call(self, name: str, positional: Sequence[Any], keywords: Mapping[str, Any]) -> str:
        named = [f"{key}={self.text(value)}" for key, value in keywords.items() if value is not None]
        return f"fd.{name}({', '.join([*map(self.text, positional), *named])})"

    def operands(self, expr: Expr) -> list[Any]:
        """Gives an op's operands. Constants are inlined as plain numbers, unless their type decides the result's."""
        operands = operands_of(expr)
        scratch = Graph()
        plain = [val if val.value is None else scratch.constant(val.value) for val in operands]
        try:
            inline = not expr.outputs[0].is_scalar and list(expr.call.op.dtypes(*plain)) == [
                v.dtype for v in expr.outputs
            ]
        except RuntimeError:
            inline = False
        return [
            val
            if val.value is None or inline or val.dtype is number_dtype(val.value)
            else self.call("define_scalar", [val], {"dtype": val.dtype})
            for val in operands
        ]

    def statement(self, expr: Expr) -> str:
        op = expr.call.op
        operands = self.operands(expr)
        name = op.name
        keywords = op.attributes()
        results = list(map(self.text, expr.outputs))
        match op:
            case views.Set(order=None):
                name = "segment_set" if op.ends_kernel else "set"
            case views.Set(order=tuple(order)):
                name = "stride_order"
                keywords = {"stride_order": [len(order) - 1 - order.index(d) for d in range(len(order))]}
            case views.Slice():
                keywords |= {"strides": [1] * len(op.start_indices), "manual_normalization": True}
            case reductions.Reduction(operator="max" | "min"):
                del keywords["dtype"]
            case assembly.Cat():
                operands = [operands]
            case assembly.Pad():
                keywords["value"] = operands.pop()
            case matmul.Linear() if len(operands) == 3:
                keywords["bias"] = operands.pop()
            case scaled_mm.ScaledMm():
                keywords = dict(zip(op.extras, operands[4:], strict=True)) | keywords
                operands = operands[:4]
                results += ["_", "_"]
            case factories.Full():
                keywords = {"shape": op.shape, "fill_value": operands.pop(), "dtype": op.dtype}
            case factories.Iota():
                keywords = {"length": op.length, "start": operands[0], "step": operands[1], "dtype": op.dtype}
                operands = []
            case random.Distribution():
                keywords |= dict(zip(["rng_seed", "rng_offset"], operands[2:], strict=False))
                operands = operands[:2]
            case attention.SdpfaFwd():
                keywords = dict(zip(op.extras, operands[3:], strict=True)) | keywords
                operands = operands[:3]
            case attention.SdpfaBwd():
                keywords |= dict(zip(["philox_seed", "philox_offset"], operands[6:], strict=False))
                operands = operands[:6]
        return f"{', '.join(results)} = {self.call(f'ops.{name}', operands, keywords)}"


def function_source(definition: Definition, name: str = "nvfuser_fusion") -> str:
    """Gives the source of a function that defines the same math. Annotations are not printed."""
    script = _Script(definition)
    fusion = definition.fusion
    lines = []
    for val in fusion.inputs:
        if val.is_scalar:
            call = script.call("define_scalar", ["None"], {"dtype": val.dtype})
        else:
            call = script.call("define_tensor", [], definition.input_notes[val])
        lines.append(f"{script.text(val)} = {call}")
    lines += map(script.statement, definition.depth_first())
    lines += [
        script.call("add_output", list(filter(None, pair)), {})
        for pair in zip(fusion.outputs, fusion.aliases, strict=True)
    ]
    return "\n    ".join([f"def {name}(fd : FusionDefinition) -> None :", *(lines or ["pass"])]) + "\n"


def describe_input(x: Any) -> str:
    """Gives a Python expression that makes an input like `x`."""
    if isinstance(x, list | tuple):
        return f"[{', '.join(map(describe_input, x))}]"
    if not isinstance(x, torch.Tensor):
        return _number(x)
    shape = tuple(x.shape)
    options = f"dtype={x.dtype}, device='{x.device}'"
    if x.is_contiguous():
        return f"torch.testing.make_tensor({shape}, {options})"
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, x.stride(), strict=True))
    return f"torch.testing.make_tensor(({span},), {options}).as_strided({shape}, {x.stride()})"


def repro_script(definition: Definition, inputs: Sequence[str] | None) -> str:
    """Gives a script that defines the fusion again, and runs it on any `inputs`, which come from `describe_input`."""
    lines = [
        f"# torch version: {torch.__version__}",
        "# To run this with meshfuser, call meshfuser.compat.install() first.",
        "import torch",
        "from nvfuser_direct import FusionDefinition, DataType",
        function_source(definition) + "with FusionDefinition() as fd:",
        "    nvfuser_fusion(fd)",
    ]
    if inputs is not None:
        lines += ["", "inputs = [", *(f"    {x}," for x in inputs), "]", "fd.execute(inputs)"]
    return "\n".join(lines) + "\n"
