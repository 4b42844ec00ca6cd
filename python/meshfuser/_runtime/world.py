"""This process's place among the ranks."""

import os
import sys
from dataclasses import dataclass
from functools import cache

import torch

from meshfuser._runtime.transport import Transport

# How Open MPI, MPICH's family and Slurm tell a process how many ranks there are.
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    host_transport: Transport | None = None

    def transport(self, device: torch.device) -> Transport:
        assert self.host_transport is not None
        return self.host_transport


def _mpi_world(launched: int | None) -> World:
    try:
        from meshfuser._runtime.mpi import Mpi
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            f"this process is one of {launched} ranks, but mpi4py cannot load an MPI library: {error}\n"
            "Load your cluster's MPI, or run `pip install mpich`."
        ) from error
    mpi = Mpi()
    if launched not in (None, mpi.world.size):
        raise RuntimeError(
            f"the launcher started {launched} ranks, but the MPI library sees {mpi.world.size}: they are from "
            "different MPIs. Use that library's own mpirun, or name the launcher's library in MPI4PY_LIBMPI."
        )
    if mpi.world.size > 1:
        mpi.abort_on_uncaught_exception()
    return World(mpi.world.rank, mpi.world.size, *mpi.host_position(), mpi)


def _share_cores(local_size: int) -> None:
    """Ranks that are not bound to cores would each start a thread for every core."""
    cores = os.cpu_count() or 1
    unbound = not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) * local_size > cores
    if local_size > 1 and unbound and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), cores // local_size)))


@cache
def world() -> World:
    """The first call waits for the other ranks. A process with no launcher is a world of one."""
    launched = next((int(os.environ[name]) for name in _MPI_SIZES if name in os.environ), None)
    if launched == 1 or (launched is None and "PMIX_RANK" not in os.environ and "mpi4py.MPI" not in sys.modules):
        return World()
    joined = _mpi_world(launched)
    _share_cores(joined.local_size)
    return joined
