"""Runs a save: the ranks share out the files, and each receives and writes one of its own at a time."""

import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from meshfuser._comm import failures
from meshfuser._comm.consistency import Disagreement
from meshfuser._comm.world import world
from meshfuser._compiler import dtensors
from meshfuser._models import hugging_face
from meshfuser._models.checkpoints import files, gathering, nested, optimizers
from meshfuser._models.checkpoints.files import OPTIMIZER, FileNames
from meshfuser._models.checkpoints.staging import staged
from meshfuser._models.checkpoints.writing import SetWriter
from meshfuser._models.hugging_face import Conversion
from meshfuser._models.packed import packed_parameters, refuse_if_quantized
from meshfuser._models.spec import shard_of

FILE_BYTES = 2 << 30  # a rank holds one file's tensors at a time
SMALL_BYTES = 64 << 20  # this much is not worth sharing out
_FILES_FOR_EACH_RANK = 4


def _facts(tensors: Mapping[str, Any]) -> list[str]:
    """Checks that tensors can be saved, and gives what the ranks must agree on before they gather them."""
    for name, x in tensors.items():
        if x.is_meta:
            raise RuntimeError(f"{name} is on the meta device, so it has no values")
        if dtensors.is_dtensor(x) and x.device_mesh.get_coordinate() is None:
            raise RuntimeError(
                f"{name} lies on a mesh without rank {world().rank}. Call save on that mesh's ranks only"
            )
    return [f"saves {name}, {gathering.describe(x)}" for name, x in tensors.items()]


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


def _is_of_an_adapter(model: Any, name: str) -> bool:
    return not model.peft_config.keys().isdisjoint(name.split("."))


def holds_whole_model(
    model: nn.Module, optimizer: torch.optim.Optimizer | None, state_dict: Mapping[str, Any] | None
) -> bool:
    """Tells whether this rank has all the values that `Saving.model` would store."""
    tensors = list(_stored_tensors(model, state_dict, optimizer is not None).values())
    if optimizer is not None:
        tensors += optimizers.optimizer_tensors(model, optimizer).values()
    return not any(map(gathering.is_split, tensors))


def holds_whole_adapter(model: Any, options: Mapping[str, Any]) -> bool:
    """Tells whether this rank has all the values that PEFT would store, which may include the embeddings."""
    from peft import get_peft_model_state_dict

    state = dict(model.state_dict() if options.get("state_dict") is None else options["state_dict"])
    split = [name for name, x in state.items() if gathering.is_split(x)]
    if any(_is_of_an_adapter(model, name) for name in split):
        return False
    state |= {name: torch.empty(state[name].shape, dtype=state[name].dtype, device="meta") for name in split}
    embeddings = options.get("save_embedding_layers", "auto")
    with warnings.catch_warnings(action="ignore"):  # the save itself gives them
        return not split or not any(
            x.is_meta
            for adapter in options.get("selected_adapters") or model.peft_config
            for x in get_peft_model_state_dict(model, state, adapter, save_embedding_layers=embeddings).values()
        )


def _batches(conversions: Sequence[Conversion], sizes: Mapping[str, int], limit: int) -> list[list[Conversion]]:
    """Groups conversions, in order, into as much as fits a file. One that exceeds the limit is alone."""
    batches: list[list[Conversion]] = [[]]
    filled = 0
    for conversion in conversions:
        size = sum(sizes[name] for name in conversion.sources)
        if batches[-1] and filled + size > limit:
            batches.append([])
            filled = 0
        batches[-1].append(conversion)
        filled += size
    return batches


def _converted(model: nn.Module, batch: list[Conversion], wholes: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Gives the tensors to store, and takes their sources out of `wholes`, so that those are freed."""
    for conversion in batch:
        yield from conversion.apply(model, {name: wholes.pop(name) for name in conversion.sources}).items()


class Saving:
    """Runs a save that `ranks` make together. Each step succeeds on all or raises on all.

    The `leader` owns the folder: it writes the configs and the index, and moves the files into place. Tensors that are
    not sharded get its values.
    """

    def __init__(self, folder: Path, ranks: Sequence[int], leader: int) -> None:
        self._folder = folder
        self._ranks = ranks
        self._leader = leader
        self._is_leader = world().rank == leader

    def _on_leader(self, action: Callable[..., Any], *arguments: Any) -> Any:
        with failures.together(self._ranks) as agreed:
            agreed.append("is in the middle of a save")
            return action(*arguments) if self._is_leader else None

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
        """Gives the hidden folder, which only the leader is sure to see. All leave once the files are in place."""
        with ExitStack() as stack:
            staging = self._on_leader(stack.enter_context, staged(self._folder, sets))
            yield self._folder / gathering.from_rank(self._leader, self._ranks, staging and staging.name)
            self._on_leader(stack.close)

    def _writers(self, staging: Path) -> list[int]:
        """Finds the ranks whose files reach the leader's hidden folder. Others may be on a host with its own disk."""

        def collect() -> list[int]:
            others = [rank for rank in self._ranks if (staging / f".rank-{rank}").exists()]
            for rank in others:
                (staging / f".rank-{rank}").unlink()
            return [self._leader, *others]

        with failures.together(self._ranks), suppress(OSError):
            if not self._is_leader:
                (staging / f".rank-{world().rank}").touch()
        return gathering.from_rank(self._leader, self._ranks, self._on_leader(collect))

    def _file_bytes(self, total: int) -> int:
        """Chooses a size of file that keeps all ranks busy, and is a fraction of what each holds anyway."""
        if len(self._ranks) == 1:
            return FILE_BYTES
        return min(FILE_BYTES, max(SMALL_BYTES, total // (_FILES_FOR_EACH_RANK * len(self._ranks))))

    def _write(
        self,
        model: nn.Module,
        tensors: Mapping[str, Tensor],
        conversions: list[Conversion],
        writer: SetWriter,
        limit: int | None,
    ) -> str:
        """Writes one set of files in rounds, in which each writer gets a batch of tensors. It returns their digest."""
        gatherer = gathering.Gatherer(tensors, self._ranks, self._leader)
        limit = limit or self._file_bytes(sum(gatherer.sizes.values()))
        batches = _batches(conversions, gatherer.sizes, limit)
        writers = self._writers(writer.staging) if len(batches) > 1 else [self._leader]
        rank = world().rank
        for start in range(0, len(batches), len(writers)):
            shares = dict(zip(writers, batches[start : start + len(writers)], strict=False))
            wholes = gatherer.gather({to: [name for x in batch for name in x.sources] for to, batch in shares.items()})
            with failures.together(self._ranks) as agreed:
                agreed.append("is in the middle of a save")
                if rank in shares:
                    writer.write(start + writers.index(rank), _converted(model, shares[rank], wholes), limit)
        written = [file for theirs in gathering.from_all(self._ranks, writer.written) for file in theirs]
        return gathering.from_rank(self._leader, self._ranks, self._on_leader(writer.finish, written))

    def model(
        self,
        model: nn.Module,
        names: FileNames,
        limit: int | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        state_dict: Mapping[str, Any] | None = None,
        converts: bool = True,
    ) -> None:
        """Saves a model's weights and configs, and its optimizer, in files of at most `limit` bytes."""
        is_pretrained = hugging_face.is_pretrained_model(model)
        with self._explaining():
            with failures.together(self._ranks) as agreed:
                refuse_if_quantized(model, "saved", "Keep the float checkpoint, and pass quantize= when you load it")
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
                    self._on_leader(hugging_face.write_configs, model, staging)
                digest = self._write(model, tensors, conversions, SetWriter(staging, names, {}), limit)
                if state:
                    writer = SetWriter(staging, OPTIMIZER, {files.WEIGHTS_KEY: digest})
                    self._write(model, state, hugging_face.unconverted(state), writer, limit)

    def _adapter_state(self, model: Any, given: Mapping[str, Any] | None) -> dict[str, Any]:
        """Gives a state dict in which all that PEFT may store is replicated: the adapters, and the embeddings."""
        with failures.together(self._ranks) as agreed:
            state = dict(model.state_dict() if given is None else given)
            for name, _, _ in packed_parameters(model):  # they are frozen, and the base model has them as floats
                state.pop(name, None)
            embeddings = _embeddings(model)
            prefixes = tuple(f"{name}." for name, module in model.named_modules() if module in embeddings)
            needed = {
                name: x
                for name, x in state.items()
                if dtensors.is_dtensor(x) and (name.startswith(prefixes) or _is_of_an_adapter(model, name))
            }
            agreed += ["saves an adapter", *_facts(needed)]
            if len(self._ranks) == 1:  # then PEFT has been found to store nothing that is sharded
                needed = {name: x for name, x in needed.items() if not gathering.is_split(x)}
        return state | {name: gathering.on_every_rank(x).cpu() for name, x in needed.items()}

    def peft_model(self, model: Any, options: Mapping[str, Any]) -> None:
        """Saves the adapters of a PeftModel, through PEFT's own `save_pretrained`."""
        with self._explaining():
            options = {**options, "state_dict": self._adapter_state(model, options.get("state_dict"))}
            options["is_main_process"] = self._is_leader
            # All ranks run it, since it may call the model. It makes folders even where it writes nothing.
            with self._staged([]) as staging, tempfile.TemporaryDirectory() as unused, failures.together(self._ranks):
                if self._is_leader and (card := self._folder / "README.md").exists():
                    (staging / card.name).write_bytes(card.read_bytes())  # PEFT adds to the model card
                type(model).save_pretrained(model, str(staging if self._is_leader else unused), **options)

    def adapter(self, model: Any, state_dict: Mapping[str, Any] | None, prefix: str) -> None:
        """Saves the active adapter of a model that got it from transformers' `add_adapter` or `load_adapter`."""
        names = FileNames("adapter_model")
        with self._explaining():
            state = self._adapter_state(model, state_dict)
            with failures.together(self._ranks):
                if len(active := model.active_adapters()) > 1:
                    raise RuntimeError(f"the adapters {active} are all active. Choose one with set_adapter")
                tensors = {prefix + name: x for name, x in model.get_adapter_state_dict(state_dict=state).items()}
            with self._staged([names]) as staging:
                self._on_leader(model.peft_config[active[0]].save_pretrained, staging)
                self._on_leader(hugging_face.write_generation_config, model, staging)
                writer = SetWriter(staging, names, {})
                self._write(model, tensors, hugging_face.unconverted(tensors), writer, sys.maxsize)
