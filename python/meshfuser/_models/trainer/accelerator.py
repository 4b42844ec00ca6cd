"""Defines the Accelerator of a sharded model's Trainer. To it, each replica is one process."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import DistributedType, convert_to_fp32, recursively_apply, send_to_device
from accelerate.utils.operations import ConvertOutputsToFp32
from torch import Tensor, nn
from torch.utils.data import DataLoader

from meshfuser._comm.world import world
from meshfuser._models.logits import converted
from meshfuser._models.trainer.batches import DealtLoader
from meshfuser._models.trainer.replicas import Replicas


def _holds_only_tensors(data: object) -> bool:
    try:
        recursively_apply(lambda x: x, data, error_on_other_type=True)
    except TypeError:
        return False
    return True


class _Widening(ConvertOutputsToFp32):
    """Gives the outputs of mixed precision as float32, without gathering logits that nobody reads."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return converted(self.model_forward(*args, **kwargs), convert_to_fp32)


class ShardedAccelerator(Accelerator):
    replicas: Replicas
    arguments: Any
    loss_weight = 1.0  # of the batch that is being trained on

    distributed_type = DistributedType.NO  # so that nothing wraps the model
    device = property(lambda self: self.arguments.device)
    num_processes = property(lambda self: self.replicas.count)
    process_index = property(lambda self: self.replicas.index)
    local_process_index = property(lambda self: self.arguments.local_process_index)
    use_distributed = property(lambda self: self.replicas.count > 1)
    is_main_process = property(lambda self: world().rank == 0)
    is_local_main_process = property(lambda self: self.local_process_index == 0)

    def wait_for_everyone(self) -> None:
        world().barrier()

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        model = super().prepare_model(model, device_placement=False, evaluation_mode=True)
        if isinstance(widening := getattr(model.forward, "__wrapped__", None), ConvertOutputsToFp32):
            widening.__class__ = _Widening
        return model

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, device_placement: bool | None = None) -> Any:
        return super().prepare_optimizer(optimizer, device_placement=False)

    def prepare_data_loader(self, data_loader: DataLoader[Any], *args: Any, **kwargs: Any) -> DealtLoader:
        if isinstance(data_loader, DealtLoader):
            return data_loader
        seed = self.arguments.seed if self.arguments.data_seed is None else self.arguments.data_seed
        place = functools.partial(send_to_device, device=self.device, non_blocking=self.non_blocking)
        return DealtLoader(data_loader, self.replicas, place, seed if self.use_seedable_sampler else None)

    def batch_sizes(self) -> list[int] | None:
        """Gives how many samples of each replica's latest batch count, unless a loader of the user's own made it."""
        loader = self.gradient_state.active_dataloader
        return loader.round.sizes if isinstance(loader, DealtLoader) else None

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        super().backward(loss * self.loss_weight, **kwargs)

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        self.unscale_gradients()
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def gather(self, tensor: Any) -> Any:
        return recursively_apply(
            lambda x: torch.cat(self.replicas.tensors(torch.atleast_1d(x))), tensor, error_on_other_type=True
        )

    def gather_without_fillers(self, tensor: Any) -> Any:
        sizes = self.batch_sizes()
        end = 0 if sizes and not sizes[self.process_index] else None
        return self.gather(recursively_apply(lambda x: torch.atleast_1d(x)[:end], tensor))

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Gathers a value for each sample, and leaves out those that only filled the last round."""
        sizes = self.batch_sizes() if self.gradient_state.end_of_dataloader else None
        end = sizes[self.process_index] if sizes else None
        if sizes and set(sizes) == {self.gradient_state.active_dataloader.full_size}:
            end = None  # as in accelerate, the values of full batches need not be one for each sample
        if use_gather_object or not _holds_only_tensors(input_data):
            parts = self.replicas.objects(input_data[:end])
            return input_data[:end] if len(parts) == 1 else [x for part in parts for x in part]
        return self.gather(recursively_apply(lambda x: torch.atleast_1d(x)[:end], input_data))

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def reduced(x: Tensor) -> Tensor:
            everyones = torch.stack(self.replicas.tensors(x))
            if reduction == "max":
                return everyones.amax(0)
            return everyones.sum(0) / self.num_processes if reduction == "mean" else everyones.sum(0)

        return recursively_apply(reduced, tensor, error_on_other_type=True)

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Any:
        def padded(x: Tensor) -> Tensor:
            if not -x.ndim <= dim < x.ndim:
                return x
            lacking = max(self.replicas.objects(x.shape[dim])) - x.shape[dim]
            sides = (lacking, 0) if pad_first else (0, lacking)
            return F.pad(x, (0, 0) * (x.ndim - 1 - dim % x.ndim) + sides, value=pad_index) if lacking else x

        return recursively_apply(padded, tensor, error_on_other_type=True)
