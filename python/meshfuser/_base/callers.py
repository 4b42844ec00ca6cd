"""Finds the user's threads, and the line of their code that is running."""

import contextlib
import os
import sys
import threading
from types import FrameType

import torch

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = PACKAGE, os.path.dirname(torch.__file__) + os.sep, contextlib.__file__


def callers_line(frame: FrameType | None = None) -> str:
    """Gives the innermost line that is neither ours nor torch's, such as "model.py:12"."""
    frame = frame or sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def users_threads() -> list[threading.Thread]:
    """Lists the threads that meshfuser did not start. It names each of its own after itself."""
    return [thread for thread in threading.enumerate() if not thread.name.startswith("meshfuser ")]
