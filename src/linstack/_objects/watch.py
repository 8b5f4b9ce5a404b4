"""Notices what a call changes in Python objects: attributes, lists, and generators of numbers."""

import argparse
import contextlib
import itertools
import operator
import pickle
import random
import sys
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._backends import cpu
from .._torch.batching import version
from .references import Named, attributes, is_a, parts, reachable
from .snapshot import CONTAINERS, is_the_users

_DEEPEST_IN_A_SHARED_OBJECT = 1


class Watch:
    """Remembers which objects some containers hold. A check takes a few nanoseconds for each.

    It also notices new values in the tensors, arrays and generators that are listed.
    """

    def __init__(self, containers: Iterable[Any], with_values: Iterable[Any] = ()) -> None:
        self._containers = tuple(containers)
        self._items = tuple(_listed(self._containers))
        self._with_values = list(with_values)
        self._values = list(map(value_of, self._with_values))

    def __len__(self) -> int:
        return len(self._items)

    def has_changed(self) -> bool:
        if not _still_holds(self._containers, self._items):
            return True
        return self._values != [*map(value_of, self._with_values)]


def _listed(containers: tuple[Any, ...]) -> list[object]:
    items: list[object] = []
    for container in containers:
        items.append(container)
        items += dict.values(container) if isinstance(container, dict) else container
    return items


def _still_holds_in_python(containers: tuple[Any, ...], expected: tuple[object, ...]) -> bool:
    items = _listed(containers)
    return len(items) == len(expected) and all(map(operator.is_, items, expected))


_still_holds = getattr(cpu.EXTENSION, "still_holds", _still_holds_in_python)


class Contents:
    """A cell of a closure, as a container of one object or none."""

    def __init__(self, cell: types.CellType) -> None:
        self._cell = cell

    def __iter__(self) -> Iterator[Any]:
        with contextlib.suppress(ValueError):
            return iter([self._cell.cell_contents])
        return iter(())


def state_in(value: object, stops: Container[int], shared: Container[int] = ()) -> list[Any]:
    """`value`, and what it holds in containers and in objects of the user's own.

    It does not go from one shared object to another, for that may be a trainer with busy threads.
    """
    depths = {id(value): 0}

    def parts_of(path: str, holder: object) -> list[Named]:
        depth = depths[id(holder)]
        is_object = _has_attributes(holder)
        if id(holder) in stops or not (is_object or is_a(holder, (*CONTAINERS, tuple))):
            return []
        depth += is_object and (depth > 0 or id(holder) in shared)
        found = parts("", holder) if depth <= _DEEPEST_IN_A_SHARED_OBJECT else []
        depths.update({id(part): depth for _, part in found if id(part) not in depths})
        return found

    entered = (part for _, part in reachable([("", value)], parts_of) if id(part) not in stops)
    return [p for p in entered if not (_has_attributes(p) and depths[id(p)])]


def _has_attributes(value: object) -> bool:
    if is_a(value, (Tensor, type, types.FunctionType)) or not type(value).__dictoffset__:
        return False
    holders = nn.Module, types.SimpleNamespace, argparse.Namespace
    return is_a(value, holders) or is_the_users(value)


def containers_among(objects: Iterable[Any]) -> list[Any]:
    found = [(each, attributes(each) if _has_attributes(each) else None) for each in objects]
    return [part for pair in found for part in pair if is_a(part, CONTAINERS)]


def is_generator(value: object) -> bool:
    numpy = sys.modules.get("numpy.random")
    kinds = (numpy.Generator, numpy.RandomState) if numpy else ()
    is_seeded = not is_a(value, random.SystemRandom)
    return is_seeded and is_a(value, (torch.Generator, random.Random, *kinds))


def is_array(value: object) -> bool:
    return is_a(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def value_of(thing: Any) -> object:
    """Something that compares equal until a tensor, array or generator changes."""
    if is_a(thing, Tensor):
        return version(thing)
    if is_a(thing, torch.Generator):
        return thing.get_state().tolist()
    if is_array(thing):
        return thing.shape, thing.dtype, thing.tobytes()
    if is_a(thing, itertools.count):
        return repr(thing)
    return pickle.dumps(thing) if is_generator(thing) else None
