"""Saves and loads ordinary safetensors files, which fit any rank count and of which a rank reads only its part."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from meshfuser._base import _torch
from meshfuser._comm import failures
from meshfuser._comm.world import world
from meshfuser._compiler import dtensors
from meshfuser._models import hugging_face
from meshfuser._models.checkpoints import gathering, meeting, sources, staging
from meshfuser._models.checkpoints.files import MODEL, OPTIMIZER, FileNames
from meshfuser._models.checkpoints.loading import Checkpoint
from meshfuser._models.checkpoints.optimizers import StoredOptimizer
from meshfuser._models.checkpoints.saving import Saving, holds_whole_adapter, holds_whole_model
from meshfuser._models.checkpoints.sources import PathLike
from meshfuser._models.packed import refuse_if_quantized
from meshfuser._models.spec import model_mesh

_OPTIONS = {"is_main_process", "state_dict", "token"}  # a token matters only to an upload
_MODEL_OPTIONS = {"max_shard_size", "variant", "save_original_format", "save_peft_format"}
_PEFT_OPTIONS = {"selected_adapters", "save_embedding_layers"}
# Options that are accepted only with one value, each with the way out.
_FIXED_OPTIONS = {
    "push_to_hub": (False, "Save first, and then call huggingface_hub.upload_folder on one rank"),
    "safe_serialization": (True, "Only safetensors files are written"),
    "distributed_checkpoint": (False, "The ordinary files can be read at any rank count"),
    "path_initial_model_for_weight_conversion": (None, "Save the adapter, and convert it on an unsharded model"),
}


def _unwrapped(model: nn.Module, optimizer: object) -> nn.Module:
    """Checks the arguments of `save` and `load`, and looks through `torch.compile`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch module, but is a {type(model).__name__}")
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise TypeError(f"the optimizer must be a torch optimizer, but is a {type(optimizer).__name__}")
    return getattr(model, _torch.COMPILED_MODULE, model)


def _ranks(model: nn.Module) -> list[int]:
    """Gives the ranks that hold a model together. For a model on no mesh, that is this rank alone."""
    ranks = dtensors.ranks_among([*model.parameters(), *model.buffers()])
    if (mesh := model_mesh(model)) is not None:
        ranks.update(dtensors.mesh_of(mesh).ranks)
    return sorted(ranks) or [world().rank]


def load(model: nn.Module, source: PathLike, optimizer: torch.optim.Optimizer | None = None) -> None:
    """Overwrites a model's values, and its optimizer's state and options, from a folder or a hub name.

    Every rank of the model's mesh must call it. If the files do not fit, it raises on all and changes nothing.
    """
    model = _unwrapped(model, optimizer)
    ranks = _ranks(model)
    with failures.together(ranks) as agreed:
        refuse_if_quantized(model, "loaded into", "Pass weights= and quantize= to parallelize instead")
        if empty := [name for name, x in model.state_dict().items() if getattr(x, "is_meta", False)]:
            raise RuntimeError(f"the model's {empty[0]} is on the meta device. Pass weights= to parallelize instead")
        if optimizer is None:
            checkpoint = Checkpoint(source, model)
            agreed.append("loads a model")
        else:
            checkpoint = Checkpoint(sources.local_path(source, [MODEL, OPTIMIZER], model), model)
            stored = StoredOptimizer(staging.optimizer_for(checkpoint.files), model, optimizer)
            agreed.append("loads a model and an optimizer")
        agreed.append(checkpoint.summary)
    with failures.together(ranks):
        checkpoint.adapt(model)
        checkpoint.fill(model)
        if optimizer is not None:
            stored.fill()


def save(model: nn.Module, folder: PathLike, optimizer: torch.optim.Optimizer | None = None) -> None:
    """Writes a model and its optimizer as unsharded tensors. transformers' `from_pretrained` reads its models back.

    Every rank of the model's mesh must call it, unless nothing is sharded.
    """
    model = _unwrapped(model, optimizer)

    def write(ranks: list[int]) -> None:
        Saving(Path(folder), ranks, ranks[0]).model(model, MODEL, optimizer=optimizer)

    is_whole = False
    with suppress(Exception):  # the save will raise it, on every rank
        is_whole = holds_whole_model(model, optimizer, None)
    meeting.attend(_ranks(model), str(folder), is_whole, True, write)


def _given_options(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Names the arguments of a call of `save_pretrained`, and refuses those that cannot be honoured."""
    call = inspect.signature(type(model).save_pretrained).bind(model, *args, **kwargs)
    options = dict(list(call.arguments.items())[1:])
    options |= options.pop("kwargs", {})
    honoured = {"save_directory"} | _OPTIONS | (_PEFT_OPTIONS if hugging_face.is_peft_model(model) else _MODEL_OPTIONS)
    if hugging_face.has_adapters(model):
        honoured -= {"variant", "max_shard_size"}  # PEFT reads one file, of one name
    for name, value in options.items():
        if name in _FIXED_OPTIONS and value != _FIXED_OPTIONS[name][0]:
            raise RuntimeError(f"a sharded model's save_pretrained refuses {name}={value!r}. {_FIXED_OPTIONS[name][1]}")
        if name not in honoured and name not in _FIXED_OPTIONS and value is not None:
            raise RuntimeError(f"this model's save_pretrained does not take {name}. It takes {sorted(honoured)}")
    return options


def _file_bytes(size: int | str | None) -> int | None:
    if size is None:
        return None
    try:
        if (limit := hugging_face.size_in_bytes(size)) > 0:
            return limit
    except (ValueError, TypeError):
        pass
    raise RuntimeError(f'max_shard_size must be a number of bytes or a size such as "500MB", but is {size!r}')


def _save_pretrained(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], ranks: list[int]) -> None:
    with failures.together(ranks) as agreed:
        options = _given_options(model, args, kwargs)
        folder = Path(options.pop("save_directory"))
        limit = _file_bytes(options.get("max_shard_size"))
        agreed.append("calls save_pretrained")
    is_willing = gathering.from_all(ranks, bool(options.get("is_main_process", True)))
    if not any(is_willing):
        return
    saving = Saving(folder, ranks, ranks[is_willing.index(True)])
    state_dict = options.get("state_dict")
    if hugging_face.is_peft_model(model):
        saving.peft_model(model, options)
    elif hugging_face.has_adapters(model):
        prefix = "base_model.model." if options.get("save_peft_format", True) else ""
        saving.adapter(model, state_dict, prefix)
    else:
        names = FileNames(MODEL.stem, options.get("variant"))
        saving.model(model, names, limit, state_dict=state_dict, converts=options.get("save_original_format", True))


def save_pretrained(model: Any, /, *args: Any, **kwargs: Any) -> None:
    """Stands in for a sharded model's `save_pretrained`. All its ranks must call, unless nothing is sharded."""
    options: dict[str, Any] = {}
    is_whole = False
    with suppress(Exception):  # the save will raise it, on every rank
        options = _given_options(model, args, kwargs)
        if hugging_face.has_adapters(model):
            is_whole = holds_whole_adapter(model, options)
        else:
            is_whole = holds_whole_model(model, None, options.get("state_dict"))
    folder = str(options.get("save_directory", "its folder"))
    writes = options.get("is_main_process", True)
    meeting.attend(_ranks(model), folder, is_whole, writes, partial(_save_pretrained, model, args, kwargs))
