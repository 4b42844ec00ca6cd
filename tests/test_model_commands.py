"""`meshfuser explain` and `meshfuser generate`, the page of a plan, and suggestions for a definition."""

import re

import pytest
import torch

from meshfuser import DeviceMesh, ParallelType, ops
from support.models import tiny, transformers
from support.processes import MESHFUSER, needs_mpirun, run
from support.programs import define, split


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
    assert "<title>rank 7: [512, 1024]</title>" in page and page.count('<li id="s') > 30
    assert not re.search("https?:|src=|<script", page)


def test_a_page_keeps_text_as_text(tmp_path):
    x = torch.ones(4, 4)
    define(lambda x: ops.neg(x), x).plan([x]).write_html(tmp_path / "plan.html", title="<script>", summary="a & b")
    page = (tmp_path / "plan.html").read_text()
    assert "<script" not in page and "<h1>&lt;script&gt;</h1><pre>a &amp; b</pre>" in page


@needs_mpirun
def test_generate_streams_the_models_own_text(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(53)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    model, tokenizer = tiny("LlamaForCausalLM"), transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    done = run(*MESHFUSER, "generate", tmp_path, "--prompt", "w5 w9", "--max-new-tokens", 6, "-n", 2)
    assert done.stdout.strip() == tokenizer.decode(model.generate(torch.tensor([[5, 9]]), max_new_tokens=6)[0, 2:])
    assert "over 2 ranks" in done.stderr and "tokens/s" in done.stderr


def test_suggestions_for_a_definition():
    inputs, mesh = (
        [torch.empty(shape, device="meta") for shape in [(2, 512), (2048, 512), (512, 2048)]],
        DeviceMesh(range(4)),
    )
    fd = define(lambda x, up, down: ops.linear(ops.relu(ops.linear(x, up)), down), *inputs)
    assert [x.axis_sharded_on(ParallelType.mesh_x) for x in fd.suggest_shardings(inputs, mesh)] == [-1, 0, 1]
    with pytest.raises(RuntimeError, match="no annotations"):
        define(lambda x: -split(x, mesh, 0), inputs[0]).suggest_shardings(inputs[:1], mesh)
