"""Implements nvFuser's profiler."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Self

from meshfuser._runtime import profile
from meshfuser._runtime.profile import FusionProfile


def get_fusion_profile() -> FusionProfile:
    """Gives the profile of this thread's last profiled execution."""
    return profile.state.last


def reset_profiler() -> None:
    profile.state.last = FusionProfile()


class PythonProfiler:
    """Profiles the executions in a `with` block. Afterwards, `profile` describes the last of them."""

    def __init__(self, auto_scheduled: bool = True) -> None:
        self.profile = FusionProfile()
        self._auto_scheduled, self._stack = auto_scheduled, ExitStack()

    def __enter__(self) -> Self:
        reset_profiler()
        self._stack.enter_context(profile.profiling())
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()
        self.profile = get_fusion_profile()
        if not self._auto_scheduled:
            kernels = [replace(kernel, scheduler="user") for kernel in self.profile.kernel_profiles]
            self.profile = replace(self.profile, kernel_profiles=kernels)
