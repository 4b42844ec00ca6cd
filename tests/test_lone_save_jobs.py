"""A save on the first rank alone, in a job whose other rank has reached the end of its script."""

import pytest

from support.jobs import TORCHRUN, Job
from support.processes import MESHFUSER, needs_mpirun

pytestmark = [needs_mpirun, pytest.mark.slow]
SCRIPT = """
from torch.distributed.tensor import Shard
mesh = meshfuser.init_device_mesh((-1,))
sharded, whole = (meshfuser.parallelize(torch.nn.Linear(4, 6), mesh, plan) for plan in ({"weight": [Shard(0)]}, {}))
ready()
if rank == 0:
    meshfuser.save(whole, os.path.dirname(__file__) + "/whole")
    meshfuser.save(sharded, os.path.dirname(__file__) + "/sharded")
torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize("launcher", [[*MESHFUSER, "run", "-n", 2], [*TORCHRUN, "--nproc-per-node=2"]])
def test_a_rank_that_has_ended_is_not_waited_for(tmp_path, launcher):
    with Job(tmp_path, launcher, SCRIPT) as job:
        job.started(2)
        assert job.ended() != 0
        assert "but rank 1 has ended. Take the call out of `if rank == 0:`" in job.output
    assert (tmp_path / "whole/model.safetensors").exists() and not (tmp_path / "sharded").exists()
