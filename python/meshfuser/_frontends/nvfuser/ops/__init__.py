"""Implements `fd.ops`, with nvFuser's signatures for the ops. Several of their names shadow Python's built-ins."""

from typing import Any

from meshfuser._frontends.nvfuser.ops import along_axes, creating, elementwise, products, reshaping
from meshfuser._ops.functions import FUNCTIONS

OPS: dict[str, Any] = {name: elementwise.from_table(name) for name, op in FUNCTIONS.items() if op.function.public}
for _module in (along_axes, creating, elementwise, products, reshaping):
    OPS |= {name: getattr(_module, name) for name in _module.__all__}
