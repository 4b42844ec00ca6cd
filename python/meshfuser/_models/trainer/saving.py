"""Saves and resumes a Trainer with all ranks, in files that fit any mesh."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from meshfuser._base import _torch
from meshfuser._comm import failures
from meshfuser._comm.world import world
from meshfuser._models import checkpoints, hugging_face
from meshfuser._models.forward import Forward
from meshfuser._models.sharded import shard_state
from meshfuser._models.spec import MARK
from meshfuser._models.trainer.replicas import Replicas

_TRAINED = "trained"  # the subfolder for an adapter's optimizer, and the parameters that go with it


def _last_complete_checkpoint(folder: str) -> str:
    """Skips a checkpoint whose save was killed. Trainer writes its state last."""
    found = {
        int(match[1]): path.parent
        for path in Path(folder).glob(f"*/{TRAINER_STATE_NAME}")
        if (match := re.fullmatch(rf"{PREFIX_CHECKPOINT_DIR}-(\d+)", path.parent.name)) and path.stat().st_size
    }
    if not found:
        raise ValueError(f"{folder} has no complete checkpoint. Train without resume_from_checkpoint")
    return str(found[max(found)])


class SavingTrainer(Trainer):
    """Replaces those steps of saving and resuming that Trainer leaves to one rank, or does on whole tensors."""

    _replicas: Replicas
    _forward: Forward
    _saves_weights_later = False

    def _plain_model(self) -> Any:
        return getattr(self.model, _torch.COMPILED_MODULE, self.model)

    def _plain_optimizer(self) -> torch.optim.Optimizer:
        return self.optimizer.optimizer  # within accelerate's

    def _with_optimizer(self, checkpoint: str) -> tuple[nn.Module, Path]:
        """Gives what is stored together with the optimizer, and where. An adapter's frozen base model is left out."""
        if not hugging_face.has_adapters(model := self._plain_model()):
            return model, Path(checkpoint)
        trained = nn.Module()
        vars(trained)[MARK] = self._forward  # so that it has the model's ranks
        for name, x in model.named_parameters():
            if x.requires_grad:
                trained.register_parameter(name.replace(".", ":"), x)
        return trained, Path(checkpoint, _TRAINED)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        folder = self.args.output_dir if output_dir is None else output_dir
        model = self._plain_model()
        if self.args.should_save:
            os.makedirs(folder, exist_ok=True)
            processor = self.processing_class
            if processor is not None or (processor := getattr(self.data_collator, "tokenizer", None)) is not None:
                processor.save_pretrained(folder)
            torch.save(self.args, Path(folder, TRAINING_ARGS_NAME))
        if self._saves_weights_later and state_dict is None:
            world().barrier()  # every rank is about to look for the folder
        elif hugging_face.has_adapters(model) or hugging_face.is_pretrained_model(model):
            checkpoints.save_pretrained(model, folder, state_dict=state_dict)
        elif state_dict is None:
            checkpoints.save(model, folder)
        else:
            raise RuntimeError(f"a sharded {type(model).__name__} is saved whole. Leave out state_dict=")

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        # A save with the optimizer writes the weights too.
        self._saves_weights_later = not (self.args.save_only_model or hugging_face.has_adapters(self._plain_model()))
        try:
            with failures.together(self._replicas.ranks):
                super()._save_checkpoint(*args, **kwargs)
        finally:
            self._saves_weights_later = False

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        checkpoints.save(*self._with_optimizer(output_dir), self._plain_optimizer())
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _save_rng_state(self, output_dir: str) -> None:
        with failures.together(self._replicas.ranks):
            if self._replicas.leads:
                super()._save_rng_state(output_dir)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            with failures.together(self._replicas.ranks) as agreed:
                resume_from_checkpoint = _last_complete_checkpoint(self.args.output_dir)
                agreed.append(f"resumes from {Path(resume_from_checkpoint).name}")
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not hugging_face.has_adapters(plain := self._plain_model()):
            checkpoints.load(plain, resume_from_checkpoint)
            return
        with failures.together(self._replicas.ranks):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if not hugging_face.has_adapters(model := self._plain_model()):
            checkpoints.load(model, self.state.best_model_checkpoint)
            return
        with failures.together(self._replicas.ranks):
            super()._load_best_model()

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        with failures.together(self._replicas.ranks):  # the first rank may still be deleting checkpoints
            return super()._finalize_training(*args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not (scheduler := Path(checkpoint, SCHEDULER_NAME)).exists():
            return  # it was saved with save_only_model
        if Path(checkpoint, OPTIMIZER_NAME).exists():  # a Trainer of an unsharded model saved it
            super()._load_optimizer_and_scheduler(checkpoint)
            shard_state(self._plain_optimizer(), self._plain_model().parameters())
            return
        checkpoints.load(*self._with_optimizer(checkpoint), self._plain_optimizer())
        self.lr_scheduler.load_state_dict(torch.load(scheduler, weights_only=True))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Takes the state of one of the replicas that saved the checkpoint, which may have been fewer or more."""
        if checkpoint is None or not (count := len(list(Path(checkpoint).glob("rng_state*.pth")))):
            return
        args, replicas = self.args, self._replicas
        args.world_size, args.process_index = count, replicas.index % count  # they name the file
        try:
            super()._load_rng_state(checkpoint)
        finally:
            args.world_size, args.process_index = replicas.count, replicas.index
