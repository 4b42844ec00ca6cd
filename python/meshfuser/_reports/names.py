"""Says once what holds for every layer."""

import re
from collections.abc import Sequence

from meshfuser._core import Val


def pattern(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)


def by_pattern(vals: Sequence[Val]) -> dict[str, Val]:
    """One of each set of values that differ only in a layer's number, under a name such as "h.*.weight (12)"."""
    alike: dict[tuple[str, str], list[Val]] = {}
    for val in vals:
        alike.setdefault((pattern(val.name), val.type), []).append(val)
    return {f"{name} ({len(same)})" if len(same) > 1 else same[0].name: same[0] for (name, _), same in alike.items()}
