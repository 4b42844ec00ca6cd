"""Compiles CPU kernels with the machine's C++ compiler, and loads them."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from meshfuser._codegen.cache import binaries
from meshfuser._codegen.cpu import Cpu, cpu_features
from meshfuser._codegen.kernel import Launch, translation_unit

_NATIVE = ["-march=native", "-mprefer-vector-width=512"] if platform.machine() == "x86_64" else ["-mcpu=native"]
# No -ffast-math: NaN, infinity and the order of sums all matter.
FLAGS = [
    *("-std=c++17", "-O2", "-shared", "-fPIC", "-pipe", "-w"),
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast", "-fwrapv", "-fno-exceptions"),
    *_NATIVE,
]


@cache
def compiler() -> tuple[str, ...] | None:
    """The command in $CXX if that is set, or else the first usual compiler on the PATH."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    for program, *options in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if path := shutil.which(program):
            return (path, *options)
    return None


def _build(command: Sequence[str], target: Cpu, launches: Sequence[Launch], output: Path) -> None:
    done = subprocess.run(
        [*command, "-x", "c++", "-", "-o", output, "-lm"],
        input=translation_unit(target, launches),
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise RuntimeError(
            f"{command[0]} could not compile a kernel. Set CXX to GCC 9+ or Clang 10+, or to `none` to run op by op.\n"
            + done.stderr[:4000]
        )


def load(target: Cpu, launches: Sequence[Launch]) -> dict[str, int]:
    """By name, the address of each function."""
    found = compiler()
    assert found is not None
    command = [found[0], *FLAGS, *found[1:]]
    # The compiler is known by its file, so a warm cache starts no process.
    program = os.stat(found[0])
    toolchain = [
        *command,
        program.st_size,
        program.st_mtime,
        *sorted(cpu_features()),
        translation_unit(target, []),
    ]
    paths = binaries(launches, str(toolchain), ".so", partial(_build, command, target))
    return {name: address(str(path), name) for name, path in paths.items()}


@cache
def address(library: str, name: str) -> int:
    return ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value or 0
