"""Tensors inside what a model takes or returns."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor
from torch.distributions import Distribution

from .._torch import pytrees

Args = tuple[object, ...]
Kwargs = dict[str, object]
Arguments = tuple[Args, Kwargs]


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `function` of each tensor, in new containers of the same types."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, value)


def map_leaves(
    function: Callable[[Any], Any], value: Any, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """The same for everything that is no container.

    Besides torch's pytrees, it sees into any mapping and dataclass, such as a tokenizer's output.
    """
    if not is_container(value) or (is_leaf is not None and is_leaf(value)):
        return function(value)
    return map_items(lambda item: map_leaves(function, item, is_leaf), value)


def map_items(function: Callable[[Any], Any], value: Any) -> Any:
    """A new container of the same type, with `function` of what it holds directly."""
    if isinstance(value, (list, tuple)):
        items = [function(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if type(value) is dict:
        return {key: function(item) for key, item in value.items()}
    if not isinstance(value, dict) and pytrees.is_registered(value):
        return pytrees.map_children(function, value)
    value = copy.copy(value)
    if isinstance(value, MutableMapping):
        for key in list(value):
            value[key] = function(value[key])
    else:
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, function(getattr(value, field.name)))
    return value


def is_container(value: object) -> bool:
    """Whether `map_leaves` sees into it."""
    if value is None or isinstance(value, (Tensor, type, int, float, str)):
        return False
    is_usual = isinstance(value, (list, tuple, MutableMapping))
    return is_usual or dataclasses.is_dataclass(value) or pytrees.is_registered(value)


def leaves_of(value: object) -> list[object]:
    """Those that `map_leaves` reaches, in its order."""
    leaves: list[object] = []
    map_leaves(leaves.append, value)
    return leaves


def tensor_leaves(value: object) -> list[Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, Tensor)]


def tensors_in(value: object) -> list[Tensor]:
    """Those that `map_tensors` finds, and the parameters of a distribution."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    if isinstance(value, Distribution) or dataclasses.is_dataclass(value):
        value = getattr(value, "__dict__", ())
    if isinstance(value, Mapping):
        return tensors_in(list(value.values()))
    return tensor_leaves(value) if pytrees.is_registered(value) else []
