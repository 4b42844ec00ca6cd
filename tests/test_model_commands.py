"""`meshfuser explain` and `meshfuser generate`, the page of a plan, and suggestions for a definition."""

import codecs
import re
import shutil
import sys

import pytest
import torch

from meshfuser import DeviceMesh, ParallelType, load, ops
from meshfuser._cli.main import main
from support import fp8
from support.models import tiny, transformers
from support.processes import MESHFUSER, needs_mpirun, run
from support.programs import define, split


@pytest.mark.slow
def test_explain_needs_only_a_config(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_key_value_heads": 4}
    transformers.LlamaConfig(num_hidden_layers=3, **sizes).save_pretrained(tmp_path)
    text = run(*MESHFUSER, "explain", tmp_path, "--mesh", "2x4", "--html", tmp_path / "plan.html").stdout
    assert re.search(r"layers\.\*\.self_attn\.k_proj\.weight \(3\) +f32\[256@x, 1024\]", text)
    assert re.search(
        r"3 x all_reduce of .* along y, x, 65,536 bytes; from .* model.layers.\*.mlp.down_proj.weight", text
    )
    assert (
        re.search(r"memory per rank: [\d.]+ MB of [\d.]+ MB of weights \(1\d\.\d%\)", text) and "estimated time" in text
    )
    page = (tmp_path / "plan.html").read_text()
    assert "<title>rank 7: [512, 1024]</title>" in page and page.count('<rect class="collective"') == 8
    assert not re.search("https?:|src=|<script", page)


def explained(folder, capsys, monkeypatch, *options, **sizes):
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **sizes).save_pretrained(folder)
    monkeypatch.setattr(sys, "argv", ["meshfuser", "explain", str(folder), *options])
    assert main() == 0
    return capsys.readouterr().out


LLAMA_3_8B = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256, "dtype": "bfloat16"}


def test_weights_that_fit_on_a_host_are_not_sharded_across_hosts(tmp_path, capsys, monkeypatch):
    text = explained(tmp_path, capsys, monkeypatch, "--mesh", "4x8", **LLAMA_3_8B)
    assert "bf16[14336@x, 4096]" in text and "@y" not in text


@pytest.mark.slow
def test_training_keeps_tensor_parallelism_inside_a_host(tmp_path, capsys, monkeypatch):
    text = explained(tmp_path, capsys, monkeypatch, "--mesh", "4x8", "--train", "--device", "cuda", **LLAMA_3_8B)
    assert "y (4 ranks, across hosts): data parallel" in text and "x (8 ranks, within a host): tensor parallel" in text


@pytest.mark.slow
def test_training_recomputes_only_to_fit_the_memory_limit(tmp_path, capsys, monkeypatch):
    def peak(*options):
        sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 2}
        text = explained(tmp_path, capsys, monkeypatch, "--mesh", "1", "--train", *options, vocab_size=50, **sizes)
        return float(re.findall(r"peak memory per rank: ([\d.]+) MB", text)[0]), "recomputed" in text

    free, recomputes = peak()
    limited, recomputes_now = peak("--memory-limit", str(int(free * 0.8e6)))
    assert limited <= 0.8 * free and recomputes_now and not recomputes


def test_a_page_keeps_text_as_text(tmp_path):
    x = torch.ones(4, 4)
    define(lambda x: ops.neg(x), x).plan([x]).write_html(tmp_path / "plan.html", title="<script>", summary="a & b")
    page = (tmp_path / "plan.html").read_text()
    assert "<script" not in page and "<h1>&lt;script&gt;</h1><pre>a &amp; b</pre>" in page


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A folder with a model in shards, and a tokenizer that starts each text with w1, as its chat template does."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(53)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing("w1 $A", special_tokens=[("w1", 1)])
    template = "w1 w5 {{ messages[0].content }} w9"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    model, folder = tiny("LlamaForCausalLM"), tmp_path_factory.mktemp("published")
    tokens = model.generate(torch.tensor([[1, 5, 9]]), max_new_tokens=8)[0, 3:].tolist()
    model.generation_config.eos_token_id = [2, tokens[4]]
    model.save_pretrained(folder, max_shard_size="20KB")
    tokenizer.save_pretrained(folder)
    return folder, tokenizer.decode(tokens[: tokens.index(tokens[4]) + 1])


@needs_mpirun
@pytest.mark.slow
def test_generate_streams_the_models_own_text_up_to_its_stop_token(published):
    folder, expected = published
    done = run(*MESHFUSER, "generate", folder, "--chat", "-n", 2, CXX="none")
    assert done.stdout.strip() == expected
    assert "over 2 ranks" in done.stderr and "tokens/s" in done.stderr


@needs_mpirun
@pytest.mark.slow
def test_the_commands_take_an_fp8_checkpoint(published, tmp_path):
    fp8.publish(plain := tiny("LlamaForCausalLM"), tmp_path, [5, 7])
    (tokenizer := transformers.AutoTokenizer.from_pretrained(published[0])).save_pretrained(tmp_path / "fp8")
    tokens = type(plain).from_pretrained(tmp_path / "float").generate(torch.tensor([[1, 5]]), max_new_tokens=6)
    done = run(*MESHFUSER, "generate", tmp_path / "fp8", "--prompt", "w5", "--max-new-tokens", 6, "-n", 2, CXX="none")
    assert done.stdout.strip() == tokenizer.decode(tokens[0, 2:]) and "warning" not in done.stderr
    assert "memory per rank" in run(*MESHFUSER, "explain", tmp_path / "fp8", "--mesh", "2").stdout


def remove(pattern):
    return lambda folder: [path.unlink() for path in folder.glob(pattern)]


def rewrite(pattern, change):
    return lambda folder: [path.write_bytes(change(path.read_bytes())) for path in folder.glob(pattern)]


def only_pickles(folder):
    remove("model*")(folder)
    (folder / "pytorch_model.bin").touch()


FAULTS = {
    "pytorch_model.bin. Pickled weights are not read": only_pickles,
    "has no tokenizer": remove("tokenizer*"),
    "has no config.json": remove("config.json"),
    "has no chat template": remove("chat_template*"),
    r"model-00002-of-\d+.safetensors is missing": remove("model-00002*"),
    "cannot read .*model-00001.*Download": rewrite("model-00001*", lambda x: x[:-9]),
    "cannot read .*index.json as JSON": rewrite("*index.json", lambda x: x[:99]),
    'index.json has no "weight_map"': rewrite("*index.json", lambda x: b"{}"),
    "generation_config.json as JSON": rewrite("generation_config.json", lambda x: b""),
    "tokenizer.json is not valid JSON": rewrite("tokenizer.json", lambda x: x[:99]),
    "config.json starts with a byte order mark": rewrite("config.json", lambda x: codecs.BOM_UTF8 + x),
    "cannot read the config .*hidden_size": rewrite("config.json", lambda x: x.replace(b": 24", b': "wide"')),
    "cannot read the config .*alpaca": rewrite("config.json", lambda x: x.replace(b'"llama"', b'"alpaca"')),
    "cannot read the chat template": rewrite("chat_template*", lambda x: b"{% if"),
    "the tokenizer gives token 99": rewrite("tokenizer.json", lambda x: x.replace(b'"w9": 9', b'"w9": 99')),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_folder_gives_one_line(published, tmp_path, monkeypatch, capsys, message):
    FAULTS[message](folder := shutil.copytree(published[0], tmp_path / "model"))
    monkeypatch.setattr("meshfuser._cli.commands.init_device_mesh", lambda *_, **__: None)  # no process group
    monkeypatch.setattr(sys, "argv", ["meshfuser", "generate", str(folder), "--chat"])
    with pytest.raises(SystemExit, match=f"^meshfuser: .*{message}.*$"):
        main()
    assert capsys.readouterr() == ("", "")


def test_an_index_from_windows_is_read(published, tmp_path):
    folder = shutil.copytree(published[0], tmp_path / "model")
    rewrite("*index.json", lambda x: codecs.BOM_UTF8 + x.replace(b"\n", b"\r\n"))(folder)
    load(model := tiny("LlamaForCausalLM", initializer_range=1.0), folder)
    torch.testing.assert_close(model.state_dict(), tiny("LlamaForCausalLM").state_dict())


@needs_mpirun
@pytest.mark.slow
def test_several_ranks_give_that_line_once(tmp_path):
    done = run(*MESHFUSER, "generate", tmp_path, "-n", 2, check=False)
    assert done.returncode and done.stderr.count("has no config.json") == 1 and "Traceback" not in done.stderr


def test_suggestions_for_a_definition():
    inputs, mesh = (
        [torch.empty(shape, device="meta") for shape in [(2, 512), (2048, 512), (512, 2048)]],
        DeviceMesh(range(4)),
    )
    fd = define(lambda x, up, down: ops.linear(ops.relu(ops.linear(x, up)), down), *inputs)
    assert [x.axis_sharded_on(ParallelType.mesh_x) for x in fd.suggest_shardings(inputs, mesh)] == [-1, 0, 1]
    with pytest.raises(RuntimeError, match="no annotations"):
        define(lambda x: -split(x, mesh, 0), inputs[0]).suggest_shardings(inputs[:1], mesh)
