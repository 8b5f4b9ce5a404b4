"""Notices what a call changes outside the members: arguments, what is shared, and globals."""

import functools
import pickle
import random
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from .._objects.attributes import SETTINGS
from .._objects.references import code_within, is_a
from .._objects.snapshot import is_the_users, items_of, refill
from .._objects.watch import Contents, Watch, containers_among, is_generator, state_in, value_of
from .._torch.calls import is_compiled_function
from .request import Request
from .template import Template

# Nothing shows a draw from a generator that a call makes, and the members may agree by luck.
_FRESH_GENERATORS = "default_rng", "RandomState", "Random", "SystemRandom", "urandom"
_METHODS = types.MethodType, types.BuiltinMethodType


class UndoableWatch(Watch):
    def __init__(self, containers: list[Any]) -> None:
        super().__init__(containers)
        self._contents = [(container, items_of(container)) for container in containers]

    def undo(self) -> None:
        for container, items in self._contents:
            refill(container, items)


def watch_on_arguments(request: Request) -> UndoableWatch | None:
    values = *request.args, *request.kwargs.values()
    objects = [v for v in values if not (isinstance(v, Tensor) or type(v) in SETTINGS)]
    return UndoableWatch(containers_among(state_in(objects, ()))) if objects else None


class Effects:
    """It is made before a watched loop."""

    def __init__(self, template: Template, request: Request) -> None:
        bindings, named, self._words = _named_by_code(request.function, template)
        outside = [*template.shared.values(), *named]
        # A function that was imported from `random` is a method of the global generator.
        self._has_a_generator = any(
            is_generator(getattr(v, "__self__", None)) for v in named if is_a(v, _METHODS)
        )
        functions = (v for v in named if is_a(v, types.FunctionType))
        self._calls_compiled_code = any(map(is_compiled_function, functions))
        self._watches = {
            "an argument": _deep_watch(state_in([request.args, request.kwargs], ())),
            "something outside the members, or shared by them": _deep_watch(
                state_in(outside, (), set(map(id, outside))), *bindings
            ),
        }
        self._draws = global_generators()

    def may_draw_later(self) -> bool:
        """Whether the code could use the global generators of Python or NumPy."""
        return "random" in self._words or self._has_a_generator

    def found(self) -> str | None:
        if global_generators() != self._draws or not self._words.isdisjoint(_FRESH_GENERATORS):
            return "it draws from another generator than torch's own"
        if self._calls_compiled_code:
            return "it calls a function that is compiled by itself"
        return next((f"it changes {x}" for x, w in self._watches.items() if w.has_changed()), None)


def _deep_watch(state: list[Any], *bindings: Iterable[Any]) -> Watch:
    with_values = [each for each in state if value_of(each) is not None]
    return Watch([*containers_among(state), *bindings], with_values)


def global_generators() -> object:
    numpy = sys.modules.get("numpy.random")
    return random.getstate(), numpy and pickle.dumps(numpy.get_state(legacy=False))


class _Bindings:
    """The present values of some names."""

    def __init__(self, space: Mapping[str, Any], names: set[str]) -> None:
        self._space, self._names = space, names & space.keys()

    def __iter__(self) -> Iterator[Any]:
        return map(self._space.get, self._names)


def _named_by_code(
    function: object, template: Template
) -> tuple[list[Iterable[Any]], list[Any], set[str]]:
    """The globals and closures that the user's code may reach, their objects, and all its names."""
    words: set[str] = set()
    classes = [vars(cls) for cls in template.classes if _is_the_users(cls)]
    queue: list[Any] = [function, *template.functions, *template.shared.values()]
    queue += [vars(cls).get("forward") for cls in template.classes]
    seen: dict[int, Any] = {}
    bindings: list[Iterable[Any]] = []
    while queue:
        if id(value := queue.pop()) in seen:
            continue
        seen[id(value)] = value
        if is_a(value, (types.MethodType, staticmethod, classmethod)):
            queue += value.__func__, getattr(value, "__self__", None)
        elif is_a(value, functools.partial):
            queue += value.func, value.args, value.keywords
        elif is_a(value, types.FunctionType):
            found: list[Iterable[Any]] = list(map(Contents, value.__closure__ or ()))
            if is_the_users(value):
                names = {name for code in code_within(value.__code__) for name in code.co_names}
                words |= names
                found.append(_Bindings(value.__globals__, names))
                holders = [v for v in found[-1] if is_a(v, (type, types.ModuleType))]
                spaces = [*classes, *(vars(v) for v in holders if _is_the_users(v))]
                found += [_Bindings(space, names) for space in spaces]
            bindings += found
            queue += [part for each in found for part in each]
    return bindings, list(seen.values()), words


def _is_the_users(holder: Any) -> bool:
    package = holder.__module__ if is_a(holder, type) else holder.__name__
    return package.partition(".")[0] not in {"torch", "linstack", "numpy", *sys.stdlib_module_names}
