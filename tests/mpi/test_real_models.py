"""Models from the Hugging Face hub, which only `make test-full` downloads."""

import tempfile
from pathlib import Path

import pytest
import torch

import meshfuser
from support.models import fine_tune, held_share, transformers
from support.programs import kinds

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.mpi


@pytest.fixture(autouse=True)
def only_when_asked(request):
    if not request.config.getoption("--full"):
        pytest.skip("needs --full")


def whole(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def sharded(name, mesh):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(name), dtype=torch.float32
        )
    return meshfuser.parallelize(model.eval(), mesh)


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_greedy_tokens(line, name):
    model, inputs = (
        sharded(name, line),
        transformers.AutoTokenizer.from_pretrained(name)("A mesh is", return_tensors="pt"),
    )
    options = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
    expected = whole(name).generate(**inputs, **options)
    assert torch.equal(model.generate(**inputs.to(line.device_type), **options).cpu(), expected)
    with torch.no_grad():
        assert len(kinds(model.plan(inputs.input_ids.to(line.device_type)))) <= 2 * model.config.num_hidden_layers + 2
    assert held_share(model) <= 1.2 / line.size() or line.size() > 2


def test_gpt2_trains_on_two_ranks_and_resumes_on_three(line):
    """The run at 2 ranks leaves the checkpoint for the run at 3."""
    folder = Path(tempfile.gettempdir(), f"meshfuser-test-gpt2-{line.device_type}")
    if line.size() != 2 and not (line.size() == 3 and folder.exists()):
        pytest.skip("runs at 2 ranks, and then at 3")
    ids = torch.arange(1000, 1032).view(2, 16)
    inputs, model = {"input_ids": ids, "labels": ids}, sharded(GPT2 if line.size() == 2 else folder, line)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    if line.size() == 3:
        meshfuser.load(model, folder, optimizer)
    history = fine_tune(model, optimizer, inputs, 10 if line.size() == 2 else 2)
    if line.size() == 2:
        meshfuser.save(model, folder, optimizer)
    if line.get_rank() == 0:
        plain = whole(GPT2)
        expected = fine_tune(plain, torch.optim.AdamW(plain.parameters(), lr=1e-5), inputs, 12)
        assert history == pytest.approx(expected[:20] if line.size() == 2 else expected[20:], rel=2e-3)
