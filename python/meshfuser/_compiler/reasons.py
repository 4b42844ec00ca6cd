"""Logs why a call is traced or planned, by comparing it with the last one that was."""

import logging
import os
from collections.abc import Iterator, Mapping

from torch import Tensor

from meshfuser._base.progress import launched_rank

MAX_DIFFERENCES = 4

logger = logging.getLogger("meshfuser")
if (_level := os.environ.get("MESHFUSER_LOG", "").lower()) not in ("", "0"):
    logger.addHandler(_handler := logging.StreamHandler())
    _handler.setFormatter(logging.Formatter(f"meshfuser, rank {launched_rank()}: %(message)s"))
    logger.setLevel(logging.DEBUG if _level == "debug" else logging.INFO)
    logger.propagate = False


def are_logged() -> bool:
    return logger.isEnabledFor(logging.INFO)


def described(x: object) -> str:
    """Describes what a trace or a plan may depend on in an argument."""
    if isinstance(x, list | tuple):
        return f"[{', '.join(map(described, x))}]"
    if isinstance(x, dict):
        return f"{{{', '.join(f'{key!r}: {described(value)}' for key, value in x.items())}}}"
    if not isinstance(x, Tensor):
        return repr(x) if x is None or isinstance(x, int | float | complex | str) else f"a {type(x).__name__}"
    parts = [f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)} on {x.device}"]
    if hasattr(x, "placements"):
        parts.append(f"placed {list(x.placements)}")
    if not x.is_contiguous():
        parts.append(f"with strides {list(x.stride())}")
    if x.requires_grad:
        parts.append("requiring grad")
    return " ".join(parts)


def _differences(before: Mapping[str, str], now: Mapping[str, str]) -> Iterator[str]:
    for name in {**before, **now}:
        if before.get(name) != now.get(name):
            yield f"{name} was {before.get(name, 'absent')} and is now {now.get(name, 'absent')}"


class Reasons:
    """Remembers the last call that needed some work."""

    def __init__(self) -> None:
        self._latest: Mapping[str, str] | None = None

    def log(self, doing: str, facts: Mapping[str, str], cause: str | None = None) -> None:
        """`facts` describe the call. They are compared with the last call's, unless the `cause` is known."""
        latest, self._latest = self._latest, facts
        if latest is None:
            logger.info("%s for the first time", doing)
            return
        differences = list(_differences(latest, facts))[:MAX_DIFFERENCES]
        logger.info(
            "%s again: %s", doing, cause or "; ".join(differences) or "the earlier one does not serve this call"
        )
