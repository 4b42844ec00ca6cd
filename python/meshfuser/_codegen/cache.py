"""Compiled kernels on disk. Any number of processes may share the folder."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from meshfuser._codegen.kernel import Launch


def cache_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("MESHFUSER_CACHE_DIR") or caches / "meshfuser").absolute()


def binaries(
    launches: Sequence[Launch], toolchain: str, suffix: str, build: Callable[[Sequence[Launch], Path], None]
) -> dict[str, Path]:
    """By name, a file that defines each function. One call of `build` makes all that are missing.

    `toolchain` is everything besides a function's own text that its binary depends on.
    """
    cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = cache_folder() / hashlib.sha256(toolchain.encode()).hexdigest()[:16]
    folder.mkdir(mode=0o700, exist_ok=True)
    paths = {launch.name: folder / f"{launch.name}{suffix}" for launch in launches}
    missing = {launch.name: launch for launch in launches if not paths[launch.name].exists()}
    if missing:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = Path(scratch, f"built{suffix}")
            build(list(missing.values()), built)
            for name in missing:
                _publish(built, paths[name])
    return paths


def _publish(built: Path, path: Path) -> None:
    """Other processes see all of the file or none of it."""
    staged = built.with_name(path.name)
    try:
        os.link(built, staged)
    except OSError:  # a file system without hard links
        shutil.copy(built, staged)
    os.replace(staged, path)
