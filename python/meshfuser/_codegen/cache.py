"""Compiled kernels and plans on disk. Any processes and hosts may share the folder, and nothing depends on it.

A file is a checksum, a line with the keys of its kernels, and a binary. It has a hard link under each of those keys.
"""

import hashlib
import os
import re
import stat
import time
import uuid
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from meshfuser._codegen.kernel import Function
from meshfuser._codegen.sharing import ranks_on_host, take_turns

DEFAULT_MEGABYTES = 256
_OURS = re.compile(r"[0-9a-f]{32}\.(kernel|plan|partial)")  # the folder may hold other files, which are never touched
_WORTH_A_COMPILER = 2000  # characters of source, which take longer to compile than the headers do
_ABANDONED_SECONDS = 600
_written_since_pruning: dict[Path, int] = {}


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("MESHFUSER_CACHE_DIR") or Path(caches, "meshfuser")).absolute()


def _limit() -> float:
    text = os.environ.get("MESHFUSER_CACHE_MB") or str(DEFAULT_MEGABYTES)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e6
    raise RuntimeError(f"MESHFUSER_CACHE_MB is {text!r}. Set it to a number of megabytes")


@cache
def _do_without(folder: Path, reason: str) -> None:
    warnings.warn(
        f"meshfuser keeps no new kernels in {folder}: {reason}. They will be compiled again by each process. "
        "MESHFUSER_CACHE_DIR names another folder",
        stacklevel=1,
    )


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _usable_folder() -> Path | None:
    folder = cache_folder()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(folder.stat()):
            return folder
        _do_without(folder, "other users can write to it, so none are loaded from it either. Run `chmod go-w` on it")
    except OSError as error:
        _do_without(folder, str(error.strerror))
    return None


def _read(folder: Path, key: str, suffix: str = "kernel") -> tuple[list[str], bytes] | None:
    """Gives the keys and the binary of an intact entry. It checks the open file, so no swap of paths can fool it."""
    with suppress(OSError), open(os.open(folder / f"{key}.{suffix}", os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        if _is_private(status) and stat.S_ISREG(status.st_mode):
            checksum, rest = file.read(32), file.read()
            keys, _, binary = rest.partition(b"\n")
            if hashlib.sha256(rest).digest() == checksum and key.encode() in keys.split():
                with suppress(OSError):
                    os.utime(file.fileno())  # the least recently used go first
                return keys.decode().split(), binary
    return None


def _write(folder: Path, keys: Sequence[str], binary: bytes, suffix: str) -> int:
    """Writes an entry under each key, so that others see all of it or none, and gives the bytes that it took."""
    rest = " ".join(keys).encode() + b"\n" + binary
    content = hashlib.sha256(rest).digest() + rest
    first = folder / f"{keys[0]}.{suffix}"
    taken = 0
    for key in keys:
        unfinished = folder / f"{uuid.uuid4().hex}.partial"
        try:
            with suppress(OSError):  # some file systems have no hard links
                if taken:
                    os.link(first, unfinished)
            if not unfinished.exists():
                with open(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    taken += file.write(content)
            os.replace(unfinished, folder / f"{key}.{suffix}")
        finally:
            with suppress(OSError):
                unfinished.unlink()
    return taken


def _prune(folder: Path, limit: float) -> None:
    entries = []
    for entry in (entry for entry in os.scandir(folder) if _OURS.fullmatch(entry.name)):
        with suppress(OSError):  # another process may be pruning too
            status = entry.stat()
            if not entry.name.endswith(".partial"):
                entries.append((status.st_mtime, status.st_size / max(status.st_nlink, 1), entry.path))
            elif status.st_mtime < time.time() - _ABANDONED_SECONDS:
                os.unlink(entry)
    for _, size, path in sorted(entries, reverse=True):
        if (limit := limit - size) < 0:
            Path(path).unlink(missing_ok=True)


def _store(folder: Path, keys: Sequence[str], binary: bytes, suffix: str = "kernel") -> None:
    limit = _limit()
    try:
        # Looking over the folder takes a while, so it is left with room for the next few writes.
        written = _written_since_pruning.get(folder, int(limit)) + _write(folder, keys, binary, suffix)
        if is_due := written >= limit / 16:
            _prune(folder, limit * 15 / 16)
        _written_since_pruning[folder] = 0 if is_due else written
    except OSError as error:
        _do_without(folder, str(error.strerror))


def read_plan(key: str) -> bytes | None:
    folder = _usable_folder()
    entry = _read(folder, key, "plan") if folder else None
    return entry[1] if entry else None


def write_plan(key: str, content: bytes) -> None:
    if folder := _usable_folder():
        _store(folder, [key], content, "plan")


def _length(functions: Sequence[Function]) -> int:
    return sum(len(function.definition) for function in functions)


def _batches(functions: Sequence[Function], jobs: int) -> list[list[Function]]:
    """Shares functions out among compilers that run side by side, where each has enough to do."""
    count = max(1, min(jobs, len(functions), _length(functions) // _WORTH_A_COMPILER))
    batches: list[list[Function]] = [[] for _ in range(count)]
    for function in sorted(functions, key=lambda function: -len(function.definition)):
        min(batches, key=_length).append(function)
    return batches


def _started(pool: ThreadPoolExecutor, task: Callable[[], bytes]) -> Callable[[], bytes]:
    """Gives a function that returns the task's result."""
    try:
        return pool.submit(task).result
    except RuntimeError:  # pools take no work once the main thread has ended, though the user's threads go on
        return task


def binaries(
    functions: Sequence[Function], toolchain: str, build: Callable[[Sequence[Function]], bytes], jobs: int = 1
) -> dict[str, bytes]:
    """Gives, by name, a binary that defines each function. Up to `jobs` parallel calls of `build` make the missing.

    `toolchain` is everything besides a function's own text that its binary depends on.
    """
    prefix = hashlib.sha256(toolchain.encode()).hexdigest()
    folder = _usable_folder()
    keys = {function.name: hashlib.sha256((prefix + function.name).encode()).hexdigest()[:32] for function in functions}
    found: dict[str, bytes] = {}

    def lacking(some: Sequence[Function]) -> list[Function]:
        for key in (keys[function.name] for function in some):
            if folder and key not in found and (entry := _read(folder, key)):
                found.update(dict.fromkeys(*entry))
        return list({keys[x.name]: x for x in some if keys[x.name] not in found}.values())

    def make(some: Sequence[Function]) -> None:
        if not (missing := lacking(some)):
            return
        first, *others = batches = _batches(missing, jobs)
        # An unnamed pool would shift the names of the user's later ones, by which ranks pair their threads.
        with ThreadPoolExecutor(jobs, thread_name_prefix="meshfuser compiler") as pool:
            elsewhere = [_started(pool, partial(build, batch)) for batch in others]
            built = [build(first), *(finish() for finish in elsewhere)]
        for batch, binary in zip(batches, built, strict=True):
            batch_keys = [keys[function.name] for function in batch]
            found.update(dict.fromkeys(batch_keys, binary))
            if folder:
                _store(folder, batch_keys, binary)

    missing = lacking(functions)
    if folder and (count := min(ranks_on_host(), _length(missing) // _WORTH_A_COMPILER)) > 1:
        shares = [[x for x in missing if int(keys[x.name], 16) % count == number] for number in range(count)]
        take_turns(folder, [partial(make, share) for share in shares])
    make(missing)
    return {name: found[key] for name, key in keys.items()}
