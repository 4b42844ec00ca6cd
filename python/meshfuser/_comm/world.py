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

from meshfuser._base import _torch
from meshfuser._comm import closing, distributed, stores
from meshfuser._comm.cores import available_cores, physical_cores, threads_for_each
from meshfuser._comm.job import World
from meshfuser._comm.watch import Process, Watch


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
        advice = "they are from different MPIs. Use that library's own mpirun, or name the launcher's in MPI4PY_LIBMPI."
        if _number("OMPI_COMM_WORLD_SIZE", "PMI_SIZE") is None:
            advice = "srun has not told it of the others. Add --mpi=pmix or --mpi=pmi2, as `srun --mpi=list` offers."
        raise RuntimeError(f"the launcher started {launched} ranks, but the MPI library sees {everyone.size}: {advice}")
    local_rank, neighbours = everyone.on_this_host((everyone.rank, Process.this(), available_cores()))
    cores = [cores for *_, cores in neighbours]
    # Ranks that are not bound to cores of their own would each start a thread for every one.
    sharers = sum(bool(theirs & cores[local_rank]) for theirs in cores)
    if "OMP_NUM_THREADS" not in os.environ:
        threads = threads_for_each(physical_cores(cores[local_rank]), sharers, len(cores))
        torch.set_num_threads(min(torch.get_num_threads(), threads))
    processes = {rank: process for rank, process, _ in neighbours}
    place = local_rank, len(cores)
    connect = partial(everyone.among, processes)
    job = World(everyone.rank, everyone.size, connect, lambda: place, is_one_host=len(cores) == everyone.size)
    if job.size == 1:
        return _alone()
    _choose_gpu(local_rank)
    job.check(job.everyone)  # now, while all are here, so that the first call's wait can be interrupted
    roll = mpi.Roll()
    Watch(job.rank, roll if roll.is_possible() else None, processes).start()
    mpi.abort_on_uncaught_exception()
    mpi.at_clean_exit(partial(_leave, job))
    return job


def _leave(job: World) -> None:
    job.meet("the end of its script", math.inf)
    closing.close_all()


def _choose_gpu(local_rank: int) -> None:
    """Gives each rank of a host another GPU, unless the script has chosen or used one. Asking about one is neither."""
    if torch.cuda.is_available() and not _torch.has_used_current_gpu():
        torch.cuda.set_device(local_rank % torch.cuda.device_count())


def _alone() -> World:
    closing.close_at_clean_exit()
    return World()


def _gloo_world(rank: int, size: int, store: torch.distributed.Store) -> World:
    """Joins a job over gloo. Unless torchrun says which ranks share a host, they find out through the store."""
    local_rank, local_size = _number("LOCAL_RANK"), _number("LOCAL_WORLD_SIZE")
    _choose_gpu(rank if local_rank is None else local_rank)
    is_told = local_rank is not None and local_size
    place = (lambda: (local_rank or 0, local_size or size)) if is_told else stores.place_on_host(store, rank, size)
    Watch(rank, stores.Roll(store, rank), {}).start()
    closing.close_at_clean_exit()
    return World(rank, size, partial(distributed.gloo, store, rank), place, is_one_host=local_size == size)


def _launched() -> World:
    by_mpirun = None if "TORCHELASTIC_RUN_ID" in os.environ else _number("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
    rank, size = _number("RANK"), _number("WORLD_SIZE")
    if by_mpirun in (None, 1):  # a launcher's only task may start workers of its own
        if rank is not None and size:
            return _gloo_world(rank, size, stores.launchers_store(rank, size)) if size > 1 else _alone()
        if group := stores.users_group():
            return _gloo_world(*group)
    size = by_mpirun or _number("SLURM_STEP_NUM_TASKS")
    if size == 1 or (size is None and "PMIX_RANK" not in os.environ and "mpi4py.MPI" not in sys.modules):
        return _alone()
    with _time_limit_for_all_ranks_to_start():
        return _wait_for_all_ranks_to_start_mpi(size)


_JOINING = threading.Lock()

_joined = cache(_launched)


def world() -> World:
    """Gives this process's job. The first call waits for the other ranks. With no launcher, the job has one rank."""
    with _JOINING:
        return _joined()
