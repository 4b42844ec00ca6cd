"""Holds Python's garbage collector back while a function is traced or planned."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Turns off the garbage collector, since tracing and planning make many objects and few cycles.

    With transformers imported, a full collection takes as long as a plan.
    """
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
