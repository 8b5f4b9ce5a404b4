"""One model that stands for all the members, because it holds only what they have in common.

A vectorised call runs the template and never a member. So it cannot read one member's setting in
place of another's, other threads see the members whole, and a failed call leaves no trace in them.
"""

import collections
import contextlib
import copy
import enum
import functools
import numbers
import operator
import os
import types
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from .._members.frozen_buffers import _KeepBuffers
from .._objects.attributes import SETTINGS, TRAINERS
from .._objects.references import Cache, attributes, is_a
from .._objects.watch import Contents, Watch, is_array, value_of
from .._torch.hooks import call_hooks, tables_of_calls
from .._torch.modules import BOOKKEEPING, BUFFERS, CHILDREN, PARAMETERS, is_compiled, tables
from .refusal import NotVectorisable
from .slots import Slot
from .stacked.rows import Moved, RowTable

# Each call looks through what the members hold for themselves, so larger containers are left out.
_MOST_ITEMS = 1024
_VALUES = str, bytes, range, numbers.Number, os.PathLike, frozenset, torch.device, torch.Size
# Code tests these with `is`, which `Differing` would not notice.
_SINGLETONS = bool, type, enum.Enum, torch.dtype
_TABLES = PARAMETERS, BUFFERS, CHILDREN


class Differing:
    """It takes the place of what differs among the members, or may. Any use of it raises."""

    def __init__(self, label: str) -> None:
        object.__setattr__(self, "label", label)

    def refuse(self, *_: object, **__: object) -> NoReturn:
        label = object.__getattribute__(self, "label")
        raise NotVectorisable(f"it uses {label}, which is not known to be equal in all members")


_USES = "getattribute setattr bool eq ne hash call iter next len getitem repr float index"
for _name in _USES.split():
    setattr(Differing, f"__{_name}__", Differing.refuse)


class _Unlike(Exception):
    """The members differ in such a way that the object which holds the value is of no use."""


class Template(Cache):
    """It holds until one of the members changes."""

    def __init__(self, members: Sequence[nn.Module]) -> None:
        self.members = list(members)
        self.slots: list[Slot] = []
        self.shared: dict[int, Any] = {}  # The objects that all the members hold, by id.
        self.verdicts: dict[Any, Any] = {}  # For each signature, findings or a reason to loop.
        self.is_spoiled = False
        self.classes: set[type] = set()
        self.functions: list[object] = []  # Those that the first member holds for itself.
        self.obstacle: str | None = None  # This keeps any call from being vectorised.
        self._freezes: set[_KeepBuffers] = set()
        self._made: dict[tuple[int, ...], tuple[Any, Sequence[object]]] = {}
        # The modules, containers and arrays of each member, and those of the template itself.
        self._held: list[list[Any]] = [[] for _ in range(len(members) + 1)]
        self._held_by_all: list[Any] = []
        try:
            self.model: nn.Module = self._merged(self.members, "the model")
        except _Unlike:
            self.obstacle = "the members differ in their classes"
        except Exception as error:  # The user's objects may be of any kind.
            self.obstacle = self.obstacle or f"the members cannot be compared: {error!r:.200}"
        self.classes = {base for cls in self.classes for base in cls.__mro__} - {nn.Module, object}
        self._watch_on_shared = _watch_on(
            self._held_by_all + [vars(cls).values() for cls in self.classes]
        )
        *self.watches, self._own_watch = map(_watch_on, self._held)
        self._watch_on_members = _watch_on([x for held in self._held[:-1] for x in held])
        self.devices = {slot.sources[0].device for slot in self.slots}
        self._positions = {id(member): position for position, member in enumerate(members)}
        del self._made, self._held, self._held_by_all

    def positions_of(self, members: list[nn.Module]) -> list[int] | None:
        """None stands for all in their order. It is a `KeyError` if one is not among them."""
        return None if members == self.members else [self._positions[id(m)] for m in members]

    def has_changed(self, positions: Iterable[int] | None) -> bool:
        watches = [self.watches[at] for at in positions] if positions else [self._watch_on_members]
        has_changed = self.is_spoiled or self._watch_on_shared.has_changed()
        return has_changed or any(map(Watch.has_changed, watches))

    def has_the_tensors_of(self, other: "Template") -> bool:
        own, theirs = (
            {id(t) for slot in each.slots for t in slot.sources} for each in (self, other)
        )
        return own <= theirs

    def keeping_frozen_buffers(self) -> contextlib.ExitStack:
        """A context in which `freeze` acts around a whole call, and its hooks do nothing."""
        contexts = contextlib.ExitStack()
        for freeze in self._freezes:
            contexts.enter_context(freeze.around_a_whole_call())
        return contexts

    def check_own_model(self) -> bool:
        """Whether a call has changed the template itself, which then stands for nobody."""
        self.is_spoiled = self.is_spoiled or self._own_watch.has_changed()
        return self.is_spoiled

    def _merged(self, values: Sequence[Any], label: str) -> Any:
        """What the template holds where the members hold these values."""
        first, key = values[0], tuple(map(id, values))
        if len(set(key)) == 1:
            return self._kept(first)
        if key not in self._made:
            self._made[key] = self._new(values, label), values  # They live, so the ids stay theirs.
        return self._made[key][0]

    def _kept(self, shared: Any) -> Any:
        if type(shared) not in SETTINGS and id(shared) not in self.shared:
            self.shared[id(shared)] = shared
            for module in shared.modules() if is_a(shared, nn.Module) else ():
                self.shared[id(module)] = module
                self._held_by_all += self._looked_at(module)
        return shared

    def _looked_at(self, module: nn.Module) -> list[Any]:
        """What to watch of it."""
        self.classes.add(type_before_parametrizations(module))
        hooks = call_hooks(module)
        self._freezes |= {hook for hook in hooks if isinstance(hook, _KeepBuffers)}
        if not all(isinstance(hook, _KeepBuffers) for hook in hooks):
            self.obstacle = f"a hook on {type(module).__name__} must see each member's own tensors"
        elif is_compiled(module):
            self.obstacle = f"{type(module).__name__} is compiled by itself"
            return [vars(module)]  # TorchScript keeps its tables in C++.
        found = module, *tables(module), *tables_of_calls(module)
        return [table for table in found if not isinstance(table, RowTable)]

    def _new(self, values: Sequence[Any], label: str) -> Any:
        first = values[0]
        if type(first) is Moved:  # A recurrent layer keeps its old weights until its next call.
            return Differing(label)
        if all(is_a(value, Tensor) for value in values):
            self.slots.append(Slot.of(values, len(self.slots), label))
            return self.slots[-1]
        kinds = {type_before_parametrizations(v) if is_a(v, nn.Module) else type(v) for v in values}
        if len(kinds) > 1 or is_a(first, _SINGLETONS):
            raise _Unlike(label)
        if is_a(first, _VALUES):
            return first if all(value == first for value in values) else Differing(label)
        if is_a(first, nn.Module):
            return self._module(values)
        if is_array(first):
            is_equal = first.size <= _MOST_ITEMS and len(set(map(value_of, values))) == 1
            return self._watched(values, first.copy()) if is_equal else Differing(label)
        if is_a(first, (list, tuple, set, dict)) and len(first) > _MOST_ITEMS:
            return Differing(label)
        if is_a(first, (list, tuple, set)):
            return self._collection(values, label)
        if callable(first) and (function := self._function(values, label)) is not None:
            return function
        return self._object(values, label)

    def _started(self, values: Sequence[Any], made: Any) -> Any:
        """Note it before it is filled, for its parts may lead back to it."""
        self._made[tuple(map(id, values))] = made, values
        return made

    def _watched(self, values: Sequence[Any], made: Any) -> Any:
        for held, value in zip(self._held, (*values, made), strict=True):
            held.append(Contents(value) if type(value) is types.CellType else value)
        return self._started(values, made)

    def _filled(self, made: Any, dicts: Sequence[Any], label: str, skip: Any = ()) -> Any:
        keys = list(dicts[0])
        if not all(len(own) == len(keys) and all(map(_is_equal, own, keys)) for own in dicts):
            raise _Unlike(f"the contents of {label}")
        put = (collections.OrderedDict if is_a(made, collections.OrderedDict) else dict).__setitem__
        for key in keys:
            if key in skip:
                put(made, key, copy.copy(dicts[0][key]))
            else:
                name = f"{key} of {label}" if type(key) is str and key not in BOOKKEEPING else label
                put(made, key, self._merged([own[key] for own in dicts], name))
        return made

    def _module(self, modules: Sequence[Any]) -> nn.Module:
        made = self._started(modules, object.__new__(type(modules[0])))
        for held, module in zip(self._held, modules, strict=False):
            held += self._looked_at(module)
        label, state = type(made).__name__, vars(made)
        try:
            self._filled(state, list(map(vars, modules)), label, skip=BOOKKEEPING)
            state["training"] = self._merged([m.training for m in modules], f"the mode of {label}")
            for name in _TABLES:
                own = [vars(module)[name] for module in modules]
                sources = {id(t.source): t.source for t in own if isinstance(t, RowTable)}
                self._held_by_all += sources.values()
                state[name] = self._filled({}, own, label)
        except _Unlike as unlike:
            self.obstacle = self.obstacle or f"the members differ in {unlike}"
        self._held[-1] += (*tables(made), *tables_of_calls(made))
        return made

    def _collection(self, values: Sequence[Any], label: str) -> Any:
        first, kind = values[0], type(values[0])
        if kind is set and all(value == first for value in values):
            return self._watched(values, {*first})
        is_plain = kind in (list, tuple) or hasattr(kind, "_make")
        if not is_plain or len(set(map(len, values))) > 1:
            return Differing(label)
        items = (self._merged(column, label) for column in zip(*values, strict=True))
        if kind is not list:
            return getattr(kind, "_make", kind)(items)
        made = self._watched(values, [])
        made += items
        return made

    def _function(self, values: Sequence[Any], label: str) -> Any:
        """These may lead to the member's own layers. It is None for any other callable."""

        def merged(name: str) -> Any:
            return self._merged(list(map(operator.attrgetter(name), values)), label)

        first, kind = values[0], type(values[0])
        self.functions.append(first)
        if kind is types.MethodType:
            return kind(merged("__func__"), merged("__self__"))
        if kind is functools.partial:
            return kind(merged("func"), *merged("args"), **merged("keywords"))
        if kind is not types.FunctionType or any(f.__code__ is not first.__code__ for f in values):
            return None
        made = kind(first.__code__, first.__globals__, closure=merged("__closure__"))
        made.__defaults__, made.__kwdefaults__ = merged("__defaults__"), merged("__kwdefaults__")
        return made

    def _object(self, values: Sequence[Any], label: str) -> Any:
        first = values[0]
        kind: Any = type(first)
        if kind is types.CellType:
            made = self._watched(values, kind())
            for column in zip(*map(Contents, values), strict=False):
                made.cell_contents = self._merged(column, label)
            return made
        if kind is weakref.ref and is_a(first(), nn.Module):
            return kind(self._merged([reference() for reference in values], label))
        if not _shows_all_its_state(kind):
            return Differing(label)
        made = self._started(values, kind.__new__(kind))
        try:
            if is_a(first, dict):
                self._filled(self._watched(values, made), values, label)
            if attributes(first) is not None:
                own = list(map(attributes, values))
                self._filled(self._watched(own, attributes(made)), own, label)
        except _Unlike:
            return Differing(label)
        return made


class _Classes:
    """Those that some modules have now."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._watched_modules = modules

    def __iter__(self) -> Iterator[type]:
        return map(type, self._watched_modules)


def _watch_on(held: list[Any]) -> Watch:
    classes = _Classes([each for each in held if is_a(each, nn.Module)])
    containers = [each for each in held if not (is_array(each) or is_a(each, nn.Module))]
    return Watch([*containers, classes], filter(is_array, held))


def _is_equal(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and not is_a(a, Tensor) and bool(a == b))


def _shows_all_its_state(kind: type) -> bool:
    """Whether a copy of its attributes and items is all of it. Optimizers take no part in calls."""
    plain = object, dict, collections.OrderedDict, types.SimpleNamespace
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    if has_slots or hasattr(kind, "__del__") or issubclass(kind, (*TRAINERS, Cache)):
        return False
    return any(kind.__new__ is base.__new__ for base in plain) and (
        bool(kind.__dictoffset__) or kind is dict
    )
