"""Translates ATen's ops into the compiler's: by a rule, by torch's own decomposition, or as a library call."""

from meshfuser._frontends.pytorch.aten import elementwise, fp8, indexing, making, products, reducing, viewing  # noqa: F401
from meshfuser._frontends.pytorch.aten.decompositions import DECOMPOSITIONS
from meshfuser._frontends.pytorch.aten.library import foreign
from meshfuser._frontends.pytorch.aten.table import RULES, Context, data_type

__all__ = ["DECOMPOSITIONS", "RULES", "Context", "data_type", "foreign"]
