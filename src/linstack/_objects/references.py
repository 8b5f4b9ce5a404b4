"""Finds and replaces what a model refers to besides its registered modules and tensors.

A model can hold a layer in a list, a closure or any other object, where torch does not look.
"""

import collections
import contextlib
import dis
import functools
import gc
import io
import logging
import types
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from .._torch.modules import BUFFERS, CHILDREN, PARAMETERS

Named = tuple[str, object]  # an object, and the path by which a user would reach it


class Cache:
    """What linstack remembers about a model is no part of it, so nothing here looks inside."""


_NEVER_ENTERED = (
    Cache,
    type,
    types.ModuleType,
    types.CodeType,
    types.FrameType,
    logging.Logger,  # In a notebook, loggers and streams lead to every object of the process.
    io.IOBase,
    Tensor,
    str,
    bytes,
    int,
    float,
    type(None),
)
_REGISTERS = CHILDREN, PARAMETERS, BUFFERS


def is_a(value: object, kinds: Any) -> bool:
    """`isinstance` that runs none of the object's own code, as a proxy or a mock would have."""
    return issubclass(type(value), kinds)


def attributes(value: object) -> dict[str, Any] | None:
    """The object's own `__dict__`, if it has one."""
    if type(value).__dictoffset__:
        with contextlib.suppress(AttributeError):  # An asyncio task has one, and does not show it.
            return object.__getattribute__(value, "__dict__")
    return None


def _is_beyond_a_model(value: Any) -> bool:
    holds_globals = type(value) is dict and "__builtins__" in value
    return holds_globals or is_a(value, _NEVER_ENTERED)


def parts(path: str, value: Any) -> list[Named]:
    """What `value` refers to directly. The globals of a function are not among them."""
    if _is_beyond_a_model(value):
        return []
    # What shards a model acts on the model itself, also for a copy that shares its parameters.
    if str(type(value).__module__).startswith("torch.distributed.") and not is_a(value, nn.Module):
        return []
    if is_a(value, types.FunctionType):
        held = [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
        return [(path, part) for part in held]
    if is_a(value, weakref.ref):
        return [(path, value())]
    if type(value) in weakref.ProxyTypes:
        with contextlib.suppress(ReferenceError, AttributeError):
            return [(path, value.__repr__.__self__)]
        return []

    own, dot = attributes(value), f"{path}." if path else ""
    found: list[Named] = []
    for name, part in list((own or {}).items()):
        is_register = is_a(value, nn.Module) and name in _REGISTERS and is_a(part, dict)
        found += [(f"{dot}{key}", item) for key, item in part.items()] if is_register else []
        found.append((f"{dot}{name}", part))
    if is_a(value, dict):
        items = list(dict.items(value))
        found += [(f"{path}[{key!r}]" if is_a(key, (str, int)) else path, v) for key, v in items]
    elif type(value) in (list, tuple):
        return [(f"{path}[{position}]", item) for position, item in enumerate(value)]
    listed = {id(part) for _, part in found} | {id(own)}
    return found + [(path, part) for part in gc.get_referents(value) if id(part) not in listed]


def reachable(
    roots: Iterable[Named], parts_of: Callable[[str, object], list[Named]] = parts
) -> Iterator[Named]:
    """Each object that can be reached from the roots, once, by its shortest path."""
    queue, seen = collections.deque(roots), {}
    while queue:
        path, value = queue.popleft()
        if id(value) not in seen:
            seen[id(value)] = value  # keeps it alive, so that no other object gets its id
            yield path, value
            queue += parts_of(path, value)


def inside(value: object, stops: Container[int] = ()) -> list[Any]:
    """`value` and all that it leads to. What is among `stops` is listed, but not entered."""

    def parts_of(path: str, holder: object) -> list[Named]:
        return [] if id(holder) in stops else parts(path, holder)

    return [part for _, part in reachable([("", value)], parts_of)]


def code_within(code: types.CodeType) -> Iterator[types.CodeType]:
    """`code`, and that of the lambdas, comprehensions and functions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_within(constant)


def globals_read_by(function: types.FunctionType) -> list[Named]:
    steps = (step for code in code_within(function.__code__) for step in dis.get_instructions(code))
    names = dict.fromkeys(step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    return [(f"the global {name}", function.__globals__.get(name)) for name in names]


def global_data(function: types.FunctionType) -> list[Named]:
    """The globals that it reads, less other functions, which would lead through whole libraries."""
    found = globals_read_by(function)
    return [(name, value) for name, value in found if not is_a(value, types.FunctionType)]


def replace(holders: Iterable[object], replacements: dict[int, object]) -> contextlib.ExitStack:
    """In each holder, replace the objects whose ids are listed. Closing the result undoes that."""
    undo = contextlib.ExitStack()
    for holder in holders if replacements else ():
        for old, put in _places_in(holder):
            if (new := _rebuilt(old, replacements)) is not old:
                put(new)
                undo.callback(put, old)
    return undo


def _places_in(holder: Any) -> Iterator[tuple[object, Callable[..., object]]]:
    """Each value that `holder` could exchange, with the function that puts another there."""
    if _is_beyond_a_model(holder):
        return
    mappings: Any = holder, attributes(holder)
    for mapping in mappings:
        if is_a(mapping, dict):
            for key, value in list(dict.items(mapping)):
                yield value, functools.partial(dict.__setitem__, mapping, key)
    if is_a(holder, (list, collections.deque)):
        for position, value in enumerate(list(holder)):
            yield value, functools.partial(holder.__setitem__, position)
    elif is_a(holder, set):
        yield frozenset(holder), lambda items: (holder.clear(), holder.update(items))
    elif is_a(holder, types.CellType):
        for value in gc.get_referents(holder):
            yield value, functools.partial(setattr, holder, "cell_contents")
    elif is_a(holder, types.FunctionType):
        for name in ("__defaults__", "__kwdefaults__"):
            yield getattr(holder, name), functools.partial(setattr, holder, name)
    elif hasattr(type(holder), "__slots__"):
        for cls in (cls for cls in type(holder).__mro__ if "__slots__" in vars(cls)):
            for slot in vars(cls).values():
                if isinstance(slot, types.MemberDescriptorType):
                    with contextlib.suppress(AttributeError):  # the slot is empty
                        yield slot.__get__(holder), functools.partial(slot.__set__, holder)


def _rebuilt(value: Any, replacements: dict[int, object]) -> object:
    """The replacement of `value`, or a new immutable object that holds replacements, or `value`."""
    if id(value) in replacements:
        return replacements[id(value)]
    kind = type(value)
    build: Callable[[list[object]], object]
    if kind in (tuple, frozenset):
        old, build = list(value), kind
    elif is_a(value, tuple) and hasattr(kind, "_make"):
        old, build = list(value), kind._make
    elif kind is types.MethodType:
        old, build = [value.__self__], lambda new: getattr(new[0], value.__name__, value)
    elif kind is weakref.ref:
        old, build = [value()], lambda new: weakref.ref(new[0])
    elif kind is functools.partial:
        old, build = [value.func, *value.args], lambda new: kind(*new, **value.keywords)
    else:
        return value
    new = [_rebuilt(item, replacements) for item in old]
    return value if all(a is b for a, b in zip(old, new, strict=True)) else build(new)
