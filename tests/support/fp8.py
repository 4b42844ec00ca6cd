"""Writes FP8 checkpoints, one block at a time, as the oracle of the code that reads them."""

import itertools
import json

import torch
from safetensors.torch import load_file, save_file


def quantized(x, block):
    """Gives the FP8 values of a matrix or a stack of them, their scales, and the floats that they stand for."""
    starts = [range(0, extent, size) for extent, size in zip(x.shape[-2:], block, strict=True)]
    codes, rounded = torch.empty_like(x, dtype=torch.float8_e4m3fn), torch.empty_like(x)
    scales = torch.empty(*x.shape[:-2], *map(len, starts))
    for (i, row), (j, column) in itertools.product(*map(enumerate, starts)):
        box = ..., slice(row, row + block[0]), slice(column, column + block[1])
        scale = x[box].abs().amax((-2, -1), keepdim=True) / 448
        codes[box] = (x[box] / scale).to(codes.dtype)
        rounded[box] = codes[box].float() * scale
        scales[..., i, j] = scale[..., 0, 0]
    return codes, scales, rounded


def write(folder, weights, scales, settings):
    """Stores the scales in another file than the weights, and adds the settings to any config that is there."""
    files = {"model-00001-of-00002.safetensors": weights, "model-00002-of-00002.safetensors": scales}
    for name, tensors in files.items():
        save_file(tensors, folder / name, {"format": "pt"})
    index = {"metadata": {}, "weight_map": {key: name for name, tensors in files.items() for key in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = folder / "config.json"
    others = json.loads(config.read_text()) if config.exists() else {}
    config.write_text(json.dumps(others | {"quantization_config": settings}))


def publish(model, folder, block, **options):
    """Saves a model with FP8 projections to `folder`/fp8, and with the floats that they stand for to `folder`/float."""
    model.save_pretrained(folder / "float", **options)
    model.config.save_pretrained(folder / "fp8")
    floats = {name: x.clone() for name, x in load_file(folder / "float/model.safetensors").items()}
    weights, scales = dict(floats), {}
    for name in floats:
        if "_proj" in name and floats[name].ndim > 1:
            weights[name], scales[f"{name}_scale_inv"], floats[name] = quantized(floats[name], block)
    save_file(floats, folder / "float/model.safetensors", {"format": "pt"})
    write(folder / "fp8", weights, scales, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block})
