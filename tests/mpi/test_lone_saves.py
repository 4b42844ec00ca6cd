"""A save that only some ranks call either saves or raises, and one that a rank comes to late is waited for."""

import copy
import time

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.tensor import Replicate, Shard

import meshfuser
from meshfuser._comm.world import world
from meshfuser._models.checkpoints import meeting
from support.models import batch, tiny, values
from support.programs import assert_matches

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2), pytest.mark.usefixtures("without_compiler")]
slow = pytest.mark.slow


def llama():
    return tiny("LlamaForCausalLM", num_hidden_layers=1)


def assert_saved(folder, plain):
    torch.testing.assert_close(type(plain).from_pretrained(folder).state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr(meeting, "GRACE_SECONDS", 0.05)


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize(
    ("caller", "elsewhere"),
    [
        (0, "torch.distributed.barrier"),
        pytest.param(1, "torch.distributed.barrier", marks=slow),
        pytest.param(0, "torch.distributed.broadcast", marks=slow),
        pytest.param(0, "the check that starts a call", marks=slow),
    ],
)
def test_a_lone_save_of_sharded_tensors_raises_and_the_ranks_go_on(line, folder, caller, elsewhere):
    model, plain = meshfuser.parallelize(llama(), line), llama()
    if world().rank == caller:
        with pytest.raises(RuntimeError, match=f"every rank must call .* waits in {elsewhere}. Take the call out of"):
            model.save_pretrained(folder)
        assert not list(folder.iterdir())
    if elsewhere.endswith("barrier"):
        dist.barrier()
    elif elsewhere.endswith("broadcast"):
        dist.broadcast(torch.zeros(1), 0)
    else:
        ids = batch(plain)["input_ids"]
        assert_matches(values([model(ids.to(line.device_type)).logits]), [plain(ids).logits])
    model.save_pretrained(folder)
    assert_saved(folder, plain)


@slow
@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("late", [0, -1])
def test_a_late_rank_is_waited_for(line, folder, late):
    """The others may meanwhile wait for it in a collective that the first rank has left."""
    model = meshfuser.parallelize(llama(), line)
    rank, size = world().rank, world().size
    if rank == late % size:
        time.sleep(4)
    if late and size > 2:
        dist.gather(torch.zeros(1), [torch.zeros(1) for _ in range(size)] if rank == 1 else None, dst=1)
    model.save_pretrained(folder)
    assert_saved(folder, llama())


def test_a_lone_save_of_whole_tensors_saves(line, folder, short_grace):
    model, replicated = (meshfuser.parallelize(llama(), line, plan) for plan in ("auto", {"*": [Replicate()]}))
    state = dict(zip(model.state_dict(), values(model.state_dict().values()), strict=True))
    if world().rank == 0:
        model.save_pretrained(folder / "given", state_dict=state)
        meshfuser.save(replicated, folder / "replicated")
    dist.barrier()
    assert_saved(folder / "given", llama())
    assert_saved(folder / "replicated", llama())


def test_a_late_rank_shares_the_outcome_of_a_save_of_whole_tensors(line, folder, short_grace):
    def save_late(path, late):
        time.sleep(0.3 * (world().rank == late))
        meshfuser.save(model, path)

    model = meshfuser.parallelize(torch.nn.BatchNorm1d(2), line, {})
    for step, late in enumerate([1, 1, 0]):
        model.running_mean.fill_(10 * step + world().rank)
        save_late(folder, late)
        assert load_file(folder / "model.safetensors")["running_mean"].tolist() == [10 * step] * 2
        dist.barrier()
    with pytest.raises(RuntimeError, match="could not save to"):
        save_late(folder / "model.safetensors/below a file", 1)


@slow
@pytest.mark.parametrize("wraps", [True, False])
def test_a_lone_save_of_an_adapter(line, folder, wraps):
    peft = pytest.importorskip("peft")
    plain = llama()
    config = peft.LoraConfig("CAUSAL_LM", r=2, target_modules=["q_proj"], init_lora_weights=False)
    plain = peft.get_peft_model(plain, config) if wraps else plain.add_adapter(config) or plain
    plan = {"*.lora_*": [Replicate()], "*.embed_tokens.weight": [Shard(0)]}
    model = meshfuser.parallelize(copy.deepcopy(plain), line, plan)
    if world().rank == 0:
        model.save_pretrained(folder / "ours")
        plain.save_pretrained(folder / "theirs")
        if wraps:
            with pytest.raises(RuntimeError, match="every rank must call"):
                model.save_pretrained(folder / "more", save_embedding_layers=True)
    dist.barrier()
    ours, theirs = (load_file(folder / name / "adapter_model.safetensors") for name in ("ours", "theirs"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
