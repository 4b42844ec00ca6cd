"""Decides where a training step uses sequence parallelism, and how many layers it recomputes to fit its memory."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor, nn

from meshfuser._core import Layout
from meshfuser._frontends.pytorch.calls import CompiledCall
from meshfuser._frontends.pytorch.trace import Outputs
from meshfuser._models.data_parallel.axes import Axes
from meshfuser._models.data_parallel.members import layers
from meshfuser._models.forecast import Forecast, forecast
from meshfuser._models.spec import spec_of
from meshfuser._search.costs import MACHINES

WORTHWHILE = 0.97  # of a step's time
MANY_TOKENS = 4096  # with fewer, the latency of more collectives outweighs what sequence parallelism saves
ATTEMPTS = 4  # each traces the model again, so it adds at least this part of the layers


def outermost_layers(model: nn.Module) -> list[nn.Module]:
    found = layers(model)
    return [x for path, x in found.items() if not any(path.startswith(f"{other}.") for other in found)]


def revised(
    outputs: Outputs, predict: Callable[[bool], Forecast], limit: float, model: nn.Module, axes: Axes
) -> Outputs | None:
    """Gives a better way to trace a step, if there is one. `predict` is told whether sequences are sharded."""
    found = predict(outputs.shards_sequences)
    if len(axes.replica.ranks) > 1 and not outputs.shards_sequences:
        other = predict(True)
        if other.seconds < WORTHWHILE * found.seconds or (limit < found.peak and other.peak < found.peak):
            return replace(outputs, shards_sequences=True)
    if found.peak <= limit:
        return None
    every, count = outermost_layers(model), len(outputs.recomputed)
    if count >= len(every):
        return None
    # Each layer that is left saves at most its share of the working memory.
    share = (found.peak - limit) / max(found.working, 1)
    count += max(math.ceil(share * (len(every) - count)), -(-len(every) // ATTEMPTS))
    return replace(outputs, recomputed=frozenset(map(id, every[:count])))


class Budget:
    """Checks each training call that is larger than all before it. A replica's ranks have one batch, and so agree."""

    def __init__(self, model: nn.Module, axes: Axes, limit: float) -> None:
        self._model, self._axes, self._limit = model, axes, limit
        self._largest = -1  # the most elements that an argument of a checked call has had
        self._has_warned = False

    def _is_in_doubt(self, size: int) -> bool:
        if self._limit < math.inf:
            return size > self._largest
        return len(self._axes.replica.ranks) > 1 and size >= max(MANY_TOKENS, 2 * self._largest)

    def revised(self, outputs: Outputs, call: CompiledCall, arguments: list[Tensor]) -> Outputs | None:
        """Gives what a call must be traced with instead, if it could be faster or would not fit."""
        if not torch.is_grad_enabled() or call.trace.backward.error:
            return None
        size = max((math.prod(x.shape) for x in arguments), default=0)
        if not self._is_in_doubt(size) or not any(result.requires_grad for result in call.trace.results):
            return None
        whole, device = Layout(self._axes.mesh), call.compiled.device
        stored = [(x, spec.layout if (spec := spec_of(x)) else whole) for x in self._model.parameters()]
        predict = cache(partial(forecast, call.trace, call.sizes, stored, self._axes, device, MACHINES[device.type]))
        if better := revised(outputs, predict, self._limit, self._model, self._axes):
            return better
        if (found := predict(outputs.shards_sequences)).peak > self._limit and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"a training step is expected to take {found.peak:,} bytes with AdamW, even with every layer "
                f"recomputed, and memory_limit is {self._limit:,.0f}. Use smaller batches or more ranks",
                stacklevel=1,
            )
        self._largest = size
        return None
