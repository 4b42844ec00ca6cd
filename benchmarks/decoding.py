"""Greedy generation on two cores, beside transformers and, if it is installed, llama.cpp (see llama_peer.py).

python benchmarks/decoding.py [MODEL]
"""

import functools
import importlib.util
import time

import jobs
from timing import median_time, speedup

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_CPP_KINDS = {"float32": ["F32"], "bfloat16": ["F16", "BF16"], "int8": ["Q8_0"], "int4": ["Q4_0"]}
# A batch size, a prompt's length, and the number of tokens to time after the first. With none, the prompt is timed.
TASKS = {"prompt of 512": (1, 512, 0), "decode": (1, 8, 32), "decode at 1,024": (1, 1024, 32), "8 at once": (8, 8, 32)}
ROUNDS = 5


class Clock(list):
    def put(self, tokens):
        self.append(time.perf_counter())

    def end(self):
        pass


def load(name: str, dtype: str = "float32"):
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def generation_times(model, rows: list[list[int]], count: int) -> list[float]:
    import torch

    ids, options = torch.tensor(rows), {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
    model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, streamer=(clock := Clock()), **options)
    return clock


def seconds_to_read(model) -> float:
    """Gives the least time in which a rank could read its weights, while the other does so too."""
    from peers import machine_limits

    return sum(x.numel() * x.itemsize for x in model.parameters()) / (jobs.CORES * machine_limits()[0])


def work(folder: str, name: str, who: str, weights: str) -> None:
    is_quantized = weights.startswith("int")
    if who in ("transformers", "meshfuser"):
        model = load(name, "float32" if is_quantized else weights)
        times = functools.partial(generation_times, model)
    else:
        from llama_peer import LlamaCpp

        times = LlamaCpp(functools.partial(load, name), who, folder).times
    if who == "meshfuser":
        import meshfuser

        meshfuser.parallelize(model, meshfuser.init_device_mesh((-1,)), quantize=weights if is_quantized else None)

    def seconds_per_token(task: str) -> float:
        if task not in TASKS:
            return seconds_to_read(model)
        batch, length, count = TASKS[task]
        found = times([list(range(500 + row, 500 + row + length)) for row in range(batch)], count + 1)
        return (found[-1] - found[1]) / count / batch if count else (found[1] - found[0]) / length

    jobs.serve(folder, seconds_per_token)


def main(name: str = MODEL) -> None:
    print(f"| Weights | {' | '.join(TASKS)} | decode, of bandwidth |", "|---" * (2 + len(TASKS)) + "|", sep="\n")
    with jobs.starting_jobs() as start:
        for weights, kinds in LLAMA_CPP_KINDS.items():
            peers = ["transformers"] * ("float" in weights) + (kinds if importlib.util.find_spec("llama_cpp") else [])
            running = {who: start(1, name, who, weights) for who in peers}
            running["ours"] = start(jobs.CORES, name, "meshfuser", weights)
            cells, seconds = [], {}
            for task in TASKS:
                _, *rounds = ({who: max(job.ask(task)) for who, job in running.items()} for _ in range(1 + ROUNDS))
                seconds[task] = median_time(rounds, "ours")
                best = min(peers, key=functools.partial(median_time, rounds), default=None)
                cells.append(f"{1 / seconds[task]:.0f}" + (f" ({speedup(rounds, 'ours', best):.2f}x)" if best else ""))
            share = max(running["ours"].ask("bandwidth")) / seconds["decode"]
            print(f"| {weights} | {' | '.join(cells)} | {share:.0%} |", flush=True)
            for job in running.values():
                job.close()


if __name__ == "__main__":
    jobs.run(work, main)
