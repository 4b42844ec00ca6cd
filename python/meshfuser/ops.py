"""Exports the ops of a definition, as `fd.ops`. docs/ops.md lists them."""

from meshfuser._frontends.nvfuser.ops import OPS as _OPS

globals().update(_OPS)
__all__ = sorted(_OPS)
