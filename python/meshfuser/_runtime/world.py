"""This process's place among the ranks, and its connections to them."""

import atexit
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import torch

from meshfuser._runtime import distributed
from meshfuser._runtime.transport import Group, Staged, Transport, gather_text

CPU = torch.device("cpu")


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    connect: Callable[[Group], Transport] | None = None  # for CPU tensors
    _transports: dict[tuple[Group, torch.device], Transport] = field(default_factory=dict)

    def transport(self, group: Group, device: torch.device = CPU) -> Transport:
        """The first call for a group and a device waits for the group's other ranks."""
        if (group, device) not in self._transports:
            assert self.connect is not None
            self._transports[group, device] = self.connect(group) if device == CPU else self._on_gpus(group, device)
        return self._transports[group, device]

    def has_a_gpu_each(self, group: Group, device: torch.device) -> bool:
        """Whether NCCL can connect them."""
        cards = gather_text(self.transport(group), len(group), str(torch.cuda.get_device_properties(device).uuid))
        return len(set(cards)) == len(group) and torch.distributed.is_nccl_available()

    def _on_gpus(self, group: Group, device: torch.device) -> Transport:
        host, position, size = self.transport(group), group.index(self.rank), len(group)
        if not self.has_a_gpu_each(group, device):
            return Staged(host)
        direct = distributed.nccl(distributed.shared_store(host, position, size), position, size)
        atexit.register(direct.close)
        return direct

    def barrier(self) -> None:
        if self.size > 1:
            token = torch.zeros(1, dtype=torch.int32, device=CPU)
            self.transport(tuple(range(self.size))).all_reduce(token, torch.empty_like(token))()


def available_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _number(*names: str) -> int | None:
    return next((int(os.environ[name]) for name in names if name in os.environ), None)


def _mpi_world(launched: int | None) -> World:
    try:
        from meshfuser._runtime import mpi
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
    if everyone.size > 1:
        mpi.abort_on_uncaught_exception()
    local_rank, cores = everyone.on_this_host(available_cores())
    # Ranks that are not bound to cores of their own would each start a thread for every one.
    sharers = sum(bool(theirs & cores[local_rank]) for theirs in cores)
    if sharers > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), len(cores[local_rank]) // sharers)))
    return World(everyone.rank, everyone.size, local_rank, len(cores), everyone.among)


def _gloo_world(rank: int, size: int, store: torch.distributed.Store) -> World:
    local_rank, local_size = _number("LOCAL_RANK"), _number("LOCAL_WORLD_SIZE")
    connect = partial(distributed.gloo, store, rank)
    return World(rank, size, rank if local_rank is None else local_rank, local_size or size, connect)


def _launched() -> World:
    by_mpirun = None if "TORCHELASTIC_RUN_ID" in os.environ else _number("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
    rank, size = _number("RANK"), _number("WORLD_SIZE")
    if by_mpirun is None and rank is not None and size:
        return _gloo_world(rank, size, distributed.launchers_store(rank, size)) if size > 1 else World()
    if by_mpirun is None and (group := distributed.users_group()):
        return _gloo_world(*group)
    size = by_mpirun or _number("SLURM_STEP_NUM_TASKS")
    alone = size == 1 or (size is None and "PMIX_RANK" not in os.environ and "mpi4py.MPI" not in sys.modules)
    return World() if alone else _mpi_world(size)


@cache
def world() -> World:
    """The first call waits for the other ranks. A process with no launcher is a world of one."""
    joined = _launched()
    # Once CUDA has started, the script has made its own choice of GPU.
    if joined.local_size > 1 and torch.cuda.is_available() and not torch.cuda.is_initialized():
        torch.cuda.set_device(joined.local_rank % torch.cuda.device_count())
    return joined
