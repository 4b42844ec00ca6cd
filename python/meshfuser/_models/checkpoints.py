"""Ordinary safetensors files, of which a rank reads only its part."""

import itertools
import json
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from meshfuser import _dtensors
from meshfuser._models.planning import is_hugging_face
from meshfuser._models.sharded import shard_of, spec_of
from meshfuser._runtime import failures, world
from meshfuser._runtime.agreement import Disagreement

FILE_BYTES = 2 << 30  # the first rank holds one file's tensors at a time
_OLD_SUFFIXES = {"weight": "gamma", "bias": "beta"}
PathLike = str | os.PathLike[str]


def _folder(source: PathLike) -> Path:
    if Path(source).exists():
        return Path(source)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(str(source), allow_patterns=["model*.safetensors*"]))
    except Exception as error:
        raise RuntimeError(f"{source} is neither a folder nor a model on the hub: {error}") from error


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise RuntimeError(f"cannot read {path}: {error}. Download or save it again") from error


def _contents(source: Path, stem: str) -> dict[str, tuple[Path, list[int]]]:
    """By name, each tensor's file and shape."""
    single, index = (
        source if source.is_file() else source / f"{stem}.safetensors",
        source / f"{stem}.safetensors.index.json",
    )
    if not single.exists() and not index.exists():
        raise RuntimeError(f"{source} has neither {single.name} nor {index.name}")
    files = (
        [single]
        if single.exists()
        else [source / Path(name).name for name in set(json.loads(index.read_text())["weight_map"].values())]
    )
    found = {}
    for path in files:
        with _opened(path) as file:
            found.update({name: (path, file.get_slice(name).get_shape()) for name in file.keys()})  # noqa: SIM118
    return found


def _read_into(target: Tensor, path: Path, name: str) -> None:
    """The file is mapped anew for each tensor, so that what was read does not stay resident."""
    spec, local = spec_of(target), shard_of(target).detach()
    with _opened(path) as file:
        if spec is None:
            local.copy_(file.get_tensor(name))
            return
        stored = file.get_slice(name)
        ends = [itertools.pairwise(itertools.accumulate((e - b for b, e in runs), initial=0)) for runs in spec.region]
        for box in itertools.product(
            *(list(zip(runs, here, strict=True)) for runs, here in zip(spec.region, ends, strict=True))
        ):
            local[tuple(slice(*here) for _, here in box)] = stored[tuple(slice(*there) for there, _ in box)]


def _tensors(model: nn.Module) -> list[tuple[Tensor, list[str]]]:
    """Each with its names, of which a tied one has several."""
    found: dict[int, tuple[Tensor, list[str]]] = {}
    for name, x in model.state_dict(keep_vars=True).items():
        if isinstance(x, Tensor):
            found.setdefault(id(x), (x, []))[1].append(name)
    return list(found.values())


class Checkpoint:
    """One that has been found to fit a model. Nothing is read until then."""

    def __init__(self, source: PathLike, model: nn.Module) -> None:
        self.folder = _folder(source)
        stored, prefix = _contents(self.folder, "model"), f"{getattr(model, 'base_model_prefix', '')}."
        self._places: dict[str, tuple[Path, str]] = {}
        for x, names in _tensors(model):
            spellings = [key for name in names for key in (name, name.removeprefix(prefix), prefix + name)]
            spellings += [
                key.removesuffix(new) + old
                for key in spellings
                for new, old in _OLD_SUFFIXES.items()
                if key.endswith(new)
            ]
            key = next((key for key in spellings if key in stored), None)
            if key is None or stored[key][1] != list(x.shape):
                found = f"the shape {stored[key][1]}" if key else f"no such tensor among its {len(stored)}"
                raise RuntimeError(
                    f"the model's {names[0]} has the shape {list(x.shape)}, but {source} has {found}. "
                    "Use that model's config"
                )
            self._places[names[0]] = stored[key][0], key

    def fill(self, model: nn.Module) -> None:
        for x, names in _tensors(model):
            _read_into(x, *self._places[names[0]])


def _optimizer_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    states = [(name, optimizer.state.get(x, {})) for name, x in model.named_parameters()]
    return {f"{name}/{key}": x for name, state in states for key, x in state.items() if isinstance(x, Tensor)}


def _fill_optimizer(
    optimizer: torch.optim.Optimizer, model: nn.Module, stored: Mapping[str, tuple[Path, list[int]]]
) -> None:
    parameters = dict(model.named_parameters())
    for key, (path, shape) in stored.items():
        name, _, field = key.rpartition("/")
        if name in parameters and shape and shape == list(parameters[name].shape):
            state = optimizer.state[parameters[name]]
            _read_into(state.setdefault(field, torch.empty_like(parameters[name])), path, key)
        elif name in parameters:
            with _opened(path) as file:
                optimizer.state[parameters[name]][field] = file.get_tensor(key).clone()


def load(model: nn.Module, source: PathLike, optimizer: torch.optim.Optimizer | None = None) -> None:
    """Overwrites the model's values, and the optimizer's state, from a folder or a hub name."""
    ranks = _dtensors.ranks_among(list(model.parameters()))
    with failures.together(ranks) as agreed:
        agreed.append("loads a model and an optimizer" if optimizer else "loads a model")
        checkpoint = Checkpoint(source, model)
        stored = _contents(checkpoint.folder, "optimizer") if optimizer else {}
    with failures.together(ranks):
        checkpoint.fill(model)
        if optimizer:
            _fill_optimizer(optimizer, model, stored)


def _on_first_rank(what: str, action: Callable[[], object]) -> None:
    """Every rank waits for it, and raises if it failed."""
    job = world.world()
    try:
        with failures.together(job.everyone) as agreed:
            agreed.append("saves a model")
            if job.rank == 0:
                action()
    except Exception as error:
        cause = error if isinstance(error, Disagreement) else f"{type(error).__name__}: {error}"
        raise RuntimeError(f"could not {what}: {cause}. What was there before is unchanged") from error


def _stage(tensors: Mapping[str, Tensor], stem: str, staging: Callable[[], Path], what: str) -> None:
    """Several files get names of their own, so that replacing the index switches to all of them at once."""
    from safetensors.torch import save_file

    batches: list[list[str]] = [[]]
    for name, x in tensors.items():
        if batches[-1] and x.nbytes + sum(tensors[other].nbytes for other in batches[-1]) > FILE_BYTES:
            batches.append([])
        batches[-1].append(name)
    tag, files = uuid.uuid4().hex[:8], {}
    for number, names in enumerate(batches, 1):
        file = (
            f"{stem}.safetensors" if len(batches) == 1 else f"{stem}-{tag}-{number:05}-of-{len(batches):05}.safetensors"
        )
        wholes = {}
        for name in names:
            x = tensors[name].detach()
            whole = x.full_tensor() if hasattr(x, "full_tensor") else x
            if world.world().rank == 0:
                wholes[name], files[name] = whole.to("cpu", copy=whole is x).contiguous(), file
        _on_first_rank(what, lambda wholes=wholes, file=file: save_file(wholes, staging() / file, {"format": "pt"}))  # type: ignore[misc]
    if len(batches) > 1:
        index = json.dumps({"metadata": {"total_size": sum(x.nbytes for x in tensors.values())}, "weight_map": files})
        _on_first_rank(what, lambda: (staging() / f"{stem}.safetensors.index.json").write_text(index))


def _publish(staging: Path, folder: Path, stems: list[str]) -> None:
    names = sorted(
        (path.name for path in staging.iterdir()), key=lambda name: name.startswith(tuple(f"{x}." for x in stems))
    )
    for name in names:
        with (staging / name).open("rb") as file:
            os.fsync(file.fileno())
    for name in names:
        os.replace(staging / name, folder / name)
    for stem in stems:
        for pattern in (".safetensors", ".safetensors.index.json", "-*-of-*.safetensors"):
            for stale in (path for path in folder.glob(stem + pattern) if path.name not in names):
                stale.unlink()


def save(model: nn.Module, folder: PathLike, optimizer: torch.optim.Optimizer | None = None) -> None:
    """Every rank must call it. The first writes whole tensors under their own names, and a Hugging Face config."""
    folder, what = Path(folder), f"save to {folder}"
    parts = {"model": {names[0]: x for x, names in _tensors(model)}}
    parts |= {"optimizer": _optimizer_state(model, optimizer)} if optimizer else {}
    scratch: list[tempfile.TemporaryDirectory[str]] = []

    def staging() -> Path:
        if not scratch:
            folder.mkdir(parents=True, exist_ok=True)
            scratch.append(tempfile.TemporaryDirectory(prefix=".saving-", dir=folder))
        return Path(scratch[0].name)

    def finish(model: Any = model) -> None:
        if is_hugging_face(model):
            model.config.architectures, model.config.dtype = [type(model).__name__], model.dtype
            for config in [model.config, *([model.generation_config] if model.can_generate() else [])]:
                config.save_pretrained(staging())
        _publish(staging(), folder, list(parts))
        scratch.pop().cleanup()  # before the other ranks go on

    try:
        for stem, tensors in parts.items():
            _stage(tensors, stem, staging, what)
        _on_first_rank(what, finish)
    finally:
        for directory in scratch:
            directory.cleanup()
