"""Fine-tuning a language model with AdamW on two cores, beside one process, DDP and FSDP2.

    python benchmarks/training.py [MODEL]

Each contender is a job of its own, which sleeps on a socket while another is timed.
"""

import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Client, Listener
from pathlib import Path

from timing import Rounds, median_time, speedup

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEERS, OURS = ("one process", "DDP", "FSDP2"), ("tensor parallel", "data parallel")
RANKS, ROWS, TOKENS, ROUNDS = 2, 4, 128, 5


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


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


def work(name: str, who: str, folder: str) -> None:
    """Takes a step for each length that it is sent, and answers with the seconds, the loss and its memory."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    rank = int(os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK", "0")))
    with torch.device("meta"):  # which imports the model's code
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    if who in OURS:
        import meshfuser

        meshfuser.Communicator.instance()  # which starts MPI
    before = resident("VmRSS")
    model = wrapped(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), who, folder, rank)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    with Client(f"{folder}/socket") as driver:
        for tokens in iter(driver.recv, None):
            ids = torch.randint(1000, (ROWS, tokens), generator=torch.Generator().manual_seed(tokens))
            ids = ids if who in ("one process", "tensor parallel") else ids.chunk(RANKS)[rank]
            began = time.perf_counter()
            loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            driver.send((time.perf_counter() - began, loss.item(), resident("VmHWM"), resident("VmHWM") - before))


class Job:
    def __init__(self, name: str, who: str, folder: str, listener: Listener) -> None:
        count, began = 1 if who == "one process" else RANKS, time.perf_counter()
        settings = {"OMP_NUM_THREADS": str(RANKS // count), "GLOO_SOCKET_IFNAME": "lo", "MESHFUSER_CACHE_DIR": folder}
        launcher = ["mpirun", "-n", str(count)] if count > 1 else []
        self.process = subprocess.Popen(
            [*launcher, sys.executable, __file__, name, who, folder], env=os.environ | settings
        )
        self._ranks = [listener.accept() for _ in range(count)]
        self.step(TOKENS)
        self.step(TOKENS)
        self.start = time.perf_counter() - began

    def step(self, tokens: int) -> float:
        """Gives the seconds for each token."""
        for rank in self._ranks:
            rank.send(tokens)
        seconds, losses, peaks, growths = zip(*(rank.recv() for rank in self._ranks), strict=True)
        self.loss, self.memory, self.growth = statistics.mean(losses), sum(peaks), max(growths)
        return max(seconds) / ROWS / tokens

    def close(self) -> None:
        for rank in self._ranks:
            rank.send(None)
        self.process.wait()


def row(title: str, rounds: Rounds, show, peers=PEERS) -> str:
    best = min(peers, key=lambda who: median_time(rounds, who))
    cells = [show(median_time(rounds, who)) for who in PEERS]
    cells += [f"{show(median_time(rounds, who))} ({speedup(rounds, who, best):.2f}x)" for who in OURS]
    return f"| {title} | {' | '.join(cells)} |"


def main(name: str) -> None:
    from meshfuser._cli.commands import empty_model

    with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/socket") as listener:
        jobs = {who: Job(name, who, folder, listener) for who in (*PEERS, *OURS)}
        steps = [{who: job.step(TOKENS) for who, job in jobs.items()} for _ in range(ROUNDS)]
        growths = {who: jobs[who].growth for who in OURS}
        lengths = itertools.islice(itertools.count(TOKENS // 2 + 1, 3), ROUNDS)
        new = [{who: job.step(tokens) for who, job in jobs.items()} for tokens in lengths]
        for who, job in jobs.items():
            job.close()
            assert abs(job.loss / jobs[PEERS[0]].loss - 1) < 1e-2, f"{who} has trained to another loss"
    print(f"| | {' | '.join(jobs)} |", f"|{'---|' * (1 + len(jobs))}", sep="\n")
    print(row("a step, tokens/s", steps, lambda seconds: f"{1 / seconds:.0f}"))
    print(row("new lengths, tokens/s", new, lambda seconds: f"{1 / seconds:.0f}"))
    print(
        row(
            "memory of all ranks",
            [{who: x.memory for who, x in jobs.items()}],
            lambda n: f"{n / 1e9:.1f} GB",
            PEERS[1:],
        )
    )
    print(row("launch to the second step's end", [{who: x.start for who, x in jobs.items()}], "{:.0f} s".format))
    for who, growth in growths.items():
        predicted = predicted_peak(empty_model(name, "float32"), who)
        print(f"{who}: a rank's peak is predicted as {predicted / 1e9:.2f} GB, and was {growth / 1e9:.2f} GB")


if __name__ == "__main__":
    work(*sys.argv[1:]) if sys.argv[2:] else main(*sys.argv[1:] or [MODEL])
