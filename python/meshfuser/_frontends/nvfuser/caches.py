"""Implements nvFuser's caches of entire fusions. Compiled kernels are shared without them, through the disk."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

from meshfuser._frontends.nvfuser.executors import Fusion, FusionExecutorCache


class LRUCache:
    """Gives equal fusions one executor cache."""

    def __init__(self, max_fusions: int) -> None:
        if max_fusions < 1:
            raise RuntimeError(f"max_fusions must be at least 1, but is {max_fusions}")
        self._limit = max_fusions
        self._entries: dict[Hashable, FusionExecutorCache] = {}
        self._hits: Counter[Hashable] = Counter()
        self._lookups = self._all_hits = 0

    def cache_compile(self, fusion: Fusion) -> FusionExecutorCache:
        key = fusion._identity()
        self._lookups += 1
        if key in self._entries:
            self._hits[key] += 1
            self._all_hits += 1
        self._entries[key] = self._entries.pop(key) if key in self._entries else FusionExecutorCache(fusion)
        if len(self._entries) > self._limit:
            oldest = next(iter(self._entries))
            del self._entries[oldest], self._hits[oldest]
        return self._entries[key]

    def num_fusions(self) -> int:
        return len(self._entries)

    def stats(self) -> str:
        lines = [f"Max Fusions Allowed: {self._limit}", f"Total Fusions: {len(self._entries)}"]
        lines += [f"\t{number} -> {self._hits[key]} hits" for number, key in enumerate(self._entries)]
        rate = self._all_hits / max(self._lookups, 1)
        return "\n".join(
            [*lines, f"Cache Lookups: {self._lookups}", f"Cache Hits: {self._all_hits}", f"Hit Rate: {rate:.0%}\n"]
        )


class LruFusionCache:
    """Decorates a function that returns a FusionDefinition, so that equal ones share what they compile."""

    def __init__(self, max_fusions: int = 16384) -> None:
        self._cache = LRUCache(max_fusions)

    def __call__(self, create: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(create)
        def cached(*args: Any, **kwargs: Any) -> Any:
            fd = create(*args, **kwargs)
            fd.fec = self._cache.cache_compile(fd.fusion)
            return fd

        vars(cached).update(stats=self._cache.stats, num_fusions=self._cache.num_fusions)
        return cached


class FusionCache:
    """Registers the distinct fusions that have been defined through the class API."""

    _instance: ClassVar["FusionCache | None"] = None

    def __init__(self) -> None:
        self._ids: dict[int, int] = {}  # by the hash of a fusion's source, which keeps no fusion alive

    @staticmethod
    def get() -> "FusionCache":
        FusionCache._instance = FusionCache._instance or FusionCache()
        return FusionCache._instance

    @staticmethod
    def reset() -> None:
        FusionCache.get()._ids.clear()

    def _register(self, source: str) -> int:
        return self._ids.setdefault(hash(source), len(self._ids))

    def num_fusions(self) -> int:
        return len(self._ids)

    def stats(self) -> str:
        return f"Total Fusions: {len(self._ids)}\n"


def serialize() -> None:
    """Does nothing, since each kernel goes to the disk cache when it is compiled."""


enable_automatic_serialization = disable_automatic_serialization = serialize
