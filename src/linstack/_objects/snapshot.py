"""Puts back what a forward pass changes, so that a check can run a user's model without a trace."""

import argparse
import collections
import contextlib
import functools
import random
import sys
import threading
import types
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .generators import Generators
from .references import Named, attributes, global_data, is_a, parts, reachable

CONTAINERS = (dict, list, set, collections.deque)
_PLAIN_HOLDERS = (
    *CONTAINERS,
    tuple,
    nn.Module,
    functools.partial,
    types.CellType,
    types.MethodType,
    types.SimpleNamespace,
    argparse.Namespace,
)


def state_of(roots: Iterable[object], stops: Container[int]) -> Iterator[Named]:
    """What the modules and their hooks hold, directly or in an object of the user's own.

    It goes no deeper, for behind such an object may lie a trainer whose threads are at work.
    """
    inside_an_object: set[int] = set()

    def parts_of(path: str, value: Any) -> list[Named]:
        is_inside = id(value) in inside_an_object
        if id(value) in stops:
            return []
        if is_a(value, _PLAIN_HOLDERS):
            found, is_inside = parts(path, value), is_inside and not is_a(value, nn.Module)
        elif is_inside or not is_the_users(value):
            return []
        elif is_a(value, types.FunctionType):
            found = parts(path, value) + global_data(value)
        else:
            found, is_inside = parts(path, value), True
        if is_inside:
            inside_an_object.update(id(part) for _, part in found)
        return found

    found = reachable((("", root) for root in roots), parts_of)
    return (named for named in found if id(named[1]) not in stops)


def is_the_users(value: object) -> bool:
    owner = value if is_a(value, types.FunctionType) else type(value)
    package = str(owner.__module__).partition(".")[0]
    return package not in ("torch", "linstack") and package not in sys.stdlib_module_names


@contextlib.contextmanager
def same_random_numbers(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Leave the generators of Python, NumPy, the CPU and these tensors' devices as they were."""
    with other_random_numbers() as undo:
        undo.callback(Generators(tensor.device for tensor in tensors).restore)
        yield


def other_random_numbers() -> contextlib.ExitStack:
    """Rewinds Python's and NumPy's generators, unless another thread's draws would then repeat."""
    undo = contextlib.ExitStack()
    if threading.active_count() == 1:
        undo.callback(random.setstate, random.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            undo.callback(numpy_random.set_state, numpy_random.get_state(legacy=False))
    return undo


class Snapshot:
    """The state of modules and other objects, apart from the values of parameters."""

    def __init__(self, roots: Iterable[object], stops: Container[int] = ()) -> None:
        self._restorers: list[Callable[[], object]] = []
        for _, value in state_of(roots, stops):
            is_changeable = is_a(value, _PLAIN_HOLDERS) or is_the_users(value)
            for each in (value, attributes(value) if is_changeable else None):
                if restorer := _restorer(each):
                    self._restorers.append(restorer)

    def restore(self) -> None:
        for restorer in self._restorers:
            restorer()


def has_values(tensor: Tensor) -> bool:
    """Whether it is dense and can be read. Sharding and offloading free a tensor's memory."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    return tensor.untyped_storage().nbytes() > 0


def _restorer(value: Any) -> Callable[[], object] | None:
    if is_a(value, CONTAINERS):
        return functools.partial(refill, value, items_of(value))
    if is_a(value, types.CellType):
        held = [part for _, part in parts("", value)]
        return functools.partial(setattr, value, "cell_contents", *held) if held else None
    if type(value) is Tensor and has_values(value):
        return functools.partial(_rewrite, value, value.data, value.detach().clone())
    if is_a(value, random.Random) and not is_a(value, random.SystemRandom):
        return functools.partial(value.setstate, value.getstate())
    numpy = sys.modules.get("numpy")
    numpy_random = sys.modules.get("numpy.random")
    if is_a(value, (torch.Generator, getattr(numpy_random, "RandomState", ()))):
        return functools.partial(value.set_state, value.get_state())
    if is_a(value, getattr(numpy_random, "Generator", ())):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if numpy and type(value) is numpy.ndarray and value.flags.writeable and value.size < 1 << 20:
        return functools.partial(numpy.copyto, value, value.copy())
    return None


def items_of(container: Any) -> list[object]:
    if is_a(container, dict):
        return [part for pair in list(container.items()) for part in pair]
    return list(container)


def refill(container: Any, items: list[object]) -> None:
    now = items_of(container)
    if len(now) == len(items) and all(a is b for a, b in zip(now, items, strict=True)):
        return
    if is_a(container, dict):
        # It is never emptied, because another thread may be reading a module's attributes.
        before = dict(zip(items[::2], items[1::2], strict=True))
        for key in [key for key in container if key not in before]:
            del container[key]
        container.update(before)
    else:
        container.clear()
        (container.update if is_a(container, set) else container.extend)(items)


def _rewrite(tensor: Tensor, memory: Tensor, values: Tensor) -> None:
    """Through `data`, because autograd may have saved the tensor and must not see it change."""
    with torch.inference_mode(tensor.is_inference()):
        if tensor.shape != memory.shape or tensor.data_ptr() != memory.data_ptr():
            tensor.data = memory
        if has_values(memory) and not torch.equal(memory, values):
            memory.copy_(values)
