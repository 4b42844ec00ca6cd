"""Times single fusions on the CPU, through both frontends, beside eager PyTorch, Inductor and a plain copy."""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch

import meshfuser
from timing import median_time, paired_rounds, speedup
from workloads import Workload, with_autograd, workloads

DTYPES = torch.float32, torch.bfloat16
COLD = "row sums", "bias-GELU", "layer norm"  # Inductor takes too long to start afresh for each fusion
OURS, PEERS = ("compile", "definition"), ("eager", "Inductor")


@dataclass(frozen=True)
class Figures:
    seconds: float
    speedups: dict[str, float]  # by frontend, over the faster peer
    of_copy: float
    first_calls: dict[str, float]

    def cells(self) -> list[str]:
        speedups = [f"{x:.2f}x" if x >= 1 else f"**{x:.2f}x**" for x in self.speedups.values()]
        return [f"{self.seconds * 1e3:.1f} ms", *speedups, f"{self.of_copy:.0%}"]


def ours(workload: Workload, inputs, gradient) -> dict:
    return {
        "compile": with_autograd(meshfuser.compile(workload.eager), inputs, gradient),
        "definition": workload.defined(meshfuser, inputs, gradient),
    }


def measure(workload: Workload, dtype: torch.dtype, trains: bool) -> Figures:
    torch.compiler.reset()
    inputs = workload.inputs(dtype)
    gradient = torch.randn_like(workload.eager(*inputs)) if trains else None
    calls = {
        "eager": with_autograd(workload.eager, inputs, gradient),
        "Inductor": with_autograd(torch.compile(workload.eager, dynamic=False), inputs, gradient),
        **ours(workload, inputs, gradient),
    }
    first_calls = {}
    for name in ("compile", "Inductor"):
        start = time.perf_counter()
        calls[name]()
        first_calls[name] = time.perf_counter() - start
    known = workload.checked_as or workload
    for call in ours(known, inputs, gradient).values():
        known.check(call(), inputs, gradient)

    # A copy that moves as many bytes as the arguments and the results have. No kernel can move fewer.
    traffic = sum(x.nbytes for x in [*inputs, *calls["eager"](), *([gradient] if trains else [])])
    source, destination = torch.ones(2, traffic // 8)
    calls["copy"] = partial(destination.copy_, source)

    rounds = paired_rounds(calls, rounds=11, seconds=0.03)
    peer = min(PEERS, key=partial(median_time, rounds))
    speedups = {name: speedup(rounds, name, peer) for name in OURS}
    return Figures(median_time(rounds, "compile"), speedups, speedup(rounds, "compile", "copy"), first_calls)


def first_call(compiler: str, name: str, shape: tuple[int, int]) -> float:
    """Times a forward and its backward, with what they import. The process is new, and its caches are empty."""
    workload = workloads(*shape)[name]
    inputs = workload.inputs()
    gradient = torch.randn_like(workload.eager(*inputs)) if workload.backward else None
    with tempfile.TemporaryDirectory() as folder:
        # Inductor keeps a precompiled header in the temporary folder, whatever its cache is.
        os.environ.update(dict.fromkeys(["MESHFUSER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"], folder))
        tempfile.tempdir = folder
        start = time.perf_counter()
        with_autograd((torch if compiler == "Inductor" else meshfuser).compile(workload.eager), inputs, gradient)()
        return time.perf_counter() - start


def compare_first_calls(names: list[str], shape: tuple[int, int]) -> None:
    for name in names:
        seconds = []
        for compiler in ("meshfuser", "Inductor"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds.append(process.submit(first_call, compiler, name, shape).result())
        own, peer = seconds
        print(f"With empty caches, {name} first takes {own:.1f} s, and Inductor {peer:.1f} s: {peer / own:.1f}x.")


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the fusions to time; by default all")
    parser.add_argument("--shape", nargs=2, type=int, default=(4096, 1024), help="two multiples of 128")
    options = parser.parse_args()
    chosen = {name: x for name, x in workloads(*options.shape).items() if name in options.names or not options.names}

    print(f"{torch.get_num_threads()} threads, torch {torch.__version__}, shape {list(options.shape)}")
    titles = [[str(dtype).removeprefix("torch."), *OURS, "of a copy"] for dtype in DTYPES]
    row("Fusion", *(title for some in titles for title in some))
    row(*["---"] * (1 + sum(map(len, titles))))
    table = []
    for name, workload in chosen.items():
        for trains in (False, True) if workload.backward else (False,):
            table.append([measure(workload, dtype, trains) for dtype in DTYPES])
            row(f"{name}, with backward" if trains else name, *(cell for x in table[-1] for cell in x.cells()))
    for title, summary in [("geometric mean", statistics.geometric_mean), ("worst", min)]:
        cells = []
        for column in zip(*table, strict=True):
            speedups = (summary([x.speedups[name] for x in column]) for name in OURS)
            cells += ["", *(f"{x:.2f}x" for x in speedups), f"{summary([x.of_copy for x in column]):.0%}"]
        row(f"**{title}**", *cells)
    firsts = [x.first_calls for some in table for x in some]
    print(
        f"Once both have started, the median new fusion takes {median_time(firsts, 'compile'):.2f} s, and Inductor "
        f"{median_time(firsts, 'Inductor'):.2f} s. The median ratio is {speedup(firsts, 'compile', 'Inductor'):.1f}x."
    )
    compare_first_calls([name for name in COLD if name in chosen], options.shape)


if __name__ == "__main__":
    main()
