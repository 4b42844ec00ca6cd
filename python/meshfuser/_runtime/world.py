"""This process's place among the ranks, and its connections to them."""

import atexit
import faulthandler
import math
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache, partial

import torch

from meshfuser._core import ballots_cast
from meshfuser._runtime import distributed, stores
from meshfuser._runtime.agreement import CHECK, Agreement, Claim, Disagreement, Turns
from meshfuser._runtime.transport import Group, Staged, Transport, gather_text
from meshfuser._runtime.watch import Process, Waiting, Watch

CPU = torch.device("cpu")


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    connect: Callable[[Group, str], Transport] | None = None  # for CPU tensors, and for a purpose
    turns: Turns = field(default_factory=Turns)
    _transports: dict[tuple[Group, torch.device], Transport] = field(default_factory=dict)
    _agreements: dict[Group, Agreement] = field(default_factory=dict)

    @property
    def everyone(self) -> Group:
        return tuple(range(self.size))

    def group(self, ranks: Iterable[int]) -> Group:
        """Those that exist, if this rank is one of several among them. Otherwise it has nobody to agree with."""
        group = tuple(sorted({rank for rank in ranks if rank < self.size}))
        return group if len(group) > 1 and self.rank in group else ()

    def transport(self, group: Group, device: torch.device = CPU) -> Transport:
        """The first call for a group and a device waits for the group's other ranks."""
        if (group, device) not in self._transports:
            assert self.connect is not None
            with Waiting("making connections", group) if device == CPU else nullcontext():
                made = self.connect(group, "data") if device == CPU else self._on_gpus(group, device)
            self._transports[group, device] = made
        return self._transports[group, device]

    def agreement(self, group: Group) -> Agreement:
        """Likewise."""
        if group not in self._agreements:
            assert self.connect is not None
            with Waiting(CHECK, group):
                self._agreements[group] = Agreement(self.connect(group, "checks"), group, self.rank)
        return self._agreements[group]

    def has_a_gpu_each(self, group: Group, device: torch.device) -> bool:
        """Whether NCCL can connect them."""
        host, card = self.transport(group), str(torch.cuda.get_device_properties(device).uuid)
        with Waiting("making connections", group):
            cards = gather_text(host, len(group), card)
        return len(set(cards)) == len(group) and torch.distributed.is_nccl_available()

    def store(self, group: Group) -> tuple[torch.distributed.Store, bool]:
        """A new one for a group, and whether that is the whole job on one host. NCCL's sockets then stay there."""
        host = self.transport(group)
        with Waiting("making connections", group):
            store, is_one_host = stores.shared_store(host, group.index(self.rank), len(group))
        if is_local := is_one_host and self.size in (len(group), self.local_size):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        return store, is_local

    def _on_gpus(self, group: Group, device: torch.device) -> Transport:
        if not self.has_a_gpu_each(group, device):
            return Staged(self.transport(group))
        direct = distributed.nccl(self.store(group)[0], group.index(self.rank), len(group))
        atexit.register(direct.close)
        return direct

    def take_turn(self, group: Group) -> None:
        """If this thread may not talk to other ranks, they learn that in place of its next check."""
        if refusal := self.turns.acquire():
            try:
                if self.agreement(group).is_wanted:
                    self.agreement(group).confess(refusal)
            finally:
                self.turns.release()
            raise refusal

    @contextmanager
    def turn(self, group: Group) -> Iterator[Agreement]:
        self.take_turn(group)
        try:
            yield self.agreement(group)
        finally:
            self.turns.release()

    def confirm(self, ranks: Iterable[int], *sentences: str, waiting: Waiting | None = None) -> None:
        """Returns once all of `ranks` have said the same. Otherwise it raises on each."""
        if group := self.group(ranks):
            with self.turn(group) as agreement:
                agreement.confirm(Claim.of(*sentences), waiting)

    def barrier(self) -> None:
        self.confirm(self.everyone, "is at a barrier", waiting=Waiting("a barrier", self.everyone))

    def meet(self, where: str, limit: float | None) -> None:
        """A barrier that outlasts disagreements. Each call that another rank still makes raises there."""
        while True:
            with suppress(Disagreement):
                waiting = Waiting(where, self.everyone, limit)
                return self.confirm(self.everyone, f"has reached {where}", waiting=waiting)


def available_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _number(*names: str) -> int | None:
    return next((int(os.environ[name]) for name in names if name in os.environ), None)


@contextmanager
def _time_limit_for_all_ranks_to_start() -> Iterator[None]:
    """MPI starts with Python's lock held, so no thread of ours could keep it."""
    faulthandler.dump_traceback_later(stores.patience().total_seconds(), exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _wait_for_all_ranks_to_start_mpi(launched: int | None) -> World:
    """If one never does, this name is in the report."""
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
    local_rank, neighbours = everyone.on_this_host((everyone.rank, Process.this(), available_cores()))
    cores = [cores for *_, cores in neighbours]
    # Ranks that are not bound to cores of their own would each start a thread for every one.
    sharers = sum(bool(theirs & cores[local_rank]) for theirs in cores)
    if sharers > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), len(cores[local_rank]) // sharers)))
    job = World(everyone.rank, everyone.size, local_rank, len(cores), everyone.among)
    if job.size > 1:
        job.agreement(job.everyone)  # now, while all are here, so that the first call's wait can be interrupted
        roll = mpi.Roll()
        Watch(job.rank, roll if roll.is_possible() else None, {rank: x for rank, x, _ in neighbours}).start()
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
    """The first call waits for the other ranks. A process with no launcher is a world of one."""
    with _JOINING:
        return _joined()


def share_failure(error: Exception, checks_before: int, ranks: Callable[[], Iterable[int]]) -> None:
    """Tells a call's other ranks of its failure here, unless it has been through a check since `checks_before`."""
    if ballots_cast() == checks_before and len(named := set(ranks())) > 1 and (group := world().group(named)):
        with world().turn(group) as agreement:
            if agreement.is_wanted:
                agreement.confess(error)


class FailingTogether:
    """Around all that leads up to a check. Where a fraction of a microsecond counts, callers spell this out."""

    def __init__(self, ranks: Callable[[], Iterable[int]]) -> None:
        self._ranks = ranks

    def __enter__(self) -> None:
        self._checks = ballots_cast()

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            share_failure(error, self._checks, self._ranks)


@contextmanager
def together(ranks: Iterable[int]) -> Iterator[list[str]]:
    """A block that succeeds on all of `ranks` or raises on all. They must also add the same sentences to the list."""
    job, sentences = world(), list[str]()
    try:
        yield sentences
    except Exception as error:
        if group := job.group(ranks):
            with job.turn(group) as agreement:
                agreement.confess(error)
        raise
    job.confirm(ranks, *sentences)
