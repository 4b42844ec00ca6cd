"""`meshfuser generate` and `meshfuser explain`."""

import collections
import math
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from meshfuser._core import DeviceMesh, Layout
from meshfuser._executable import Executable
from meshfuser._frontends.pytorch.device_mesh import init_device_mesh
from meshfuser._inputs import Context
from meshfuser._models.parallelize import parallelize
from meshfuser._models.planning import example_arguments, input_layouts, traced
from meshfuser._names import by_pattern, pattern
from meshfuser._plan import Plan
from meshfuser._search import estimate
from meshfuser._search.costs import MACHINES


def empty_model(name: str, dtype: str | None) -> Any:
    """From its config alone, on the meta device."""
    try:
        config = transformers.AutoConfig.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(
            f"meshfuser: {name} is no folder with a config.json, and no model on the hub: {str(error).splitlines()[0]}"
        )
    kind = getattr(transformers, next(iter(config.architectures or []), ""), None)
    if kind is None:
        is_decoder = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        kind = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING if is_decoder else transformers.MODEL_MAPPING)[type(config)]
    default = torch.get_default_dtype()
    try:  # converting it afterwards would also round the buffers that must stay float32
        torch.set_default_dtype(getattr(torch, dtype) if dtype else config.dtype or default)
        with torch.device("meta"):
            return kind(config).eval()
    finally:
        torch.set_default_dtype(default)


class _Timing(transformers.TextStreamer):
    def __init__(self, tokenizer: Any, prints: bool) -> None:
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
    name: str, prompt: str, count: int, device: str, dtype: str | None, temperature: float, chat: bool
) -> None:
    mesh, began = init_device_mesh((-1,), device=device), time.perf_counter()
    is_first = mesh.get_rank() == 0
    if not is_first:
        transformers.logging.disable_progress_bar()

    def report(text: str) -> None:
        if is_first:
            print(f"[{time.perf_counter() - began:5.1f} s] {text}", file=sys.stderr, flush=True)

    report(f"reading the config and the tokenizer of {name}")
    model, tokenizer = (
        empty_model(name, dtype or ("float32" if device == "cpu" else None)),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    if not model.can_generate():
        sys.exit(f"meshfuser: {name} is a {type(model).__name__}, which generates no text")
    if chat:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
        )
    inputs = tokenizer(prompt or tokenizer.bos_token or "", return_tensors="pt").to(device)
    length, most = inputs.input_ids.shape[1], getattr(model.config, "max_position_embeddings", math.inf)
    if not 0 < length <= most - count:
        sys.exit(f"meshfuser: the prompt has {length} tokens and {count} are to follow, but {name} takes 1 to {most}")
    report(f"loading {model.num_parameters():,} parameters, sharded over {mesh.size()} rank{'s' * (mesh.size() > 1)}")
    model = parallelize(model, mesh, weights=name)
    options = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    options |= {
        "pad_token_id": tokenizer.pad_token_id or tokenizer.eos_token_id or 0,
        "attention_mask": inputs.attention_mask,
    }
    report("compiling")
    model.generate(inputs.input_ids, **options, min_new_tokens=min(count, 2), max_new_tokens=min(count, 2))
    report("generating")
    model.generate(
        inputs.input_ids, **options, max_new_tokens=count, streamer=(streamer := _Timing(tokenizer, is_first))
    )
    start, first, *rest = streamer.times
    rate = f", then {len(rest) / (rest[-1] - first):.1f} tokens/s" if rest else ""
    report(f"{1 + len(rest)} tokens: the first after {first - start:.2f} s{rate}")


def plan_for(model: Any, shape: tuple[int, ...], device: str, tokens: int, memory_limit: float | None) -> Plan:
    """The first rank's, for a forward pass."""
    arguments, mesh = example_arguments(model, None, tokens), DeviceMesh(list(range(math.prod(shape))), shape)
    if arguments is None:
        sys.exit(f"meshfuser: cannot make up inputs for a model that takes {model.main_input_name}")
    trace = traced(model, arguments, mesh)
    layouts: list[Layout] = input_layouts(model, trace, mesh, device, {}, memory_limit)
    shapes = tuple(tuple(x.val.shape) for x in trace.inputs)
    shards = [
        torch.empty(layout.local_shape(x.val.shape, 0), dtype=x.traced.dtype, device="meta")
        for x, layout in zip(trace.inputs, layouts, strict=True)
    ]
    context = Context(shapes, arrivals=tuple(enumerate(layouts)))
    return Executable(trace.definition).plan(shards, context, torch.device(device), rank=0)


def _bytes(count: float) -> str:
    power = min(int(math.log10(max(count, 1))) // 3, 4)
    return f"{count / 1000**power:.3g} {['B', 'kB', 'MB', 'GB', 'TB'][power]}"


def explain(
    name: str,
    shape: tuple[int, ...],
    device: str,
    dtype: str | None,
    tokens: int,
    memory_limit: float | None,
    html: Path | None,
) -> None:
    model = empty_model(name, dtype)
    plan, named = plan_for(model, shape, device, tokens, memory_limit), dict(model.named_parameters())
    parameters = [val for val in plan._sharded.inputs if val.name in named]
    held = sum(math.prod(val.layout.local_shape(val.shape, 0)) * named[val.name].itemsize for val in parameters)
    total, (computing, communicating) = (
        sum(x.nbytes for x in named.values()),
        estimate.seconds(plan._sharded, MACHINES[device]),
    )
    title = f"{name} on {'x'.join(map(str, shape))} ranks"
    summary = (
        f"memory per rank: {_bytes(held)} of {_bytes(total)} of weights ({held / total:.1%}), "
        f"and {_bytes(estimate.peak_bytes(plan._host))} of activations\n"
        f"estimated time of a forward pass of {tokens} tokens on {device}: {(computing + communicating) * 1e3:.3g} ms, "
        f"of which {communicating * 1e3:.3g} ms are collectives"
    )
    layouts = by_pattern(parameters)
    width = max(map(len, layouts))
    alike = collections.Counter(re.sub(r" of \S+:", " of", pattern(str(collective))) for collective in plan.collectives)
    print(title, "\nlayouts (n@x is an axis of n that mesh axis x shares out; x is the last):", sep="\n")
    print("\n".join(f"  {key:{width}}  {val.type}" for key, val in layouts.items()))
    print(
        "\ncollectives:",
        *([f"  {count:4} x {text}" for text, count in alike.items()] or ["  none"]),
        f"\n{summary}",
        sep="\n",
    )
    if html:
        plan.write_html(html, title=title, summary=summary)
