"""Goes through containers, and also through objects such as a cache of keys or a distribution."""

import copy
import enum
import types
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.distributions import Distribution, Transform

from .._objects.containers import is_container, map_items
from .._objects.snapshot import is_the_users

Path = tuple[int, ...]  # The position of a part at each level.


def is_object(value: object) -> bool:
    """Whether it is no container, and keeps data in its attributes."""
    if isinstance(value, (Distribution, Transform, types.SimpleNamespace)):
        return True
    if isinstance(value, (Tensor, enum.Enum)) or is_container(value) or callable(value):
        return False
    return hasattr(value, "__dict__") and is_the_users(value)


def _parts(value: object) -> list[Any] | None:
    if not is_container(value):
        return [vars(value)] if is_object(value) else None
    parts: list[Any] = []

    def note(part: Any) -> Any:
        parts.append(part)
        return part

    map_items(note, value)
    return parts


def _with_parts(value: Any, parts: list[Any]) -> Any:
    if is_container(value):
        remaining = iter(parts)
        return map_items(lambda _: next(remaining), value)
    value = copy.copy(value)
    vars(value).update(parts[0])
    return value


def map_together(
    function: Callable[[Path, Sequence[Any]], Any],
    values: Sequence[Any],
    stops: Container[Path] = (),
    is_leaf: Callable[[Any], bool] = lambda _: False,
) -> Any:
    """A copy of the first value, with `function` of the leaves that all have at each path.

    Containers that differ in their length or keys are leaves too, and so is what lies at `stops`.
    """

    def mapped(values: Sequence[Any], path: Path, around: tuple[Any, ...]) -> Any:
        first = values[0]
        if path in stops or is_leaf(first):
            return function(path, values)
        if is_object(first):
            is_shared = len(values) > 1 and all(value is first for value in values)
            if is_shared or any(first is outer for outer in around):
                return function(path, values)
            around = (*around, first)
        parts: list[Any] = [_parts(value) for value in values]
        if parts[0] is None or not all(map(_are_alike, values, parts, values[1:], parts[1:])):
            return function(path, values)
        columns = enumerate(zip(*parts, strict=True))
        return _with_parts(first, [mapped(column, (*path, at), around) for at, column in columns])

    return mapped(values, (), ())


def _are_alike(a: Any, parts_of_a: Any, b: Any, parts_of_b: Any) -> bool:
    if type(a) is not type(b) or parts_of_b is None or len(parts_of_a) != len(parts_of_b):
        return False
    return not isinstance(a, Mapping) or list(a.keys()) == list(b.keys())
