"""Torch's `fully_shard`, DDP and pipeline schedules train our models as one process would."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

import meshfuser
from support.dtensors import torch_mesh
from support.models import tiny, values
from support.programs import assert_matches

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("ignore:meshfuser runs some calls")]
slow = pytest.mark.slow


def each_layer(model, mesh):
    for layer in next(x for x in model.modules() if isinstance(x, nn.ModuleList | nn.Sequential)):
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


WRAPPERS = {
    "FSDP": lambda model, mesh: fully_shard(model, mesh=mesh),
    "FSDP by layer": each_layer,
    "DDP": lambda model, mesh: DistributedDataParallel(model, process_group=mesh.get_group()),
    "DDP on a mesh": lambda model, mesh: DistributedDataParallel(model, device_mesh=mesh),
}


def mlp(device, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 4)).to(device)


def sharded_mlp(mesh, seed=0):
    return meshfuser.parallelize(mlp(mesh.device_type, seed), mesh, {"0.*": [Shard(0)], "2.weight": [Shard(1)]})


def assert_trains_alike(model, plain, mesh, loss_of, compiles_step=False):
    """`loss_of` takes a model and the number of a batch. Each step accumulates the gradients of two."""
    count, mine = mesh["dp"].size(), mesh.get_local_rank("dp")
    ours, eager = (torch.optim.AdamW(x.parameters(), 0.01, eps=1e-2) for x in (model, plain))
    step = meshfuser.compile(ours.step) if compiles_step else ours.step
    for first in range(0, 6 * count, 2 * count):
        losses = [loss_of(plain, first + number) for number in range(2 * count)]
        (sum(losses) / count).backward()
        for number in (mine, count + mine):
            (loss := loss_of(model, first + number)).backward()
            assert_matches([loss], [losses[number]], 1e-4)
        assert_matches(*(values([nn.utils.clip_grad_norm_(x.parameters(), 1.0)]) for x in (model, plain)), 1e-4)
        step(), eager.step(), ours.zero_grad(), eager.zero_grad()
    assert_matches(values(model.parameters()), values(plain.parameters()), 1e-4)


def mlp_loss(model, number):
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(number))
    return model(x.to(next(model.parameters()).device)).square().sum()


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_model(grid, wrapper):
    model = WRAPPERS[wrapper](sharded_mlp(grid["tp"]), grid["dp"])
    assert_trains_alike(model, mlp(grid.device_type), grid, mlp_loss, compiles_step=True)


@slow
@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shape", [(1, -1), (-1, 1)])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_an_axis_of_one_rank(line, wrapper, shape):
    mesh = torch_mesh(shape, line.device_type)
    model = WRAPPERS[wrapper](sharded_mlp(mesh["tp"]), mesh["dp"])
    assert_trains_alike(model, mlp(mesh.device_type), mesh, mlp_loss)


@slow
@pytest.mark.parametrize("family", ["LlamaForCausalLM", "GPT2LMHeadModel"])
@pytest.mark.parametrize("wrapper", list(WRAPPERS)[:3])
def test_layouts_that_no_placement_can_say(grid, wrapper, family):
    """The first has 3 heads of keys, and the second a fused QKV weight."""

    def loss_of(model, number):
        ids = torch.randint(3, 53, (2, 7), generator=torch.Generator().manual_seed(number)).to(grid.device_type)
        return model(ids, labels=ids, use_cache=number < 4).loss

    model = WRAPPERS[wrapper](meshfuser.parallelize(tiny(family), grid["tp"]), grid["dp"])
    assert_trains_alike(model, tiny(family).to(grid.device_type), grid, loss_of)


@slow
def test_generating_under_fully_shard(grid):
    plain, ids = tiny("LlamaForCausalLM").to(grid.device_type), torch.tensor([[5, 6, 7]], device=grid.device_type)
    model = each_layer(meshfuser.parallelize(tiny("LlamaForCausalLM"), grid["tp"]), grid["dp"])
    assert_matches(*([x.generate(ids, min_new_tokens=3, max_new_tokens=3)] for x in (model, plain)))


@slow
def test_fully_shard_still_finds_a_tie_between_its_groups(grid):
    model = meshfuser.parallelize(tiny("LlamaForCausalLM"), grid["tp"])
    fully_shard(model.lm_head, mesh=grid["dp"])
    with pytest.raises(ValueError, match="is shared with a parameter"):
        fully_shard(model, mesh=grid["dp"])(torch.tensor([[5, 6]], device=grid.device_type))


@pytest.mark.ranks(2)
def test_fully_shard_refuses_the_ranks_that_share_the_model(line):
    with pytest.raises(RuntimeError, match=r"already sharded over the ranks \[0, 1.*its own axis"):
        fully_shard(sharded_mlp(line), mesh=line)


def assert_pipeline_matches(stage, schedule, mesh):
    """`stage` is this rank's form of the `mlp` whose seed is its position in the pipeline."""
    count, mine, device = mesh.size(), mesh.get_local_rank(), torch.device(mesh.device_type)
    plain = nn.Sequential(*(mlp(device, seed) for seed in range(count)))
    pipeline = schedule(PipelineStage(stage, mine, count, device, group=mesh.get_group()), 4, loss_fn=F.mse_loss)
    optimizers = [torch.optim.SGD(x.parameters(), 0.1) for x in (stage, plain)]
    for _ in range(3):
        x, target = torch.randn(2, 8, 4).to(device)
        pipeline.step(*[x] * (mine == 0), **({"target": target} if mine == count - 1 else {}))
        F.mse_loss(plain(x), target).backward()
        assert_matches(*(values(x.grad for x in each.parameters()) for each in (stage, plain[mine])))
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("schedule", [ScheduleGPipe, Schedule1F1B])
def test_compiled_stages(line, schedule):
    assert_pipeline_matches(meshfuser.compile(mlp(line.device_type, line.get_local_rank())), schedule, line)


@pytest.mark.parametrize("schedule", [pytest.param(ScheduleGPipe, marks=slow), Schedule1F1B])
def test_sharded_stages(grid, schedule):
    assert_pipeline_matches(sharded_mlp(grid["tp"], grid.get_local_rank("dp")), schedule, grid["dp"])


@pytest.mark.ranks(1)
def test_a_compiled_result_is_no_view(line):
    """FSDP warns of one, and autograd would refuse a write to it."""
    layer, x = mlp(line.device_type)[0], torch.randn(3, 4).to(line.device_type)
    found, expected = (torch.autograd.grad(f(x).mul_(2).sum(), layer.weight) for f in (meshfuser.compile(layer), layer))
    assert_matches(found, expected)
