"""Stores nested Python data, such as an optimizer's state, as tensors and JSON. Nothing is pickled."""

import json
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

from meshfuser._models.checkpoints.deferred import Deferred

_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}


def encoded(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """Turns a value into JSON's types. Its tensors go into `tensors`, under names that start with `path`."""

    def items() -> list[Any]:
        return [encoded(item, f"{path}/{position}", tensors) for position, item in enumerate(value)]

    if isinstance(value, numpy.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return items()
    if isinstance(value, Tensor):
        while path in tensors:  # the keys 1 and "1" of one dict, say
            path += "'"
        tensors[path] = value
        return {"tensor": path}
    if isinstance(value, dict):
        return {"dict": [[encoded(k, path, tensors), encoded(x, f"{path}/{k}", tensors)] for k, x in value.items()]}
    if isinstance(value, deque):
        return {"deque": [items(), value.maxlen]}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    for tag, kind in _COLLECTIONS.items():
        if type(value) is kind:
            return {tag: items()}
    raise RuntimeError(
        f"{path} is a {type(value).__name__}, which only pickle could store. "
        "Keep tensors, numbers and strings there, or lists, tuples and dicts of them"
    )


def decoded(data: object, tensor: Callable[[str], Any]) -> Any:
    """Undoes `encoded`, given a function from a tensor's name to its value."""
    if isinstance(data, list):
        return [decoded(item, tensor) for item in data]
    if not isinstance(data, dict):
        return data
    [(tag, contents)] = data.items()
    contents = decoded(contents, tensor)
    if tag == "tensor":
        return tensor(contents)
    if tag == "dict":
        return dict(contents)
    if tag == "deque":
        return deque(*contents)
    if tag == "dtype":
        return getattr(torch, contents)
    return _COLLECTIONS[tag](contents)


def json_as_tensor(data: object) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(data).encode()), dtype=torch.uint8)


def json_from_tensor(stored: Deferred) -> Any:
    return json.loads(stored.read().numpy().tobytes())


def packed(name: str, value: object) -> dict[str, Tensor]:
    """Gives the tensors that stand for an entry of a state dict that need not be a tensor itself."""
    if isinstance(value, Tensor):
        return {name: value}
    tensors: dict[str, Tensor] = {}
    description = encoded(value, name, tensors)
    return tensors | {f"{name}.json": json_as_tensor(description)}


def is_packed(name: str, stored: Mapping[str, Deferred]) -> bool:
    return name in stored or f"{name}.json" in stored


def unpacked(name: str, stored: dict[str, Deferred]) -> Any:
    """Undoes `packed`, and removes the tensors that it reads from `stored`."""
    if name in stored:
        return stored.pop(name).read()
    return decoded(json_from_tensor(stored.pop(f"{name}.json")), lambda key: stored.pop(key).read())
