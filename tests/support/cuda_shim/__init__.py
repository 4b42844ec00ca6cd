"""A back end that runs the CUDA target's kernels, unedited, on CPU tensors.

Each kernel is also compiled by NVRTC for sm_90, so every test that uses the shim proves both.
"""

import ctypes
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from meshfuser._codegen import cxx, nvrtc
from meshfuser._codegen.cache import binaries
from meshfuser._codegen.cuda import Cuda
from meshfuser._codegen.kernel import translation_unit
from meshfuser._codegen.tiling import C_TYPE
from meshfuser._core import PatchKind

HERE = Path(__file__).parent
COMPILE = ["g++", "-std=c++17", "-O1", "-fPIC", "-w", "-fwrapv", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
COMPILING = threading.Lock()  # simulated ranks would all build the same kernels


class KernelFault(AssertionError):
    pass


@cache
def runtime():
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*COMPILE, "-O2", "-shared", HERE / "runtime.cpp", "-o", f"{folder}/runtime.so"], check=True)
        library = ctypes.PyDLL(f"{folder}/runtime.so", ctypes.RTLD_GLOBAL)  # holding the GIL makes launches take turns
    library.shim_launch.restype = ctypes.c_char_p
    return library


class ShimBackend:
    kernel_dtypes = C_TYPE
    target = Cuda()
    has_own_memory, graphs = True, None

    def __init__(self, edit=lambda source: source):
        """`edit` plants a fault."""
        self.edit = edit

    def build(self, launches):
        entries = [
            f'extern "C" void run_{x.name}(const void* words) '
            f"{{ mf::in_{x.name}::{x.name}(*(const mf::Arguments<{x.word_count}>*)words); }}"
            for x in launches
        ]
        source = "\n".join([self.edit(translation_unit(self.target, launches)), *entries])
        checks = ["-fsanitize=thread,alignment", "-include", HERE / "device.h"]
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(
                [*COMPILE, *checks, "-xc++", "-c", "-", "-o", "k.o"], input=source, text=True, check=True, cwd=folder
            )
            subprocess.run(["g++", "-shared", "k.o", "-o", "k.so"], check=True, cwd=folder)
            return Path(folder, "k.so").read_bytes()

    def load(self, launches):
        with COMPILING, ThreadPoolExecutor(1) as pool:
            compiled = pool.submit(nvrtc.compiled, self.target, launches, "sm_90")
            runtime()
            source = translation_unit(self.target, launches)
            fault = "" if self.edit(source) == source else self.edit(source)
            toolchain = (HERE / "device.h").read_text() + translation_unit(self.target, []) + fault
            built = binaries(launches, toolchain, self.build)
            assert all(cubin.startswith(b"\x7fELF") for cubin in compiled.result().values())
        return {name: cxx.library(binary) for name, binary in built.items()}

    @staticmethod
    def starter(library, launch):
        library.shim_shared_begin.restype = library.shim_shared_end.restype = ctypes.c_void_p
        shared = [ctypes.c_void_p(f()) for f in (library.shim_shared_begin, library.shim_shared_end)]

        def start(address):
            words, ranges = (ctypes.c_int64 * len(launch.words)).from_address(address), []
            for word, operand, kind in launch.patches:
                if kind is PatchKind.address:
                    ranges += [words[word], words[word] + launch.spans[operand], operand >= launch.reads]
            failure = runtime().shim_launch(
                library[f"run_{launch.name}"],
                words,
                len(words),
                ctypes.c_int64(launch.blocks),
                launch.threads,
                (ctypes.c_int64 * len(ranges))(*ranges),
                len(ranges) // 3,
                *shared,
            )
            if failure:
                raise KernelFault(f"{failure.decode()} in {launch.name}")

        return start
