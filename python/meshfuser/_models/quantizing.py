"""Chooses the weights that `parallelize` quantizes, and puts packed ones in their place."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh

from meshfuser._base.progress import progress
from meshfuser._models import hugging_face
from meshfuser._models.checkpoints.deferred import copy_region
from meshfuser._models.checkpoints.rounding import fill_packed
from meshfuser._models.packed import Packing, packed_class, packed_parameters
from meshfuser._models.spec import alike_on_all_ranks, from_first_rank
from meshfuser._ops.packing import GROUP, packed_shape


def _candidates(model: nn.Module) -> Iterator[tuple[Tensor, bool]]:
    """Yields the weights of linear layers, embeddings and experts, each with whether it is [..., k, n]."""
    adapters = set(hugging_face.adapter_modules(model))
    for module in (x for x in model.modules() if x not in adapters):
        own = dict(module.named_parameters(recurse=False))
        is_table = isinstance(module, nn.Embedding) and module.embedding_dim >= GROUP  # narrower ones hold biases
        if "weight" in own and (is_table or isinstance(module, nn.Linear) or hugging_face.is_conv1d(module)):
            yield own["weight"], hugging_face.is_conv1d(module)
        elif hugging_face.is_experts(module):
            yield from ((x, bool(module.is_transposed)) for x in own.values() if x.ndim == 3)


def _chosen(model: nn.Module) -> dict[Tensor, Packing]:
    """Chooses the weights to quantize, and how each is packed.

    If some linear layers are frozen, the weights that are not frozen are meant to be trained, and stay floats.
    """
    is_tuned = any(not x.requires_grad for m in model.modules() if isinstance(m, nn.Linear) for x in m.parameters())
    is_tuned = is_tuned or hugging_face.has_adapters(model)
    return {
        x: Packing(x.shape[-2 if is_transposed else -1], x.dtype, is_transposed)
        for x, is_transposed in _candidates(model)
        if x.is_floating_point() and x.numel() and not (is_tuned and x.requires_grad)
    }


@contextmanager
def packing_weights(model: nn.Module, bits: int | None) -> Iterator[dict[Tensor, Tensor]]:
    """Puts packed parameters with no values in place of weights, and gives the weight that each has replaced.

    If the block raises, the model is as it was.
    """
    packings = _chosen(model) if bits else {}
    if bits and not packings:
        raise RuntimeError(f"this {type(model).__name__} has no linear layer or embedding to quantize")
    packed: dict[Tensor, Tensor] = {}
    for x, packing in packings.items():
        shape = packed_shape(x.mT.shape if packing.is_transposed else x.shape, bits or 0)
        packed[x] = nn.Parameter(torch.empty(shape, dtype=torch.int16, device="meta"), requires_grad=False)
    owners: dict[nn.Module, dict[str, Tensor]] = defaultdict(dict)
    for module in model.modules():
        for name, x in module.named_parameters(recurse=False, remove_duplicate=False):
            if x in packed:
                owners[module][name] = x
    classes = {module: type(module) for module in owners}
    for module, own in owners.items():
        for name, x in own.items():
            setattr(module, name, packed[x])
        module.__class__ = packed_class(type(module), tuple((name, packings[x]) for name, x in own.items()))
    try:
        yield {new: old for old, new in packed.items()}
    except BaseException:
        for module, own in owners.items():
            module.__class__ = classes[module]
            for name, x in own.items():
                setattr(module, name, x)
        raise


def fill_from_floats(model: nn.Module, floats: dict[Tensor, Tensor], mesh: DeviceMesh) -> None:
    """Quantizes the first rank's values. It empties `floats`, so that each is freed when it has been read."""
    failures = []
    with progress("quantizing weights", len(floats)) as count:
        for name, packed, packing in packed_parameters(model):
            if (weight := floats.pop(packed, None)) is not None:
                is_alike = weight.is_cpu and alike_on_all_ranks([weight], mesh)[0]
                whole = weight.detach() if is_alike else from_first_rank(weight.detach(), mesh)
                try:
                    fill_packed(name, packed, packing, partial(copy_region, whole))
                except RuntimeError as error:  # of this rank's part, so the others go on to the next comparison
                    failures.append(error)
                count.done += 1
    if failures:
        raise failures[0]
