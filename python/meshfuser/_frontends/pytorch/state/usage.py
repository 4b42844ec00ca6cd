"""Reads from a function's bytecode which names it uses, and how."""

import dis
import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

import numpy
import torch

from meshfuser._base import callers


def _folder(path: str) -> str:
    return os.path.join(os.path.dirname(path), "")


_TORCH, _OURS = _folder(torch.__file__), callers.PACKAGE
_STDLIB = os.path.join(sysconfig.get_path("stdlib"), "")
_MODEL_CODE = tuple(os.path.join(_TORCH, name, "") for name in ("nn", "optim"))
_BY_STRING = {"getattr", "hasattr", "setattr", "delattr"}
_REFLECTIVE = {"vars", "globals", "dir", "eval", "attrgetter", "__dict__", "__reduce_ex__", "__getstate__"}
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")


def is_ours(path: str) -> bool:
    return path.startswith(_OURS)


def is_installed(path: str) -> bool:
    """Tells whether a file belongs to an installed package."""
    return "site-packages" in path or "dist-packages" in path


@lru_cache(4096)
def is_infrastructure(path: str) -> bool:
    """Tells whether a file is Python's, NumPy's, torch's or ours, whose own variables hold no user's settings.

    `torch.nn` and `torch.optim` do not count, since they are the code of users' models.
    """
    if path in ("<frozen os>", os.__file__):  # `getenv` reads the global `environ`
        return False
    if path.startswith((_TORCH, _OURS, _folder(numpy.__file__), "<frozen")):
        return not path.startswith(_MODEL_CODE)
    return path.startswith(_STDLIB) and not is_installed(path)


@dataclass
class Usage:
    """Lists the attributes, globals and closure variables that some code names."""

    loaded: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    # Those in `name += 1` and `name.append(x)`, where the old value does not reach the rest of the code.
    accumulated: set[str] = field(default_factory=set)
    globals: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    pairs: set[tuple[str, str]] = field(default_factory=set)  # ("os", "environ") for `os.environ`
    compares_identities: bool = False  # it has `a is b` or `id(a)`
    tests_exact_types: bool = False  # it may have `type(x) is int`
    is_reflective: bool = False  # it may use attributes that it does not name, as `getattr(x, name)` does


def _strings(constants: Sequence[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str) and constant.isidentifier():
            yield constant
        elif isinstance(constant, str) and "{" in constant:
            yield from re.findall(r"\.(\w+)", constant)  # as in "{0.rate}".format(config)
        elif isinstance(constant, tuple):
            yield from _strings(constant)


def _names_a_literal(arguments: Sequence[dis.Instruction]) -> bool:
    """Tells whether the instructions after a load of `getattr` are as in `getattr(a.b, "c", None)`."""
    steps = [x.opname for x in arguments if x.opname != "PUSH_NULL"]
    if not steps or not steps.pop(0).startswith(_VARIABLES):
        return False
    while steps and steps[0] == "LOAD_ATTR":
        steps.pop(0)
    if steps[:1] != ["LOAD_CONST"] or steps[1:2] == ["LOAD_ATTR"]:
        return False
    for step in steps[1:]:
        if step in ("PRECALL", "CALL"):
            return True
        if not step.startswith((*_VARIABLES, *_CONSTANTS, "LOAD_ATTR")):
            return False
    return False


def _is_marker(load: dis.Instruction) -> bool:
    """Tells whether it loads a constant such as None, or what stands for a default in a dataclass's `__init__`."""
    return load.opname in _CONSTANTS or "HAS_DEFAULT_FACTORY" in load.argrepr


def _is_increment(following: Sequence[dis.Instruction]) -> bool:
    if len(following) < 2 or following[0].opname not in _CONSTANTS:
        return False
    return type(following[0].argval) is int and following[1].argrepr in ("+=", "-=")


@lru_cache(8192)
def usage_of(code: CodeType) -> Usage:
    """Analyses one code object. The functions within it are analysed when they run."""
    usage = Usage(loaded=set(_strings(code.co_consts)))
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    incremented = None
    for position, instruction in enumerate(instructions):
        step, name = instruction.opname, instruction.argval
        following = instructions[position + 1 : position + 16]
        usage.is_reflective |= step == "MATCH_CLASS"
        usage.compares_identities |= step == "IS_OP" and not _is_marker(instructions[position - 1])
        if step.startswith(("LOAD", "IMPORT")) and following and following[0].opname in _ATTRIBUTES:
            usage.pairs.add((str(name), following[0].argval))
        if instruction.opcode not in dis.hasname and not step.endswith("_DEREF"):
            continue
        if step.endswith(("_GLOBAL", "_NAME")):
            (usage.imports if step == "IMPORT_NAME" else usage.globals).add(name)
        if step.startswith(("STORE", "DELETE")):
            if name != incremented:
                usage.stored.add(name)
            incremented = None
        elif _is_increment(following):
            usage.accumulated.add(name)
            incremented = name
        elif following[0].opname in _ATTRIBUTES and following[0].argval in ("append", "extend"):
            usage.accumulated.add(name)
        else:
            usage.loaded.add(name)
        if name in _REFLECTIVE or (name in _BY_STRING and not _names_a_literal(following)):
            usage.is_reflective = True
    if code.co_qualname == "__create_fn__.<locals>.__eq__":  # a dataclass's, which compares only the classes so
        usage.compares_identities = False
    usage.compares_identities |= "id" in usage.globals
    usage.tests_exact_types = "type" in usage.globals and not usage.globals.isdisjoint(["int", "float"])
    if ("sys", "modules") in usage.pairs or not usage.loaded.isdisjoint(["import_module", "__import__"]):
        usage.imports.update(x for x in code.co_consts if isinstance(x, str))
    return usage
