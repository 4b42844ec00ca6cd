"""Implements the NCCL transport, and says which ranks it can connect."""

import os
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from meshfuser._base import _torch
from meshfuser._comm import closing
from meshfuser._comm.distributed import Distributed
from meshfuser._comm.stores import patience
from meshfuser._comm.transport import Wait


def serves(device: torch.device) -> bool:
    return device.type == "cuda"


def card(device: torch.device) -> str:
    """Names a GPU as NCCL tells them apart. It takes ranks with different values of NCCL_HOSTID to be on two hosts."""
    uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    return f"{uuid} of {os.environ['NCCL_HOSTID']}" if "NCCL_HOSTID" in os.environ else uuid


def backend(store: dist.Store, position: int, size: int) -> Any:
    kind = getattr(dist, "ProcessGroupNCCL")  # noqa: B009 (absent from CPU builds)
    return kind(store, position, size, _torch.with_timeout(kind.Options(), patience()))


class Nccl(Distributed):
    """Runs collectives on a side stream, so that what is launched before the wait overlaps with them.

    Two communicators whose kernels may start in either order can deadlock. So a collective is queued behind those
    that another communicator has in flight, which does not hold up the host.
    """

    _in_flight: ClassVar[dict[Any, "Nccl"]] = {}  # each work that nobody has waited for

    def __init__(self, store: dist.Store, position: int, size: int) -> None:
        super().__init__(backend(store, position, size), store)
        closing.register(self._backend, self._backend.shutdown)

    def _start(self, method: str, *arguments: object) -> Wait:
        in_flight = self._in_flight
        for other in [work for work, owner in in_flight.items() if owner is not self]:
            del in_flight[other]
            other.wait()
        work = getattr(self._backend, method)(*arguments)
        in_flight[work] = self

        def wait() -> None:
            work.wait()
            in_flight.pop(work, None)

        return wait

    def _sums_itself(self, source: Tensor) -> bool:
        """Also takes 16-bit floats between two ranks. NCCL rounds after each addition, but then there is only one."""
        return super()._sums_itself(source) or (self._size == 2 and source.is_floating_point())
