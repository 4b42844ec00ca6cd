"""A transformer trains through each torch frontend as it does in one process."""

import pytest
from torch.distributed.tensor.experimental import implicit_replication
from torch.nn.attention import SDPBackend, sdpa_kernel

import meshfuser
import training
from support.dtensors import through_dynamo, through_thunder, torch_mesh

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("error:meshfuser runs")]


def assert_trains(frontend, mesh, sharded=training.SHARDED):
    expected = list(training.losses())
    assert list(training.losses(frontend, mesh, sharded)) == pytest.approx(expected, rel=2e-4)
    assert expected[-1] < expected[0] * 0.7


@pytest.mark.ranks(3, 4)
def test_meshfuser_compile(multidevice_test, device):
    assert_trains(meshfuser.compile, torch_mesh((2, 2) if multidevice_test.size == 4 else (1, -1), device.device))


def test_torch_compile(grid):
    # Dynamo first runs each op by DTensor's own rules, which cannot trace attention over sharded heads here.
    with sdpa_kernel(SDPBackend.MATH), implicit_replication():
        assert_trains(through_dynamo, grid, {"up": 0, "down": 1})


@pytest.mark.slow
def test_thunder(grid):
    pytest.importorskip("meshfuser.thunder", exc_type=ImportError)
    assert_trains(through_thunder, grid)
