"""Notices what a call changes in Python objects: attributes, lists, and generators of numbers."""

import argparse
import itertools
import operator
import pickle
import random
import sys
import types
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.batching import version
from .references import Named, attributes, global_data, is_a, parts, reachable
from .state import CONTAINERS, is_the_users, items_of, refill

_DEEPEST_IN_A_SHARED_OBJECT = 1


class Watch:
    """Remembers which objects some containers hold. A check takes a few nanoseconds for each."""

    def __init__(self, containers: Iterable[Any]) -> None:
        self._views = [dict.values(c) if isinstance(c, dict) else c for c in containers]
        self._items = list(itertools.chain.from_iterable(self._views))

    def has_changed(self) -> bool:
        items = list(itertools.chain.from_iterable(self._views))
        return len(items) != len(self._items) or not all(map(operator.is_, items, self._items))


class UndoableWatch(Watch):
    def __init__(self, containers: list[Any]) -> None:
        super().__init__(containers)
        self._contents = [(container, items_of(container)) for container in containers]

    def additions(self) -> list[object]:
        """What the containers hold now, and did not before."""
        before = set(map(id, self._items))
        return [item for view in self._views for item in view if id(item) not in before]

    def undo(self) -> None:
        for container, items in self._contents if self.has_changed() else ():
            refill(container, items)


class DeepWatch(Watch):
    """This also notices new values in the tensors, arrays and generators among some objects."""

    def __init__(self, objects: list[Any]) -> None:
        super().__init__(containers_among(objects))
        self._objects = [each for each in objects if value_of(each) is not None]
        self._values = list(map(value_of, self._objects))

    def has_changed(self) -> bool:
        return super().has_changed() or self._values != list(map(value_of, self._objects))


class DrawWatch(Watch):
    """Notices a draw from the generators of Python and NumPy, or from some others."""

    def __init__(self, generators: list[object]) -> None:
        self._generators = generators
        self._states = self._read()

    def _read(self) -> list[object]:
        numpy = sys.modules.get("numpy.random")
        of_numpy = numpy and pickle.dumps(numpy.get_state(legacy=False))
        return [random.getstate(), of_numpy, *map(value_of, self._generators)]

    def has_changed(self) -> bool:
        return self._read() != self._states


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


def containers_around(functions: Iterable[Any], classes: Iterable[Any]) -> list[Any]:
    """The lists and the like that this code names directly, in a closure, a class or a global."""
    classes = {cls for cls in classes if is_the_users(cls.forward)}
    values = [value for cls in classes for value in vars(cls).values()]
    for function in (*functions, *(cls.forward for cls in classes)):
        if is_a(function, types.FunctionType):
            values += [value for cell in function.__closure__ or () for _, value in parts("", cell)]
            values += [value for _, value in global_data(function)]
    return list({id(value): value for value in values if is_a(value, CONTAINERS)}.values())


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
    return pickle.dumps(thing) if is_generator(thing) else None
