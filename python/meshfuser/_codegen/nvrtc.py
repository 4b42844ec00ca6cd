"""Compiles CUDA kernels with NVRTC, which needs neither a GPU nor a driver."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from meshfuser._codegen.cache import binaries
from meshfuser._codegen.cuda import Cuda
from meshfuser._codegen.kernel import Function, translation_unit

# Warnings are off because the printer declares some variables that a kernel may not use.
OPTIONS = ("--std=c++17", "--disable-warnings")


def _call(function: str, *arguments: object) -> Any:
    from cuda.bindings import nvrtc

    status, *results = getattr(nvrtc, function)(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"{function} failed with {status.name}")
    return results[0] if len(results) == 1 else results


@cache
def version() -> tuple[int, ...] | None:
    """Gives NVRTC's version, or None if it or its bindings are not installed."""
    try:
        return tuple(_call("nvrtcVersion"))
    except (ImportError, RuntimeError):
        return None


def architecture_for(major: int, minor: int) -> str | None:
    """Gives a card's own architecture, or else an older one whose PTX the driver compiles, if NVRTC has either."""
    card = 10 * major + minor
    newest = max((number for number in _call("nvrtcGetSupportedArchs") if number <= card), default=None)
    return None if newest is None else f"sm_{card}" if newest == card else f"compute_{newest}"


def _fetch(program: object, what: str) -> bytes:
    buffer = bytearray(_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


def compile_source(source: str, architecture: str, *options: str, output: str = "CUBIN") -> tuple[bytes, str]:
    """Gives the binary for an architecture such as "sm_90", and the compiler's log."""
    program = _call("nvrtcCreateProgram", source.encode(), b"meshfuser.cu", 0, [], [])
    flags = [flag.encode() for flag in (f"--gpu-architecture={architecture}", *OPTIONS, *options)]
    try:
        _call("nvrtcCompileProgram", program, len(flags), flags)
        return _fetch(program, output), _fetch(program, "ProgramLog").decode()
    except RuntimeError as error:
        log = _fetch(program, "ProgramLog").decode()[:4000]
        raise RuntimeError(f"NVRTC {version()} could not compile a kernel for {architecture}: {error}\n{log}") from None
    finally:
        _call("nvrtcDestroyProgram", program)


def compiled(target: Cuda, functions: Sequence[Function], architecture: str) -> dict[str, bytes]:
    """Gives, by name, a binary that defines each function. For an architecture such as "compute_90" that is PTX."""
    toolchain = str([version(), architecture, OPTIONS, translation_unit(target, [])])
    output = "CUBIN" if architecture.startswith("sm_") else "PTX"

    def build(some: Sequence[Function]) -> bytes:
        return compile_source(translation_unit(target, some), architecture, output=output)[0]

    return binaries(functions, toolchain, build)
