import os
import tempfile
from pathlib import Path

import pytest
import torch

from meshfuser import DeviceMesh
from meshfuser._comm.job import World
from meshfuser._comm.transport import gather_text
from meshfuser._comm.world import world
from support import graphs
from support.dtensors import torch_mesh


@pytest.fixture(autouse=True, scope="session")
def nccl_even_on_one_gpu():
    """NCCL refuses ranks that share a GPU, unless it takes them to be on different hosts."""
    if world().size > torch.cuda.device_count() > 0:
        os.environ["NCCL_HOSTID"] = f"rank {world().rank}"


@pytest.fixture
def mesh(multidevice_test):
    return DeviceMesh(range(multidevice_test.size))


@pytest.fixture
def line(multidevice_test, device):
    """A torch mesh of all the ranks."""
    return torch_mesh((multidevice_test.size,), device.device)


@pytest.fixture
def grid(multidevice_test, device):
    if multidevice_test.size != 4:
        pytest.skip("needs 4 ranks")
    return torch_mesh((2, 2), device.device)


@pytest.fixture
def cube(multidevice_test, device):
    if multidevice_test.size != 8:
        pytest.skip("needs 8 ranks")
    return torch_mesh((2, 2, 2), device.device)


@pytest.fixture
def folder(multidevice_test):
    """The same for every rank."""
    with tempfile.TemporaryDirectory() as mine:
        size = multidevice_test.size
        yield Path(gather_text(world().transport(tuple(range(size))), size, mine)[0] if size > 1 else mine)
        world().barrier()


@pytest.fixture
def sent(multidevice_test, monkeypatch):
    """The calls that plans make of the real transport, by name."""
    calls, connect = [], World.transport

    class Spy:
        def __init__(self, transport):
            self.transport = transport

        def native_all_reduce(self, count, dtype):
            return None  # it would go unseen

        def __getattr__(self, name):
            if not graphs.current():  # a capture sends nothing
                calls.append(name)
            return getattr(self.transport, name)

    monkeypatch.setattr(
        World, "transport", lambda self, *where: (Spy if where[1:] else lambda t: t)(connect(self, *where))
    )
    return calls
