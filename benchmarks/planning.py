"""How the time to trace and plan grows with the number of ops and of layers."""

import contextlib
import gc
import io
import math
import multiprocessing
import statistics
import tempfile
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import meshfuser
from meshfuser import DeviceMesh, FusionDefinition, ParallelType, ops
from meshfuser._cli import explain
from meshfuser._compiler import storage

WIDE = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
# Each adds ten ops.
BLOCKS = {
    "pointwise chain": lambda x, w: ops.tanh(ops.tanh(ops.tanh(x * 2 + x) * 3 + 1) * x + 2),
    "sharded layers": lambda x, w: x + ops.matmul(ops.relu(ops.linear(x - ops.max(x, [1], True), w)), w) * 2 / 3 + 1,
}


def seconds(block, count: int) -> float:
    with FusionDefinition() as fd:
        x, w = fd.define_tensor([8, 16]), fd.define_tensor([32, 16])
        w.set_device_mesh(DeviceMesh(range(4)))
        w.outer_split(0, 4).axis(0).parallelize(ParallelType.mesh_x)
        for _ in range(count // 10):
            x = block(x, w)
        fd.add_output(x)
    start = time.perf_counter()
    fd.plan([torch.empty(8, 16), torch.empty(8, 16)])
    return time.perf_counter() - start


def explaining() -> float:
    """Times `meshfuser explain` of a Llama with 70B parameters, on 8 GPUs."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        LlamaConfig(num_hidden_layers=80, **WIDE).save_pretrained(folder)
        start = time.perf_counter()
        explain.explain(folder, (8,), "cuda", "bfloat16", None, 16, None, None)
        return time.perf_counter() - start


def forward_plan(layers: int) -> float:
    """Times the tracing, the search and the planning within that."""
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **WIDE))
    start = time.perf_counter()
    explain.plan_for(model, (8,), "cuda", 16, None)
    return time.perf_counter() - start


def first_step(layers: int) -> float:
    """Times the first forward and backward of a narrow Llama, with its kernels in the cache but not its plans."""
    storage.MIN_VALUES = math.inf
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 100}
    model, ids = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes)), torch.ones(2, 8, dtype=torch.long)
    start = time.perf_counter()
    meshfuser.compile(model)(ids, labels=ids, use_cache=False).loss.backward()
    return time.perf_counter() - start


def in_a_new_process(function, *arguments) -> float:
    with multiprocessing.get_context("spawn").Pool(1, initializer=gc.collect) as pool:
        return pool.apply(function, arguments)


if __name__ == "__main__":
    for name, block in BLOCKS.items():
        rounds = [(seconds(block, 1000), seconds(block, 10_000)) for _ in range(3)]
        short, long = map(statistics.median, zip(*rounds, strict=True))
        ratio = statistics.median(b / a for a, b in rounds)
        print(f"planning, {name}: 1,000 ops {short:.2f} s, 10,000 ops {long:.2f} s: {ratio:.1f}x")
    print(f"explaining 70B parameters: {statistics.median(in_a_new_process(explaining) for _ in range(3)):.2f} s")
    for name, function in {"a forward's plan": forward_plan, "a first training step": first_step}.items():
        rounds = [[in_a_new_process(function, layers) for layers in (8, 80)] for _ in range(6)][1:]
        short, long = map(statistics.median, zip(*rounds, strict=True))
        ratio = statistics.median(b / a for a, b in rounds)
        print(f"{name}: 8 layers {short:.2f} s, 80 layers {long:.2f} s: {ratio:.1f}x")
