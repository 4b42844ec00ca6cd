"""Holds the uses of transformers' private names. It is an extra, and slow to import, so imports come late."""

import copy
import functools
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn


def is_peft_model(model: nn.Module) -> bool:
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def has_adapters(model: nn.Module) -> bool:
    """Tells whether PEFT has wrapped the model, or transformers' `add_adapter` has changed it in place."""
    return is_peft_model(model) or getattr(model, "_hf_peft_config_loaded", False)


def adapter_modules(model: nn.Module) -> list[nn.Module]:
    """Lists the modules that PEFT has added to a model's layers."""
    parts = [getattr(x, name) for x in model.modules() for name in getattr(x, "adapter_layer_names", ())]
    return [module for part in parts if isinstance(part, nn.Module) for module in part.modules()]


def is_conv1d(module: nn.Module) -> bool:
    """Tells whether a module is transformers' linear layer with a transposed weight."""
    utilities = sys.modules.get("transformers.pytorch_utils")
    return utilities is not None and isinstance(module, utilities.Conv1D)


def is_experts(module: nn.Module) -> bool:
    """Tells whether a module holds a layer's experts as stacks, for transformers' grouped matmuls."""
    return hasattr(module, "num_experts") and hasattr(module, "is_transposed")


def prefer_grouped_experts(model: nn.Module) -> None:
    """Makes a model use grouped matmuls for its experts, unless the user has chosen.

    Left to choose on a GPU, transformers may copy each token's experts, which would send sharded weights.
    """
    for config in (x.config for x in model.modules() if is_experts(x)):
        if getattr(config, "_experts_implementation", None) == "auto":
            config._experts_implementation = "grouped_mm"  # type: ignore[union-attr]


def is_pretrained_model(model: nn.Module) -> bool:
    """Tells whether `from_pretrained` could build this model: one of transformers' own, with no adapter or wrapper."""
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(model, module.PreTrainedModel) and not has_adapters(model)


def config_commit(model: Any) -> str | None:
    """Gives the hub commit that a model's config came from, in the releases of transformers that record it."""
    return getattr(model.config, "_commit_hash", None)


@dataclass
class Conversion:
    """Converts between a checkpoint's tensors and a model's in one step, such as a renaming or stacking experts.

    `name` is that of its first result. `sources` has, for each tensor that it takes, the pattern that matched it.
    """

    name: str
    sources: dict[str, str | None] = field(default_factory=dict)
    converter: Any = None
    later_renamings: Sequence[Any] = ()

    def apply(self, model: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
        if self.converter is None:
            return {self.name: tensors[next(iter(self.sources))]}
        converter = copy.deepcopy(self.converter)  # it collects its operands in itself
        for source, pattern in self.sources.items():
            converter.add_tensor(self.name, source, pattern, tensors[source])
        results = {}
        for name, result in converter.convert(self.name, model=model, config=model.config).items():
            results[_renamed(name, self.later_renamings)] = result[0] if isinstance(result, list) else result
        return results


def unconverted(names: Iterable[str]) -> list[Conversion]:
    return [Conversion(name, {name: None}) for name in names]


def _renamed(name: str, renamings: Iterable[Any]) -> str:
    for renaming in renamings:
        name, _ = renaming.rename_source_key(name)
    return name


def _by_kind(transforms: Sequence[Any]) -> tuple[list[Any], list[Any], dict[str | None, Any]]:
    """Splits transforms into renamings and converters, and also gives the converter of each pattern."""
    from transformers.core_model_loading import WeightConverter, WeightRenaming

    renamings = [x for x in transforms if isinstance(x, WeightRenaming)]
    converters = [x for x in transforms if isinstance(x, WeightConverter)]
    return renamings, converters, {pattern: x for x in converters for pattern in x.source_patterns}


def conversions_for_loading(model: Any, stored: Iterable[str]) -> tuple[list[Conversion], list[Any]]:
    """Groups a checkpoint's tensors as `from_pretrained` does. It also gives the transforms that matched any."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import dot_natural_key, rename_source_key

    transforms = get_model_conversion_mapping(model)
    renamings, converters, converter_of = _by_kind(transforms)
    wanted = model.state_dict(keep_vars=True)
    prefix = model.base_model_prefix
    conversions: dict[str, Conversion] = {}
    for source in sorted(stored, key=dot_natural_key):  # experts are stacked in this order
        name, pattern = rename_source_key(source, renamings, converters, prefix, wanted)
        if name not in wanted and source in wanted:
            name, pattern = rename_source_key(source, [], [], prefix, wanted)
        conversion = conversions.setdefault(name, Conversion(name, converter=converter_of.get(pattern)))
        if not conversion.sources or (conversion.converter is not None and pattern is not None):
            conversion.sources[source] = pattern
    return list(conversions.values()), [x for x in transforms if x.was_used()]


def remember_transforms(model: Any, transforms: list[Any]) -> None:
    """Makes later saves use the names of the checkpoint that these transforms read, as `from_pretrained` does."""
    model._weight_conversions = transforms


def _default_transforms(model: Any) -> list[Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange

    return [x for x in get_model_conversion_mapping(model, add_legacy=False) if not isinstance(x, PrefixChange)]


def _reversed_conversions(transforms: Sequence[Any], names: Iterable[str]) -> list[Conversion]:
    from transformers.core_model_loading import dot_natural_key, rename_source_key

    renamings, converters, converter_of = _by_kind([x.reverse_transform() for x in reversed(transforms)])
    conversions: dict[str, Conversion] = {}
    for source in sorted(names, key=dot_natural_key):
        name, pattern = rename_source_key(source, [], converters)
        if pattern is None:
            conversions[source] = Conversion(_renamed(source, renamings), {source: None})
        else:
            conversion = conversions.setdefault(name, Conversion(name, {}, converter_of[pattern], renamings))
            conversion.sources[source] = pattern
    return list(conversions.values())


def conversions_for_saving(model: Any, names: Iterable[str]) -> list[Conversion]:
    """Groups a model's tensors as `save_pretrained` does."""
    transforms = getattr(model, "_weight_conversions", None)
    return _reversed_conversions(_default_transforms(model) if transforms is None else transforms, names)


def is_published_under_other_names(model: Any) -> bool:
    """Tells whether transformers' usual checkpoints of this architecture name some tensor otherwise than the model."""
    conversions = _reversed_conversions(_default_transforms(model), model.state_dict(keep_vars=True))
    return any(list(conversion.sources) != [conversion.name] for conversion in conversions)


def names_not_saved(model: Any) -> set[str]:
    """Gives the names that `save_pretrained` leaves out, since the model computes those tensors."""
    return set(model._keys_to_ignore_on_save or ())


def tied_names(model: Any) -> set[str]:
    """Gives the names that `from_pretrained` ties to another, and so need not be stored."""
    return set(model.get_expanded_tied_weights_keys(all_submodels=True))


def worth_reporting(model: Any, missing: Collection[str], unused: Collection[str]) -> tuple[set[str], set[str]]:
    """Drops the missing and the unused names that the model declares to be harmless."""
    report = SimpleNamespace(missing_keys=set(missing) - names_not_saved(model), unexpected_keys=set(unused))
    model._adjust_missing_and_unexpected_keys(report)
    return report.missing_keys, report.unexpected_keys


def initialize(model: Any, module: nn.Module) -> None:
    """Gives one module's own tensors the values that they have in a new model."""
    model._init_weights(module)


def takes_a_fixed_cache(model: Any) -> bool:
    """Tells whether transformers marks a model's attention as right when its cache has more room than tokens."""
    return bool(getattr(model, "_can_compile_fullgraph", False))


def initial_value(model: Any, name: str) -> Tensor:
    """Computes what a new model has under `name`, the same on every rank. The model is on the meta device."""
    *path, attribute = name.split(".")
    modules = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
    owner: Any = [module for module in modules if is_pretrained_model(module)][-1]
    twin = copy.deepcopy(modules[-1]).to_empty(device="cpu", recurse=False)
    with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        getattr(twin, attribute).zero_()
        owner._init_weights(twin)
    return getattr(twin, attribute).detach()


def names_kept_in_float32(model: Any) -> list[str]:
    """Gives the tensors that `from_pretrained` loads as float32 although the model has a 16-bit dtype."""
    patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(model.dtype)]
    return [name for name in model.state_dict(keep_vars=True) if any(re.search(x, name) for x in patterns)]


def pad_token(generation_config: Any) -> Tensor:
    return generation_config._pad_token_tensor


def dropped_mask_length(generation_config: Any) -> int | None:
    """Gives the length of the attention mask that `generate` has dropped, since it held only ones."""
    return getattr(generation_config, "_mask_length", None)


def has_the_usual_loop(model: Any) -> bool:
    """Tells whether a model leaves the bookkeeping of `generate` to transformers' common code."""
    from transformers import GenerationMixin

    names = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill"
    return all(getattr(getattr(model, x, None), "__func__", None) is getattr(GenerationMixin, x, 0) for x in names)


@functools.cache
def offer_sampling(loop: Callable[..., Any]) -> None:
    """Lets `loop` stand in for that of greedy decoding and sampling. If it gives None, transformers' own runs."""
    from transformers import GenerationMixin

    original = GenerationMixin._sample

    @functools.wraps(original)
    def sample(*args: Any, **kwargs: Any) -> Any:
        result = loop(*args, **kwargs)
        return original(*args, **kwargs) if result is None else result

    GenerationMixin._sample = sample


def generation_config_from(model: Any, settings: dict[str, Any], is_model_config: bool) -> Any:
    """Builds a generation config from the contents of generation_config.json, or of config.json."""
    kind = type(model.generation_config)
    return kind.from_model_config(settings) if is_model_config else kind.from_dict(settings)


def edited_generation_settings(model: Any) -> dict[str, Any]:
    """Gives the generation settings that are not those which the model's config implies."""
    implied = vars(type(model.generation_config).from_model_config(model.config))
    settings = {name: x for name, x in vars(model.generation_config).items() if not name.startswith("_")}
    return {name: x for name, x in settings.items() if x != implied.get(name)}


def write_generation_config(model: Any, folder: Path) -> None:
    if model.can_generate():  # its `save_pretrained` would fail a whole save for a setting that has no effect
        model.generation_config.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])


def write_configs(model: Any, folder: Path) -> None:
    """Writes all that `from_pretrained` needs besides the weights."""
    from transformers.dynamic_module_utils import custom_object_save

    model.config.architectures = [type(model).__name__.removeprefix("FSDP")]  # `fully_shard` renames the class
    model.config.dtype = model.dtype
    if model._auto_class is not None:
        custom_object_save(model, folder, config=model.config)
    model.config.save_pretrained(folder)
    write_generation_config(model, folder)


def size_in_bytes(size: int | str) -> int:
    """Reads a `max_shard_size`, such as "500MB"."""
    from huggingface_hub.serialization._base import parse_size_to_int

    return parse_size_to_int(size) if isinstance(size, str) else size
