"""examples/finetune.py reads text as people save it, and has one process's losses, even if killed and resumed."""

import json
import os
import sys

import pytest

from support.models import tiny, transformers
from support.processes import MESHFUSER, ROOT, needs_mpirun, run, script

TEXT = "The café was closed.\nSo we walked on, and on.\n" * 12
SIZES = ["--length", "8", "--steps", "12", "--save-steps", "2", "--learning-rate", "1e-3"]


@pytest.fixture
def finetune():
    pytest.importorskip("accelerate")
    return pytest.importorskip("finetune")


@pytest.fixture
def tokenizer():
    from tokenizers import Tokenizer, models

    letters = {x: number for number, x in enumerate(["?", *sorted(set(TEXT))])}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(letters, [], unk_token="?")))


@pytest.mark.slow
def test_text_files_as_people_save_them(finetune, tokenizer, tmp_path):
    def read(contents):
        (tmp_path / "text").write_bytes(contents)
        samples = finetune.read_samples(finetune.parse([str(tmp_path / "text"), "out", *SIZES]), tokenizer)
        return [token for x in samples for token in x["input_ids"].tolist()]

    assert read(TEXT.replace("\n", "\r\n").encode("utf-8-sig")) == read(TEXT.encode()) == tokenizer(TEXT).input_ids
    for contents, cause in [(b"", "has 0 tokens"), (b"on", "has 2 tokens"), (TEXT.encode("utf-16"), "is not UTF-8")]:
        with pytest.raises(SystemExit, match=cause):
            read(contents)


def losses(folder):
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return [entry["loss"] for entry in history if "loss" in entry]


@needs_mpirun
@pytest.mark.slow
def test_killed_under_mpirun_and_resumed_on_another_mesh_under_torchrun(finetune, tokenizer, tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    (model := tiny("LlamaForCausalLM", num_hidden_layers=1)).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    output = tmp_path / "out"
    common = [tmp_path / "text", output, "--model", tmp_path / "model", *SIZES]

    options = finetune.parse([str(tmp_path / "text"), str(tmp_path / "alone"), "--mesh", "1x1", *SIZES])
    finetune.train(model, tokenizer, finetune.read_samples(options, tokenizer), options)

    # One rank is killed as it begins to save its second checkpoint.
    killed = f"""
        import os, runpy, signal, transformers

        def kill(self, args, state, control, **others):
            if state.global_step == 4 and state.is_world_process_zero:
                os.mkdir(os.path.join(args.output_dir, "checkpoint-4"))
                os.kill(os.getpid(), signal.SIGKILL)

        transformers.ProgressCallback.on_step_end = kill
        runpy.run_path({str(ROOT / "examples/finetune.py")!r}, run_name="__main__")
    """
    done = run(*MESHFUSER, "run", "-n", 4, script(tmp_path, killed), *common, check=False)
    assert done.returncode and sorted(os.listdir(output)) == ["checkpoint-2", "checkpoint-4"], done.stderr

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 1, "--rdzv-backend", "c10d"]
    torchrun += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    run(*torchrun, "--nproc-per-node", 2, ROOT / "examples/finetune.py", *common, "--mesh", "2x1", "--resume")
    assert len(losses(output)) == 12 and losses(output) == pytest.approx(losses(tmp_path / "alone"), rel=1e-4)
