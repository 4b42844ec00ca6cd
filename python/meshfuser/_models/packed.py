"""Defines modules with quantized weights. The parameter holds packed words, and the attribute acts as floats."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self, SupportsIndex

import torch
from torch import Tensor, nn

from meshfuser._base import _torch
from meshfuser._frontends.pytorch import dtensor_methods
from meshfuser._frontends.pytorch.compiled import Compiled
from meshfuser._frontends.pytorch.quantizing import dequantize
from meshfuser._frontends.pytorch.structures import mapped, tensors_in
from meshfuser._frontends.pytorch.trace import Outputs
from meshfuser._frontends.pytorch.values import Unread
from meshfuser._models.by_shard import written_tensors
from meshfuser._models.data_parallel.eager import is_data_parallel
from meshfuser._models.views import as_views

aten = torch.ops.aten
_COMPILED = {aten.mm, aten.addmm, aten.mv, aten.embedding, aten.index_select, aten.select}  # these read it as it is
_FACTORIES = {aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full}


@dataclass(frozen=True)
class Packing:
    """Says what float weight a packed one stands for."""

    depth: int
    dtype: torch.dtype
    is_transposed: bool  # it is [..., k, n]

    def weight(self, packed: Tensor) -> Tensor:
        weight = dequantize(packed, self.depth, self.dtype)
        return weight.mT if self.is_transposed else weight


Packings = tuple[tuple[str, Packing], ...]  # by the name of a module's parameter


def _refuse_writing() -> NoReturn:
    raise RuntimeError(
        "a quantized weight cannot be written. Change the model before parallelize, or leave out quantize=. To merge "
        "an adapter, save it, and load it onto the float model"
    )


class _ReadOnly:
    """Serves as the `Source` of a quantized weight's views, and refuses writes to them."""

    def refresh(self) -> None:
        pass

    def write_back(self) -> None:
        _refuse_writing()


@functools.cache
def _on_packed(op: _torch.OpOverload, position: int, packing: Packing) -> Compiled:
    def run(*args: Any, **kwargs: Any) -> Any:
        return op(*args[:position], packing.weight(args[position]), *args[position + 1 :], **kwargs)

    return Compiled(run, Outputs(gathers=True), watched=None)


class Weight(Unread):
    """A quantized weight outside a trace. It has no memory, so that asking for its shape or its dtype is free."""

    packed: Tensor
    packing: Packing
    __torch_function__ = _torch.no_torch_function

    @staticmethod
    def of(packed: Tensor, packing: Packing) -> "Weight":
        sizes = packed.shape[-1], packing.depth
        shape = *packed.shape[:-3], *(sizes[::-1] if packing.is_transposed else sizes)
        weight = _torch.make_wrapper(Weight, shape, None, dtype=packing.dtype, device=packed.device)
        weight.packed, weight.packing = packed, packing
        return weight

    def read(self) -> Tensor:
        return self.packing.weight(self.packed)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, packet = kwargs or {}, op.overloadpacket
        if any(type(x) is Weight for x in written_tensors(op, args, kwargs)):
            _refuse_writing()
        position = next((i for i, x in enumerate(args) if type(x) is Weight), 0)
        weight = args[position]
        if packet in (aten.detach, aten.alias):
            return Weight.of(weight.packed, weight.packing)
        if packet is aten.t:
            return Weight.of(weight.packed, replace(weight.packing, is_transposed=not weight.packing.is_transposed))
        if packet in _FACTORIES:
            return op(torch.empty(0, dtype=weight.dtype, device=weight.device), *args[1:], **kwargs)
        is_alone = sum(type(x) is Weight for x in tensors_in([args, kwargs])) == 1
        with torch.no_grad():
            if packet in _COMPILED and is_alone and not is_data_parallel(weight.packed):
                given = *args[:position], weight.packed, *args[position + 1 :]
                result = _on_packed(op, position, weight.packing)(*given, **kwargs)
            else:
                args, kwargs = mapped(lambda x: x.read().contiguous() if type(x) is Weight else x, [args, kwargs])
                result = op(*args, **kwargs)
        return as_views(result, _ReadOnly()) if op.is_view else result

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        _refuse_writing()

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            raise RuntimeError("a quantized weight is frozen. Train an adapter on it, or leave out quantize=")
        return self

    def full_tensor(self) -> Tensor:
        return self.clone()

    def tolist(self) -> Any:
        return self.clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.view(self.shape).numpy(force=force)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Quantized({list(self.shape)}, {self.dtype})"


def _weight(name: str, packing: Packing, module: nn.Module) -> Any:
    packed = nn.Module.__getattr__(module, name)
    if not isinstance(packed, Tensor) or packed.dtype is not torch.int16:  # it has been replaced
        return packed
    if dtensor_methods.active.methods:
        return packing.weight(packed)
    weight = Weight.of(packed, packing)
    _torch.mark_as_parameter(weight)
    return weight


class _Packed:
    """Is mixed in before a module's own class, to keep its weights packed through tying, `.to` and pickling."""

    plain_class: type[nn.Module]
    packings: Packings

    def __setattr__(self, name: str, value: Any) -> None:
        if type(value) is Weight and dict(self.packings).get(name) == value.packing:  # as tying does
            value = value.packed
        super().__setattr__(name, value)

    def _apply(self, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """Follows `.to(dtype)`, which leaves integers alone."""
        dtypes = {x.dtype: convert(torch.empty(0, dtype=x.dtype, device="cpu")).dtype for _, x in self.packings}
        if convert(torch.empty(0, dtype=torch.int16, device="cpu")).dtype is not torch.int16:
            raise RuntimeError("type() would spoil a quantized weight. Use to(dtype)")
        packings = tuple((name, replace(x, dtype=dtypes[x.dtype])) for name, x in self.packings)
        self.__class__ = packed_class(self.plain_class, packings)  # type: ignore[assignment]
        return super()._apply(convert, *args, **kwargs)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return _new, (self.plain_class, self.packings), self.__getstate__()


def _packed_class(plain: type[nn.Module], packings: Packings) -> type[nn.Module]:
    """Makes the class of a quantized module. It is cached, so that layers which are alike are traced once."""
    members = {name: property(functools.partial(_weight, name, packing)) for name, packing in packings}
    details = {"plain_class": plain, "packings": packings, "__module__": plain.__module__}
    return type(plain.__name__, (_Packed, plain), members | details)


packed_class: Callable[..., type[nn.Module]] = functools.cache(_packed_class)


def _new(plain: type[nn.Module], packings: Packings) -> nn.Module:
    return object.__new__(packed_class(plain, packings))


def packed_parameters(model: nn.Module) -> Iterator[tuple[str, Tensor, Packing]]:
    """Yields each quantized parameter with its name. A tied one comes once for each name."""
    for path, module in model.named_modules(remove_duplicate=False):
        for name, packing in module.packings if isinstance(module, _Packed) else ():
            if type(weight := getattr(module, name, None)) is Weight:
                yield f"{path}.{name}".lstrip("."), weight.packed, packing


def refuse_if_quantized(model: nn.Module, action: str, advice: str) -> None:
    for name, _, _ in packed_parameters(model):
        raise RuntimeError(f"a quantized model cannot be {action}: {name} is packed in meshfuser's own way. {advice}")
