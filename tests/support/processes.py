"""Running programs in processes of their own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from meshfuser._cli.launcher import find_mpirun

ROOT = Path(__file__).parents[2]
MESHFUSER = [sys.executable, "-m", "meshfuser"]
needs_mpirun = pytest.mark.skipif(find_mpirun() is None, reason="needs mpirun")


def run(*command, check=True, cwd=None, **environment):
    done = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        timeout=240,
        cwd=cwd,
        env=os.environ | environment,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def script(folder, text, name="script.py"):
    (folder / name).write_text(textwrap.dedent(text))
    return folder / name
