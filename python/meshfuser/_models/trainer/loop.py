"""Makes the replicas of a sharded model train and evaluate as one process would on all their batches."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

from meshfuser._comm import failures
from meshfuser._comm.world import world
from meshfuser._models.forward import Forward
from meshfuser._models.sharded import hiding_shards
from meshfuser._models.spec import MARK
from meshfuser._models.trainer import arguments
from meshfuser._models.trainer.accelerator import ShardedAccelerator
from meshfuser._models.trainer.batches import DealtLoader
from meshfuser._models.trainer.replicas import Replicas
from meshfuser._models.trainer.saving import SavingTrainer


def _emptied(batch: Any) -> dict[str, Any]:
    return {name: x[:0] if isinstance(x, Tensor) and x.ndim else x for name, x in batch.items()}


class ShardedTrainer(SavingTrainer):
    """Stands between a user's subclass and Trainer, so the user's methods still come first."""

    current_flos: float
    gather_function: Callable[..., Any]
    _device: torch.device
    _weights: deque[float]  # for the losses of the batches that have been fetched
    _is_filler = False  # the latest batch only filled a round

    @property
    def args(self) -> TrainingArguments:
        return self.__dict__["args"]

    @args.setter
    def args(self, args: TrainingArguments) -> None:
        self.__dict__["args"] = arguments.on_mesh(args, self._replicas, self._device)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise RuntimeError("the model is sharded already. Launch it without accelerate's FSDP or DeepSpeed")
        self.accelerator.__class__ = ShardedAccelerator
        self.accelerator.replicas = self._replicas
        self.accelerator.arguments = self.args
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )

    def is_world_process_zero(self) -> bool:
        return world().rank == 0

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Does nothing, since the model is on its mesh."""

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        with hiding_shards():  # Trainer would give DTensors groups of their own, which then depend on the mesh
            return super().create_optimizer(*args, **kwargs)

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        return False  # sharded and plain gradients can be clipped together

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, DealtLoader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        dataloader.rounds_to_skip = num_batches
        return dataloader

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        """Fetches the batches of one step, counts their labels, and finds the weight of each one's loss."""
        replicas = self._replicas
        replicas.share_random_state()
        batches, rounds = [], []
        with failures.together(replicas.ranks) as agreed:
            for _, batch in zip(range(num_batches), epoch_iterator, strict=False):
                batches.append(batch)
                rounds.append(self.accelerator.batch_sizes() or [1] * replicas.count)
            agreed.append(f"has {len(batches)} batches for this step")
        counted = [x if sizes[replicas.index] else _emptied(x) for x, sizes in zip(batches, rounds, strict=True)]
        labels = self._get_num_items_in_batch(counted, device)
        if labels is not None and self.args.average_tokens_across_devices:  # each loss is a part of the step's
            self._weights = deque(float(sizes[replicas.index] > 0) for sizes in rounds)
            return batches, labels
        if labels is not None:  # the losses add up to this replica's mean
            totals = [sum(sizes) for sizes in zip(*rounds, strict=True)]
            rounds = [totals if sizes[replicas.index] else sizes for sizes in rounds]
            labels = labels.clamp(min=1)
        self._weights = deque(sizes[replicas.index] * replicas.count / sum(sizes) for sizes in rounds)
        return batches, labels

    def _weighted_step(self, training_step: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        weight = self._weights.popleft() if self._weights else 1.0
        self._is_filler = not weight
        self.accelerator.loss_weight = weight
        try:
            return training_step(*args, **kwargs) * weight
        finally:
            self.accelerator.loss_weight = 1.0

    def floating_point_ops(self, inputs: Any) -> int:
        return 0 if self._is_filler else super().floating_point_ops(inputs)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        super()._track_num_input_tokens(_emptied(inputs) if self._is_filler else inputs)

    def store_flos(self) -> None:
        self.current_flos = sum(self._replicas.objects(self.current_flos))
        super().store_flos()

    def _maybe_log_save_evaluate(self, tr_loss: Tensor, *args: Any, **kwargs: Any) -> None:
        tr_loss.copy_(self._replicas.mean(tr_loss))
        super()._maybe_log_save_evaluate(tr_loss, *args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Gives each batch the loss that it has in one process, whatever the other replicas have beside it."""
        self._replicas.share_random_state()
        if self.gather_function == self.accelerator.gather:  # Seq2SeqTrainer's choice, which would keep fillers
            self.gather_function = self.accelerator.gather_without_fillers
        averages, self.args.average_tokens_across_devices = self.args.average_tokens_across_devices, False
        try:
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.args.average_tokens_across_devices = averages
        return output._replace(num_samples=dataloader.samples_dealt) if isinstance(dataloader, DealtLoader) else output


# A release that lacks one of these would skip ours in silence.
_RELIED_ON = [
    "get_resumed_dataloader",
    "get_batch_samples",
    "_maybe_log_save_evaluate",
    "_finalize_training",
    "_save",
    "_save_checkpoint",
    "_save_optimizer_and_scheduler",
    "_load_from_checkpoint",
    "_load_best_model",
    "_load_optimizer_and_scheduler",
]


@functools.cache
def _sharded_class(kind: type) -> type:
    bases = (ShardedTrainer,) if kind is Trainer else (kind, ShardedTrainer)
    return type(kind.__name__, bases, {"__module__": kind.__module__})


def _forward_of(model: nn.Module) -> Forward:
    """Finds the `Forward` of a model, or of those within it, and checks that they use the whole job alike."""
    first, *others = [vars(x)[MARK] for x in model.modules() if MARK in vars(x)]
    if first.mesh.size() != world().size:
        raise RuntimeError(
            f"Trainer needs a model on all {world().size} ranks, but this one's mesh has {first.mesh.size()}. "
            "Give parallelize the whole mesh, and name its other axes in data_parallel="
        )
    if any((x.mesh, x.options.data_axes) != (first.mesh, first.options.data_axes) for x in others):
        raise RuntimeError("parts of this model differ in their mesh or data_parallel. Parallelize it as one module")
    return first


def convert(trainer: Any, model: nn.Module, args: TrainingArguments | None) -> TrainingArguments:
    """Makes a Trainer that has yet to be initialized a `ShardedTrainer`, and gives the arguments for it."""
    if lacking := [name for name in _RELIED_ON if not hasattr(Trainer, name)]:
        raise RuntimeError(
            f"the Trainer of transformers {transformers.__version__} has no {lacking[0]}, which a sharded model needs. "
            "Install transformers 5.27"
        )
    forward = _forward_of(model)
    replicas = Replicas(forward.mesh, forward.options.data_axes)
    device = next(forward.model.parameters()).device
    with failures.together(replicas.ranks) as agreed:
        args = TrainingArguments("tmp_trainer") if args is None else args
        arguments.check(args, replicas)
        shared = ("seed", "data_seed", "per_device_train_batch_size", "per_device_eval_batch_size")
        agreed += [f"makes a Trainer with {name}={getattr(args, name)}" for name in shared]
    if device.type == "cuda":
        torch.cuda.set_device(device)  # under mpirun, TrainingArguments chooses the first GPU on every rank
    if MARK not in vars(model):
        forward.adopt(model)
    if not isinstance(trainer, ShardedTrainer):
        trainer.__class__ = _sharded_class(type(trainer))  # type: ignore[arg-type]
    vars(trainer).update(_forward=forward, _replicas=replicas, _device=device, _weights=deque())
    # It goes around a subclass's method too, which may not call Trainer's.
    trainer.training_step = functools.partial(trainer._weighted_step, trainer.training_step)
    trainer.args = args
    return trainer.args
