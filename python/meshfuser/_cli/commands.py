"""Implements `meshfuser generate`, and what the commands about models share."""

import codecs
import json
import math
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from meshfuser._comm import failures
from meshfuser._comm.consistency import is_known_to_all
from meshfuser._comm.world import world
from meshfuser._frontends.pytorch.device_mesh import init_device_mesh
from meshfuser._models.checkpoints.files import MODEL
from meshfuser._models.checkpoints.loading import Checkpoint
from meshfuser._models.checkpoints.sources import is_hub_name, local_path
from meshfuser._models.parallelize import parallelize

_TOKENIZER_FILES = ("*token*", "*vocab*", "*.model", "tekken.json")
_TOKENIZER_JSON = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
)


@contextmanager
def failing_in_one_line() -> Iterator[None]:
    """Lets only the first rank speak, and ends the command with one line for an error that all ranks know of."""
    job = world()

    def show(message: Warning | str, *details: object, **named: object) -> None:
        if job.rank == 0:
            print(f"meshfuser: warning: {message}", file=sys.stderr)

    if job.rank > 0:
        transformers.logging.set_verbosity_error()
    if job.rank > 0 or not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show
            yield
    except (RuntimeError, OSError) as error:
        if job.size > 1 and not is_known_to_all(error):
            raise  # the others may be waiting for this rank, so the job has to be aborted
        sys.exit(f"meshfuser: {' '.join(str(error).split())}" if job.rank == 0 else 1)


def _json_fault(path: Path) -> str | None:
    """Says why transformers cannot read a JSON file, if it cannot."""
    contents = path.read_bytes()
    if contents.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return f"{path} starts with a byte order mark. Save it as UTF-8 without one"
    try:
        json.loads(contents.decode())
    except ValueError as error:
        return f"{path} is not valid JSON: {error}. Download or save it again"
    return None


@contextmanager
def _reading(what: str, name: str, *files: str) -> Iterator[None]:
    """Explains transformers' errors, which come in every type and seldom say which of `files` is at fault."""
    try:
        yield
    except Exception as error:
        paths = [Path(name, file) for file in files if Path(name, file).is_file()]
        fault = next(filter(None, map(_json_fault, paths)), None)
        gist = str(error).strip().split("\n\n")[0]
        raise RuntimeError(f"cannot read {what} of {name}: {fault or f'{type(error).__name__}: {gist}'}") from error


def empty_model(name: str, dtype: str | None) -> Any:
    """Builds a model from its config alone, on the meta device."""
    if Path(name).is_dir() and not Path(name, "config.json").exists():
        raise RuntimeError(
            f"the folder {name} has no config.json. Give one that save_pretrained wrote for a whole model"
        )
    if not Path(name).exists() and not is_hub_name(name):
        raise RuntimeError(f"there is no folder {name}")
    default = torch.get_default_dtype()
    with _reading("the config", name, "config.json"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = getattr(transformers, next(iter(config.architectures or []), ""), None)
        if kind is None:
            is_decoder = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            kinds = transformers.MODEL_FOR_CAUSAL_LM_MAPPING if is_decoder else transformers.MODEL_MAPPING
            kind = kinds[type(config)]
        try:  # converting it afterwards would also round the buffers that must stay float32
            torch.set_default_dtype(getattr(torch, dtype) if dtype else config.dtype or default)
            with torch.device("meta"):
                return kind(config).eval()
        finally:
            torch.set_default_dtype(default)


def _tokenizer(name: str) -> transformers.PreTrainedTokenizerBase:
    missing = f"{name} has no tokenizer. Save the model's own there, with the tokenizer's save_pretrained"
    if Path(name).is_dir() and not any(any(Path(name).glob(x)) for x in _TOKENIZER_FILES):
        raise RuntimeError(missing)
    with _reading("the tokenizer", name, "config.json", *_TOKENIZER_JSON):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Without its vocabulary, transformers makes one up that has only special tokens, and at most a space.
    if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys() - {*tokenizer.all_special_tokens}) <= 1:
        raise RuntimeError(missing)
    return tokenizer


def _prompt_tokens(name: str, tokenizer: transformers.PreTrainedTokenizerBase, prompt: str, chat: bool) -> list[int]:
    if not chat:
        return tokenizer(prompt).input_ids or tokenizer(tokenizer.bos_token or "").input_ids
    if not tokenizer.chat_template:
        raise RuntimeError(f"the tokenizer of {name} has no chat template. Leave out --chat, or use a model for chat")
    with _reading("the chat template", name):
        messages = [{"role": "user", "content": prompt}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True).input_ids


def _check_prompt(name: str, model: Any, tokens: list[int], count: int) -> None:
    config = model.config.get_text_config()
    most = getattr(config, "max_position_embeddings", None) or math.inf
    if not tokens:
        raise RuntimeError(f"{name} has no token that starts a text. Give one with --prompt")
    if len(tokens) + count > most:
        raise RuntimeError(f"the prompt has {len(tokens)} tokens and {count} are to follow, but {name} takes {most}")
    if max(tokens) >= (known := getattr(model.get_input_embeddings(), "num_embeddings", math.inf)):
        raise RuntimeError(f"the tokenizer gives token {max(tokens)}, but {name} has {known}. Use the model's own")


class _Timing(transformers.TextStreamer):
    def __init__(self, tokenizer: transformers.PreTrainedTokenizerBase, prints: bool) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times, self._prints = list[float](), prints

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        if self._prints:
            super().put(tokens)

    def end(self) -> None:
        if self._prints:
            super().end()


def generate(
    name: str,
    prompt: str,
    count: int,
    device: str,
    dtype: str | None,
    quantize: str | None,
    temperature: float,
    chat: bool,
) -> None:
    """Continues a text on all the job's ranks, and prints it as it comes."""
    began = time.perf_counter()
    is_first = world().rank == 0

    def report(text: str) -> None:
        if is_first:
            print(f"[{time.perf_counter() - began:5.1f} s] {text}", file=sys.stderr, flush=True)

    with failures.together(world().everyone):
        mesh = init_device_mesh((-1,), device=device)
        model = empty_model(name, dtype or ("float32" if device == "cpu" else None))
        if not model.can_generate():
            raise RuntimeError(f"{name} is a {type(model).__name__}, which generates no text")
        if model.main_input_name != "input_ids":
            raise RuntimeError(f"{name} is a {type(model).__name__}, which takes {model.main_input_name}, not text")
        weights = Checkpoint(local_path(name, [MODEL]), model).files.entry  # so that a fault is the only line
        tokenizer = _tokenizer(name)
        tokens = _prompt_tokens(name, tokenizer, prompt, chat)
        _check_prompt(name, model, tokens, count)
    report(f"loading {model.num_parameters():,} parameters, sharded over {mesh.size()} rank{'s' * (mesh.size() > 1)}")
    model = parallelize(model, mesh, quantize=quantize, weights=weights)
    ids = torch.tensor([tokens], device=device)
    options: dict[str, Any] = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    options |= {"attention_mask": torch.ones_like(ids), "num_beams": 1, "num_return_sequences": 1}  # one text streams
    if model.generation_config.pad_token_id is None:
        options["pad_token_id"] = 0  # one sequence is never padded, but transformers warns if there is none
    if model.generation_config.stop_strings:
        options["tokenizer"] = tokenizer
    report("compiling")
    model.generate(ids, **options, min_new_tokens=min(count, 2), max_new_tokens=min(count, 2))
    report("generating")
    streamer = _Timing(tokenizer, is_first)
    model.generate(ids, **options, max_new_tokens=count, streamer=streamer)
    start, first, *rest = streamer.times
    rate = f", then {len(rest) / (rest[-1] - first):.1f} tokens/s" if rest else ""
    report(f"{1 + len(rest)} tokens: the first after {first - start:.2f} s{rate}")
