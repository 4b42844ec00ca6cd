"""meshfuser.save, meshfuser.load, save_pretrained and parallelize's weights=."""

import pytest
import torch
from torch.distributed.tensor import Shard

import meshfuser
from meshfuser._models import checkpoints
from meshfuser._runtime.world import world
from support.models import batch, fine_tune, tiny, transformers
from support.programs import assert_matches

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2)]
op_by_op = pytest.mark.usefixtures("without_compiler")


@op_by_op
@pytest.mark.parametrize("file_bytes", [checkpoints.FILE_BYTES, 9000])
def test_training_saving_and_resuming(line, folder, monkeypatch, file_bytes):
    def adam(model):
        return torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-4)

    monkeypatch.setattr(checkpoints, "FILE_BYTES", file_bytes)
    plain, model = tiny("LlamaForCausalLM"), meshfuser.parallelize(tiny("LlamaForCausalLM"), line)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    theirs, ours, inputs = adam(plain), adam(model), batch(plain)
    assert fine_tune(model, ours, inputs, 2) == pytest.approx(fine_tune(plain, theirs, inputs, 2), rel=1e-4)
    for _ in range(2):
        meshfuser.save(model, folder, ours)
    assert len(list(folder.glob("model*.safetensors"))) == (1 if file_bytes > 9000 else 6)
    assert_matches(
        list(transformers.AutoModelForCausalLM.from_pretrained(folder).parameters()), list(plain.parameters())
    )

    with torch.device("meta"):
        empty = type(plain)(plain.config).eval()
    resumed = meshfuser.parallelize(empty, line, {"*_proj.weight": [Shard(1)]}, weights=folder)
    meshfuser.load(resumed, folder, ours := adam(resumed))
    assert fine_tune(resumed, ours, inputs, 2) == pytest.approx(fine_tune(plain, theirs, inputs, 2), rel=1e-4)


@op_by_op
def test_a_failed_save_or_load_changes_nothing(line, folder, monkeypatch):
    model = meshfuser.parallelize(tiny("GPT2LMHeadModel"), line)
    model.save_pretrained(folder)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr("safetensors.torch.save_file", lambda *_: open("/nonexistent/file", "w"))  # noqa: SIM115
    with pytest.raises(RuntimeError, match="could not save to .* FileNotFoundError"):
        meshfuser.save(model, folder)
    world().barrier()
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    with pytest.raises(RuntimeError, match=r"wte.weight has the shape \[60, 24\], but .* has the shape \[53, 24\]"):
        meshfuser.parallelize(tiny("GPT2LMHeadModel", vocab_size=60), line, weights=folder)
