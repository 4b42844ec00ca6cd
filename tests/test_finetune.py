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


@needs_mpirun
@pytest.mark.slow
def test_trainer_is_imported_only_by_those_who_use_it(finetune, tmp_path):
    """The script also leaves out use_cpu, so that on a CPU accelerate takes each rank for the only one."""
    text = f"""
        import sys, torch, transformers, meshfuser

        device = "cuda" if torch.cuda.is_available() else "cpu"
        mesh = meshfuser.init_device_mesh((-1,), device=device, mesh_dim_names=["dp"])
        config = transformers.LlamaConfig(
            vocab_size=32, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
        )
        model = meshfuser.parallelize(transformers.LlamaForCausalLM(config), mesh, data_parallel="dp")
        assert "transformers.trainer" not in sys.modules and "peft" not in sys.modules

        args = transformers.TrainingArguments({str(tmp_path / "out")!r}, per_device_train_batch_size=2)
        data = [dict(input_ids=row, labels=row) for row in torch.arange(32).view(8, 4)]
        assert transformers.Trainer(model, args, train_dataset=data).train().global_step == 3 * 2
    """
    run(*MESHFUSER, "run", "-n", 2, script(tmp_path, text))
    assert os.listdir(tmp_path / "out") == ["checkpoint-6"]
