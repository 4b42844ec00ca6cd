"""Lets a stage of torch's pipelines be sharded over several ranks."""

import functools
from typing import Any

import torch.distributed as dist
from torch import Tensor


def allow_sharded_stages() -> None:
    """Patches torch's pipelines for sharded stages, unless the job is too small for two stages of two ranks."""
    if dist.is_initialized() and dist.get_world_size() >= 4:
        _zero_sample_inputs()


@functools.cache
def _zero_sample_inputs() -> None:
    """Zeroes the inputs from which a pipeline finds a stage's shapes. Uninitialized ones differ between its ranks."""
    from torch.distributed.pipelining import PipelineStage

    if not hasattr(PipelineStage, "_to_tensor"):  # older releases use zeros
        return
    original = PipelineStage._to_tensor

    def to_tensor(stage: PipelineStage, like: Any) -> Tensor:
        sample = original(stage, like)
        if not isinstance(like, Tensor):
            sample.detach().zero_()
        return sample

    PipelineStage._to_tensor = to_tensor  # type: ignore[method-assign, assignment]
