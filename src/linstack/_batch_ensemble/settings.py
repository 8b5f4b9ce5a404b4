"""The layers, hooks and settings of a model, any of which may decide whether it mixes its rows."""

import argparse
import collections
import dataclasses
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from .._objects.attributes import objects_of
from .._objects.references import attributes, is_a
from .._objects.watch import Watch
from .._torch.hooks import call_hooks, tables_of_calls
from .._torch.modules import is_scripted

# A setting that takes more values than this is a schedule or a counter, and is left out.
_MOST_VALUES = 4
_MOST_IN_A_CONFIG = 256  # A larger dict is data, such as a vocabulary.
_NAMESPACES = types.SimpleNamespace, argparse.Namespace
_PLAIN = bool, int, float, str, type(None)


class Settings:
    def __init__(self) -> None:
        self._ignored = {"weight_is_used_outside"}
        self._ignores_hooks_and_configs = False
        self._values: dict[object, set[object]] = collections.defaultdict(set)
        self._last: tuple[int, Watch, frozenset[object]] | None = None

    def ignore(self, names: Iterable[str], hooks_and_configs: bool) -> None:
        """The names are those of the attributes that a call assigns."""
        self._ignored.update(names)
        self._ignores_hooks_and_configs, self._last = hooks_and_configs, None

    def of(self, model: nn.Module) -> frozenset[object]:
        """As long as nothing changes, it is the same object, which is quick to compare."""
        if (last := self._last) and last[0] == id(model) and not last[1].has_changed():
            return last[2]
        modules = {path: m for path, m in model.named_modules() if not is_scripted(m)}
        found: list[object] = [(path, type(module)) for path, module in modules.items()]
        configs: dict[int, tuple[object, dict[Any, Any]]] = {}  # Many modules may share one.
        for path, module in modules.items():
            found += self._plain_values(path, vars(module))
            if self._ignores_hooks_and_configs:
                continue
            found += self._unless_it_keeps_changing(path, _code_of_hooks(module))
            for name, config in _configs_of(module):
                if name not in self._ignored:
                    configs[id(config)] = (path, name), config
        for place, config in configs.values():
            # One whose keys keep changing is a cache.
            if self._unless_it_keeps_changing(frozenset([place]), frozenset(config)):
                found += self._plain_values(place, config)
        tables = [table for m in modules.values() for table in (vars(m), *tables_of_calls(m))]
        watch = Watch([*tables, *(config for _, config in configs.values())])
        self._last = last = id(model), watch, frozenset(found)
        return last[2]

    def _plain_values(self, place: object, table: dict[Any, Any]) -> list[object]:
        found = []
        for name, value in list(table.items()):
            if type(value) in _PLAIN and name not in self._ignored:
                found += self._unless_it_keeps_changing((place, name), value)
        return found

    def _unless_it_keeps_changing(self, place: object, value: object) -> list[object]:
        if len(values := self._values[place]) <= _MOST_VALUES:
            values.add(value)
        return [(place, value)] if len(values) <= _MOST_VALUES else []


def _code_of_hooks(module: nn.Module) -> tuple[object, ...]:
    """A lambda that is made anew for each call counts as the same hook."""
    return tuple(getattr(hook, "__code__", type(hook)) for hook in call_hooks(module))


def _configs_of(module: nn.Module) -> Iterator[tuple[str, dict[Any, Any]]]:
    """The entries of its dicts, dataclasses and namespaces."""
    for name, value in objects_of(module):
        is_a_config = dataclasses.is_dataclass(type(value)) or is_a(value, _NAMESPACES)
        table: Any = attributes(value) if is_a_config else value
        if is_a(table, dict) and len(table) <= _MOST_IN_A_CONFIG:
            yield name, table
