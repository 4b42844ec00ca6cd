"""The `meshfuser` command."""

import argparse
from pathlib import Path

import meshfuser
from meshfuser._doctor import report
from meshfuser._launcher import launch


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, but got {text!r}")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(prog="meshfuser", description="A fusion compiler for sharded tensor programs.")
    parser.add_argument("--version", action="version", version=f"meshfuser {meshfuser.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run a script on several ranks, sharing the cores out among them")
    run.add_argument("-n", dest="ranks", type=_positive, required=True, metavar="N", help="the number of ranks")
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    run.add_argument("script", help="a Python file, or with -m a module")
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    commands.add_parser("doctor", help="say what this machine has, what will be used and what to install")
    options = parser.parse_args()

    if options.command == "doctor":
        print(report())
        return 0
    if not options.is_module and not Path(options.script).exists():
        run.error(f"there is no file {options.script}")
    launch(options.ranks, ["-m"] * options.is_module + [options.script, *options.arguments])
