"""Finds the code that a traced function has other threads run, since a trace function sees only its own thread."""

import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any
from unittest import mock


class Delegated:
    """Holds each function that has run in such a thread, with its globals."""

    def __init__(self) -> None:
        self.code: dict[tuple[int, int], tuple[CodeType, dict[str, Any]]] = {}
        self._threads, self._is_over = {threading.get_ident()}, False

    def _on_call(self, frame: FrameType, event: str, argument: object) -> None:
        if self._is_over:
            sys.settrace(None)
        else:
            self.code[id(frame.f_code), id(frame.f_globals)] = frame.f_code, frame.f_globals

    def _followed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if threading.get_ident() not in self._threads:
            return function

        def run(*args: Any, **kwargs: Any) -> Any:
            before = sys.gettrace()
            self._threads.add(threading.get_ident())
            sys.settrace(self._on_call)
            try:
                return function(*args, **kwargs)
            finally:
                sys.settrace(before)

        return run

    @contextmanager
    def watching(self) -> Iterator[None]:
        original_submit, original_start = ThreadPoolExecutor.submit, threading.Thread.start

        def submit(pool: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return original_submit(pool, self._followed(function), *args, **kwargs)

        def start(thread: threading.Thread) -> None:
            if threading.get_ident() in self._threads:
                vars(thread)["run"] = self._followed(thread.run)
            original_start(thread)

        try:
            with (
                mock.patch.object(ThreadPoolExecutor, "submit", submit),
                mock.patch.object(threading.Thread, "start", start),
            ):
                yield
        finally:
            self._is_over = True
