"""Quantizes a rank's part of a weight as it is read, a piece at a time."""

import itertools
from collections.abc import Callable

from torch import Tensor

from meshfuser._models.checkpoints.deferred import Region, copy_region
from meshfuser._models.packed import Packing
from meshfuser._models.spec import shard_of, spec_of
from meshfuser._ops.packing import GROUP, bits_of, pack

PIECE = 1 << 22  # the most floats that are read at a time


def fill_packed(name: str, packed: Tensor, packing: Packing, copy: Callable[[Region, Tensor], None]) -> None:
    """Overwrites this rank's part of a packed parameter. `copy` writes a region of the float weight into a tensor."""
    local, spec = shard_of(packed).detach(), spec_of(packed)
    if not local.numel():
        return
    *stack, groups, words, columns = spec.region if spec else [[(0, extent)] for extent in packed.shape]
    depths = [(begin * GROUP, min(end * GROUP, packing.depth)) for begin, end in groups]
    depth = sum(end - begin for begin, end in depths)
    step = max(PIECE // depth, 1)
    pieces = [(at, min(at + step, end)) for begin, end in columns for at in range(begin, end, step)]
    matrices = itertools.product(*([(i, i + 1) for run in runs for i in range(*run)] for runs in stack))
    for matrix, whole in zip(matrices, local.view(-1, *local.shape[-3:]), strict=True):
        for piece, target in zip(pieces, whole.split([end - begin for begin, end in pieces], -1), strict=True):
            floats = local.new_empty(*[1] * len(stack), target.shape[-1], depth, dtype=packing.dtype)
            region = [[run] for run in matrix]
            if packing.is_transposed:
                copy([*region, depths, [piece]], floats.mT)
            else:
                copy([*region, [piece], depths], floats)
            rounded = pack(floats.view(-1, depth), bits_of(packed.shape), name)
            copy_region(rounded, [[(0, len(rounded))], words, [(0, rounded.shape[-1])]], target)
