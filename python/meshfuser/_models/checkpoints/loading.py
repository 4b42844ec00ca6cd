"""Matches stored tensors with a model's, as transformers' `from_pretrained` does, and reads each rank's part."""

import functools
import warnings
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from meshfuser._base.progress import progress
from meshfuser._compiler import dtensors
from meshfuser._models import hugging_face
from meshfuser._models.checkpoints import fp8, nested, sources
from meshfuser._models.checkpoints.deferred import Deferred
from meshfuser._models.checkpoints.files import MODEL, FileSet, read_json
from meshfuser._models.checkpoints.rounding import fill_packed
from meshfuser._models.hugging_face import Conversion
from meshfuser._models.packed import packed_parameters

_NAMES_SHOWN = 40
_EXTRA_STATE = "_extra_state"  # how a state dict names what a module's get_extra_state gives


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + more


def _is_extra_state(name: str, value: object) -> bool:
    return name.rpartition(".")[2] == _EXTRA_STATE or not isinstance(value, Tensor)


def _tied_groups(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """Groups the names that stand for one tensor."""
    groups: dict[int, list[str]] = {}
    for name, x in tensors.items():
        groups.setdefault(id(x), []).append(name)
    return list(groups.values())


def _place(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def _replace(model: nn.Module, names: Iterable[str], old: Tensor, new: Tensor) -> None:
    if isinstance(old, nn.Parameter):
        new = nn.Parameter(new, old.requires_grad)
    for name in names:
        setattr(*_place(model, name), new)


def _could_be_quantized(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 1 or not (dtype.is_floating_point or dtype.is_complex)


def _drop_fp8_config(model: nn.Module) -> None:
    """Keeps the configs of a model with no FP8 weights, and so those that it saves, from saying that it has some."""
    if getattr(model, "is_quantized", False) or any(x.dtype in fp8.DTYPES for x in model.parameters()):
        return
    for module in model.modules():
        config = getattr(module, "config", None)
        for part in (config, getattr(config, "text_config", None)):
            settings = getattr(part, "quantization_config", None)
            fields = settings if isinstance(settings, dict) else getattr(settings, "__dict__", {})
            if fields.get("quant_method") in fp8.METHODS:
                delattr(part, "quantization_config")


def _converted(model: nn.Module, conversion: Conversion, stored: Mapping[str, Deferred]) -> dict[str, Deferred]:
    """Applies a conversion without reading anything."""
    with suppress(TypeError, AttributeError):
        results = conversion.apply(model, stored)
        if all(isinstance(x, Deferred) for x in results.values()):
            return results

    # It needs more than a Deferred can do, so each of its results will be computed in full.
    def compute(name: str, dtype: torch.dtype) -> Tensor:
        return conversion.apply(model, {source: stored[source].read(dtype) for source in conversion.sources})[name]

    empty = {x: torch.empty(stored[x].shape, dtype=stored[x].dtype, device="meta") for x in conversion.sources}
    examples = conversion.apply(model, empty)
    return {name: Deferred.computed(x, functools.partial(compute, name)) for name, x in examples.items()}


class Checkpoint:
    """Holds stored weights that have been found to fit a model. Making one changes nothing, and reads little.

    `adapt` then gives the model the ties and dtypes that `from_pretrained` would, and `fill` reads the values. The
    model may be sharded between the two.
    """

    def __init__(self, source: sources.PathLike, model: nn.Module) -> None:
        entry = sources.weights_entry(sources.local_path(source, [MODEL], model))
        self._source = source
        self._is_pretrained = hugging_face.is_pretrained_model(model)
        self._is_new = any(x.is_meta for x in model.parameters())
        self._fp8_settings = self._read_fp8_settings(entry.parent, model)
        self.files = FileSet(entry)

        state = model.state_dict(keep_vars=True)
        tensors = {name: x for name, x in state.items() if not _is_extra_state(name, x)}
        stored = self._dequantized(tensors)
        extras = [name for name in state if name not in tensors]
        self._extra_state = {name: nested.unpacked(name, stored) for name in extras if nested.is_packed(name, stored)}
        self._notes: list[str] = []
        if (entry.parent / "adapter_config.json").exists() and not hugging_face.has_adapters(model):
            self._notes.append(f"{source} also holds a PEFT adapter, which is not loaded. Add it with load_adapter")
        if lacking := set(extras) - self._extra_state.keys():
            self._notes.append(f"{source} lacks {_listed(lacking)}, so the model keeps its own")

        self._values: dict[str, Deferred] = {}
        self._transforms: list[Any] = []
        unused = self._match(model, tensors, stored)
        self._account_for_the_rest(model, tensors, unused)
        self._generation_config = self._read_generation_config(entry.parent, model)

    @property
    def summary(self) -> str:
        """Gives the sentence that ranks which load together must agree on. Their paths may differ."""
        return f"loads {len(self.files.tensors)} tensors with the digest {(self.files.digest or 'none')[:16]}"

    def _refuse_quantized(self, evidence: str) -> None:
        raise RuntimeError(
            f"{self._source} is quantized in a way that meshfuser cannot read: {evidence}. Use the unquantized model, "
            "or dequantize this one with transformers and save it"
        )

    def _read_fp8_settings(self, folder: Path, model: nn.Module) -> dict[str, Any] | None:
        """Gives the quantization_config of a checkpoint that is to be dequantized. It refuses other methods."""
        if getattr(model, "is_quantized", False):  # its own tensors are stored as they are
            return None
        config = sources.stored_config(folder)
        for part in (config, config.get("text_config")):
            if isinstance(part, dict) and (settings := part.get("quantization_config")):
                method = settings.get("quant_method") if isinstance(settings, dict) else None
                if method in fp8.METHODS:
                    return settings
                self._refuse_quantized(f"its config.json has a quantization_config for {method or 'some method'}")
        return None

    def _dequantized(self, own: Collection[str]) -> dict[str, Deferred]:
        if self._fp8_settings is None:
            return dict(self.files.tensors)
        try:
            return fp8.dequantized(self.files.tensors, self._fp8_settings, own)
        except ValueError as error:
            raise RuntimeError(
                f"cannot dequantize {self._source}: {error}. Download it again, or use the unquantized model"
            ) from error

    def _conversions(
        self, model: nn.Module, tensors: Mapping[str, Tensor], stored: Collection[str]
    ) -> list[Conversion]:
        if not self._is_pretrained:
            return hugging_face.unconverted(stored)
        has_own_names = all(any(name in stored for name in names) for names in _tied_groups(tensors))
        if has_own_names and hugging_face.is_published_under_other_names(model):
            return hugging_face.unconverted(stored)  # some conversions would match these names too, and spoil them
        conversions, self._transforms = hugging_face.conversions_for_loading(model, stored)
        return conversions

    def _match(self, model: nn.Module, tensors: Mapping[str, Tensor], stored: Mapping[str, Deferred]) -> dict[str, str]:
        """Finds the stored value of each tensor. It returns the unused names, each with what it was converted to."""
        unused = {source: source for source in stored}
        for conversion in self._conversions(model, tensors, stored):
            if conversion.name not in tensors:
                unused |= dict.fromkeys(conversion.sources, conversion.name)
                continue
            for source in conversion.sources:
                self._check_dtype(source, stored[source].dtype, tensors[conversion.name].dtype)
                del unused[source]
            try:
                results = _converted(model, conversion, stored)
            except (RuntimeError, ValueError, LookupError) as error:
                raise RuntimeError(
                    f"cannot make the model's {conversion.name} from {_listed(conversion.sources)} of {self._source}: "
                    f"{error}. Use that model's config"
                ) from error
            for name, value in results.items():
                if name in tensors:
                    self._check_target(name, tensors[name], value)
                    self._values[name] = value
                else:
                    unused[name] = name
        return unused

    def _check_dtype(self, source: str, stored: torch.dtype, wanted: torch.dtype) -> None:
        evidence = f"{source} is stored as {stored}, but the model has {wanted}"
        if stored != wanted and wanted.is_floating_point and _could_be_quantized(stored):
            if stored in fp8.DTYPES and self._fp8_settings is None:
                evidence += ', and there is no config.json whose quantization_config has the quant_method "fp8"'
            elif stored in fp8.DTYPES:
                evidence += f", and its scale, {' or '.join(fp8.scale_names(source))}, is missing"
            self._refuse_quantized(evidence)
        if not torch.can_cast(stored, wanted) and (stored.is_floating_point or stored.is_complex):
            raise RuntimeError(f"in {self._source}, {evidence}. Build the model as it was built for the save")

    def _check_target(self, name: str, x: Any, value: Deferred) -> None:
        if value.shape != x.shape:
            raise RuntimeError(
                f"the model's {name} has the shape {list(x.shape)}, but {self._source} has the shape "
                f"{list(value.shape)}. Use that model's config"
            )
        if dtensors.is_dtensor(x):
            if any(placement.is_partial() for placement in x.placements):
                raise RuntimeError(f"the model's {name} is Partial. Redistribute it to Shard or Replicate")
            dtensors.layout_of(f"the model's {name}", x)  # it raises if no layout says what the placements do

    def _account_for_the_rest(self, model: nn.Module, tensors: Mapping[str, Tensor], unused: Mapping[str, str]) -> None:
        """Refuses if the model lacks a value that it needs, and notes the stored tensors that it has no use for."""
        absent = {names[0] for names in _tied_groups(tensors) if self._values.keys().isdisjoint(names)}
        missing = absent
        unexpected = set(unused.values())
        if self._is_pretrained:
            missing, unexpected = hugging_face.worth_reporting(model, absent, unexpected)
        reported = [source for source, name in unused.items() if name in unexpected]
        if missing:
            self._refuse_missing([name for name in tensors if name in missing], reported)
        if reported:
            self._notes.append(f"the model does not use {len(reported)} tensors of {self._source}: {_listed(reported)}")
        if untrained := [name for name in absent if tensors[name].requires_grad]:
            self._notes.append(f"{self._source} lacks {_listed(untrained)}, which this model treats as optional")
        for name in absent:
            if tensors[name].is_meta:
                value = hugging_face.initial_value(model, name)
                self._values[name] = Deferred.computed(value, value.to)

    def _refuse_missing(self, missing: list[str], unused: Collection[str]) -> None:
        module = missing[0].rpartition(".")[0]
        for source, x in self.files.tensors.items():
            if source in unused and source.startswith(f"{module}.") and _could_be_quantized(x.dtype):
                self._refuse_quantized(f"in place of {missing[0]}, it has {source} as {x.dtype}")
        others = f", nor {len(missing) - 1} more of the model's" if len(missing) > 1 else ""
        hint = f" It has {len(unused)} that the model does not use, such as {min(unused)}." if unused else ""
        raise RuntimeError(
            f"the model has {missing[0]}, but {self._source} has no such tensor among its {len(self.files.tensors)}"
            f"{others}.{hint} Use that model's config and class, or let from_pretrained make up the new tensors first"
        )

    def _read_generation_config(self, folder: Path, model: Any) -> Any:
        if not self._is_pretrained or not model.can_generate():
            return None
        if (path := folder / "generation_config.json").exists():
            settings = read_json(path)
            is_model_config = False
        elif self._is_new and (settings := sources.stored_config(folder)):
            is_model_config = True  # older models keep their settings there
        else:
            return None
        try:
            config = hugging_face.generation_config_from(model, settings, is_model_config)
        except (ValueError, TypeError) as error:
            raise RuntimeError(f"the generation settings in {folder} are not valid: {error}") from error
        if self._is_new:
            vars(config).update(hugging_face.edited_generation_settings(model))
        return config

    def _untie(self, model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
        for names in _tied_groups(tensors):
            stored = [name for name in names if name in self._values]
            for name in stored[1:]:
                first = stored[0]
                x = tensors[name]
                if self._values[name].equals(self._values[first], x.dtype):
                    del self._values[name]
                    continue
                problem = f"the model ties {name} to {first}, but {self._source} has different values for them"
                if _place(model, name) == _place(model, first):
                    raise RuntimeError(f"{problem}. Give each a module of its own")
                _replace(model, [name], x, x.detach().clone())
                self._notes.append(f"{problem}, so they are no longer tied. Make optimizers after loading")

    def adapt(self, model: nn.Module) -> None:
        """Unties tensors whose stored values differ. A model on the meta device also gets its float32 modules."""
        self._untie(model, {name: x for name, x in model.state_dict(keep_vars=True).items() if isinstance(x, Tensor)})
        _drop_fp8_config(model)
        if self._is_new and self._is_pretrained:
            hugging_face.remember_transforms(model, self._transforms)
            state = model.state_dict(keep_vars=True)
            kept = set(hugging_face.names_kept_in_float32(model))
            for names in _tied_groups({name: x for name, x in state.items() if isinstance(x, Tensor)}):
                if (x := state[names[0]]).is_floating_point() and not kept.isdisjoint(names):
                    _replace(model, names, x, x.detach().float())
        for note in self._notes:
            warnings.warn(note, stacklevel=3)

    def fill(self, model: nn.Module) -> None:
        """Overwrites this rank's part of each tensor, and the model's generation config."""
        state = model.state_dict(keep_vars=True)
        owned = {id(x) for x in [*model.parameters(), *model.buffers()]}
        indirect = dict(self._extra_state)
        packings = {name: packing for name, _, packing in packed_parameters(model)}
        with progress("loading weights", len(self._values)) as count:
            for count.done, (name, value) in enumerate(self._values.items()):
                if name in packings:
                    fill_packed(name, state[name], packings[name], value.copy)
                    continue
                if id(state[name]) not in owned:  # a hook has made it for the state dict; another must take it back
                    state[name] = indirect[name] = torch.empty_like(state[name])
                value.read_into(state[name])
        if indirect:
            model.load_state_dict(indirect, strict=False)
        if self._generation_config is not None:
            model.generation_config = self._generation_config
