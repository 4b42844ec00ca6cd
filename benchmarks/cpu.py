"""The CPU figures of docs/performance.md. Run it with `meshfuser run -n 2 benchmarks/cpu.py`."""

import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

import meshfuser
from timing import median_time, paired_rounds, speedup

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import mlp
from sharded_linear import ShardedLinear

COMMUNICATOR = meshfuser.Communicator.instance()
MESH = meshfuser.DeviceMesh(range(COMMUNICATOR.size()))


def report(line: str) -> None:
    if COMMUNICATOR.rank() == 0:
        print(line, flush=True)


def compare(name: str, ours, eager) -> None:
    rounds = paired_rounds({"meshfuser": ours, "eager": eager}, start=COMMUNICATOR.barrier)
    times = ", ".join(f"{who} {median_time(rounds, who) * 1e3:7.2f} ms" for who in ("meshfuser", "eager"))
    report(f"{name:30} {times}: {speedup(rounds, 'meshfuser', 'eager'):.2f}x")


def first_call() -> float:
    """From an empty definition and an empty cache to the MLP's result."""
    whole = mlp.make_inputs(2, 64, 768, 3072)
    with tempfile.TemporaryDirectory() as empty:
        os.environ["MESHFUSER_CACHE_DIR"] = empty
        COMMUNICATOR.barrier()
        start = time.perf_counter()
        fd = mlp.define_mlp(768, 3072)
        mlp.parallelize(fd, MESH)
        (out,) = fd.execute(list(map(meshfuser.multidevice.shard_tensor, whole, fd.fusion.inputs())))
        seconds = time.perf_counter() - start
        del os.environ["MESHFUSER_CACHE_DIR"]
    torch.testing.assert_close(out, mlp.reference(*whole), rtol=1e-4, atol=1e-4)
    return seconds


def main() -> None:
    report(f"{MESH.size} ranks of {torch.get_num_threads()} threads, torch {torch.__version__}")
    firsts = [first_call() for _ in range(5)]
    report(f"first call of the MLP, cache empty: {firsts[0]:.2f} s at first, median {statistics.median(firsts):.2f} s")

    shards = [torch.randn(2, 1024, 768), torch.randn(768, 768), torch.randn(768)]
    linear = partial(ShardedLinear(MESH.size).execute, shards)
    torch.testing.assert_close(linear()[0].double(), F.linear(*(x.double() for x in shards)), rtol=1e-5, atol=3e-4)
    compare("sharded linear", linear, partial(F.linear, *shards))


if __name__ == "__main__":
    main()
