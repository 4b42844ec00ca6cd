"""Tensor-parallel layers beside their peers. Run it with `meshfuser run -n 2 benchmarks/peers.py FOLDER`."""

import argparse
import itertools
import statistics
import time
from functools import partial
from pathlib import Path

import numpy
import torch
from torch.utils.flop_counter import FlopCounterMode

import meshfuser
from contenders import RANKS, contenders, step
from layers import Unsharded, layers
from meshfuser._runtime.pool import POOL
from timing import median_time, paired_rounds, speedup


def slowest(seconds: float) -> float:
    """It waits asleep, to leave this rank's core to a contender that runs in one process."""
    everyones = numpy.zeros(RANKS.size)
    request = RANKS.Iallgather(mine := numpy.array([seconds]), everyones)
    while not request.Test():
        time.sleep(0.002)
    return max(*everyones, *mine)


timed = partial(paired_rounds, rounds=15, start=RANKS.Barrier, agree=slowest)


def machine_limits() -> tuple[float, float]:
    """For each rank while all work: bytes a second from memory, and float32 operations a second in a large matmul."""
    data, square = torch.ones(1 << 26), torch.ones(1536, 1536)
    rounds = timed({"read": data.sum, "multiply": partial(torch.mm, square, square)})
    read, multiply = (min(times[name] for times in rounds) for name in ("read", "multiply"))
    return data.nbytes / read, 2 * len(square) ** 3 / multiply


def errors(name: str, results, expected):
    for position, (mine, whole) in enumerate(zip(results or [], expected, strict=False)):
        mine = mine.detach() if torch.is_tensor(mine) else torch.tensor(numpy.asarray(mine, "float32"))
        for axis in (axis for axis in range(mine.ndim) if mine.shape[axis] != whole.shape[axis]):
            whole = whole.chunk(RANKS.size, axis)[RANKS.rank]
        # DTensor leaves some gradients as pending sums, of which a rank has only its piece.
        if position == 0 or name not in ("DTensor", "Inductor"):
            yield ((mine - whole).norm() / whole.norm()).item()


def peak_bytes(call) -> int:
    POOL.clear()  # the profiler would not see memory that is reused
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def measure(layer, mesh, bandwidth: float, peak: float) -> dict:
    exact = [x.double().requires_grad_(layer.trains) for x in layer.wholes()]
    with FlopCounterMode(display=False) as counter:
        expected = [x.detach() for x in step(partial(layer.function, Unsharded()), exact, layer.trains)]
    calls, first = contenders(layer, mesh), {}
    for name, call in calls.items():
        RANKS.Barrier()
        start, results = time.perf_counter(), call()
        first[name] = slowest(time.perf_counter() - start)
        error = max(errors(name, results, expected), default=0)
        assert error < (1e-4 if layer.dtype is torch.float32 else 3e-2), f"{name} has a relative error of {error:.2g}"
    rounds = timed(calls)
    seconds = median_time(rounds, "meshfuser")
    shares = [x.numel() / (1 if axis is None else RANKS.size) for x, (_, axis) in zip(exact, layer.inputs, strict=True)]
    traffic = sum(shares) * layer.dtype.itemsize + sum(x.nbytes for x in calls["meshfuser"]())
    return {
        "seconds": seconds,
        "speedups": {name: speedup(rounds, "meshfuser", name) for name in calls if name != "meshfuser"},
        "of bandwidth": traffic / seconds / bandwidth,
        "of peak": counter.get_total_flops() / RANKS.size / seconds / peak,
        "memory": {name: peak_bytes(calls[name]) for name in ("meshfuser", "by hand")},
        "first": first,
    }


def table(results: dict) -> str:
    peers = list(next(iter(results.values()))["speedups"])
    rows = [["Layer", "Time", *(f"over {name}" for name in peers), "of bandwidth", "of peak", "Memory"]]
    rows.append(["---"] * len(rows[0]))
    for name, x in results.items():
        speedups = [f"{x['speedups'][peer]:.2f}x" for peer in peers]
        limits = [f"{x[limit]:.0%}" for limit in ("of bandwidth", "of peak")]
        memory = f"{x['memory']['meshfuser'] / x['memory']['by hand']:.2f}x"
        rows.append([name, f"{x['seconds'] * 1e3:.3g} ms", *speedups, *limits, memory])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def chart(results: dict, path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, (left, right) = pyplot.subplots(1, 2, sharey=True, figsize=(10, 4), width_ratios=[3, 2], layout="tight")
    for peer, marker in zip(next(iter(results.values()))["speedups"], "os^D", strict=False):
        left.scatter([x["speedups"][peer] for x in results.values()], list(results), marker=marker, label=peer)
    for limit, marker in [("of bandwidth", "o"), ("of peak", "s")]:
        right.scatter([100 * x[limit] for x in results.values()], list(results), marker=marker, label=limit)
    left.set(xscale="log", xlabel="meshfuser's speed-up over each peer", ylim=(len(results) - 0.5, -0.5))
    left.xaxis.set_major_formatter("{x:g}x")
    right.set(xlabel="percent of the machine's measured limits")
    for axes, line in [(left, 1), (right, 100)]:
        axes.axvline(line, color="grey", linewidth=1)
        axes.grid(axis="y", alpha=0.3)
        axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where peers.md and peers.svg go")
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--only", default="", help="the layers whose names hold this text")
    options = parser.parse_args()
    mesh, (bandwidth, peak) = meshfuser.init_device_mesh((-1,)), machine_limits()
    chosen = {name: layer for name, layer in layers(options.width, RANKS.size).items() if options.only in name}
    results = {name: measure(layer, mesh, bandwidth, peak) for name, layer in chosen.items()}
    if RANKS.rank == 0:
        options.folder.mkdir(parents=True, exist_ok=True)
        firsts = {
            name: statistics.median(x["first"][name] for x in results.values()) for name in ("meshfuser", "Inductor")
        }
        text = (
            f"A rank reads {bandwidth / 1e9:.1f} GB/s and multiplies at {peak / 1e9:.0f} GFLOP/s. The median first "
            f"call takes {firsts['meshfuser']:.2f} s, and Inductor's {firsts['Inductor']:.2f} s.\n\n{table(results)}"
        )
        (options.folder / "peers.md").write_text(text)
        chart(results, options.folder / "peers.svg")
        print(text)


if __name__ == "__main__":
    main()
