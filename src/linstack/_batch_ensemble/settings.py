"""The settings and layers of a model, any of which may decide whether it mixes its rows."""

import collections
from collections.abc import Iterable

from torch import nn

from .._objects.watch import Watch
from .._torch.modules import children_table, is_scripted

# A setting that takes more values than this is a schedule or a counter, and is left out.
_MOST_VALUES = 4
_PLAIN = bool, int, float, str, type(None)


class Settings:
    def __init__(self) -> None:
        self._ignored = {"weight_is_used_outside"}
        self._values: dict[tuple[str, str], set[object]] = collections.defaultdict(set)
        self._last: tuple[int, Watch, frozenset[object]] | None = None

    def ignore(self, names: Iterable[str]) -> None:
        """For the attributes that a call assigns."""
        self._ignored.update(names)
        self._last = None

    def of(self, model: nn.Module) -> frozenset[object]:
        """As long as nothing changes, it is the same object, which is quick to compare."""
        if (last := self._last) and last[0] == id(model) and not last[1].has_changed():
            return last[2]
        modules = {path: m for path, m in model.named_modules() if not is_scripted(m)}
        found: list[object] = [(path, type(module)) for path, module in modules.items()]
        for path, module in modules.items():
            for name, value in list(vars(module).items()):
                if type(value) in _PLAIN and name not in self._ignored:
                    if len(values := self._values[path, name]) <= _MOST_VALUES:
                        values.add(value)
                    found += [(path, name, value)] * (len(values) <= _MOST_VALUES)
        tables = [table for m in modules.values() for table in (vars(m), children_table(m))]
        self._last = last = id(model), Watch(tables), frozenset(found)
        return last[2]
