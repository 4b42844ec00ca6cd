"""Reports, for `meshfuser doctor`, what this machine has, what meshfuser will use, and what is missing."""

import platform
import subprocess
import sys
from collections.abc import Iterator, Sequence

import torch

import meshfuser
from meshfuser._cli.launcher import find_mpirun
from meshfuser._codegen import cxx, nvrtc
from meshfuser._codegen.cache import cache_folder
from meshfuser._codegen.cpu import Cpu
from meshfuser._comm import cores

Finding = tuple[str, str]


def _first_line(*command: str) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return " ".join(done.stdout.strip().partition("\n")[0].split())


def _cpu() -> Iterator[Finding]:
    compiler = cxx.compiler()
    size = Cpu.here().vector_bytes
    banner = compiler and _first_line(*compiler, "--version")
    isa = {64: "AVX-512", 32: "AVX2"}.get(size, "SSE" if platform.machine() == "x86_64" else "NEON")
    yield "compiler", f"{compiler[0]}: {banner or 'does not run'}" if compiler else "not found"
    yield "vector ISA", f"{isa}, {size} bytes; {torch.get_num_threads()} threads"
    yield "CPU tensors", "generated kernels" if compiler else "op by op. Install g++ or clang++, or set CXX"


def _counted(counts: Sequence[int], noun: str) -> str:
    """Gives a phrase such as "1 core", or "4 to 6 cores" for counts that differ."""
    least, most = min(counts), max(counts)
    return f"{least} {noun}{'s' * (least != 1)}" if least == most else f"{least} to {most} {noun}s"


def _placement() -> Iterator[Finding]:
    cpus = cores.available_cores()
    nodes = cores.numa_nodes(cpus)
    sizes = _counted([cores.physical_cores(node) for node in nodes], "core")
    yield "NUMA", f"{_counted([len(nodes)], 'node')} of {sizes}; {_counted([len(cpus)], 'hardware thread')} in all"
    ranks = cores.suggested_ranks(nodes)
    reason = cores.reason_not_to_bind()
    threads = _counted([share.threads for share in cores.shares([cpus] if reason else nodes, ranks)], "thread")
    advice = f"`meshfuser run -n {ranks}` for CPU tensors, with {threads} a rank"
    if gpus := torch.cuda.device_count():
        advice += f"; -n {gpus} for CUDA tensors"
    yield "suggested ranks", advice + (f". They will not be bound to nodes, since {reason}" if reason else "")


def _mpi() -> Iterator[Finding]:
    # In another process, since a broken MPI library may take its process down.
    script = "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; print(MPI.Get_library_version())"
    library = _first_line(sys.executable, "-c", script)
    mpirun = find_mpirun()
    yield "MPI library", library or "not found"
    yield "mpirun", mpirun or "not found"
    advice = "gloo under torchrun. For mpirun, load your cluster's MPI or run `pip install mpich`"
    yield "CPU collectives", "MPI under mpirun, gloo under torchrun" if library and mpirun else advice


def _cuda() -> Iterator[Finding]:
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    names = ", ".join(f"{card.name} (sm_{card.major}{card.minor})" for card in cards)
    has_nccl = torch.distributed.is_nccl_available()
    compiler = nvrtc.version()
    yield (
        "CUDA",
        f"{torch.version.cuda}: {names or 'no GPU is visible'}" if torch.version.cuda else "not in this torch",
    )
    yield "NVRTC", ".".join(map(str, compiler)) if compiler else "not found. Install meshfuser's `cuda` extra"
    yield "NCCL", ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else "not in this torch"
    if not cards:
        yield "CUDA tensors", "cannot run. They need a GPU, its driver and a CUDA build of torch"
        return
    yield "CUDA tensors", "generated kernels" if compiler else "op by op, until NVRTC is installed"
    staged = "staged through the host"
    yield "CUDA collectives", f"NCCL up to {len(cards)} ranks a host, then {staged}" if has_nccl else staged


def report() -> str:
    versions = f"{meshfuser.__version__}; Python {platform.python_version()}; torch {torch.__version__}"
    findings = [
        ("meshfuser", versions),
        ("kernel cache", str(cache_folder())),
        *_cpu(),
        *_placement(),
        *_mpi(),
        *_cuda(),
    ]
    return "\n".join(f"{subject:17}{finding}" for subject, finding in findings)
