"""What expert and context parallelism gain: two ranks beside one, each of one thread.

Memory is the growth of a rank's resident size, from before its weights and inputs exist to the peak of a step.
"""

import ctypes
import gc
import time
from pathlib import Path

import jobs
from timing import median_time, speedup

ROUNDS = 11
WIDTH, HIDDEN, HEADS, HEAD_SIZE = 1024, 3584, 8, 64


def expert_step(mesh, tokens: int, scale: int = 1):
    """Gives a training step of a layer that takes 2 of 8 experts for each token."""
    import torch
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralSparseMoeBlock

    import meshfuser

    sizes = {"hidden_size": WIDTH // scale, "intermediate_size": HIDDEN // scale}
    layer = MixtralSparseMoeBlock(MixtralConfig(**sizes, experts_implementation="grouped_mm"))
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.02)
    x = torch.randn(1, tokens, WIDTH // scale, requires_grad=True)
    meshfuser.parallelize(layer, mesh, example_inputs=x)

    def step() -> None:
        layer.zero_grad()
        layer(x).square().mean().backward()

    return step


def attention_step(mesh, tokens: int, scale: int = 1):
    """Gives causal attention with its backward."""
    import torch
    from torch.distributed.tensor import DTensor, Shard

    import meshfuser

    def sharded():
        return DTensor.from_local(torch.randn(1, HEADS, tokens // scale // mesh.size(), HEAD_SIZE), mesh, [Shard(2)])

    operands, gradient = [sharded().requires_grad_() for _ in range(3)], sharded()
    attend = meshfuser.compile(lambda *qkv: torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True))
    return lambda: torch.autograd.grad(attend(*operands), operands, gradient)


def decoding_step(mesh, experts: int):
    """Gives the generation of 32 tokens with 2 of so many experts or, with none, an MLP as large as two."""
    import torch
    import transformers

    import meshfuser

    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 4, "num_attention_heads": 16, "num_key_value_heads": 4}
    if experts:
        config = transformers.MixtralConfig(**sizes, vocab_size=8192, intermediate_size=1024, num_local_experts=experts)
    else:
        config = transformers.MistralConfig(**sizes, vocab_size=8192, intermediate_size=2048, sliding_window=None)
    model = meshfuser.parallelize(transformers.AutoModelForCausalLM.from_config(config).eval(), mesh)
    return lambda: model.generate(torch.tensor([[5, 6]]), min_new_tokens=32, max_new_tokens=32, pad_token_id=0)


STEPS = {step.__name__: step for step in (expert_step, attention_step, decoding_step)}


def release_memory() -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # which forgets the peak


def work(folder: str, name: str, size: str) -> None:
    import torch

    import meshfuser

    torch.set_num_threads(1)
    torch.manual_seed(0)
    mesh, make = meshfuser.init_device_mesh((-1,)), STEPS[name]
    if make is not decoding_step:
        make(mesh, int(size), scale=16)()  # so that the code which a step needs is loaded
    release_memory()
    before, step = jobs.resident("VmRSS"), make(mesh, int(size))
    release_memory()

    def measure() -> tuple[float, int]:
        began = time.perf_counter()
        step()
        return time.perf_counter() - began, jobs.resident("VmHWM") - before

    jobs.serve(folder, measure)


def compare(running: dict, count: int = ROUNDS) -> tuple[list[dict], dict]:
    """Gives the rounds' times after the first, and each job's memory. It closes the jobs."""
    answers = [{who: job.ask() for who, job in running.items()} for _ in range(1 + count)]
    for job in running.values():
        job.close()
    rounds = [{who: max(seconds for seconds, _ in ranks) for who, ranks in found.items()} for found in answers[1:]]
    return rounds, {who: max(memory for _, memory in ranks) for who, ranks in answers[-1].items()}


def main() -> None:
    print("| Step | One rank | Two ranks | Speed-up | Memory of a rank |", "|---" * 5 + "|", sep="\n")
    with jobs.starting_jobs() as start:
        for title, name, tokens in [("experts", "expert_step", 1024), ("causal attention", "attention_step", 8192)]:
            rounds, memory = compare({ranks: start(ranks, name, str(tokens)) for ranks in (1, 2)})
            cells = [f"{median_time(rounds, ranks):.2f} s, {memory[ranks] / 1e6:.0f} MB" for ranks in (1, 2)]
            cells += [f"{speedup(rounds, 2, 1):.2f}x", f"{memory[2] / memory[1]:.0%}"]
            print(f"| {title}, {tokens:,} tokens | {' | '.join(cells)} |", flush=True)
        _, memory = compare({tokens: start(2, "attention_step", str(tokens)) for tokens in (3200, 32000)}, 0)
        print(f"attention over 32,000 tokens takes {memory[32000] / memory[3200]:.1f}x the memory of 3,200")
        rounds, _ = compare({experts: start(2, "decoding_step", str(experts)) for experts in (0, 16)}, ROUNDS)
        print(f"decoding with 2 of 16 experts takes {speedup(rounds, 0, 16):.2f}x the time of the dense model")


if __name__ == "__main__":
    jobs.run(work, main)
