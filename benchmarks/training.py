"""Fine-tuning a language model with AdamW on two cores, beside one process, DDP and FSDP2.

python benchmarks/training.py [MODEL]
"""

import itertools
import statistics
import time

import jobs
from timing import Rounds, median_time, speedup

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEERS, OURS = ("one process", "DDP", "FSDP2"), ("tensor parallel", "data parallel")
RANKS, ROWS, TOKENS, ROUNDS = 2, 4, 128, 5


def predicted_peak(model, who: str) -> int:
    from meshfuser._core import DeviceMesh
    from meshfuser._models.roles import Role, candidates

    role = Role.TENSOR if who == "tensor parallel" else Role.SHARDED
    found = candidates(model, DeviceMesh(list(range(RANKS)), [RANKS]), "cpu", ROWS, TOKENS, None)
    return next(x.forecast.peak for x in found if x.roles == (role,))


def wrapped(model, who: str, folder: str, rank: int):
    import torch

    if who in OURS:
        import meshfuser

        mesh = meshfuser.init_device_mesh((RANKS,), mesh_dim_names=("ranks",))
        return meshfuser.parallelize(model, mesh, data_parallel="ranks" if who == "data parallel" else None)
    if who != "one process":
        torch.distributed.init_process_group("gloo", f"file://{folder}/{who}", rank=rank, world_size=RANKS)
    if who == "DDP":
        return torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if who == "FSDP2":
        from torch.distributed.fsdp import fully_shard

        mesh = torch.distributed.init_device_mesh("cpu", (RANKS,))
        for layer in next(x for x in model.modules() if isinstance(x, torch.nn.ModuleList)):
            fully_shard(layer, mesh=mesh)
        fully_shard(model, mesh=mesh)
    return model


def work(folder: str, name: str, who: str) -> None:
    """Takes a step for each length that it is sent, and answers with the seconds, the loss and its memory."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    rank = jobs.own_rank()
    with torch.device("meta"):  # which imports the model's code
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    if who in OURS:
        import meshfuser

        meshfuser.Communicator.instance()  # which starts MPI
    before = jobs.resident("VmRSS")
    model = wrapped(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), who, folder, rank)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step(tokens: int) -> tuple[float, float, int, int]:
        ids = torch.randint(1000, (ROWS, tokens), generator=torch.Generator().manual_seed(tokens))
        ids = ids if who in ("one process", "tensor parallel") else ids.chunk(RANKS)[rank]
        began = time.perf_counter()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - began, loss.item(), jobs.resident("VmHWM"), jobs.resident("VmHWM") - before

    jobs.serve(folder, step)


class Training:
    def __init__(self, start, name: str, who: str) -> None:
        began = time.perf_counter()
        self.job = start(1 if who == "one process" else RANKS, name, who)
        self.step(TOKENS)
        self.step(TOKENS)
        self.start = time.perf_counter() - began

    def step(self, tokens: int) -> float:
        """Gives the seconds for each token."""
        seconds, losses, peaks, growths = zip(*self.job.ask(tokens), strict=True)
        self.loss, self.memory, self.growth = statistics.mean(losses), sum(peaks), max(growths)
        return max(seconds) / ROWS / tokens


def row(title: str, rounds: Rounds, show, peers=PEERS) -> str:
    best = min(peers, key=lambda who: median_time(rounds, who))
    cells = [show(median_time(rounds, who)) for who in PEERS]
    cells += [f"{show(median_time(rounds, who))} ({speedup(rounds, who, best):.2f}x)" for who in OURS]
    return f"| {title} | {' | '.join(cells)} |"


def main(name: str = MODEL) -> None:
    from meshfuser._cli.commands import empty_model

    with jobs.starting_jobs() as start:
        runs = {who: Training(start, name, who) for who in (*PEERS, *OURS)}
        steps = [{who: run.step(TOKENS) for who, run in runs.items()} for _ in range(ROUNDS)]
        growths = {who: runs[who].growth for who in OURS}
        lengths = itertools.islice(itertools.count(TOKENS // 2 + 1, 3), ROUNDS)
        new = [{who: run.step(tokens) for who, run in runs.items()} for tokens in lengths]
        for who, run in runs.items():
            run.job.close()
            assert abs(run.loss / runs[PEERS[0]].loss - 1) < 1e-2, f"{who} has trained to another loss"
    print(f"| | {' | '.join(runs)} |", f"|{'---|' * (1 + len(runs))}", sep="\n")
    print(row("a step, tokens/s", steps, lambda seconds: f"{1 / seconds:.0f}"))
    print(row("new lengths, tokens/s", new, lambda seconds: f"{1 / seconds:.0f}"))
    print(
        row(
            "memory of all ranks",
            [{who: x.memory for who, x in runs.items()}],
            lambda n: f"{n / 1e9:.1f} GB",
            PEERS[1:],
        )
    )
    print(row("launch to the second step's end", [{who: x.start for who, x in runs.items()}], "{:.0f} s".format))
    for who, growth in growths.items():
        predicted = predicted_peak(empty_model(name, "float32"), who)
        print(f"{who}: a rank's peak is predicted as {predicted / 1e9:.2f} GB, and was {growth / 1e9:.2f} GB")


if __name__ == "__main__":
    jobs.run(work, main)
