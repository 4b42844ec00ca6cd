"""Writes a set of safetensors files into a hidden folder. Any rank may write some, and one then names them all."""

import json
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypedDict

import safetensors.torch
import torch
from torch import Tensor

from meshfuser._models.checkpoints import files
from meshfuser._models.checkpoints.files import FileNames
from meshfuser._models.checkpoints.staging import listed_shards, sync


class WrittenFile(TypedDict):
    position: list[int]  # its batch, and its number among its writer's files
    tensors: list[str]
    size: int
    metadata: dict[str, str]


class SetWriter:
    """Serves one rank. Its files have hidden names until `finish`, which needs those of all ranks."""

    def __init__(self, staging: Path, names: FileNames, metadata: Mapping[str, str]) -> None:
        self.staging = staging
        self.written: list[WrittenFile] = []  # by this rank
        self._names = names
        self._metadata = {"format": "pt", files.FORMAT_KEY: str(files.FORMAT), **metadata}

    def _path(self, file: WrittenFile) -> Path:
        return self.staging / f".{self._names.stem}-{'-'.join(map(str, file['position']))}"

    def _flush(self, batch: int, tensors: Sequence[tuple[str, Tensor]]) -> None:
        file = WrittenFile(
            position=[batch, len(self.written)],
            tensors=[name for name, _ in tensors],
            size=sum(x.nbytes for _, x in tensors),
            metadata=self._metadata | {files.DIGEST_KEY: files.digest_of(dict(tensors))},
        )
        safetensors.torch.save_file(dict(tensors), self._path(file), file["metadata"])
        sync(self._path(file))  # no other host could do it
        self.written.append(file)

    def write(self, batch: int, tensors: Iterable[tuple[str, Tensor]], limit: int) -> None:
        """Writes a batch of CPU tensors as a file, or as several if they exceed `limit` bytes."""
        pending: list[tuple[str, Tensor]] = []
        storages: set[int] = set()
        size = 0
        for name, x in tensors:
            if pending and size + x.nbytes > limit:
                self._flush(batch, pending)
                pending = []
                size = 0
            # safetensors refuses tensors that share memory, and a view would keep all of its base alive.
            storage = x.untyped_storage()
            is_shared = storage.data_ptr() in storages or storage.nbytes() > x.nbytes
            storages.add(storage.data_ptr())
            is_plain = type(x) is Tensor and x.is_contiguous() and not (is_shared or x.is_conj() or x.is_neg())
            pending.append((name, x if is_plain else x.clone(memory_format=torch.contiguous_format)))
            size += x.nbytes
        self._flush(batch, pending)

    def _can_take(self, names: Sequence[str], written: Sequence[WrittenFile]) -> bool:
        """Tells whether the shards can have these names without overwriting a file that has other contents."""
        if len(names) != len(written):
            return False
        for name, file in zip(names, written, strict=True):
            path = self.staging.parent / name
            try:
                if path.exists() and files.read_metadata(path) != file["metadata"]:
                    return False
            except RuntimeError:
                return False
        return True

    def _shard_names(self, written: Sequence[WrittenFile]) -> list[str]:
        """Keeps the folder's names if nothing has changed, since a replica that saved the same may be reading them."""
        current = sorted(filter(self._names.is_shard, listed_shards(self.staging.parent / self._names.index)))
        for names in (current, self._names.shards(len(written))):
            if self._can_take(names, written):
                return names
        return self._names.shards(len(written), f"-{uuid.uuid4().hex[:8]}")

    def finish(self, written: Sequence[WrittenFile]) -> str:
        """Gives the files of all ranks their names and an index, and returns their digest."""
        written = sorted(written, key=lambda file: file["position"])
        names = [self._names.single] if len(written) == 1 else self._shard_names(written)
        shards: dict[str, str] = {}
        for file, name in zip(written, names, strict=True):
            files.read_metadata(self._path(file))  # it raises unless all of another host's file has arrived
            self._path(file).rename(self.staging / name)
            for tensor in file["tensors"]:
                if tensor in shards:
                    raise RuntimeError(f"two tensors would be stored as {tensor}. Pass save_original_format=False")
                shards[tensor] = name
        if len(names) > 1:
            index = {"metadata": {"total_size": sum(file["size"] for file in written)}, "weight_map": shards}
            (self.staging / self._names.index).write_text(json.dumps(index, indent=2) + "\n")
        return files.sum_of_digests(file["metadata"][files.DIGEST_KEY] for file in written)
