"""Times a first call with an empty kernel cache. Run it with `meshfuser run -n 2 benchmarks/first_call.py`."""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

import meshfuser

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import mlp

COMMUNICATOR = meshfuser.Communicator.instance()
MESH = meshfuser.DeviceMesh(range(COMMUNICATOR.size()))


def report(line: str) -> None:
    if COMMUNICATOR.rank() == 0:
        print(line, flush=True)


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


if __name__ == "__main__":
    main()
