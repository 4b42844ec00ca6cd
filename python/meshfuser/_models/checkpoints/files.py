"""Reads a set of safetensors files: one alone, or an index and its shards. docs/checkpoints.md gives the format."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from meshfuser._base import _torch
from meshfuser._models.checkpoints.deferred import Deferred, Region, copy_region

FORMAT = 2
# The keys of a file's metadata. Files of format 1, and those of other programs, have none of them.
FORMAT_KEY = "meshfuser.format"
DIGEST_KEY = "meshfuser.digest"
WEIGHTS_KEY = "meshfuser.weights"


@dataclass(frozen=True)
class FileNames:
    """Names the files of one set as transformers does."""

    stem: str
    variant: str | None = None

    @property
    def _suffix(self) -> str:
        return f".{self.variant}" if self.variant else ""

    @property
    def single(self) -> str:
        return f"{self.stem}{self._suffix}.safetensors"

    @property
    def index(self) -> str:
        return f"{self.stem}.safetensors.index{self._suffix}.json"

    def shards(self, count: int, tag: str = "") -> list[str]:
        return [f"{self.stem}{self._suffix}{tag}-{i:05}-of-{count:05}.safetensors" for i in range(1, count + 1)]

    def is_shard(self, name: str) -> bool:
        pattern = re.escape(self.stem + self._suffix) + r"(-[0-9a-f]{8})?-\d{5}-of-\d{5}\.safetensors"
        return re.fullmatch(pattern, name) is not None

    def entry(self, folder: Path) -> Path | None:
        """Finds the file that a reader starts from. As in transformers, a single file hides an index."""
        return next((folder / name for name in (self.single, self.index) if (folder / name).exists()), None)


MODEL = FileNames("model")
OPTIMIZER = FileNames("optimizer")


def sum_of_digests(digests: Iterable[str]) -> str:
    """Combines digests so that neither their order nor their grouping into files matters."""
    return f"{sum(int(digest, 16) for digest in digests) % (1 << 256):064x}"


def digest_of(tensors: Mapping[str, Tensor]) -> str:
    """Identifies contiguous CPU tensors by their names, dtypes, shapes and values."""
    digests = []
    for name, x in tensors.items():
        digest = hashlib.sha256(f"{name} {x.dtype} {list(x.shape)}".encode())
        digest.update(x.as_strided([x.numel()], [1]).view(torch.uint8).numpy().data)
        digests.append(digest.hexdigest())
    return sum_of_digests(digests)


def read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise RuntimeError(f"cannot read {path} as JSON: {error}. Download or save it again") from error
    if not isinstance(contents, dict):
        raise RuntimeError(f"{path} must hold a JSON object. Download or save it again")
    return contents


def read_index(path: Path) -> dict[str, str]:
    """Gives the name of each tensor's shard."""
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise RuntimeError(f'{path} has no "weight_map" from tensors to files. Download or save it again')
    return {tensor: Path(shard).name for tensor, shard in shards.items()}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not path.exists():
        raise RuntimeError(f"the checkpoint's file {path} is missing. Download or save it again")
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise RuntimeError(f"cannot read {path}: {error}. Download or save it again") from error


def read_metadata(path: Path) -> dict[str, str]:
    with _opened(path) as file:
        return file.metadata() or {}


def _deferred(path: Path, name: str, mapped: Tensor, metadata: dict[str, str]) -> Deferred:
    def copy(region: Region, out: Tensor) -> None:
        with _opened(path) as file:  # it is mapped anew each time, so that what was read does not stay resident
            if (file.metadata() or {}) != metadata:
                raise RuntimeError(f"{path} was replaced while it was being read. Load it again")
            copy_region(file.get_tensor(name), region, out)

    return Deferred(mapped.shape, mapped.dtype, copy)


class FileSet:
    """Holds the tensors of a set of files. Only their headers are read at first.

    `digest` identifies them, and `weights` is the digest of the weights that an optimizer's state belongs to. Both are
    None where the files do not say.
    """

    def __init__(self, entry: Path, folder: Path | None = None) -> None:
        self.entry = entry
        self.tensors: dict[str, Deferred] = {}
        index = read_index(entry) if entry.suffix == ".json" else None
        paths = [entry] if index is None else [(folder or entry.parent) / name for name in sorted({*index.values()})]
        headers = [self._add(path, index or {}) for path in paths]
        digests = [header[DIGEST_KEY] for header in headers if DIGEST_KEY in header]
        self.digest = sum_of_digests(digests) if digests else None
        owners = {header.get(WEIGHTS_KEY) for header in headers}
        if len(owners) > 1:
            raise RuntimeError(f"the shards that {entry} lists come from different saves")
        self.weights = next(iter(owners), None)

    def _add(self, path: Path, index: Mapping[str, str]) -> dict[str, str]:
        with _opened(path) as file:
            metadata = file.metadata() or {}
            if (version := metadata.get(FORMAT_KEY, str(FORMAT))) != str(FORMAT):
                raise RuntimeError(f"{path} has format {version}, but this meshfuser reads 1 to {FORMAT}. Upgrade it")
            for name in file.keys():  # noqa: SIM118
                if index.get(name, path.name) == path.name:
                    own_name = name.removeprefix(f"{_torch.COMPILED_MODULE}.")
                    self.tensors[own_name] = _deferred(path, name, file.get_tensor(name), metadata)
        return metadata
