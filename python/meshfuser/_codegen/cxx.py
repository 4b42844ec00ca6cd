"""Compiles CPU kernels with the machine's C++ compiler, and loads them."""

import ctypes
import hashlib
import itertools
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import torch

from meshfuser._base.libraries import address_in
from meshfuser._codegen.cache import binaries, cache_folder
from meshfuser._codegen.cpu import Cpu, cpu_features
from meshfuser._codegen.kernel import Function, translation_unit

T = TypeVar("T")
_libraries: dict[str, ctypes.CDLL] = {}
_NATIVE = ["-march=native", "-mprefer-vector-width=512"] if platform.machine() == "x86_64" else ["-mcpu=native"]
# No -ffast-math: NaN, infinity and the order of sums all matter.
FLAGS = [
    *("-std=c++17", "-O2", "-shared", "-fPIC", "-pipe", "-w"),
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast", "-fwrapv", "-fno-exceptions"),
    *_NATIVE,
]


@cache
def compiler() -> tuple[str, ...] | None:
    """Gives the command in $CXX if that is set, or else the first usual compiler on the PATH."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    for program, *options in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if path := shutil.which(program):
            return (path, *options)
    return None


def _in_scratch(action: Callable[[Path], T]) -> T:
    """Runs `action` in a new private folder, in the first place that has room and lets a library be loaded."""
    failures = []
    for parent in dict.fromkeys([os.environ.get("TMPDIR") or "/tmp", "/dev/shm", str(cache_folder())]):
        try:
            with tempfile.TemporaryDirectory(prefix="meshfuser-", dir=parent, ignore_cleanup_errors=True) as folder:
                return action(Path(folder))
        except OSError as error:
            failures.append(f"{parent}: {error}")
    raise RuntimeError(f"found nowhere to make a kernel. Set TMPDIR to a folder with room ({'; '.join(failures)})")


def _build(command: Sequence[str], target: Cpu, functions: Sequence[Function]) -> bytes:
    def compile_in(folder: Path) -> bytes:
        done = subprocess.run(
            [*command, "-x", "c++", "-", "-o", folder / "kernels.so", "-lm"],
            input=translation_unit(target, functions),
            capture_output=True,
            text=True,
            errors="replace",
            env=os.environ | {"TMPDIR": str(folder), "LC_ALL": "C"},
        )
        if done.returncode and (full := re.search("No space left on device|Disk quota exceeded", done.stderr)):
            raise OSError(full[0])
        if done.returncode:
            raise RuntimeError(
                f"{command[0]} could not compile a kernel. Set CXX to GCC 9+ or Clang 10+, or to `none` to run op by "
                f"op.\n{done.stderr[:4000]}"
            )
        return (folder / "kernels.so").read_bytes()

    return _in_scratch(compile_in)


def library(binary: bytes) -> ctypes.CDLL:
    """Loads a binary from a copy that nothing can change. If a mapped file were cut short, the process would die."""

    def load_from(folder: Path) -> ctypes.CDLL:
        (path := folder / f"{digest}.so").write_bytes(binary)
        return ctypes.CDLL(str(path))

    if (digest := hashlib.sha256(binary).hexdigest()) not in _libraries:
        _libraries[digest] = _in_scratch(load_from)
    return _libraries[digest]


def load(target: Cpu, functions: Sequence[Function]) -> dict[str, int]:
    """Compiles the functions that are not cached, loads them all, and gives their addresses by name."""
    found = compiler()
    assert found is not None
    # Ours come after a command such as `ccache g++`, and before the user's, which then override them.
    words = list(itertools.takewhile(lambda word: not word.startswith("-"), found))
    command = [*words, *FLAGS, *found[len(words) :]]
    # The compiler is known by its file, so a warm cache starts no process.
    program = os.stat(found[0])
    toolchain = [
        *command,
        program.st_size,
        program.st_mtime,
        platform.machine(),
        platform.libc_ver(),
        *sorted(cpu_features()),
        translation_unit(target, []),
    ]
    found_binaries = binaries(functions, str(toolchain), partial(_build, command, target), torch.get_num_threads())
    libraries = {binary: library(binary) for binary in set(found_binaries.values())}
    return {name: address_in(libraries[binary], name) for name, binary in found_binaries.items()}
