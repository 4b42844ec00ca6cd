"""parallelize(quantize=), against the float model whose weights have been rounded in the same way."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard

import meshfuser
from meshfuser._models.checkpoints import rounding
from meshfuser._models.packed import packed_parameters
from support.models import batch, tiny, values
from support.programs import assert_matches, kinds

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2)]
SIZES = {"hidden_size": 96, "intermediate_size": 170, "num_attention_heads": 3}
slow = pytest.mark.slow


def rounded(plain, model, format):
    """Gives `plain` the values that `model` computes with."""
    weights = dict(plain.named_parameters())
    for name, _, packing in packed_parameters(model):
        if name in weights:
            weight = weights[name].data.mT if packing.is_transposed else weights[name].data
            weight.copy_(meshfuser.dequantize(meshfuser.quantize(weight, format), weight.shape[-1]))
    return plain


def on(mesh, inputs):
    return {name: x.to(mesh.device_type) for name, x in inputs.items()}


def assert_same_logits(model, plain, mesh):
    with torch.no_grad():
        found, expected = model(**on(mesh, batch(plain))).logits.cpu(), plain(**batch(plain)).logits
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3 * expected.abs().max().item())


@pytest.mark.ranks(3)
def test_a_llama_with_uneven_cuts_and_a_tail(line):
    model = meshfuser.parallelize(tiny("LlamaForCausalLM", **SIZES), line, quantize="int4")
    plain = rounded(tiny("LlamaForCausalLM", **SIZES), model, "int4")
    ids = batch(plain)["input_ids"]
    assert torch.equal(
        model.generate(ids.to(line.device_type), max_new_tokens=4).cpu(), plain.generate(ids, max_new_tokens=4)
    )
    with torch.no_grad():
        plan = model.plan(ids[:1].to(line.device_type))
    assert sorted(kinds(plan))[-4:] == ["all_reduce"] * 4 and "dequantize" not in str(plan).partition("steps")[2]
    held = sum(getattr(x, "to_local", x.detach)().nbytes for x in model.parameters())
    assert held < 0.2 / min(line.size(), 3) * sum(x.nbytes for x in plain.parameters())
    assert model.lm_head.weight.shape == plain.lm_head.weight.shape and model.dtype is torch.float32
    assert_matches(values([model.lm_head.weight]), [plain.lm_head.weight.detach()], tolerance=0)


@pytest.mark.parametrize(
    "family",
    [
        "GPT2LMHeadModel",
        *(
            pytest.param(x, marks=slow)
            for x in ["BertForMaskedLM", "GPTNeoXForCausalLM", "MixtralForCausalLM", "T5ForConditionalGeneration"]
        ),
    ],
)
def test_loading_rounds_a_piece_at_a_time(line, folder, without_compiler, monkeypatch, family):
    changes = SIZES | {
        "Mix": {"num_key_value_heads": 3, "intermediate_size": 168},
        "T5F": {"decoder_start_token_id": 0},
    }.get(family[:3], {})
    plain = tiny(family, **changes)
    meshfuser.save(plain, own := folder / str(line.get_rank()))
    monkeypatch.setattr(rounding, "PIECE", 1000)
    with torch.device("meta"):
        empty = type(plain)(plain.config).eval()
    model = meshfuser.parallelize(empty, line, quantize="int8", weights=own)
    assert len(list(packed_parameters(model))) >= 9
    assert_same_logits(model, rounded(plain, model, "int8"), line)


def test_pins_and_what_cannot_be_done(line, folder, without_compiler):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(40, 70), nn.ReLU(), nn.Linear(70, 5))

    x, model = torch.randn(3, 40, device=line.device_type), make()
    with pytest.raises(RuntimeError, match="matches no parameter"):
        meshfuser.parallelize(model, line, {"9.*": [Shard(0)]}, quantize="int4")
    assert_matches(list(model.parameters()), list(make().parameters()), tolerance=0)
    with pytest.raises(ValueError, match="'int8' or 'int4', but got 'nf4'"):
        meshfuser.parallelize(model, line, quantize="nf4")
    meshfuser.parallelize(model, line, {"0.weight": [Shard(0)], "2.weight": [Shard(1)]}, quantize="int4")
    plain = rounded(make(), model, "int4")
    for each in (model, copy.deepcopy(model), lambda x: model[2](model[1](model[0](x)))):
        assert_matches([each(x).cpu()], plain(x.cpu()), tolerance=2e-4)
    weight = model[0].weight
    for write in (lambda: weight.data.add_(1), lambda: weight[0].zero_(), lambda: setattr(weight, "data", x)):
        with pytest.raises(RuntimeError, match="a quantized weight cannot be written"):
            write()
    with pytest.raises(RuntimeError, match=r"cannot be saved: 0\.weight .* pass quantize="):
        meshfuser.save(model, folder)
    with pytest.raises(RuntimeError, match="cannot be loaded into"):
        meshfuser.load(model, folder)
    assert_matches([model.double()(x.double()).cpu()], plain.double()(x.double().cpu()), tolerance=1e-9)
    model[2].weight = plain[2].weight = nn.Parameter(torch.ones(5, 70, dtype=torch.float64))
    assert_matches([model.to(x.device)(x.double()).cpu()], plain.cpu()(x.double().cpu()), tolerance=1e-9)

    spoiled = make()
    spoiled[0].weight.data[69, 3] = torch.inf
    with pytest.raises(RuntimeError, match=r"0\.weight cannot be quantized, since it holds inf"):
        meshfuser.parallelize(spoiled, line, {"0.weight": [Shard(0)]}, quantize="int8")


@pytest.mark.parametrize("when", ["after", pytest.param("before", marks=slow), pytest.param("data", marks=slow)])
def test_a_frozen_base_trains_an_adapter(line, folder, without_compiler, when):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(3)
        return peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        )

    def quantized(model):
        options = {"data_parallel": "ranks"} if when == "data" else {}
        mesh = meshfuser.init_device_mesh((-1,), device=line.device_type, mesh_dim_names=("ranks",))
        return meshfuser.parallelize(model, mesh, quantize="int8", **options)

    base = tiny("LlamaForCausalLM", **SIZES)
    model = quantized(adapted(base)) if when == "before" else adapted(quantized(base))
    plain = rounded(adapted(tiny("LlamaForCausalLM", **SIZES)), model, "int8")
    model(**on(line, batch(plain))).loss.backward()
    plain(**batch(plain)).loss.backward()
    trained = [[x.grad for x in each.parameters() if x.requires_grad] for each in (model, plain)]
    assert len(trained[0]) == 8
    assert_matches(values(trained[0]), trained[1], tolerance=2e-3)
    model.save_pretrained(folder, save_embedding_layers=True)
    reloaded = peft.PeftModel.from_pretrained(tiny("LlamaForCausalLM", **SIZES), folder)
    assert_same_logits(model, rounded(reloaded, model, "int8"), line)
    with pytest.raises(RuntimeError, match="To merge an adapter"):
        model.merge_and_unload()
