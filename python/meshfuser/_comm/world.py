"""Finds out which launcher started this process, and joins its job."""

import faulthandler
import math
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch

from meshfuser._comm import distributed, stores
from meshfuser._comm.job import World
from meshfuser._comm.watch import Process, Watch


def available_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _number(*names: str) -> int | None:
    return next((int(os.environ[name]) for name in names if name in os.environ), None)


@contextmanager
def _time_limit_for_all_ranks_to_start() -> Iterator[None]:
    """Ends the process if the block takes too long. MPI holds the GIL as it starts, so no Python thread could."""
    faulthandler.dump_traceback_later(stores.patience().total_seconds(), exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _wait_for_all_ranks_to_start_mpi(launched: int | None) -> World:
    """Starts MPI and joins the job. If a rank never starts, this function's name shows in the others' tracebacks."""
    try:
        from meshfuser._comm import mpi
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            f"this process is one of {launched or 'several'} ranks, but mpi4py cannot load an MPI library: {error}\n"
            "Load your cluster's MPI, or run `pip install mpich`."
        ) from error
    everyone = mpi.Mpi()
    if launched not in (None, everyone.size):
        raise RuntimeError(
            f"the launcher started {launched} ranks, but the MPI library sees {everyone.size}: they are from "
            "different MPIs. Use that library's own mpirun, or name the launcher's library in MPI4PY_LIBMPI."
        )
    local_rank, neighbours = everyone.on_this_host((everyone.rank, Process.this(), available_cores()))
    cores = [cores for *_, cores in neighbours]
    # Ranks that are not bound to cores of their own would each start a thread for every one.
    sharers = sum(bool(theirs & cores[local_rank]) for theirs in cores)
    if sharers > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), len(cores[local_rank]) // sharers)))
    processes = {rank: process for rank, process, _ in neighbours}
    job = World(everyone.rank, everyone.size, local_rank, len(cores), partial(everyone.among, processes))
    if job.size > 1:
        job.check(job.everyone)  # now, while all are here, so that the first call's wait can be interrupted
        roll = mpi.Roll()
        Watch(job.rank, roll if roll.is_possible() else None, processes).start()
        mpi.abort_on_uncaught_exception()
        mpi.at_clean_exit(partial(job.meet, "the end of its script", math.inf))
    return job


def _gloo_world(rank: int, size: int, store: torch.distributed.Store) -> World:
    local_rank, local_size = _number("LOCAL_RANK"), _number("LOCAL_WORLD_SIZE")
    connect = partial(distributed.gloo, store, rank)
    Watch(rank, stores.Roll(store, rank, size), {}).start()
    return World(rank, size, rank if local_rank is None else local_rank, local_size or size, connect)


def _launched() -> World:
    by_mpirun = None if "TORCHELASTIC_RUN_ID" in os.environ else _number("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
    rank, size = _number("RANK"), _number("WORLD_SIZE")
    if by_mpirun is None and rank is not None and size:
        return _gloo_world(rank, size, stores.launchers_store(rank, size)) if size > 1 else World()
    if by_mpirun is None and (group := stores.users_group()):
        return _gloo_world(*group)
    size = by_mpirun or _number("SLURM_STEP_NUM_TASKS")
    alone = size == 1 or (size is None and "PMIX_RANK" not in os.environ and "mpi4py.MPI" not in sys.modules)
    if alone:
        return World()
    with _time_limit_for_all_ranks_to_start():
        return _wait_for_all_ranks_to_start_mpi(size)


_JOINING = threading.Lock()


@cache
def _joined() -> World:
    joined = _launched()
    # Once CUDA has started, the script has made its own choice of GPU.
    if joined.local_size > 1 and torch.cuda.is_available() and not torch.cuda.is_initialized():
        torch.cuda.set_device(joined.local_rank % torch.cuda.device_count())
    return joined


def world() -> World:
    """Gives this process's job. The first call waits for the other ranks. With no launcher, the job has one rank."""
    with _JOINING:
        return _joined()
