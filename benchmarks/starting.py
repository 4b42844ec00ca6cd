"""The time from launch to the first generated token, with a warm cache, beside transformers in one process."""

import statistics
import subprocess
import sys
import time

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def generate(is_sharded: bool) -> None:
    import torch
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    model, ids = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), torch.arange(500, 508)[None]
    if is_sharded:
        import meshfuser

        meshfuser.parallelize(model, meshfuser.init_device_mesh((-1,)))
    # The second token is included, since it takes a program of its own.
    model.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=2, max_new_tokens=2, pad_token_id=0)
    print(f"{time.time()} ", end="", flush=True)


def seconds(*command: str) -> float:
    start = time.time()
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return max(map(float, done.stdout.split())) - start


if __name__ == "__main__" and sys.argv[1:]:
    generate(sys.argv[1] == "sharded")
elif __name__ == "__main__":
    script = sys.executable, __file__
    commands = (*script, "eager"), ("mpirun", "-n", "2", "env", "OMP_NUM_THREADS=1", *script, "sharded")
    rounds = [[seconds(*command) for command in commands] for _ in range(6)][1:]
    eager, ours = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(a / b for a, b in rounds)
    print(f"from launch to the first tokens: {ours:.1f} s, and {eager:.1f} s in eager mode: {ratio:.2f}x")
