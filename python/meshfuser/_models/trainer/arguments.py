"""Shows a Trainer its TrainingArguments as they apply to a sharded model, and refuses those that cannot."""

import copy
import functools
from typing import Any, SupportsIndex

import torch
from transformers.training_args import ParallelMode, TrainingArguments

from meshfuser._comm.world import world
from meshfuser._models.trainer.replicas import Replicas

_SHARDS_AGAIN = "The model is sharded already. For data parallelism, pass data_parallel= to parallelize"
_REFUSED = {
    "fsdp": _SHARDS_AGAIN,
    "deepspeed": _SHARDS_AGAIN,
    "parallelism_config": _SHARDS_AGAIN,
    "auto_find_batch_size": "Ranks would find different sizes. Set per_device_train_batch_size",
    "enable_jit_checkpoint": "A signal may reach the ranks in different steps. Set save_steps",
    "save_on_each_node": "The ranks write one checkpoint together. Give them a folder that all can reach",
    "use_liger_kernel": "meshfuser compiles the model's kernels. Leave it out",
}


def check(args: TrainingArguments, replicas: Replicas) -> None:
    """Raises if an option cannot work with a sharded model."""
    refused = {name: way_out for name, way_out in _REFUSED.items() if getattr(args, name, None)}
    if replicas.count > 1 and args.accelerator_config.split_batches:
        refused["split_batches"] = f"Divide the batch sizes by {replicas.count} instead"
    if replicas.count > 1 and args.train_sampling_strategy == "batch_rebalance":
        refused["train_sampling_strategy='batch_rebalance'"] = "Use 'group_by_length'"
    for name, way_out in refused.items():
        raise RuntimeError(f"a Trainer of a sharded model refuses {name}. {way_out}")
    if args.device.type != replicas.mesh.device_type:
        raise RuntimeError(
            f"the model's mesh is on {replicas.mesh.device_type}, but TrainingArguments chose {args.device.type}. "
            f"Set use_cpu={replicas.mesh.device_type == 'cpu'}"
        )


class _OnMesh:
    """Replaces what TrainingArguments has found out from the launcher. To Trainer, each replica is one process."""

    __slots__ = ("device", "original", "process_index", "world_size")
    device: torch.device
    original: TrainingArguments
    process_index: int
    world_size: int

    n_gpu = property(lambda self: int(self.device.type != "cpu"))
    parallel_mode = ParallelMode.NOT_PARALLEL  # or Trainer would gather over all ranks, through torch
    local_process_index = property(lambda self: world().place()[0])
    should_save = property(lambda self: world().rank == 0)
    should_log = property(lambda self: self.local_process_index == 0 if self.log_on_each_node else self.should_save)

    def main_process_first(self, *args: Any, **kwargs: Any) -> Any:
        return self.original.main_process_first(*args, **kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return copy.copy, (self.original,)

    def __copy__(self) -> TrainingArguments:
        return copy.copy(self.original)

    def __deepcopy__(self, memo: dict[int, Any]) -> TrainingArguments:
        return copy.deepcopy(self.original, memo)


@functools.cache
def _class_on_mesh(kind: type) -> type:
    return type(kind.__name__, (_OnMesh, kind), {})


def on_mesh(args: TrainingArguments, replicas: Replicas, device: torch.device) -> TrainingArguments:
    """Gives a second object with the same options, so that the first one still suits a Trainer of another model."""
    original = args.original if isinstance(args, _OnMesh) else args
    twin: Any = object.__new__(_class_on_mesh(type(original)))  # type: ignore[arg-type]
    twin.__dict__ = vars(original)  # a later change to either reaches both
    twin.original = original
    twin.device = device
    twin.process_index = replicas.index
    twin.world_size = replicas.count
    return twin
