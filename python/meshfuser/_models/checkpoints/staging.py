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
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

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


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def listed_shards(index: Path) -> set[str]:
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
    sync(folder)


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
        in_use = {shard for index in folder.glob("*.index*.json") for shard in listed_shards(index)}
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


def _publish(staging: Path, sets: list[FileNames]) -> None:
    folder = staging.parent
    shards = {
        shard
        for names in sets
        for shard in listed_shards(folder / names.index) | listed_shards(staging / names.index)
        if names.is_shard(shard)
    }
    (staging / _JOURNAL).write_text(json.dumps(sorted(shards)))
    entries = {staging / name for names in sets for name in (names.single, names.index)}
    paths = [path for path in sorted(staging.rglob("*")) if path.is_file()]
    for path in [*paths, staging]:
        sync(path)
    for path in paths:
        if path not in entries and path.name != _JOURNAL:
            target = folder / path.relative_to(staging)
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(path, target)
    sync(folder)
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
