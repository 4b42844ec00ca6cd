"""Greedy decoding beside transformers' own. Run it with `meshfuser run -n 2 benchmarks/decoding.py`."""

import statistics
import time

import torch
from transformers import AutoModelForCausalLM, logging

import meshfuser
from meshfuser._comm.cores import available_cores
from peers import RANKS, machine_limits, slowest

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
PROMPT, TOKENS = torch.arange(500, 508)[None], 32


class Clock(list):
    def put(self, tokens):
        self.append(time.perf_counter())

    def end(self):
        pass


def decode(model, threads: int) -> tuple[float, torch.Tensor]:
    """Seconds for each token after the first, and the tokens."""
    torch.set_num_threads(threads)
    options = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}
    tokens = model.generate(PROMPT, attention_mask=torch.ones_like(PROMPT), streamer=(clock := Clock()), **options)
    return (clock[-1] - clock[1]) / (TOKENS - 1), tokens


def main() -> None:
    logging.disable_progress_bar()
    mesh, threads, (bandwidth, _) = meshfuser.init_device_mesh((-1,)), torch.get_num_threads(), machine_limits()
    for name in MODELS:
        plain, sharded = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for _ in range(2))
        sharded, rounds = meshfuser.parallelize(sharded, mesh), []
        for _ in range(6):
            ours, tokens = decode(sharded, threads)
            eager = [decode(plain, n) for n in {1, len(available_cores())} if RANKS.rank == 0]
            assert all(torch.equal(tokens, theirs) for _, theirs in eager)
            rounds.append((ours, slowest(min((seconds for seconds, _ in eager), default=0))))
        ours, ratio = statistics.median(a for a, _ in rounds[1:]), statistics.median(b / a for a, b in rounds[1:])
        total = bandwidth * RANKS.size
        share = sum(x.nbytes for x in plain.parameters()) / ours / total
        if RANKS.rank == 0:
            print(f"{name}: {1 / ours:.1f} tokens/s, {ratio:.2f}x eager, {share:.0%} of {total / 1e9:.0f} GB/s")


if __name__ == "__main__":
    main()
