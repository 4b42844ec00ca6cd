"""Finds the weights that a path or a hub name stands for, and downloads them if need be."""

import functools
import os
import re
import warnings
from pathlib import Path
from typing import Any

from torch import nn

from meshfuser._models import hugging_face
from meshfuser._models.checkpoints.files import MODEL, FileNames, read_index, read_json

PathLike = str | os.PathLike[str]
_OTHER_FORMATS = {
    ".bin": "Pickled weights are not read: convert them with transformers' from_pretrained and save_pretrained",
    ".gguf": "GGUF files are quantized, and cannot be read. Use the unquantized model",
    ".safetensors": "To read another file, pass its own path, or that of its index",
}


def stored_config(folder: Path) -> dict[str, Any]:
    return read_json(folder / "config.json") if (folder / "config.json").is_file() else {}


def is_hub_name(name: str) -> bool:
    """Tells whether a model on the hub could have this name."""
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) is not None


def _config_revision(name: str, model: Any) -> str | None:
    """Finds the revision of a hub model that `model`'s config came from.

    Later releases of transformers do not record it. But reading the config has put that revision into the cache.
    """
    from huggingface_hub import CacheNotFound, scan_cache_dir

    if commit := hugging_face.config_commit(model):
        return commit
    try:
        repos = [repo for repo in scan_cache_dir().repos if (repo.repo_type, repo.repo_id) == ("model", name)]
    except CacheNotFound:
        return None
    cached = [x for repo in repos for x in repo.revisions if (x.snapshot_path / "config.json").exists()]
    if len(cached) <= 1:
        return cached[0].commit_hash if cached else None
    labels = sorted(min(x.refs, default=x.commit_hash) for x in cached)
    message = (
        f"the config of {name} may have come from any of the revisions {', '.join(labels)}, and transformers does not "
        f"record which. To choose, pass the folder that huggingface_hub.snapshot_download({name!r}, revision=...) gives"
    )
    if any(x.refs and "main" not in x.refs for x in cached):
        raise RuntimeError(message)
    warnings.warn(f"{message}. Until then, main is used", stacklevel=1)  # the others are likely its earlier states
    return None


def _download(name: str, revision: str | None, sets: list[FileNames]) -> Path:
    """Fetches the configs and these sets of files, all from one commit."""
    from huggingface_hub import is_offline_mode, snapshot_download

    # Some releases ask the hub about a commit even when they are offline.
    download = functools.partial(snapshot_download, name, local_files_only=is_offline_mode())
    patterns = ["config.json", "generation_config.json", *(x for names in sets for x in (names.single, names.index))]
    folder = Path(download(revision=revision, allow_patterns=patterns))
    for names in sets:
        if names.entry(folder) == folder / names.index:
            shards = sorted(set(read_index(folder / names.index).values()))
            download(revision=folder.name, allow_patterns=shards)
    return folder


def local_path(source: PathLike, sets: list[FileNames], model: nn.Module | None = None) -> Path:
    """Gives a path as it is, and for a hub name a folder with these files, in the revision of `model`'s config."""
    if Path(source).exists():
        return Path(source)
    name = os.fspath(source)
    if not is_hub_name(name):
        raise RuntimeError(f"there is no folder {name}")
    revision = _config_revision(name, model) if getattr(model, "name_or_path", None) == name else None
    try:
        return _download(name, revision, sets)
    except Exception as error:
        raise RuntimeError(f"{name} is neither a folder nor a model on the hub: {error}") from error


def weights_entry(path: Path) -> Path:
    """Finds the safetensors file or the index that a model's weights start from."""
    if path.is_file():
        return path
    if chosen := stored_config(path).get("transformers_weights"):
        return path / Path(chosen).name
    if entry := MODEL.entry(path):
        return entry
    problem = f"{path} has neither {MODEL.single} nor {MODEL.index}"
    if (path / "adapter_config.json").exists():
        raise RuntimeError(f"{problem}, but an adapter. Load its base model, and then the adapter with PEFT")
    for suffix, advice in _OTHER_FORMATS.items():
        if others := sorted(path.glob(f"*{suffix}")):
            raise RuntimeError(f"{problem}, but {others[0].name}. {advice}")
    raise RuntimeError(f"{problem}. Only weights in safetensors files are read")
