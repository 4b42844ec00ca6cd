"""Deals the batches of a data loader to the replicas, so that together they see each sample once.

In each round every replica gets one batch. The last round may have too few: of 10 samples in batches of 3, three
replicas get 3, 3 and 3, and then 1, 0 and 0. Since all must call the model, a replica with no batch repeats the
round's first one, which then counts for nothing.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from accelerate.data_loader import SeedableRandomSampler
from accelerate.state import GradientState
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler
from transformers.trainer_pt_utils import find_batch_size

from meshfuser._models.trainer.replicas import Replicas

# What a loader of dealt indices takes over from the user's.
_OPTIONS = "num_workers collate_fn pin_memory timeout worker_init_fn multiprocessing_context generator prefetch_factor"


@dataclass(frozen=True)
class Round:
    sizes: list[int]  # the number of samples that count, for each replica
    is_last: bool


def _dealt(
    batches: Iterable[Any], size_of: Callable[[Any], int], replicas: Replicas, drops_last: bool
) -> Iterator[tuple[Any, Round]]:
    """Gives this replica's batch of each round."""
    remaining = iter(batches)

    def take() -> list[Any]:
        taken = list(itertools.islice(remaining, replicas.count))
        return [] if drops_last and len(taken) < replicas.count else taken

    following = take()
    while current := following:
        following = take()
        sizes = [*map(size_of, current), *[0] * (replicas.count - len(current))]
        yield current[replicas.index if replicas.index < len(current) else 0], Round(sizes, not following)


class DealtLoader(DataLoader[Any]):
    """Gives one replica's batches of `source`. `round` describes the latest.

    Where batches are lists of indices, a replica loads only its own. Otherwise each reads all, and keeps its own.
    """

    remainder = -1  # accelerate reads this and the next of the active loader
    end_of_dataloader = False

    def __init__(
        self, source: DataLoader[Any], replicas: Replicas, place: Callable[[Any], Any], seed: int | None
    ) -> None:
        self._source = source
        self._replicas = replicas
        self._place = place
        self._has_indices = source.batch_sampler is not None and not isinstance(source.dataset, IterableDataset)
        self._drops_last = getattr(source.batch_sampler, "drop_last", False)
        self.full_size = getattr(source.batch_sampler, "batch_size", None)
        self._batches: Any = source.batch_sampler if self._has_indices else source
        if seed is not None and type(self._batches) is BatchSampler and type(source.sampler) is RandomSampler:
            # As in accelerate, an epoch's order then depends only on the seed and its number.
            old = source.sampler
            sampler = SeedableRandomSampler(old.data_source, old.replacement, old.num_samples, data_seed=seed)
            self._batches = BatchSampler(sampler, self._batches.batch_size, self._drops_last)
        self._pending: deque[Round] = deque()  # workers load ahead
        self.round = Round([], is_last=False)
        self.rounds_to_skip = 0  # in the next pass
        self.samples_dealt = 0  # in this pass, to all replicas
        options = {name: getattr(source, name) for name in [*_OPTIONS.split(), "persistent_workers"]}
        if self._has_indices:
            options["batch_sampler"] = _Indices(self._own_indices)
        super().__init__(source.dataset, **options)

    def _rounds(self, size_of: Callable[[Any], int]) -> Iterator[tuple[Any, Round]]:
        skipped, self.rounds_to_skip = self.rounds_to_skip, 0
        return itertools.islice(_dealt(self._batches, size_of, self._replicas, self._drops_last), skipped, None)

    def _own_indices(self) -> Iterator[list[int]]:
        self._pending.clear()
        for indices, dealt in self._rounds(len):
            self._pending.append(dealt)
            yield indices

    def _own_batches(self) -> Iterator[tuple[Any, Round]]:
        if self._has_indices:
            return ((batch, self._pending.popleft()) for batch in super().__iter__())
        return self._rounds(lambda batch: find_batch_size(batch) or self._source.batch_size or 1)

    def __iter__(self) -> Any:
        self.samples_dealt = 0
        state = GradientState()
        state._add_dataloader(self)
        try:
            for batch, dealt in self._own_batches():
                self.round = dealt
                self.end_of_dataloader = dealt.is_last
                self.samples_dealt += sum(dealt.sizes)
                yield self._place(batch)
        finally:
            state._remove_dataloader(self)

    def __len__(self) -> int:
        rounds, rest = divmod(len(self._batches), self._replicas.count)
        return rounds + (rest > 0 and not self._drops_last)

    def set_epoch(self, epoch: int) -> None:
        for part in (self._batches, getattr(self._batches, "sampler", None), self.dataset):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(epoch)


@dataclass
class _Indices:
    """Makes a batch sampler of a generator function."""

    generate: Callable[[], Iterator[list[int]]]

    def __iter__(self) -> Iterator[list[int]]:
        return self.generate()
