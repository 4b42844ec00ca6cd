"""Makes PEFT's adapters work on a sharded model, whether they were added before or after `parallelize`."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import nn
from torch.distributed.tensor import DeviceMesh

from meshfuser._models import checkpoints, hugging_face
from meshfuser._models.forward import Forward, Options
from meshfuser._models.imports import when_imported
from meshfuser._models.sharded import hiding_shards
from meshfuser._models.spec import MARK, model_mesh, spec_of

# Gives a module the methods of a sharded model. It also takes a mesh.
ReplaceMethods = Callable[[nn.Module, DeviceMesh, Options], None]


def _note_lost_tie(model: Any) -> None:
    """Unties the embeddings in the config if an adapter has replaced one. PEFT goes by addresses, which shards lack."""
    if hugging_face.is_pretrained_model(model) and getattr(model.config, "tie_word_embeddings", False):
        first = getattr(model.get_input_embeddings(), "weight", None)
        last = getattr(model.get_output_embeddings(), "weight", None)
        if first is not None and last is not None and first is not last and (spec_of(first) or spec_of(last)):
            model.config.tie_word_embeddings = False


def _unload(tuner: Any, forward: Forward, replace_methods: ReplaceMethods, /, *args: Any, **kwargs: Any) -> nn.Module:
    """Removes the adapters, perhaps merging them, and gives the base model as a sharded model of its own."""
    model = type(tuner)._unload_and_optionally_merge(tuner, *args, **kwargs)
    _note_lost_tie(model)
    if MARK not in vars(model):
        replace_methods(model, forward.mesh, forward.options)
    return model


def follow_unloading(model: Any, forward: Forward, replace_methods: ReplaceMethods) -> None:
    """Keeps what a PeftModel's `merge_and_unload` and `unload` return a sharded model."""
    if hugging_face.is_peft_model(model) and hasattr(type(tuner := model.base_model), "_unload_and_optionally_merge"):
        vars(tuner)["_unload_and_optionally_merge"] = functools.partial(_unload, tuner, forward, replace_methods)


def _hide_shards(owner: object, name: str) -> None:
    """Makes a function of PEFT's take sharded parameters for whole tensors, which they act as, and not for DTensors."""
    if function := getattr(owner, name, None):
        setattr(owner, name, hiding_shards()(function))


def _extend_models(replace_methods: ReplaceMethods, module: ModuleType) -> None:
    initialize = module.PeftModel.__init__

    @functools.wraps(initialize)
    def wrap_any(wrapper: nn.Module, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        initialize(wrapper, model, *args, **kwargs)
        if model_mesh(model) is not None:
            forward = next(vars(x)[MARK] for x in model.modules() if MARK in vars(x))
            forward.adopt(wrapper)
            vars(wrapper)["save_pretrained"] = functools.partial(checkpoints.save_pretrained, wrapper)
            follow_unloading(wrapper, forward, replace_methods)

    module.PeftModel.__init__ = wrap_any


@functools.cache
def install(replace_methods: ReplaceMethods) -> None:
    # The first would size an adapter for a shard, on a mesh axis named "tp". The second would cut by placements.
    when_imported("peft.tuners.tuners_utils", lambda module: _hide_shards(module.BaseTuner, "inject_adapter"))
    when_imported("peft.utils.save_and_load", lambda module: _hide_shards(module, "_reshard_dtensor_values_for_load"))
    when_imported("peft.peft_model", functools.partial(_extend_models, replace_methods))
