"""Makes transformers' Trainer, and any subclass of it, work on a sharded model.

A Trainer that is given such a model gets `ShardedTrainer` as one more base class. All others stay as they are.
"""

import functools
from types import ModuleType
from typing import Any

from torch import nn

from meshfuser._models.imports import when_imported
from meshfuser._models.spec import model_mesh


def _is_sharded(model: object) -> bool:
    return isinstance(model, nn.Module) and model_mesh(model) is not None


def _extend(module: ModuleType) -> None:
    initialize = module.Trainer.__init__
    call_model_init = module.Trainer.call_model_init

    @functools.wraps(initialize)
    def initialize_any(trainer: Any, model: Any = None, args: Any = None, *others: Any, **named: Any) -> None:
        if _is_sharded(model):
            from meshfuser._models.trainer.loop import convert  # it imports accelerate

            args = convert(trainer, model, args)
        initialize(trainer, model, args, *others, **named)

    @functools.wraps(call_model_init)
    def make_unsharded_model(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_sharded(model := call_model_init(trainer, *args, **kwargs)):
            raise RuntimeError("Trainer cannot take a sharded model from model_init. Pass it as model= instead")
        return model

    module.Trainer.__init__ = initialize_any
    module.Trainer.call_model_init = make_unsharded_model


@functools.cache
def install() -> None:
    when_imported("transformers.trainer", _extend)
