"""Runs transformers' Trainer on a sharded model, and on its twin as one process."""

import contextlib
import copy
import os
from unittest import mock

import pytest
import torch

import meshfuser
from meshfuser._comm.world import world
from support.dtensors import torch_mesh
from support.models import tiny, transformers, values

pytest.importorskip("accelerate")

# Under these, accelerate would look for the other ranks.
LAUNCHERS = ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "WORLD_SIZE", "LOCAL_RANK"]
SETTINGS = {
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-3,  # a smaller one turns rounding errors into steps
    "weight_decay": 0.1,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}


@pytest.fixture
def for_accelerate(line):
    """It finds torch's process group started, and what it sets in the process does not reach later tests."""
    threads = torch.get_num_threads()
    with mock.patch.dict(os.environ):
        yield
    torch.set_num_threads(threads)


def llama(**changes):
    return tiny("LlamaForCausalLM", **{"num_hidden_layers": 1} | changes)


def samples(count, seed=0):
    """Rows of one length, with different numbers of labels."""
    rows = torch.randint(3, 53, (count, 6), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": x, "labels": x.masked_fill(torch.arange(6) < i % 4, -100)} for i, x in enumerate(rows)]


def sharded(model, replicas, device):
    """A copy of `model` on all ranks, of which `replicas` groups are data-parallel."""
    mesh = torch_mesh((replicas, world().size // replicas), device.device)
    return meshfuser.parallelize(copy.deepcopy(model), mesh, **{"data_parallel": "dp"} if replicas > 1 else {})


def arguments(folder, device, kind=transformers.TrainingArguments, **options):
    return kind(str(folder), use_cpu=device.device == "cpu", **SETTINGS | options)


@contextlib.contextmanager
def alone():
    """Lets a Trainer that is made and run within take this rank for the only one."""
    with mock.patch.dict(os.environ), mock.patch("torch.distributed.is_initialized", return_value=False):
        for name in LAUNCHERS:
            os.environ.pop(name, None)
        yield


def logged(trainer, names=("loss", "grad_norm", "learning_rate", "eval_loss", "num_input_tokens_seen")):
    history = trainer.state.log_history
    return {(entry["step"], name): entry[name] for entry in history for name in names if name in entry}


def assert_same_training(ours, theirs, tolerance=2e-4):
    assert logged(theirs) and logged(ours) == pytest.approx(logged(theirs), rel=tolerance)
    assert (ours.state.global_step, ours.state.epoch) == (theirs.state.global_step, theirs.state.epoch)
    assert_same_parameters(ours.model, theirs.model, tolerance)


def assert_same_parameters(ours, theirs, tolerance=2e-4):
    torch.testing.assert_close(values(ours.parameters()), values(theirs.parameters()), rtol=tolerance, atol=tolerance)
