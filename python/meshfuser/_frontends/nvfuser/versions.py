"""Names the nvFuser releases whose APIs meshfuser follows."""

import operator
from collections.abc import Callable
from typing import Any

from packaging.version import InvalidVersion, Version

CLASS_API, DIRECT_API = "0.2.24", "0.2.36"


def _by_number(compare: Callable[[Any, Any], bool]) -> Callable[[str, object], bool]:
    def method(self: str, other: object) -> bool:
        try:
            return compare(*(Version(Version(str(side)).public) for side in (self, other)))
        except InvalidVersion:
            return NotImplemented

    return method


class VersionString(str):
    """Compares as a version number and not as text, ignoring any +suffix."""

    __hash__ = str.__hash__


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(VersionString, f"__{_name}__", _by_number(getattr(operator, _name)))


def version() -> str:
    """Gives the nvFuser release that scripts should take meshfuser for. Its own is `meshfuser.__version__`."""
    return VersionString(DIRECT_API)
