"""The ops of a definition: `fd.ops`. docs/ops.md lists them."""

from meshfuser._frontends.nvfuser.ops import *  # noqa: F403
from meshfuser._frontends.nvfuser.ops import __all__ as __all__
