"""Chooses the layers whose activations a training step computes again, so that it stays within `memory_limit`."""

import math
import warnings

import torch
from torch import Tensor, nn

from meshfuser._core import Layout
from meshfuser._frontends.pytorch.calls import CompiledCall
from meshfuser._models.data_parallel.axes import Axes
from meshfuser._models.data_parallel.members import layers
from meshfuser._models.forecast import Forecast, forecast
from meshfuser._models.spec import spec_of
from meshfuser._search.costs import MACHINES


class Budget:
    """The ranks of a replica have the same batches, and so decide alike. The number of layers only ever grows."""

    def __init__(self, model: nn.Module, axes: Axes, limit: float) -> None:
        self._model, self._axes, self._limit = model, axes, limit
        self._count = 0
        self._largest = -1  # the most elements that the arguments of a checked call have had
        self._has_warned = False

    def _layers(self) -> list[nn.Module]:
        """Lists the outermost ones, first to last."""
        found = layers(self._model)
        return [x for path, x in found.items() if not any(path.startswith(f"{other}.") for other in found)]

    @property
    def recomputed(self) -> frozenset[int]:
        return frozenset(map(id, self._layers()[: self._count]))

    def _forecast(self, call: CompiledCall) -> Forecast:
        stored = [
            (x, spec.layout if (spec := spec_of(x)) else Layout(self._axes.mesh)) for x in self._model.parameters()
        ]
        device = call.compiled.device
        return forecast(call.trace, call.sizes, stored, self._axes, device, MACHINES[device.type])

    def admits(self, call: CompiledCall, arguments: list[Tensor]) -> bool:
        """Tells whether a call may run. Otherwise it must be traced again, with what is then `recomputed`."""
        size = sum(math.prod(filter(None, x.shape)) for x in arguments)
        is_training = torch.is_grad_enabled() and any(result.requires_grad for result in call.trace.results)
        if size <= self._largest or not is_training or call.trace.backward.error:
            return True
        found, total = self._forecast(call), len(self._layers())
        if found.peak > self._limit and self._count < total:
            # Each layer that is left saves at most its share of the working memory.
            share = (found.peak - self._limit) / max(found.working, 1)
            self._count = min(total, self._count + max(math.ceil(share * (total - self._count)), -(-total // 4)))
            return False
        if found.peak > self._limit and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"a training step is expected to take {found.peak:,} bytes with AdamW, even with every layer "
                f"recomputed, and memory_limit is {self._limit:,.0f}. Use smaller batches or more ranks",
                stacklevel=1,
            )
        self._largest = size
        return True
