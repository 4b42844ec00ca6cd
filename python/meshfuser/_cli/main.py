"""Parses the arguments of the `meshfuser` command, and runs it."""

import argparse
import math
import re
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import meshfuser
from meshfuser._cli.doctor import report
from meshfuser._cli.launcher import launch
from meshfuser._ops.packing import FORMATS

MAX_RANKS = 1 << 16


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, but got {text!r}")
    return int(text)


def _temperature(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number of at least 0, but got {text!r}")


def _mesh_shape(text: str) -> tuple[int, ...]:
    shape = tuple(map(_positive, text.split("x")))
    if len(shape) > 3 or math.prod(shape) > MAX_RANKS:
        raise argparse.ArgumentTypeError(f"must have at most 3 axes and {MAX_RANKS} ranks, but got {text!r}")
    return shape


def _size(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.lower())):
        raise argparse.ArgumentTypeError(f"must be a size such as 500MB or 80GiB, but got {text!r}")
    return float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="meshfuser", description="A fusion compiler for sharded tensor programs.")
    parser.add_argument("--version", action="version", version=f"meshfuser {meshfuser.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run a script on several ranks, sharing the cores out among them")
    run.add_argument("-n", dest="ranks", type=_positive, required=True, metavar="N", help="the number of ranks")
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    run.add_argument("script", help="a Python file, or with -m a module")
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")

    model = argparse.ArgumentParser(add_help=False)
    model.add_argument("model", help="a folder, or a name on the Hugging Face hub")
    model.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    model.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="that of the weights")
    model.add_argument("--quantize", choices=list(FORMATS), help="round the weights to this many bits")
    generate = commands.add_parser("generate", parents=[model], help="shard a language model, and continue a text")
    generate.add_argument("--prompt", default="", help="the text to continue; by default none")
    generate.add_argument("--max-new-tokens", type=_positive, default=64, metavar="N")
    generate.add_argument("--temperature", type=_temperature, default=0, help="0, the default, is greedy")
    generate.add_argument("--chat", action="store_true", help="put the prompt into the model's chat template")
    generate.add_argument("-n", dest="ranks", type=_positive, metavar="RANKS", help="start this many ranks")
    explain = commands.add_parser("explain", parents=[model], help="show how a model would be sharded, from its config")
    explain.add_argument("--mesh", type=_mesh_shape, required=True, help="its shape, such as 8 or 4x8")
    explain.add_argument("--tokens", type=_positive, metavar="N", help="the length of the input: 16, or 2048 to train")
    explain.add_argument("--memory-limit", type=_size, metavar="SIZE", help="on a rank's weights, or its training step")
    explain.add_argument("--batch", type=_positive, metavar="N", help="the sequences of a step on all ranks: 8")
    kinds = explain.add_mutually_exclusive_group()
    kinds.add_argument("--train", action="store_true", help="choose the roles of the mesh's axes for a training step")
    kinds.add_argument("--html", type=Path, metavar="FILE", help="also draw the plan, as one page")

    commands.add_parser("doctor", help="say what this machine has, what will be used and what to install")
    return parser


def _model_command(options: argparse.Namespace) -> None:
    if not find_spec("transformers"):
        sys.exit(f"meshfuser: {options.command} needs transformers. Install meshfuser's `hf` extra")
    if options.command == "generate" and (options.ranks or 1) > 1:
        arguments = ["-m", "meshfuser", *sys.argv[1:], "-n", "1"]  # the last -n counts
        launch(options.ranks, arguments, aborts_on_exit=False)  # or MPI would add a line for each rank to ours
    from meshfuser._cli import commands, explain

    x = options
    with commands.failing_in_one_line():
        if x.command == "generate":
            commands.generate(x.model, x.prompt, x.max_new_tokens, x.device, x.dtype, x.quantize, x.temperature, x.chat)
        elif x.train:
            explain.explain_training(x.model, x.mesh, x.device, x.dtype, x.batch or 8, x.tokens, x.memory_limit)
        else:
            explain.explain(x.model, x.mesh, x.device, x.dtype, x.quantize, x.tokens or 16, x.memory_limit, x.html)


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if options.command == "explain" and options.batch and not options.train:
        parser.error("--batch goes with --train")
    if options.command == "explain" and options.quantize and options.train:
        parser.error("--train plans the training of all weights, but --quantize freezes them")
    if options.command == "doctor":
        print(report())
    elif options.command != "run":
        _model_command(options)
    elif options.is_module:
        launch(options.ranks, ["-m", options.script, *options.arguments])
    elif Path(options.script).exists():
        launch(options.ranks, [options.script, *options.arguments])
    else:
        parser.error(f"there is no file {options.script}")
    return 0
