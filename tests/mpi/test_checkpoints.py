"""meshfuser.save, meshfuser.load, save_pretrained and parallelize's weights=."""

import copy
import json
import os
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.optim.optimizer import _foreach_supported_types

import meshfuser
from meshfuser._comm.world import world
from meshfuser._models import checkpoints
from meshfuser._models.checkpoints import files, saving
from meshfuser._models.spec import spec_of
from support.dtensors import torch_mesh
from support.models import batch, fine_tune, tiny, transformers, values
from support.programs import assert_matches

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2), pytest.mark.usefixtures("without_compiler")]
FORMAT_1 = Path(__file__).parents[1] / "data/format_1"
ONE_LAYER = {"num_hidden_layers": 1}
EXPERTS = ONE_LAYER | {"num_key_value_heads": 2, "num_local_experts": 3}


def on_first_rank(action, *args, **kwargs):
    world().barrier()
    if world().rank == 0:
        action(*args, **kwargs)
    world().barrier()


def edit_weights(folder, change):
    def edit():
        tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
        change(tensors)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    on_first_rank(edit)


def empty_like(model, dtype=torch.float32):
    with torch.device("meta"):
        return type(model)(copy.deepcopy(model.config)).to(dtype).eval()


def shard(model, mesh, dim=0):
    """Makes ordinary DTensors of the matrices. It needs no trace, unlike parallelize."""
    made = {}
    for module in model.to(mesh.device_type).modules():
        for name, x in module.named_parameters(recurse=False):
            placement = Shard(dim) if x.ndim > 1 else Replicate()
            made.setdefault(x, nn.Parameter(distribute_tensor(x.detach(), mesh, [placement], src_data_rank=None)))
            setattr(module, name, made[x])
    return model


def scrambled(model):
    twin = copy.deepcopy(model)
    for x in twin.parameters():
        x.data.fill_(7)
    return twin


def assert_equal(found, expected):
    """Compares models, or dicts of tensors, exactly."""
    found, expected = (x.state_dict() if isinstance(x, nn.Module) else x for x in (found, expected))
    found, expected = (dict(zip(x, values(x.values()), strict=True)) for x in (found, expected))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def stored(folder):
    return {name: x for path in folder.glob("model*.safetensors") for name, x in load_file(path).items()}


def mlp(mesh=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 4))
    return meshfuser.parallelize(model, mesh, {"0.weight": [Shard(0)], "1.weight": [Shard(1)]}) if mesh else model


def step(model, optimizer):
    for x in model.parameters():
        x.grad = x.detach().sin()
    optimizer.step()


@pytest.fixture
def llama(line):
    """A sharded model and its plain twin."""
    plain = tiny("LlamaForCausalLM", **ONE_LAYER)
    return meshfuser.parallelize(copy.deepcopy(plain), line), plain


# Names and conversions


@pytest.mark.parametrize(
    ("family", "options", "dim"),
    [
        ("MixtralForCausalLM", EXPERTS, 0),  # stacks and joins
        ("OlmoeForCausalLM", EXPERTS | {"num_experts": 11}, 1),  # expert 10 comes after expert 9
        ("GPTNeoXForCausalLM", ONE_LAYER, 1),  # renames
        ("NomicBertModel", ONE_LAYER, 0),  # splits
    ],
)
def test_names_and_values_are_those_of_transformers(line, folder, family, options, dim):
    plain = tiny(family, **options)
    on_first_rank(plain.save_pretrained, folder / "theirs", max_shard_size=9000)
    meshfuser.save(shard(copy.deepcopy(plain), line, dim), folder / "ours")
    assert_equal(stored(folder / "ours"), stored(folder / "theirs"))
    assert_equal(type(plain).from_pretrained(folder / "ours"), plain)
    meshfuser.load(model := shard(scrambled(plain), line, dim), folder / "theirs")
    assert_equal(model, plain)


def test_tables_that_a_model_computes_are_stored_only_for_resuming(line, folder):
    sizes = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("attention_heads", "ffn_dim")}
    plain = tiny("MarianMTModel", decoder_layers=1, decoder_start_token_id=0, **ONE_LAYER, **sizes)
    for optimizer in (None, torch.optim.SGD(plain.parameters())):
        on_first_rank(meshfuser.save, plain, folder, optimizer)
        assert ("model.encoder.embed_positions.weight" in stored(folder)) == bool(optimizer)
        model = meshfuser.parallelize(empty_like(plain), line, weights=folder)
        assert_equal(model, type(plain).from_pretrained(folder))


def test_a_rank_reads_only_its_part_of_stacked_experts(line, folder, monkeypatch):
    plain, counts, copy_region = tiny("MixtralForCausalLM", **EXPERTS), [], files.copy_region
    on_first_rank(plain.save_pretrained, folder)
    monkeypatch.setattr(files, "copy_region", lambda *args: (counts.append(args[-1].numel()), copy_region(*args)))
    plan = {"*.gate_up_proj": [Shard(1)], "*.down_proj": [Shard(0)]}
    model = meshfuser.parallelize(empty_like(plain), line, plan, weights=folder)
    assert sum(counts) == sum((x.to_local() if spec_of(x) else x).numel() for x in model.parameters())
    assert_equal(model, plain)


def test_a_conversion_that_needs_the_whole_tensor(line, folder, monkeypatch):
    from transformers import conversion_mapping
    from transformers.core_model_loading import Chunk, Interleave, Transpose, WeightConverter

    def transforms(name):
        targets = ["gate_proj.weight", "up_proj.weight"]
        own = [
            WeightConverter("gate_up.weight", targets, [Interleave(0), Chunk(0)]),
            WeightConverter("down_t.weight", "down_proj.weight", [Transpose()]),
        ]
        return {"llama": own, "legacy": []}.get(name)

    monkeypatch.setattr(conversion_mapping, "get_checkpoint_conversion_mapping", transforms)
    plain = tiny("LlamaForCausalLM", **ONE_LAYER)
    tensors = {name: x for name, x in plain.state_dict().items() if "mlp" not in name and "lm_head" not in name}
    block = plain.model.layers[0].mlp.requires_grad_(False)
    fused = torch.stack([block.gate_proj.weight, block.up_proj.weight], 1).flatten(0, 1)
    tensors["model.layers.0.mlp.gate_up.weight"] = fused
    tensors["model.layers.0.mlp.down_t.weight"] = block.down_proj.weight.T.contiguous()
    on_first_rank(save_file, tensors, folder / "model.safetensors")
    meshfuser.load(model := shard(scrambled(plain), line), folder)
    assert_equal(model, plain)


def test_old_spellings_prefixes_and_the_models_own_names(line, folder):
    bert, mixtral = tiny("BertModel", **ONE_LAYER), tiny("MixtralForCausalLM", **EXPERTS)
    old = {f"bert.{name}".replace("Norm.weight", "Norm.gamma"): x for name, x in bert.state_dict().items()}
    for plain, tensors in [(bert, old), (mixtral, mixtral.state_dict())]:
        on_first_rank(save_file, tensors, folder / "model.safetensors")
        meshfuser.load(model := shard(scrambled(plain), line), folder)
        assert_equal(model, plain)


def test_tied_weights_and_dtypes_follow_from_pretrained(line, folder, monkeypatch):
    plain = tiny("LlamaForCausalLM", **ONE_LAYER)
    monkeypatch.setattr(type(plain), "_keep_in_fp32_modules_strict", ["input_layernorm"])
    on_first_rank(plain.save_pretrained, folder)
    edit_weights(folder, lambda x: x.update({"lm_head.weight": x["model.embed_tokens.weight"].clone()}))
    meshfuser.load(model := shard(scrambled(plain), line), folder)
    assert model.lm_head.weight is model.model.embed_tokens.weight

    edit_weights(folder, lambda x: x["lm_head.weight"][-1].add_(1))
    checkpoint = checkpoints.Checkpoint(folder, half := empty_like(plain, torch.bfloat16))
    with pytest.warns(UserWarning, match="no longer tied"):
        checkpoint.adapt(half)
    checkpoint.fill(half.to_empty(device="cpu"))
    assert_equal(half, type(plain).from_pretrained(folder, dtype=torch.bfloat16))
    with pytest.warns(UserWarning, match="ties lm_head.weight to model.embed_tokens.weight"):
        model = meshfuser.parallelize(empty_like(plain), line, weights=folder)
    assert_equal(model, type(plain).from_pretrained(folder))


def test_generation_settings_come_and_go_with_the_weights(line, folder):
    plain = tiny("LlamaForCausalLM", **ONE_LAYER)
    plain.generation_config.update(eos_token_id=[2, 9], repetition_penalty=1.5)
    on_first_rank(plain.save_pretrained, folder)
    (empty := empty_like(plain)).generation_config.max_new_tokens = 3
    meshfuser.parallelize(empty, line, weights=folder).save_pretrained(folder / "again")
    meshfuser.load(model := tiny("LlamaForCausalLM", **ONE_LAYER), folder / "again")
    for found in (empty.generation_config, model.generation_config):
        assert (found.eos_token_id, found.repetition_penalty, found.max_new_tokens) == ([2, 9], 1.5, 3)


def test_weights_come_from_the_revision_of_the_config(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.utils._cache_manager.HF_HUB_CACHE", str(tmp_path), raising=False)

    def publish(model, branch, commit):
        meshfuser.save(model, tmp_path / "models--a--b/snapshots" / commit)
        (tmp_path / "models--a--b/refs").mkdir(exist_ok=True)
        (tmp_path / "models--a--b/refs" / branch).write_text(commit)

    plain = tiny("LlamaForCausalLM", **ONE_LAYER)
    publish(plain, "step1", "1" * 40)
    model = type(plain)(transformers.AutoConfig.from_pretrained("a/b", revision="step1"))
    meshfuser.load(model, "a/b")
    assert_equal(model, plain)
    publish(scrambled(plain), "main", "2" * 40)
    if not getattr(model.config, "_commit_hash", None):
        with pytest.raises(RuntimeError, match="any of the revisions main, step1"):
            meshfuser.load(model, "a/b")
        model.config._commit_hash = "1" * 40
    meshfuser.load(model, "a/b")
    assert_equal(model, plain)


# Files that do not fit


def test_unused_tensors_are_named_but_harmless_ones_are_not(line, folder):
    plain = tiny("LlamaForCausalLM", **ONE_LAYER)
    on_first_rank(plain.save_pretrained, folder)
    edit_weights(folder, lambda x: x.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)}))
    with warnings.catch_warnings(action="error"):
        meshfuser.load(model := shard(scrambled(plain), line), folder)
    edit_weights(folder, lambda x: x.update({"value_head.bias": torch.ones(2)}))
    with pytest.warns(UserWarning, match=r"does not use 1 tensors of .*: value_head.bias$"):
        meshfuser.load(model, folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.update({"1.weight": x["1.weight"].to(torch.float8_e4m3fn)}), "quantized.*1.weight.*float8"),
        (lambda x: x.update({"1.weight": x["1.weight"][:2].to(torch.uint8)}), "quantized.*1.weight.*uint8"),
        (lambda x: x.update({"1.qweight": x.pop("1.weight").int()}), "quantized.*1.qweight"),
        (lambda x: x.pop("1.bias"), "the model has 1.bias, but .* has no such tensor among its 3"),
        (lambda x: x.update({"1.bias": torch.ones(1)}), r"1.bias has the shape \[4\], but .* the shape \[1\]"),
        (None, "quantized.*quantization_config for awq"),
    ],
)
def test_files_that_do_not_fit_are_refused_and_change_nothing(line, folder, change, message):
    on_first_rank(save_file, scrambled(mlp()).state_dict(), folder / "model.safetensors")
    if change:
        edit_weights(folder, change)
    else:
        config = json.dumps({"quantization_config": {"quant_method": "awq"}})
        on_first_rank((folder / "config.json").write_text, config)
    with pytest.raises(RuntimeError, match=message):
        meshfuser.load(model := mlp(line), folder)
    assert_equal(model, mlp())


def test_ranks_that_load_different_checkpoints_raise(line, folder):
    meshfuser.save(scrambled(mlp()) if line.get_rank() else mlp(), folder / str(line.get_rank()))
    with pytest.raises(RuntimeError, match="loads 4 tensors with the digest"):
        meshfuser.load(mlp(line), folder / str(line.get_rank()))


# Saving


def test_the_options_of_save_pretrained(llama, folder):
    model, plain = llama
    model.save_pretrained(folder / "a", max_shard_size="5KB", variant="fp32", safe_serialization=True)
    assert len(list(folder.glob("a/model.fp32-0000?-of-0000?.safetensors"))) > 3
    assert_equal(type(plain).from_pretrained(folder / "a", variant="fp32"), plain)

    model.save_pretrained(folder / "b", state_dict={name: 2 * x for name, x in model.model.norm.state_dict().items()})
    assert_equal(stored(folder / "b"), {"weight": 2 * plain.model.norm.weight})

    model.save_pretrained(folder / f"rank{world().rank}", world().rank == 1, model.state_dict())
    model.save_pretrained(folder / "nobody", is_main_process=False)
    assert_equal(stored(folder / "rank1"), dict(plain.named_parameters()))
    for option in [{"push_to_hub": True}, {"safe_serialization": False}, {"max_shard_size": "big"}, {"colour": 1}]:
        with pytest.raises(RuntimeError, match=next(iter(option))):
            model.save_pretrained(folder / "refused", **option)
    assert sorted(os.listdir(folder)) == ["a", "b", "rank1"]


@pytest.mark.parametrize("wraps", [True, False])
def test_adapters_are_saved_as_adapters(line, folder, wraps):
    peft = pytest.importorskip("peft")
    plain = tiny("LlamaForCausalLM", **ONE_LAYER)
    config = peft.LoraConfig("CAUSAL_LM", r=2, target_modules=["q_proj"], init_lora_weights=False)
    if wraps:
        plain = peft.get_peft_model(plain, config)
    else:
        plain.add_adapter(config)
    meshfuser.parallelize(copy.deepcopy(plain), line, {"*.lora_B.*": [Shard(0)]}).save_pretrained(folder / "ours")
    on_first_rank(plain.save_pretrained, folder / "theirs")
    assert sorted(os.listdir(folder / "ours")) == sorted(os.listdir(folder / "theirs"))
    assert_equal(*(load_file(folder / name / "adapter_model.safetensors") for name in ("ours", "theirs")))


def test_only_the_files_of_an_earlier_save_are_removed(line, folder, monkeypatch):
    others = {"model-00001-of-00004.safetensors", "model-best-00001-of-00002.safetensors", "model.fp16.safetensors"}
    on_first_rank(lambda: [(folder / name).write_text("mine") for name in others])
    for limit, count in [(1, 5), (110, 3), (1, 5), (1000, 1)]:
        monkeypatch.setattr(saving, "FILE_BYTES", limit)
        meshfuser.save(mlp(line), folder)
        assert len(set(os.listdir(folder)) - others) == count
        assert all((folder / name).read_text() == "mine" for name in others)
        world().barrier()


def test_each_sub_mesh_saves_on_its_own(line, folder):
    stage = torch_mesh((line.size(), 1), line.device_type)["tp"]
    plain = scrambled(mlp()) if line.get_rank() else mlp()
    if line.get_rank():  # the first rank takes no part
        meshfuser.save(meshfuser.parallelize(copy.deepcopy(plain), stage, {}), folder / "last")
        assert_equal(stored(folder / "last"), plain)
    meshfuser.save(meshfuser.parallelize(mlp(), stage, {}), folder / "replicas")  # these take turns
    world().barrier()
    assert os.listdir(folder / "replicas") == ["model.safetensors"]
    assert_equal(stored(folder / "replicas"), mlp())


@pytest.mark.parametrize("limit", [1000, 100])
def test_replicas_save_to_one_folder_and_resume_with_no_barrier(folder, monkeypatch, limit):
    monkeypatch.setattr(saving, "FILE_BYTES", limit)
    optimizer = torch.optim.Adam((model := mlp()).parameters())
    for _ in range(3):
        step(model, optimizer)
        meshfuser.save(model, folder, optimizer)
        meshfuser.load(twin := mlp(), folder, torch.optim.Adam(twin.parameters()))
        assert_equal(twin, model)
        world().barrier()


def test_plain_modules_keep_their_buffers_and_extra_state(tmp_path):
    class Counting(nn.BatchNorm1d):
        seen = None

        def get_extra_state(self):
            return self.seen

        def set_extra_state(self, state):
            self.seen = state

    (old := Counting(3))(torch.randn(4, 3))
    old.seen = {"words": ("a", 1.5), 3: [torch.tensor(4)]}
    meshfuser.save(old, tmp_path)
    meshfuser.load(new := Counting(3), tmp_path)
    assert new.seen == old.seen
    assert_equal(dict(new.named_buffers()), dict(old.named_buffers()))
    with pytest.raises(RuntimeError, match="weight is on the meta device"):
        meshfuser.load(Counting(3, device="meta"), tmp_path)


def test_a_failed_save_raises_on_every_rank_and_changes_nothing(line, folder, monkeypatch):
    meshfuser.save(model := mlp(line), folder)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr("safetensors.torch.save_file", lambda *_: open("/nonexistent/file", "w"))  # noqa: SIM115
    with pytest.raises(RuntimeError, match="could not save to .* FileNotFoundError"):
        meshfuser.save(model, folder)
    world().barrier()
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


# Optimizers


def test_training_saving_and_resuming_in_another_layout(llama, line, folder, monkeypatch):
    def adam(model):
        return torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-4)

    monkeypatch.setattr(saving, "FILE_BYTES", 9000)
    model, plain = llama
    theirs, ours, inputs = adam(plain), adam(model), batch(plain)
    assert fine_tune(model, ours, inputs, 2) == pytest.approx(fine_tune(plain, theirs, inputs, 2), rel=1e-4)
    meshfuser.save(model, folder, ours)
    assert_matches(list(type(plain).from_pretrained(folder).parameters()), list(plain.parameters()))

    resumed = meshfuser.parallelize(empty_like(plain), line, {"*_proj.weight": [Shard(1)]}, weights=folder)
    assert resumed.lm_head.weight is resumed.model.embed_tokens.weight
    meshfuser.load(resumed, folder, ours := adam(resumed))
    assert fine_tune(resumed, ours, inputs, 2) == pytest.approx(fine_tune(plain, theirs, inputs, 2), rel=1e-4)


def test_a_checkpoint_of_format_1_resumes(line):
    config = transformers.AutoConfig.from_pretrained(FORMAT_1 / "checkpoint")
    model = meshfuser.parallelize(transformers.AutoModelForCausalLM.from_config(config), line)
    optimizer, ids = torch.optim.AdamW(model.parameters(), lr=0.01), torch.tensor([[5, 6, 7, 20, 1]])
    meshfuser.load(model, FORMAT_1 / "checkpoint", optimizer)
    for expected in load_file(FORMAT_1 / "next_losses.safetensors")["losses"]:
        loss = model(ids.to(line.device_type), labels=ids.to(line.device_type)).loss
        assert_matches(values([loss]), [expected])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("kind", ["ours", "torch's", "fused"])
def test_groups_and_their_options_resume(line, folder, kind):
    def make(sharded, rate=0.1):
        model = mlp(line) if sharded and kind == "ours" else shard(mlp(), line, 1) if sharded else mlp()
        groups = [{"params": model[0].parameters(), "betas": (0.5, rate)}, {"params": model[1].parameters()}]
        return model, torch.optim.AdamW(groups, torch.tensor(rate), fused=kind == "fused", foreach=False)

    plain, old, new = make(False), make(True), make(True, rate=0.7)
    for model, optimizer in (plain, old):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        step(model, optimizer)
        scheduler.step()
    meshfuser.save(old[0], folder, old[1])
    meshfuser.load(new[0], folder, new[1])
    assert new[1].state_dict()["param_groups"] == plain[1].state_dict()["param_groups"]
    state = new[1].state[weight := new[0][0].weight]
    assert state["exp_avg"].placements == weight.placements and type(state["step"]) is torch.Tensor
    assert state["step"].device.type == (line.device_type if kind == "fused" else "cpu")
    for pair in (plain, new):
        step(*pair)
    assert_matches(values(new[0].parameters()), list(plain[0].parameters()))


@pytest.mark.slow
def test_a_sharded_models_optimizer_may_take_its_quick_loops(line, folder):
    models = [meshfuser.parallelize(tiny("LlamaForCausalLM", **ONE_LAYER), line) for _ in range(2)]
    old, new = (torch.optim.AdamW(model.parameters(), fused=True) for model in models)
    fine_tune(models[0], old, batch(models[0]), 1)
    meshfuser.save(models[0], folder, old)
    meshfuser.load(models[1], folder, new)
    assert all(state["step"].device == x.device for x, state in new.state.items())
    assert fine_tune(models[1], new, batch(models[0]), 2) == fine_tune(models[0], old, batch(models[0]), 2)
    assert set(map(type, models[0].parameters())) <= set(_foreach_supported_types)


def test_state_of_any_kind_resumes_and_other_state_is_dropped(line, folder):
    model = mlp(line).bfloat16()
    old, new = (torch.optim.SGD(model.parameters()) for _ in range(2))
    master = model[0].weight.detach().float() + 1e-4
    rest = {"count": 3, "phase": "warm", "history": [(float("inf"), None)]}
    old.state[model[0].weight] = {"master": master, "codes": torch.tensor([1000, 1001]), **rest}
    old.state["calls"] = 5
    new.state[model[1].weight]["stale"] = 1
    meshfuser.save(model, folder, old)
    meshfuser.load(model, folder, new)
    state = new.state.pop(model[0].weight)
    assert_equal(
        {"x": state.pop("master"), "y": state.pop("codes").cpu()}, {"x": master, "y": torch.tensor([1000, 1001])}
    )
    assert state == rest and new.state == {"calls": 5}
    old.param_groups[0]["clip"] = len
    with pytest.raises(RuntimeError, match="param_groups/0/clip is a builtin_function_or_method"):
        meshfuser.save(model, folder, old)


def test_another_optimizer_is_refused(line, folder):
    model = mlp(line)
    meshfuser.save(model, folder, torch.optim.SGD([{"params": layer.parameters()} for layer in model]))
    for optimizer, message in [
        (torch.optim.SGD(model.parameters()), "it has 2 parameter groups, and the optimizer has 1"),
        (torch.optim.SGD([{"params": x.parameters()} for x in model[::-1]]), "group 0 .* 0.bias is only in the file's"),
        (torch.optim.Adam([{"params": x.parameters()} for x in model]), "group 0 lacks betas, eps"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            meshfuser.load(model, folder, optimizer)


def test_an_optimizer_is_never_paired_with_later_weights(line, folder):
    optimizer = torch.optim.Adam((model := mlp(line)).parameters())
    meshfuser.save(model, folder, optimizer)
    meshfuser.save(model, folder)
    meshfuser.load(model, folder, optimizer)  # the weights are still the same
    step(model, optimizer)
    on_first_rank(shutil.copy, FORMAT_1 / "checkpoint/optimizer.safetensors", folder / "old")
    meshfuser.save(model, folder)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="saved with other weights"):
            meshfuser.load(model, folder, optimizer)
        on_first_rank(shutil.copy, folder / "old", folder / "optimizer.safetensors")


@pytest.mark.parametrize("limits", [(1000, 1000), (1000, 150), (150, 1000), (150, 150)], ids=str)
def test_a_kill_at_any_point_leaves_the_old_pair_or_the_new(tmp_path, monkeypatch, limits):
    """The folder is copied before each rename and removal, as a kill there would leave it."""
    folder, copies, expected = tmp_path / "live", [], {}
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1, momentum=0.9)

    def save(limit):
        step(model, optimizer)
        expected[model[0].bias[0].item()] = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
        monkeypatch.setattr(saving, "FILE_BYTES", limit)
        meshfuser.save(model, folder, optimizer)

    def resume(path):
        resumed = torch.optim.SGD((twin := mlp()).parameters())
        meshfuser.load(twin, path, resumed)
        key = twin[0].bias[0].item()
        torch.testing.assert_close([twin.state_dict(), resumed.state_dict()["state"]], expected[key], rtol=0, atol=0)
        return twin, key

    def after_a_copy(function):
        def call(*args, **kwargs):
            copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))
            return function(*args, **kwargs)

        return call

    save(limits[0])
    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "rmdir"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        save(limits[1])
    outcomes = set()
    for path in copies:
        twin, key = resume(path)
        outcomes.add(key)
        meshfuser.save(twin, path)  # it clears up, and loses nothing
        assert resume(path)[1] == key and not list(path.glob(".*"))
    assert outcomes == expected.keys()
