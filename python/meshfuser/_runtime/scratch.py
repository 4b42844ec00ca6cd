"""Places the small values that only native code touches in one block, so that no tensor is made for them."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from meshfuser._base.dtypes import itemsize
from meshfuser._core import Val

MAX_BYTES = 128 << 10  # beside the work on a larger value, making a tensor takes no time
ALIGNMENT = 64


def scratch_offsets(uses: Sequence[Sequence[Val]], excluded: Collection[Val]) -> tuple[dict[Val, int], int]:
    """From the values that each step touches, the offset of each that fits, and the size of the block."""
    last = {val: number for number, vals in enumerate(uses) for val in vals}
    offsets, sizes, end = dict[Val, int](), dict[Val, int](), 0
    free: dict[int, list[int]] = defaultdict(list)
    for number, vals in enumerate(uses):
        for val in vals:
            size = -(-math.prod(val.shape) * itemsize(val.dtype) // ALIGNMENT) * ALIGNMENT
            if val not in offsets and val not in excluded and not val.is_scalar and size <= MAX_BYTES:
                if not free[size]:
                    free[size].append(end)
                    end += size
                offsets[val], sizes[val] = free[size].pop(), size
        for val in dict.fromkeys(vals):
            if val in offsets and last[val] == number:
                free[sizes[val]].append(offsets[val])
    return offsets, end
