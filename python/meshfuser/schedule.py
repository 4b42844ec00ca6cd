"""Exports the class API's scheduling calls, as `fd.sched`."""

from meshfuser._frontends.nvfuser.schedule import *  # noqa: F403
from meshfuser._frontends.nvfuser.schedule import __all__ as __all__
