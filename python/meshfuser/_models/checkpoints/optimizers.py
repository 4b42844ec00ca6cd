"""Stores an optimizer's state dict as named tensors, with parameters known by name and not by position."""

import functools
import warnings
from collections import deque
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from meshfuser._compiler import dtensors
from meshfuser._models.checkpoints import nested
from meshfuser._models.checkpoints.deferred import Deferred
from meshfuser._models.checkpoints.files import FileSet
from meshfuser._models.spec import spec_of

DESCRIPTION = "optimizer.json"  # the tensor whose bytes hold all that is no tensor


def _parameter_groups(model: nn.Module, optimizer: Optimizer) -> list[dict[str, Tensor]]:
    """Names the parameters of each group. One that the model lacks, such as a loss's own, goes by its position."""
    names = {id(x): name for name, x in model.named_parameters()}
    return [
        {names.get(id(x), f"#{number}.{position}"): x for position, x in enumerate(group["params"])}
        for number, group in enumerate(optimizer.param_groups)
    ]


def _indices(optimizer: Optimizer, groups: Sequence[dict[str, Tensor]]) -> dict[str, int]:
    """Gives the number that each parameter has in the optimizer's state dict."""
    numbers: dict[int, int] = {}
    for number, x in enumerate(x for group in optimizer.param_groups for x in group["params"]):
        numbers.setdefault(id(x), number)
    return {name: numbers[id(x)] for group in groups for name, x in group.items()}


def optimizer_tensors(model: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    """Gives the tensors that store an optimizer, including the one that holds its description as JSON."""
    groups = _parameter_groups(model, optimizer)
    rest = dict(optimizer.state_dict())
    rest["state"] = dict(rest["state"])
    tensors: dict[str, Tensor] = {}
    description: dict[str, Any] = {"groups": [], "state": {}}
    for number, (group, packed) in enumerate(zip(groups, rest.pop("param_groups"), strict=True)):
        options = {key: x for key, x in packed.items() if key not in ("params", "param_names")}
        parameters = {name: {"dtype": str(x.dtype), "shape": list(x.shape)} for name, x in group.items()}
        options = nested.encoded(options, f"param_groups/{number}", tensors)
        description["groups"].append({"parameters": parameters, "options": options})
    for name, index in _indices(optimizer, groups).items():
        if index in rest["state"]:
            description["state"][name] = nested.encoded(rest["state"].pop(index), name, tensors)
    description["rest"] = nested.encoded(rest, "rest", tensors)
    return tensors | {DESCRIPTION: nested.json_as_tensor(description)}


def _read_state(stored: Deferred, parameter: Any, is_step: bool) -> Tensor:
    """Reads one tensor of a parameter's state. One of the parameter's shape is sharded as the parameter is."""
    if is_step:
        return stored.read()  # load_state_dict knows where this optimizer wants it
    if stored.shape == parameter.shape:
        value = torch.empty_like(parameter.detach(), dtype=stored.dtype)
        stored.read_into(value)
        return value
    value = stored.read().to(parameter.device)
    if value.ndim and dtensors.is_dtensor(parameter) and not spec_of(parameter):
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(value, parameter.device_mesh)  # torch's DTensors do not mix with plain tensors
    return value


def _is_damaged_by_loading(value: object, parameter: Tensor, dtype_is_new: bool) -> bool:
    """Tells whether `load_state_dict` would damage a value of a parameter's state.

    It garbles strings, and casts all tensors to the parameter's dtype, even a float32 master copy.
    """
    if isinstance(value, Tensor):
        return value.dtype != parameter.dtype and not (dtype_is_new and value.is_floating_point())
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(_is_damaged_by_loading(item, parameter, dtype_is_new) for item in value)
    return isinstance(value, str | deque)


class StoredOptimizer:
    """Holds a stored optimizer state that has been found to fit. No large tensor is read until `fill`."""

    def __init__(self, files: FileSet, model: nn.Module, optimizer: Optimizer) -> None:
        self._files = files
        self._optimizer = optimizer
        self._groups = _parameter_groups(model, optimizer)
        self._parameters = {name: x for group in self._groups for name, x in group.items()}
        if DESCRIPTION in files.tensors:
            self._description = nested.json_from_tensor(files.tensors[DESCRIPTION])
            self._check_groups()
        else:
            self._description = self._format_1()
        described = {name: x for group in self._description["groups"] for name, x in group["parameters"].items()}
        self._dtypes = {name: x["dtype"] for name, x in described.items()}

    def _format_1(self) -> dict[str, Any]:
        """Describes a file that has only tensors, named `parameter/field`. The groups then stay as they are."""
        state: dict[str, Any] = {}
        for key in self._files.tensors:
            name, _, field = key.rpartition("/")
            if name not in self._parameters:
                self._refuse(f"it has state for {name}, which this optimizer does not train")
            state.setdefault(name, {"dict": []})["dict"].append([field, {"tensor": key}])
        return {"groups": [], "state": state, "rest": {"dict": [["state", {"dict": []}]]}}

    def _refuse(self, reason: str) -> NoReturn:
        raise RuntimeError(
            f"{self._files.entry} does not fit this {type(self._optimizer).__name__}: {reason}. "
            "Build the optimizer as it was built for the save, or load the model without it"
        )

    def _check_groups(self) -> None:
        stored_groups = self._description["groups"]
        if len(stored_groups) != len(self._groups):
            self._refuse(f"it has {len(stored_groups)} parameter groups, and the optimizer has {len(self._groups)}")
        for number, (stored, group) in enumerate(zip(stored_groups, self._groups, strict=True)):
            if odd := sorted(stored["parameters"].keys() ^ group.keys()):
                where = "the optimizer's" if odd[0] in group else "the file's"
                sizes = f"{len(stored['parameters'])} parameters in the file and {len(group)} in the optimizer"
                self._refuse(f"group {number} has {sizes}, and {odd[0]} is only in {where}")
            for name, x in group.items():
                if (shape := stored["parameters"][name]["shape"]) != list(x.shape):
                    self._refuse(f"{name} has the shape {shape} in the file and {list(x.shape)} in the optimizer")
            options = nested.decoded(stored["options"], str)
            # Later releases of torch add switches, for which load_state_dict has defaults.
            needed = {key for key, x in self._optimizer.defaults.items() if not isinstance(x, bool | None)}
            if lacking := sorted(needed - options.keys()):
                self._refuse(f"group {number} lacks {', '.join(lacking)}, so another kind of optimizer saved it")

    def _read_whole(self, key: str) -> Tensor:
        return self._files.tensors[key].read()

    def _read_for(self, name: str, key: str) -> Tensor:
        return _read_state(self._files.tensors[key], self._parameters[name], is_step=key == f"{name}/step")

    def _options(self, number: int) -> dict[str, Any]:
        current = self._optimizer.param_groups[number]
        if not self._description["groups"]:
            return dict(current)
        options = nested.decoded(self._description["groups"][number]["options"], self._read_whole)
        for key, x in options.items():
            if isinstance(x, Tensor) and isinstance(current.get(key), Tensor):
                options[key] = x.to(current[key].device)
            elif isinstance(x, Tensor) and options.get("capturable") and current["params"]:
                options[key] = x.to(current["params"][0].device)
        return options

    def fill(self) -> None:
        """Replaces the optimizer's state and options, through its own `load_state_dict`."""
        indices = _indices(self._optimizer, self._groups)
        states = {
            name: nested.decoded(state, functools.partial(self._read_for, name))
            for name, state in self._description["state"].items()
        }
        state_dict = nested.decoded(self._description["rest"], self._read_whole)
        state_dict["state"] |= {indices[name]: state for name, state in states.items()}
        state_dict["param_groups"] = [
            self._options(number) | {"params": [indices[name] for name in group]}
            for number, group in enumerate(self._groups)
        ]
        with warnings.catch_warnings():  # what torch warns that it casts is put back below
            warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts")
            self._optimizer.load_state_dict(state_dict)
        for name, state in states.items():
            parameter = self._parameters[name]
            dtype_is_new = self._dtypes.get(name) != str(parameter.dtype)
            for field, value in state.items():
                if field != "step" and _is_damaged_by_loading(value, parameter, dtype_is_new):
                    self._optimizer.state[parameter][field] = value
