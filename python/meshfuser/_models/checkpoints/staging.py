"""Replaces a folder's checkpoint so that a kill at any point leaves the old one or the new one, never a mix.

Files are first written to a hidden folder inside it. Shards then move out, under names that the old checkpoint does not
use. One rename or removal switches the weights, and another the optimizer. Between those two, the optimizer that
belongs to the weights is still in the hidden folder, where readers look too. The next save clears up after a kill.
"""

import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from meshfuser._models.checkpoints import files
from meshfuser._models.checkpoints.files import MODEL, OPTIMIZER, FileNames, FileSet

_HIDDEN = ".saving-"
_JOURNAL = ".shards.json"  # lists the shards that a save brings and those that it replaces


def _leftovers(folder: Path) -> list[Path]:
    return sorted(folder.glob(_HIDDEN + "[0-9a-f]" * 16))


def _staged_optimizer(staging: Path, digest: str | None) -> FileSet | None:
    """Gives the optimizer in a hidden folder, if it is complete and belongs to the weights with that digest."""
    with suppress(RuntimeError):
        if (entry := OPTIMIZER.entry(staging)) and (found := FileSet(entry, staging.parent)).weights == digest:
            return found
    return None


def optimizer_for(weights: FileSet) -> FileSet:
    """Finds the optimizer that was saved with these very weights."""
    folder = weights.entry.parent
    entry = OPTIMIZER.entry(folder)
    # The folder's own comes first, since a hidden one may belong to a replica's save that is still going on.
    if entry and (published := FileSet(entry)).weights == weights.digest:
        return published
    for staging in _leftovers(folder):
        if found := _staged_optimizer(staging, weights.digest):
            return found
    if not entry:
        raise RuntimeError(f"{folder} has neither {OPTIMIZER.single} nor {OPTIMIZER.index}. Load the model alone")
    raise RuntimeError(
        f"the optimizer in {entry} was saved with other weights than those in {weights.entry.name}, which a save "
        "without an optimizer may have replaced. Load the model alone, or resume from another folder"
    )


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def _listed_shards(index: Path) -> set[str]:
    try:
        return set(files.read_index(index).values())
    except RuntimeError:
        return set()


def _switch(names: FileNames, staging: Path) -> None:
    """Makes a staged set, whose shards have moved already, the one that readers of the folder find."""
    folder = staging.parent
    if not (entry := names.entry(staging)):
        return
    other = folder / (names.index if entry.name == names.single else names.single)
    if names == OPTIMIZER:  # an old single file would hide the new index, which must then still be staged
        other.unlink(missing_ok=True)
    os.replace(entry, folder / entry.name)
    other.unlink(missing_ok=True)
    _sync(folder)


def _clear(staging: Path) -> None:
    """Ends a save wherever it stopped: its optimizer follows its weights, and shards that no index lists go."""
    folder = staging.parent
    try:
        shards = set(json.loads((staging / _JOURNAL).read_bytes()))
    except (FileNotFoundError, ValueError):
        pass  # nothing has left the hidden folder
    else:
        with suppress(RuntimeError):
            entry = MODEL.entry(folder)
            if entry and OPTIMIZER.entry(staging) and _staged_optimizer(staging, FileSet(entry).digest):
                _switch(OPTIMIZER, staging)
        in_use = {shard for index in folder.glob("*.index*.json") for shard in _listed_shards(index)}
        for shard in shards - in_use:
            (folder / Path(shard).name).unlink(missing_ok=True)
    shutil.rmtree(staging)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Makes saves into one folder take turns, as those of data-parallel replicas must."""
    path = folder / f"{_HIDDEN}lock"
    while True:
        with path.open("a") as file:
            with suppress(OSError):  # some file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            try:
                is_current = os.path.samestat(os.fstat(file.fileno()), path.stat())
            except OSError:
                is_current = False
            if is_current:  # or else the save before this one has removed it
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return


class SetWriter:
    """Writes tensors into a hidden folder, in files of at most `limit` bytes. It holds one file's tensors at a time."""

    def __init__(self, staging: Path, names: FileNames, limit: int, metadata: Mapping[str, str]) -> None:
        self._staging = staging
        self._names = names
        self._limit = limit
        self._metadata = {"format": "pt", files.FORMAT_KEY: str(files.FORMAT), **metadata}
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = 0
        self._total_bytes = 0
        self._file_numbers: dict[str, int] = {}
        self._written: list[dict[str, str]] = []  # each file's metadata

    def add(self, name: str, x: Tensor) -> None:
        if name in self._file_numbers:
            raise RuntimeError(f"two tensors would be stored as {name}. Pass save_original_format=False")
        if self._pending and self._pending_bytes + x.nbytes > self._limit:
            self._flush()
        # safetensors refuses tensors that share memory, and a view would keep all of its base alive.
        self._pending[name] = x.to("cpu", copy=True, memory_format=torch.contiguous_format)
        self._pending_bytes += x.nbytes
        self._total_bytes += x.nbytes
        self._file_numbers[name] = len(self._written)

    def _numbered(self, number: int) -> Path:
        return self._staging / f".{self._names.stem}-{number}"

    def _flush(self) -> None:
        metadata = self._metadata | {files.DIGEST_KEY: files.digest_of(self._pending)}
        safetensors.torch.save_file(self._pending, self._numbered(len(self._written)), metadata)
        self._written.append(metadata)
        self._pending = {}
        self._pending_bytes = 0

    def _can_take(self, names: list[str]) -> bool:
        """Tells whether the shards can have these names without overwriting a file that has other contents."""
        if len(names) != len(self._written):
            return False
        for name, metadata in zip(names, self._written, strict=True):
            path = self._staging.parent / name
            try:
                if path.exists() and files.read_metadata(path) != metadata:
                    return False
            except RuntimeError:
                return False
        return True

    def _shard_names(self) -> list[str]:
        """Keeps the folder's names if nothing has changed, since a replica that saved the same may be reading them."""
        current = sorted(filter(self._names.is_shard, _listed_shards(self._staging.parent / self._names.index)))
        for names in (current, self._names.shards(len(self._written))):
            if self._can_take(names):
                return names
        return self._names.shards(len(self._written), f"-{uuid.uuid4().hex[:8]}")

    def finish(self) -> str:
        """Gives the files their names and an index, and returns their digest."""
        self._flush()
        names = [self._names.single] if len(self._written) == 1 else self._shard_names()
        for number, name in enumerate(names):
            self._numbered(number).rename(self._staging / name)
        if len(names) > 1:
            shards = {tensor: names[number] for tensor, number in self._file_numbers.items()}
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": shards}
            (self._staging / self._names.index).write_text(json.dumps(index, indent=2) + "\n")
        return files.sum_of_digests(metadata[files.DIGEST_KEY] for metadata in self._written)


def _publish(staging: Path, sets: list[FileNames]) -> None:
    folder = staging.parent
    shards = {
        shard
        for names in sets
        for shard in _listed_shards(folder / names.index) | _listed_shards(staging / names.index)
        if names.is_shard(shard)
    }
    (staging / _JOURNAL).write_text(json.dumps(sorted(shards)))
    entries = {staging / name for names in sets for name in (names.single, names.index)}
    paths = [path for path in sorted(staging.rglob("*")) if path.is_file()]
    for path in [*paths, staging]:
        _sync(path)
    for path in paths:
        if path not in entries and path.name != _JOURNAL:
            target = folder / path.relative_to(staging)
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(path, target)
    _sync(folder)
    for names in sets:
        _switch(names, staging)


@contextmanager
def staged(folder: Path, sets: list[FileNames]) -> Iterator[Path]:
    """Gives a hidden folder, whose files replace those of `folder` if the block succeeds. `sets` switch in order."""
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        for leftover in _leftovers(folder):
            _clear(leftover)
        staging = folder / f"{_HIDDEN}{uuid.uuid4().hex[:16]}"
        staging.mkdir()
        try:
            yield staging
            _publish(staging, sets)
        finally:
            _clear(staging)
