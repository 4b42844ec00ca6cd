"""Starts context parallelism by cutting a model's input along its sequence. Propagation spreads that cut."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.distributed.tensor import DeviceMesh, Replicate, Shard

from meshfuser._frontends.pytorch import dtensor_methods
from meshfuser._frontends.pytorch.values import Traced

_TOKENS = ("input_ids", "inputs_embeds", "decoder_input_ids", "decoder_inputs_embeds")


def require_tokens(model: nn.Module) -> None:
    if (name := getattr(model, "main_input_name", _TOKENS[0])) not in _TOKENS:
        raise RuntimeError(
            f"context_parallel shares out a sequence of tokens, but a {type(model).__name__} takes {name}. "
            "Use that mesh axis for data_parallel, or leave it to the search"
        )


def with_shared_sequences(
    function: Callable[..., Any], mesh: DeviceMesh, axes: Sequence[int], /, *args: Any, **kwargs: Any
) -> Any:
    """Cuts axis 1 of the arguments that transformers names as tokens, or else of the first argument."""

    def shared(x: Any) -> Any:
        methods = dtensor_methods.active.methods
        if methods is None or not isinstance(x, Traced) or x.mesh is not None or x.ndim < 2 or x.shape[1] < 2:
            return x
        placements = [Shard(1) if axis in axes else Replicate() for axis in range(mesh.ndim)]
        return methods.distribute(x, mesh, placements, "context_parallel")

    if args:
        return function(shared(args[0]), *args[1:], **kwargs)
    names = [name for name in _TOKENS if name in kwargs] or list(kwargs)[:1]
    return function(**kwargs | {name: shared(kwargs[name]) for name in names})
