"""How one process scales with threads, rows, calls and shapes."""

import resource
from functools import partial
from pathlib import Path

import torch

import meshfuser
from layers import Unsharded, layers
from peers import peak_bytes
from timing import paired_rounds, speedup

LAYERS = layers(768, 1)


def call_of(name: str, rows: int):
    layer = LAYERS[name]
    inputs = layer.wholes()
    count = 2 if name.startswith("norm") else 1
    inputs[:count] = torch.randn(count, rows, inputs[0].shape[-1], dtype=layer.dtype)
    return partial(meshfuser.compile(partial(layer.function, Unsharded())), *inputs)


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def growth(calls) -> str:
    """Over the last half."""
    for position, call in enumerate(calls):
        call()
        if position == len(calls) // 2:
            before = resident_megabytes()
    return f"{resident_megabytes() - before:+.1f} MB"


def main() -> None:
    product = call_of("MLP, 64 tokens, bfloat16", 64)
    rounds = paired_rounds({n: lambda n=n: (torch.set_num_threads(n), product()) for n in (1, 2)})
    print(f"2 threads, on a bfloat16 MLP of 64 tokens: {speedup(rounds, 2, 1):.2f}x")
    torch.set_num_threads(1)
    for name, rows in [("norm chain, 4096 rows", 4096), ("MLP, 64 tokens, bfloat16", 64)]:
        calls = {"once": call_of(name, rows), "tenfold": call_of(name, 10 * rows)}
        time, memory = speedup(paired_rounds(calls, 9), "once", "tenfold"), map(peak_bytes, calls.values())
        print(f"ten times the rows, {name}: {time:.1f}x the time, {1 / next(memory) * next(memory):.1f}x the memory")
    tiny = call_of("tiny MLP, 1 token", 1)
    print(f"resident memory over the last half of 100,000 calls: {growth([tiny] * 100_000)}")
    shapes = [lambda rows=rows: tiny.func(torch.ones(rows, 64), *tiny.args[1:]) for rows in range(1, 1001)]
    print(f"and of 1,000 shapes: {growth(shapes)}")


if __name__ == "__main__":
    main()
