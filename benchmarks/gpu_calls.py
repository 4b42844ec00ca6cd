"""Small calls on GPUs: the host's time for a sharded MLP, and the GPU's time for matmuls of few rows.

meshfuser run -n 2 benchmarks/gpu_calls.py
"""

import os
import statistics
import time
from functools import partial

import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import meshfuser
from timing import median_time, paired_rounds, speedup

ROWS, WIDTH, BURST = 16, 1024, 20


def mlp(x, up, down):
    return x + F.linear(F.gelu(F.linear(x, up)), down).redistribute(placements=[Replicate()])


def host_time(call) -> float:
    """Times a burst of calls that is too short to fill the GPU's queue, and leaves out the wait for that."""
    torch.cuda.synchronize()
    torch.distributed.all_reduce(torch.zeros(1))
    began = time.perf_counter()
    for _ in range(BURST):
        call()
    return (time.perf_counter() - began) / BURST


def sharded_mlp(mesh) -> str:
    torch.manual_seed(0)
    shapes, placements = [(ROWS, WIDTH), (4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)], [Replicate(), Shard(0), Shard(1)]
    wholes = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) / 32 for shape in shapes]
    inputs = [distribute_tensor(x, mesh, [p], src_data_rank=None) for x, p in zip(wholes, placements, strict=True)]
    for weight in inputs[1:]:
        torch._dynamo.mark_static_address(weight)  # as a module's parameters are
    functions = {"meshfuser": meshfuser.compile(mlp), "reduce-overhead": torch.compile(mlp, mode="reduce-overhead")}
    calls = {name: partial(function, *inputs) for name, function in (functions | {"DTensor": mlp}).items()}
    expected = mlp(*inputs).to_local()
    for call in calls.values():
        host_time(call)
        torch.testing.assert_close(call().to_local(), expected, rtol=2e-2, atol=2e-2)
    rounds = [{name: host_time(call) for name, call in calls.items()} for _ in range(9)]
    times = ", ".join(f"{name} {median_time(rounds, name) * 1e6:.0f} us" for name in calls)
    over = speedup(rounds, "meshfuser", "reduce-overhead")
    return f"host time of an MLP on {mesh.size()} ranks: {times}; {over:.2f}x"


def replayed(function, x, weights):
    """Gives a graph that uses each weight once. Together they are larger than the L2 cache."""
    function(x, weights[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for weight in weights:
            function(x, weight)
    return graph.replay


def matmuls() -> str:
    weights, lines = list(torch.randn(16, 4096, 4096, device="cuda", dtype=torch.bfloat16)), []
    for product in (F.linear, torch.matmul):
        for rows in (1, 4, 8):
            x, function = weights[0][:rows].clone(), lambda x, weight, product=product: F.silu(product(x, weight))
            functions = {"meshfuser": meshfuser.compile(function), "eager": function}
            contenders = {name: replayed(f, x, weights) for name, f in functions.items()}
            rounds = paired_rounds(contenders, rounds=7, seconds=0.005, settle=torch.cuda.synchronize)
            rate = sum(w.nbytes for w in weights) / statistics.median(times["meshfuser"] for times in rounds) / 1e9
            over = speedup(rounds, "meshfuser", "eager")
            lines.append(f"{product.__name__} and SiLU, {rows} rows: {rate:,.0f} GB/s, {over:.2f}x eager")
    return "\n".join(lines)


@torch.no_grad()
def main() -> None:
    communicator = meshfuser.Communicator.instance()
    if communicator.local_size() > torch.cuda.device_count():  # NCCL then takes the ranks for different hosts
        os.environ["NCCL_HOSTID"] = f"rank {communicator.rank()}"
    report = sharded_mlp(meshfuser.init_device_mesh((-1,), device="cuda"))
    if communicator.rank() == 0:
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n{report}", flush=True)
        print(matmuls())


if __name__ == "__main__":
    main()
