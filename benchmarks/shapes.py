"""What a new shape costs. Run it with `meshfuser run -n 2 benchmarks/shapes.py`."""

import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import meshfuser
from peers import RANKS, slowest

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import mlp

SHAPES = [(batch, length) for batch in range(2, 6) for length in range(4, 40)]


def seconds(call: Callable[[], object]) -> float:
    slowest(0)  # the ranks start together
    start = time.perf_counter()
    call()
    return slowest(time.perf_counter() - start)


def report(title: str, call_at: Callable[[int, int], Callable[[], object]], count: int) -> None:
    """Times the first call at each of some shapes, less the second. Two shapes go before, to show that they vary."""
    extra = []
    for batch, length in random.Random(0).sample(SHAPES, 2 + count):
        call = call_at(batch, length)
        extra.append((seconds(call) - seconds(call)) * 1e3)
    if RANKS.rank == 0:
        print(f"{title} at a new shape: {statistics.median(extra[2:]):.2f} ms more, at most {max(extra[2:]):.2f} ms")


def main() -> None:
    fd = mlp.define_mlp(64, 256)
    mlp.parallelize(fd, mlp.all_ranks())
    report("a sharded MLP", lambda *shape: partial(fd.execute, mlp.shards_of(mlp.make_inputs(*shape, 64, 256), fd)), 50)

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 100}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=30, **sizes))
    meshfuser.parallelize(model, meshfuser.init_device_mesh((-1,)))

    def step_at(batch: int, length: int) -> Callable[[], object]:
        ids = torch.arange(batch * length).view(batch, length) % 100
        return lambda: model(ids, labels=ids).loss.backward()

    report("the forward and backward of 30 layers", step_at, 20)


if __name__ == "__main__":
    main()
