"""Shows torch.distributed.checkpoint a sharded tensor as a list of boxes, which can say any layout.

A rank's part is the product of some runs of indices along each axis, and each choice of runs is a box. Of a fused QKV
weight, a rank has three. torch's checkpoint package is slow to import, so that waits until it calls.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from meshfuser._base import _torch
from meshfuser._models.spec import shard_of


def chunks(x: Tensor) -> list[Any]:
    """Lists this rank's boxes. A tensor with no elements has an empty one, or its name would not be stored."""
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    if not x.numel():
        return [ChunkStorageMetadata(torch.Size([0] * x.ndim), x.shape)]
    return [
        ChunkStorageMetadata(torch.Size(begin for begin, _ in box), torch.Size(end - begin for begin, end in box))
        for box in itertools.product(*_torch.dtensor_spec(x).region)
    ]


def write_items(x: Tensor, name: str, _: object) -> list[Any]:
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    properties = TensorProperties.create_from_tensor(shard_of(x))
    return [
        WriteItem(
            MetadataIndex(name, chunk.offsets),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, properties, x.shape),
        )
        for chunk in chunks(x)
    ]


def box_at(x: Tensor, index: Any) -> Tensor:
    """Gives the box that starts at `index.offset`, as a view of this rank's part."""
    box = shard_of(x).detach()
    if not x.numel():
        return box.new_empty(x.shape)
    for dim, (runs, offset) in enumerate(zip(_torch.dtensor_spec(x).region, index.offset, strict=True)):
        start = sum(end - begin for begin, end in runs if begin < offset)
        box = box.narrow(dim, start, dict(runs)[offset] - offset)
    return box
