"""PEFT's adapters train, save and merge on a sharded model as they do in one process."""

import copy
import itertools
import os

import pytest
import torch

from meshfuser._comm.world import world
from support.models import held_share, transformers, values
from support.trainers import (
    alone,
    arguments,
    assert_same_parameters,
    assert_same_training,
    for_accelerate,  # noqa: F401
    llama,
    samples,
    sharded,
)

peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("without_compiler", "for_accelerate")]
slow = pytest.mark.slow
BATCH = 12
TARGETS = ["q_proj", "down_proj"]
CONFIGS = {
    "lora": lambda: peft.LoraConfig("CAUSAL_LM", r=2, target_modules=TARGETS),
    "head": lambda: peft.LoraConfig("CAUSAL_LM", r=2, target_modules=TARGETS, modules_to_save=["lm_head"]),
    "dora": lambda: peft.LoraConfig("CAUSAL_LM", r=2, target_modules=TARGETS, use_dora=True),
    "ia3": lambda: peft.IA3Config("CAUSAL_LM", target_modules=TARGETS, feedforward_modules=["down_proj"]),
    "prompt": lambda: peft.PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2),
}


def adapted(model, kind):
    torch.manual_seed(1)
    return peft.get_peft_model(model, CONFIGS[kind]())


def sharded_and_adapted(kind, order, replicas, device):
    if order == "before":
        return sharded(adapted(llama(), kind), replicas, device)
    return adapted(sharded(llama(), replicas, device), kind)


def logits(model, device):
    with torch.no_grad():
        return model.eval()(input_ids=samples(1)[0]["input_ids"][None].to(device.device)).logits.cpu()


@pytest.mark.parametrize(
    ("kind", "order", "parallelism"),
    [
        pytest.param(*case, marks=pytest.mark.ranks(2) if case == ("head", "after", "tensor") else slow)
        for case in itertools.product(CONFIGS, ["before", "after"], ["tensor", "data"])
    ],
)
def test_an_adapter_trains_resumes_saves_and_merges(folder, tmp_path, device, kind, order, parallelism):
    def trainer(model, where, replicas):
        options = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
        args = arguments(where, device, per_device_train_batch_size=BATCH // replicas, **options)
        return transformers.Trainer(model, args, None, samples(2 * BATCH))

    with alone():
        (theirs := trainer(adapted(llama(), kind), tmp_path, 1)).train()
    replicas = 1 if parallelism == "tensor" else 2 if world().size == 4 else world().size
    trainer(sharded_and_adapted(kind, order, replicas, device), folder, replicas).train()
    ours = trainer(model := sharded_and_adapted(kind, order, replicas, device), folder, replicas)
    ours.train(str(folder / "checkpoint-1"))
    assert_same_training(ours, theirs)

    model.save_pretrained(folder / "adapter")
    assert sorted(os.listdir(folder / "adapter")) == ["README.md", "adapter_config.json", "adapter_model.safetensors"]
    expected = logits(theirs.model, device)
    for saved in "adapter", "checkpoint-2":
        loaded = peft.PeftModel.from_pretrained(llama(), folder / saved).to(device.device)
        torch.testing.assert_close(logits(loaded, device), expected, rtol=1e-3, atol=1e-3)
    if kind == "prompt":  # it has nothing to merge
        return

    merged = model.merge_and_unload()
    assert held_share(merged) < 1.4 / world().size
    torch.testing.assert_close(logits(merged, device), expected, rtol=1e-3, atol=1e-3)
    merged.save_pretrained(folder / "merged")
    assert_same_parameters(type(merged).from_pretrained(folder / "merged"), theirs.model.merge_and_unload())


@slow
def test_a_saved_adapter_loads_onto_a_sharded_model(tmp_path, device):
    plain = adapted(llama(), "head")
    for x in plain.parameters():
        x.data.add_(torch.randn_like(x) * x.requires_grad / 10)
    plain.save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(sharded(llama(), 1, device), tmp_path)
    torch.testing.assert_close(logits(model, device), logits(plain.to(device.device), device), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(values(copy.deepcopy(model).parameters()), values(plain.parameters()))
