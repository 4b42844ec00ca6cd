"""Checkpoints with FP8 weights and scales."""

import json
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard

import meshfuser
from meshfuser._comm.world import world
from meshfuser._models.checkpoints import files
from meshfuser._models.checkpoints import fp8 as reading
from meshfuser._models.checkpoints.loading import Checkpoint
from meshfuser._models.spec import shard_of
from support import fp8
from support.models import tiny, transformers, values

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2), pytest.mark.usefixtures("without_compiler")]
BLOCKS = {"quant_method": "fp8", "weight_block_size": [4, 3]}
EXPERTS = {"num_hidden_layers": 1, "num_key_value_heads": 2, "num_experts": 3, "num_experts_per_tok": 2}


def on_first_rank(action, *args, **kwargs):
    if world().rank == 0:
        action(*args, **kwargs)
    world().barrier()


def assert_equal(model, expected):
    found = model.state_dict()
    torch.testing.assert_close(dict(zip(found, values(found.values()), strict=True)), expected, rtol=0, atol=0)


def empty(folder, dtype=torch.float32):
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def linear(mesh, dim=0, dtype=torch.float32):
    return meshfuser.parallelize(nn.Linear(7, 10, bias=False, dtype=dtype), mesh, {"weight": [Shard(dim)]})


@pytest.mark.parametrize("is_stacked", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_experts_load_with_their_own_blocks_and_are_saved_as_floats(line, folder, is_stacked):
    plain = tiny("Qwen3MoeForCausalLM", moe_intermediate_size=10, head_dim=4, **EXPERTS)
    on_first_rank(fp8.publish, plain, folder, [4, 7], save_original_format=not is_stacked)
    expected = type(plain).from_pretrained(folder / "float").state_dict()
    plan = {"*.gate_up_proj": [Shard(1)], "*.down_proj": [Shard(2)], "*.o_proj.weight": [Shard(1)]}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*does not use")
        model = meshfuser.parallelize(empty(folder / "fp8"), line, plan, weights=folder / "fp8")
    assert_equal(model, expected)
    model.save_pretrained(folder / "fp8")
    assert "quantization_config" not in json.loads((folder / "fp8/config.json").read_text())
    assert_equal(type(plain).from_pretrained(folder / "fp8"), expected)


@pytest.mark.slow
def test_values_are_those_that_transformers_dequantizes(line, folder):
    plain = tiny("Qwen3MoeForCausalLM", moe_intermediate_size=16, head_dim=4, **EXPERTS)
    on_first_rank(fp8.publish, plain, folder, [4, 8])
    settings = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = type(plain).from_pretrained(folder / "fp8", dtype=torch.bfloat16, quantization_config=settings)
    model = meshfuser.parallelize(empty(folder / "fp8", torch.bfloat16), line, weights=folder / "fp8")
    assert_equal(model, theirs.state_dict())


@pytest.mark.parametrize(
    ("block", "name", "settings", "dim", "dtype"),
    [
        ((4, 3), "weight_scale_inv", BLOCKS, 0, torch.float32),
        ((4, 3), "weight_scale", BLOCKS, 1, torch.bfloat16),
        ((128, 128), "weight_scale_inv", {"quant_method": "fp8"}, 1, torch.float16),
        ((1, 7), "weight_scale", {"quant_method": "fbgemm_fp8"}, 0, torch.float32),
        ((10, 1), "weight_scale_inv", BLOCKS | {"weight_block_size": None}, 1, torch.float32),
        ((10, 7), "weight_scale", {"quant_method": "fp8"}, 0, torch.float32),
    ],
)
def test_forms_of_scales(line, folder, monkeypatch, block, name, settings, dim, dtype):
    monkeypatch.setattr(reading, "_ELEMENTS_AT_ONCE", 15)
    codes, scale, expected = fp8.quantized(torch.randn(10, 7), block)
    scales = {name: scale.squeeze() if block == (10, 7) else scale, "input_scale": torch.ones(())}
    on_first_rank(fp8.write, folder, {"weight": codes}, scales, settings)
    model = linear(line, dim, dtype)
    with warnings.catch_warnings(action="error"):
        meshfuser.load(model, folder)
    assert_equal(model, {"weight": expected.to(dtype)})


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_scales_that_are_exponents(line, folder, dtype):
    codes, exponents = torch.randn(10, 7).to(torch.float8_e5m2), torch.randint(-5, 5, (10, 1))
    scales = {"weight_scale_inv": (exponents + 127).byte().view(dtype)}
    on_first_rank(fp8.write, folder, {"weight": codes}, scales, {"quant_method": "mxfp8", "weight_block_size": [1, 32]})
    meshfuser.load(model := linear(line), folder)
    assert_equal(model, {"weight": codes.float() * 2.0**exponents})


def test_a_rank_reads_only_its_part(line, folder, monkeypatch):
    codes, scale, _ = fp8.quantized(torch.randn(10, 7), (1, 3))
    settings = BLOCKS | {"weight_block_size": [1, 3]}
    on_first_rank(fp8.write, folder, {"weight": codes}, {"weight_scale_inv": scale}, settings)
    shapes, copy_region = [], files.copy_region
    monkeypatch.setattr(files, "copy_region", lambda *args: (shapes.append(args[-1].shape), copy_region(*args)))
    meshfuser.load(model := linear(line), folder)
    rows = len(shard_of(model.weight))
    assert shapes == ([(rows, 7), (rows, 3)] if rows else [])


def test_a_region_of_several_runs(folder):
    codes, scale, expected = fp8.quantized(torch.randn(10, 7), (4, 3))
    on_first_rank(fp8.write, folder, {"weight": codes}, {"weight_scale_inv": scale}, BLOCKS)
    out = torch.empty(3, 3).t()
    Checkpoint(folder, nn.Linear(7, 10, bias=False))._values["weight"].copy([[(5, 6), (7, 9)], [(2, 4), (6, 7)]], out)
    assert torch.equal(out, expected[[5, 7, 8]][:, [2, 3, 6]])


def test_a_model_that_holds_the_scales_gets_them_as_they_are(folder):
    codes, scale, _ = fp8.quantized(torch.randn(10, 7), (4, 3))
    on_first_rank(fp8.write, folder, {"weight": codes}, {"weight_scale_inv": scale}, BLOCKS)
    model = nn.Module()
    model.weight, model.weight_scale_inv = nn.Buffer(torch.zeros_like(codes)), nn.Buffer(torch.zeros_like(scale))
    meshfuser.load(model, folder)
    assert torch.equal(model.weight.float(), codes.float()) and torch.equal(model.weight_scale_inv, scale)


SCALE = {"weight_scale_inv": torch.ones(3, 3)}
E4M3 = torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("dtype", "scales", "settings", "message"),
    [
        (E4M3, {"other": torch.ones(3, 3)}, BLOCKS, "its scale, weight_scale_inv or weight_scale, is missing"),
        (E4M3, {"weight_scale_inv": torch.ones(2, 3)}, BLOCKS, r"weight_scale_inv has the shape \[2, 3\].*\[3, 3\]"),
        (E4M3, {"weight_scale_inv": torch.ones(1, 1)}, BLOCKS, r"needs \[3, 3\], for blocks of \[4, 3\]"),
        (E4M3, {"weight_scale": torch.ones(7)}, BLOCKS, r"weight_scale has the shape \[7\].* \[10, 1\], for rows"),
        (E4M3, {"weight_scale_inv": torch.ones(3, 3).int()}, BLOCKS, "weight_scale_inv is torch.int32"),
        (E4M3, SCALE | {"weight_scale": torch.ones(1)}, BLOCKS, "weight has two scales"),
        (E4M3, SCALE, BLOCKS | {"weight_block_size": [4, 0]}, r"weight_block_size .* is \[4, 0\]"),
        (E4M3, SCALE, {"quant_method": "compressed-tensors"}, "quantization_config for compressed-tensors"),
        (E4M3, SCALE, None, "weight is stored as torch.float8_e4m3fn.* no config.json whose quantization_config"),
        (torch.int8, SCALE, BLOCKS, "weight has a scale, weight_scale_inv, but is no FP8 matrix: it is torch.int8"),
        (torch.bfloat16, SCALE, BLOCKS, "weight has a scale, weight_scale_inv, but is no FP8 matrix"),
    ],
)
def test_weights_never_load_unscaled(line, folder, dtype, scales, settings, message):
    on_first_rank(fp8.write, folder, {"weight": torch.ones(10, 7).to(dtype)}, scales, settings)
    model = linear(line)
    (before,) = values([model.weight])
    before = before.clone()
    with pytest.raises(RuntimeError, match=message):
        meshfuser.load(model, folder)
    assert_equal(model, {"weight": before})
