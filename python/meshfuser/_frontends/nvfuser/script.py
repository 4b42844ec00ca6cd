"""Prints a definition as the Python that defines it again."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from meshfuser._base.dtypes import number_dtype
from meshfuser._compiler import dtensors
from meshfuser._core import DataType, Expr, Val
from meshfuser._frontends.nvfuser.annotations import annotation_lines
from meshfuser._ir.definition import Definition
from meshfuser._ir.factors import DYNAMIC
from meshfuser._ir.graph import Graph
from meshfuser._ir.op import Ref, operands_of
from meshfuser._ops import assembly, attention, factories, matmul, random, reductions, scaled_mm, views


def _number(value: object) -> str:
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

    def text(self, x: object) -> str:
        if isinstance(x, Ref):
            return self.text(self.fusion.val(x.id))
        if isinstance(x, Val):
            return self.names[x] if x.value is None else _number(x.value)
        if isinstance(x, tuple | list):
            return f"[{', '.join(map(self.text, x))}]"
        if isinstance(x, DataType):
            return f"DataType.{x.name}"
        return x if isinstance(x, str) else _number(x)

    def call(self, name: str, positional: Sequence[object], keywords: Mapping[str, object]) -> str:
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


def function_source(definition: Definition, name: str = "nvfuser_fusion", with_annotations: bool = False) -> str:
    """Gives the source of a function that defines the same math."""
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
    if with_annotations:
        vals = [*fusion.inputs, *(val for expr in definition.depth_first() for val in expr.outputs)]
        lines += (x for val in vals if not val.is_scalar for x in annotation_lines(definition, val, script.text(val)))
    return "\n    ".join([f"def {name}(fd : FusionDefinition) -> None :", *(lines or ["pass"])]) + "\n"


def _made(x: object) -> str:
    """Gives a Python expression that makes an input like `x`."""
    if isinstance(x, list | tuple):
        return f"[{', '.join(map(_made, x))}]"
    if not isinstance(x, torch.Tensor):
        return _number(x)
    shape = tuple(x.shape)
    options = f"dtype={x.dtype}, device='{x.device}'"
    if x.is_contiguous():
        return f"torch.testing.make_tensor({shape}, {options})"
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, x.stride(), strict=True))
    return f"torch.testing.make_tensor(({span},), {options}).as_strided({shape}, {x.stride()})"


def call_lines(definition: Definition, inputs: Sequence[Any], global_shapes: Sequence[Any] | None = None) -> list[str]:
    """Gives the statements that execute a fusion on inputs like these. They serve every rank."""
    vals, lines, position = definition.fusion.inputs, [], 0
    shapes = list(global_shapes or [None] * len(vals))
    for x in inputs:
        text = _made(x)
        if isinstance(x, torch.Tensor) and position < min(len(vals), len(shapes)) and vals[position].layout.mesh:
            if dtensors.is_dtensor(x):
                shapes[position] = tuple(x.shape)
            if DYNAMIC not in (shape := tuple(shapes[position] or vals[position].shape)):
                whole = f"torch.testing.make_tensor({shape}, dtype={x.dtype}, device='{x.device.type}')"
                text = f"multidevice.shard_tensor({whole}, fd.fusion.inputs()[{position}])"
        lines.append(f"    {text},")
        position += len(x) if isinstance(x, list | tuple) else 1
    stated = f", global_shapes={[shape and list(shape) for shape in shapes]}" if any(shapes) else ""
    seeding = ["torch.manual_seed(0)  # ranks must have replicated inputs alike"] if definition.meshes() else []
    return ["", *seeding, "inputs = [", *lines, "]", f"fd.execute(inputs{stated})"]


def repro_script(definition: Definition, call: Sequence[str] = ()) -> str:
    """Gives a script that defines the fusion again, with its shardings, and ends with the lines of a `call`."""
    source = function_source(definition, with_annotations=True)
    ranks = max(definition.ranks(), default=0) + 1
    imported = "FusionDefinition, DataType"
    if source != function_source(definition):  # it has annotations
        imported += ", ParallelType, multidevice"
    lines = [
        f"# torch version: {torch.__version__}",
        "# To run this with meshfuser, call meshfuser.compat.install() first.",
        *([f"# It needs {ranks} ranks."] if ranks > 1 else []),
        "import torch",
        f"from nvfuser_direct import {imported}",
        source + "with FusionDefinition() as fd:",
        "    nvfuser_fusion(fd)",
    ]
    return "\n".join([*lines, *call]) + "\n"
