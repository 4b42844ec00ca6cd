"""Gathers a model's tensors, one conversion at a time, on the rank that writes them."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from meshfuser._comm import failures
from meshfuser._comm.consistency import Disagreement
from meshfuser._comm.world import world
from meshfuser._compiler import dtensors
from meshfuser._models import hugging_face
from meshfuser._models.checkpoints import files, nested, optimizers
from meshfuser._models.checkpoints.files import OPTIMIZER, FileNames
from meshfuser._models.checkpoints.staging import SetWriter, staged
from meshfuser._models.hugging_face import Conversion
from meshfuser._models.spec import shard_of


def _whole(x: Any) -> Tensor:
    return x.detach().full_tensor() if dtensors.is_dtensor(x) else x.detach()


def _facts(tensors: Mapping[str, Any]) -> list[str]:
    """Checks that tensors can be saved, and gives what the ranks must agree on before they gather them."""
    for name, x in tensors.items():
        if x.is_meta:
            raise RuntimeError(f"{name} is on the meta device, so it has no values")
        if dtensors.is_dtensor(x) and x.device_mesh.get_coordinate() is None:
            raise RuntimeError(
                f"{name} lies on a mesh without rank {world().rank}. Call save on that mesh's ranks only"
            )
    return [f"saves {name}, a {'DTensor' if dtensors.is_dtensor(x) else 'tensor'}" for name, x in tensors.items()]


def _stored_tensors(model: nn.Module, given: Mapping[str, Any] | None, is_for_resuming: bool) -> dict[str, Tensor]:
    """Gives the tensors of a state dict that a checkpoint needs. Tied tensors are stored once."""
    own = model.state_dict(keep_vars=True)
    state = dict(own if given is None else given)
    droppable = set(own)
    if hugging_face.is_pretrained_model(model):
        droppable = hugging_face.tied_names(model)  # from_pretrained would not restore any other
        if not is_for_resuming:  # training may have changed even these
            for name in hugging_face.names_not_saved(model):
                state.pop(name, None)
    kept: dict[int, Tensor] = {}
    for name in sorted(state, key=lambda name: name in droppable):
        if isinstance(x := state[name], Tensor) and isinstance(own.get(name), Tensor):
            twin = kept.get(id(own[name]))
            if twin is None:
                kept[id(own[name])] = x
            elif name in droppable and (x is twin or shard_of(x).is_set_to(shard_of(twin))):
                del state[name]
    return {key: x for name, value in state.items() for key, x in nested.packed(name, value).items()}


def _embeddings(model: Any) -> list[nn.Module | None]:
    try:
        return [model.get_input_embeddings(), model.get_output_embeddings()]
    except (AttributeError, NotImplementedError):  # PEFT also wraps models that have none
        return []


class Saving:
    """Runs a save that `ranks` make together and one of them writes. Each step succeeds on all or raises on all."""

    def __init__(self, folder: Path, ranks: Sequence[int], writer: int) -> None:
        self._folder = folder
        self._ranks = ranks
        self._is_writer = world().rank == writer

    def _on_writer(self, action: Callable[..., Any], *arguments: Any) -> Any:
        with failures.together(self._ranks) as agreed:
            agreed.append("is in the middle of a save")
            return action(*arguments) if self._is_writer else None

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            is_ours = type(error) in (RuntimeError, Disagreement)
            cause = error if is_ours else f"{type(error).__name__}: {error}"
            raise RuntimeError(f"could not save to {self._folder}: {cause}") from error

    @contextmanager
    def _staged(self, sets: list[FileNames]) -> Iterator[Path]:
        """Gives the writer its hidden folder. All ranks leave the block once the files are in place."""
        with ExitStack() as stack:
            yield self._on_writer(stack.enter_context, staged(self._folder, sets))
            self._on_writer(stack.close)

    def _write(
        self, model: nn.Module, tensors: Mapping[str, Tensor], conversions: list[Conversion], writer: SetWriter
    ) -> str:
        def add(conversion: Conversion, wholes: dict[str, Tensor]) -> None:
            for name, x in conversion.apply(model, {name: x.cpu() for name, x in wholes.items()}).items():
                writer.add(name, x)

        for conversion in conversions:
            self._on_writer(add, conversion, {name: _whole(tensors[name]) for name in conversion.sources})
        return self._on_writer(writer.finish)

    def model(
        self,
        model: nn.Module,
        names: FileNames,
        limit: int,
        optimizer: torch.optim.Optimizer | None = None,
        state_dict: Mapping[str, Any] | None = None,
        converts: bool = True,
    ) -> None:
        """Saves a model's weights and configs, and its optimizer, in files of at most `limit` bytes."""
        is_pretrained = hugging_face.is_pretrained_model(model)
        with self._explaining():
            with failures.together(self._ranks) as agreed:
                tensors = _stored_tensors(model, state_dict, optimizer is not None)
                state = {} if optimizer is None else optimizers.optimizer_tensors(model, optimizer)
                conversions = hugging_face.unconverted(tensors)
                if is_pretrained and converts:
                    conversions = hugging_face.conversions_for_saving(model, tensors)
                agreed.append("saves a model and an optimizer" if state else "saves a model")
                agreed += _facts(tensors) + _facts(state)
                agreed += [f"stores {conversion.name}" for conversion in conversions]
            with self._staged([names, OPTIMIZER] if state else [names]) as staging:
                if is_pretrained:
                    self._on_writer(hugging_face.write_configs, model, staging)
                digest = self._write(model, tensors, conversions, SetWriter(staging, names, limit, {}))
                if state:
                    writer = SetWriter(staging, OPTIMIZER, limit, {files.WEIGHTS_KEY: digest})
                    self._write(model, state, hugging_face.unconverted(state), writer)

    def _adapter_state(self, model: Any, given: Mapping[str, Any] | None) -> dict[str, Any]:
        """Gives a state dict in which all that PEFT may store is replicated: the adapters, and the embeddings."""
        with failures.together(self._ranks) as agreed:
            state = dict(model.state_dict() if given is None else given)
            embeddings = _embeddings(model)
            prefixes = tuple(f"{name}." for name, module in model.named_modules() if module in embeddings)
            needed = {
                name: x
                for name, x in state.items()
                if dtensors.is_dtensor(x) and (name.startswith(prefixes) or model.peft_config.keys() & name.split("."))
            }
            agreed += ["saves an adapter", *_facts(needed)]
        return state | {name: _whole(x).cpu() for name, x in needed.items()}

    def peft_model(self, model: Any, options: Mapping[str, Any]) -> None:
        """Saves the adapters of a PeftModel, through PEFT's own `save_pretrained`."""
        with self._explaining():
            options = {**options, "state_dict": self._adapter_state(model, options.get("state_dict"))}
            options["is_main_process"] = self._is_writer
            # All ranks run it, since it may call the model. It makes folders even where it writes nothing.
            with self._staged([]) as staging, tempfile.TemporaryDirectory() as unused, failures.together(self._ranks):
                if self._is_writer and (card := self._folder / "README.md").exists():
                    (staging / card.name).write_bytes(card.read_bytes())  # PEFT adds to the model card
                type(model).save_pretrained(model, str(staging or unused), **options)

    def adapter(self, model: Any, limit: int, state_dict: Mapping[str, Any] | None, prefix: str) -> None:
        """Saves the active adapter of a model that got it from transformers' `add_adapter` or `load_adapter`."""
        names = FileNames("adapter_model")
        with self._explaining():
            state = self._adapter_state(model, state_dict)
            with failures.together(self._ranks):
                if len(active := model.active_adapters()) > 1:
                    raise RuntimeError(f"the adapters {active} are all active. Choose one with set_adapter")
                tensors = {prefix + name: x for name, x in model.get_adapter_state_dict(state_dict=state).items()}
            with self._staged([names]) as staging:
                self._on_writer(model.peft_config[active[0]].save_pretrained, staging)
                self._on_writer(hugging_face.write_generation_config, model, staging)
                self._write(model, tensors, hugging_face.unconverted(tensors), SetWriter(staging, names, limit, {}))
