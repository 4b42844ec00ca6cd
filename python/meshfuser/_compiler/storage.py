"""Keeps plans on disk as JSON, beside the kernels and with their guarantees.

A plan's key covers all that it was made from: the definition, the arguments, the target and meshfuser's own files.
Traces are never stored, since nothing could tell whether the user's code still reads the same things. So a changed
model gives another definition, and with it another key.
"""

import dataclasses
import enum
import hashlib
import json
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch

from meshfuser._base.callers import PACKAGE
from meshfuser._codegen import cache as files
from meshfuser._codegen.cpu import cpu_features
from meshfuser._compiler.pipeline import Arguments
from meshfuser._compiler.plans import CompiledPlan
from meshfuser._core import Cut, DeviceMesh, Layout, Partial, Replicate, Symbol, Symbols, Val, Window
from meshfuser._ir.call import Call
from meshfuser._ir.definition import Definition
from meshfuser._ops.pointwise import FUNCTIONS, Function
from meshfuser._runtime.backend import backend
from meshfuser._runtime.instructions import Instruction

MIN_VALUES = 100  # a smaller definition is planned about as fast as it is read
ENTRIES = 8  # under one key, for sizes that meet different conditions

# The attributes from which each native class is made again.
_NATIVE: dict[type, tuple[str, ...]] = {
    Replicate: (),
    Partial: ("op", "cause"),
    Cut: ("dim", "periods", "block", "cause"),
    Window: ("cut", "parts", "ring", "step"),
    complex: ("real", "imag"),
}
_NATIVE_BY_NAME = {kind.__name__: kind for kind in _NATIVE}


class Unstorable(Exception):
    """A value holds code, such as a call of an op that meshfuser has no rule for."""


def _class_name(kind: type) -> str:
    if not kind.__module__.startswith("meshfuser."):
        raise Unstorable
    return f"{kind.__module__}:{kind.__name__}"


def encode(x: Any) -> Any:
    """Makes JSON of plain data. A tuple becomes a list, and anything else an object with one member."""
    kind = type(x)
    if x is None or kind in (bool, int, float, str):
        return x
    if kind is tuple or kind is list:
        return list(map(encode, x)) if kind is tuple else {"list": list(map(encode, x))}
    if kind is Instruction:
        return {"instruction": x}
    if kind is Symbol:
        return {"symbol": [x.term]}
    if kind is Function:
        return {"function": [x.name, x.expression if isinstance(x.expression, str) else None]}
    if kind is Layout:
        return {"layout": [x.mesh.ranks, x.mesh.shape, encode(tuple(x.placements)), encode(x.window)]}
    if kind in _NATIVE:
        return {kind.__name__: [encode(getattr(x, name)) for name in _NATIVE[kind]]}
    if isinstance(x, enum.Enum):
        return {_class_name(kind): [x.name]}
    if dataclasses.is_dataclass(x):
        return {_class_name(kind): [encode(getattr(x, field.name)) for field in dataclasses.fields(x)]}
    raise Unstorable


def decode(data: Any, symbols: Symbols) -> Any:
    """Undoes `encode`. It makes only meshfuser's own dataclasses and enums, and runs none of their code."""
    if type(data) is list:
        return tuple(decode(item, symbols) for item in data)
    if type(data) is not dict:
        return data
    ((tag, parts),) = data.items()
    if tag == "instruction":
        return Instruction(parts[0], tuple(parts[1]), tuple(parts[2]), tuple(parts[3]), parts[4])
    items = decode(parts, symbols)
    if tag == "list":
        return list(items)
    if tag == "symbol":
        return symbols.at(*items)
    if tag == "function":
        return FUNCTIONS[items[0]].function
    if tag == "layout":
        ranks, shape, placements, window = items
        return Layout(DeviceMesh(ranks, shape) if shape else DeviceMesh(), placements).within(window)
    if tag in _NATIVE_BY_NAME:
        return _NATIVE_BY_NAME[tag](*items)
    module, name = tag.split(":")
    kind = getattr(sys.modules[module], name)
    _class_name(kind)
    if issubclass(kind, enum.Enum):
        return kind[items[0]]
    made = object.__new__(kind)
    vars(made).update(zip((field.name for field in dataclasses.fields(kind)), items, strict=True))
    return made


@cache
def _build() -> str:
    """Hashes meshfuser's own files, torch's version and the CPU's features, so that a change gives new keys."""
    digest = hashlib.sha256(f"{torch.__version__} {sorted(cpu_features())}".encode())
    for path in sorted(Path(PACKAGE).rglob("*")):
        if path.suffix in (".py", ".so"):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _described(definition: Definition, bodies: dict[Call, int]) -> Iterator[object]:
    def describe(val: Val) -> tuple[object, ...]:
        # A constant's name and a domain's text show the values that symbols have now. A trace schedules no domain.
        name = val.value is None and val.name
        domain = not definition.is_from_torch and val.domain.fingerprint()
        return val.id, name, val.dtype, val.value, val.shape, val.broadcast, val.layout, domain

    fusion = definition.fusion
    yield definition.is_from_torch, definition.is_class_api, list(map(describe, fusion.inputs))
    for expr in fusion.live_exprs():
        holders = [holder for val in expr.outputs for holder in (val, *definition.rfactors.get(val, ()))]
        operands = [val.id if val.value is None else describe(val) for val in expr.inputs]
        op = expr.call.op
        if isinstance(op, Call) and op not in bodies:
            bodies[op] = len(bodies)
            yield op.title, op.streams, list(_described(op.body, bodies))
        yield bodies[op] if isinstance(op, Call) else op, expr.call.origin, operands, list(map(describe, holders))
    yield [val.id for val in fusion.outputs], [val and val.id for val in fusion.aliases]
    yield [Layout(mesh) for _, mesh in definition.meshes()]


def _key(definition: Definition, arguments: Arguments, symbols: Symbols) -> str:
    device = backend(arguments.device)
    named = vars(arguments) | {
        "arrivals": list(arguments.arrivals.items()),
        "scalars": list(arguments.scalars.items()),
        "ranks": sorted(arguments.ranks),
        "device": [arguments.device.type, type(device).__name__, repr(device.target), bool(device.kernel_dtypes)],
    }
    parts = _build(), symbols.terms, encode(tuple(named.items())), encode(tuple(_described(definition, {})))
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _dumped(plan: CompiledPlan) -> bytes:
    symbols = plan.symbols
    fields = [encode(getattr(plan, field.name)) for field in dataclasses.fields(plan)[1:]]
    return json.dumps([symbols.inputs, symbols.terms, symbols.conditions, fields], separators=(",", ":")).encode()


def stored_or_made(
    definition: Definition, arguments: Arguments, symbols: Symbols, make: Callable[[], CompiledPlan]
) -> CompiledPlan:
    """Gives a stored plan whose conditions the inputs of `symbols` meet. Otherwise it makes one, and stores that."""
    if definition.fusion.val_count < MIN_VALUES:
        return make()
    try:
        key = _key(definition, arguments, symbols)
    except Unstorable:
        return make()
    for entry in range(ENTRIES):
        name = hashlib.sha256(f"{key} {entry}".encode()).hexdigest()[:32]
        if (content := files.read_plan(name)) is None:
            break
        *tables, fields = json.loads(content)
        theirs = Symbols.restored(*tables)
        if theirs.evaluate(symbols.inputs) is not None:
            return CompiledPlan(theirs, *decode(fields, theirs))
    plan = make()
    files.write_plan(name, _dumped(plan))
    return plan
