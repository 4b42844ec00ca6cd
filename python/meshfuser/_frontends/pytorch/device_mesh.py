"""Makes a torch DeviceMesh under any launcher."""

import atexit
import math
import os
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed import device_mesh

from meshfuser._base import _torch
from meshfuser._comm import closing
from meshfuser._comm.job import World
from meshfuser._comm.stores import patience
from meshfuser._comm.world import world


def _start_default_group(job: World, device: str) -> None:
    """Starts torch's default process group, which DTensor's own collectives need. Ours do not use it."""
    store, is_local = (dist.HashStore(), True) if job.size == 1 else job.store(job.everyone)
    if is_local:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    uses_nccl = device == "cuda" and (job.size == 1 or job.suits_nccl(job.everyone, torch.device("cuda")))
    backend = "cpu:gloo,cuda:nccl" if uses_nccl else "gloo"
    dist.init_process_group(backend, store=store, rank=job.rank, world_size=job.size, timeout=patience())
    if uses_nccl:
        closing.register(_torch.process_groups(), _destroy_default_group)
    else:
        atexit.register(_destroy_default_group)


def _destroy_default_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def init_device_mesh(
    mesh_shape: Sequence[int], *, device: str = "cpu", mesh_dim_names: Sequence[str] | None = None
) -> device_mesh.DeviceMesh:
    """Makes a mesh of all the job's ranks, and starts torch's default process group if there is none.

    One extent of `mesh_shape` may be -1.
    """
    if not isinstance(mesh_shape, list | tuple) or not all(isinstance(extent, int) for extent in mesh_shape):
        raise TypeError(
            f'init_device_mesh takes a shape first, as in init_device_mesh((2,), device="cuda"), but got {mesh_shape!r}'
        )
    device = torch.device(device).type
    if device not in ("cpu", "cuda") or (device == "cuda" and not torch.cuda.is_available()):
        raise RuntimeError(f"there is no {device} device here. `meshfuser doctor` says what was found")
    job = world()
    known = math.prod(extent for extent in mesh_shape if extent != -1)
    shape = tuple(job.size // max(known, 1) if extent == -1 else extent for extent in mesh_shape)
    if min(shape, default=0) < 1 or math.prod(shape) != job.size:
        ranks = "ranks" if job.size > 1 else "rank"
        raise RuntimeError(
            f"a mesh of shape {tuple(mesh_shape)} does not fit this job's {job.size} {ranks}. "
            f"Launch it with `meshfuser run -n {abs(known)}`, or give -1 for one extent"
        )
    if device == "cuda":
        torch.cuda.init()  # or torch would choose the GPU again
    if not dist.is_initialized():
        _start_default_group(job, device)
    return device_mesh.init_device_mesh(device, shape, mesh_dim_names=tuple(mesh_dim_names) if mesh_dim_names else None)
