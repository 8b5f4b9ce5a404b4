"""The model that one call runs, and what the call changed in it.

The stacked model itself never runs. So other threads see it whole, a failed call leaves no trace in
its attributes, and a checkpoint that repeats a part of the call finds the same tensors again.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch.modules import BOOKKEEPING, replicas_of
from ..copies import copy_of_part
from ..replicas import inside
from ..watch import DeepWatch, Watch, state_in
from .comparison import are_alike
from .storage import BUFFERS, CHILDREN, DELETED, PARAMETERS, Key, State, all_tables
from .survey import Survey


class Replica:
    """`rows` has what stands in for each stacked tensor, by id. The `objects` are copied."""

    def __init__(
        self,
        survey: Survey,
        tensors: dict[Key, Tensor],
        rows: Mapping[int, Tensor],
        objects: State,
        own: State | None = None,
    ) -> None:
        self._survey, self._tensors, self._rows = survey, tensors, rows
        self.modules = replicas_of(survey.modules.values())
        self.model: nn.Module = self.modules.get(id(survey.stacked), survey.stacked)
        self._given: State = {key: rows[id(tensor)] for key, tensor in tensors.items()}
        self._objects: dict[Key, DeepWatch] = {}
        if objects or own:
            self._copy(objects, own or {})
        by_path = {path: all_tables(self.modules[id(m)]) for path, m in survey.modules.items()}
        for (path, table, name), value in self._given.items():
            put(by_path[path][table], name, value)
        self._tables = by_path
        self._watch = Watch([table for tables in by_path.values() for table in tables])

    def _copy(self, objects: State, own: State) -> None:
        places = self.modules | {**self._rows}
        stops = places | self._survey.shared
        # A member may write to its own tensors, but not to those that all the members start from.
        stand_ins = {id(t): t.clone() for t in _tensors_inside(objects, stops)}
        stand_ins |= {id(t): t for t in _tensors_inside(own, stops)}
        copies = copy_of_part(objects | own, stand_ins | stops, places)
        self._given |= copies
        ends = {id(thing) for thing in stops.values()}
        for key, value in copies.items():
            if key[2] not in BOOKKEEPING:
                self._objects[key] = DeepWatch(state_in(value, ends))

    def changes(self) -> State:
        """The new value of each attribute that has changed. It leads to the stacked model."""
        found = {key: self._given[key] for key, w in self._objects.items() if w.has_changed()}
        if self._watch.has_changed():
            found |= self._assignments()
        if not found:
            return found
        homes: dict[int, object] = {
            id(self.modules[id(m)]): m for m in self._survey.modules.values()
        }
        homes |= {id(self._rows[id(t)]): t for k, t in self._tensors.items() if k[1] == PARAMETERS}
        stops = homes | self._survey.shared
        objects = {key: value for key, value in found.items() if not isinstance(value, Tensor)}
        kept = {id(tensor): tensor for tensor in _tensors_inside(objects, stops)}
        return found | copy_of_part(objects, kept | stops, homes)

    def _assignments(self) -> State:
        found: State = {}
        for path, module in self._survey.modules.items():
            for at, (old, new) in enumerate(
                zip(all_tables(module), self._tables[path], strict=True)
            ):
                for name in (old.keys() | new.keys()) - (BOOKKEEPING - {"training"}):
                    before, now = old.get(name, DELETED), new.get(name, DELETED)
                    before = self._given.get((path, at, name), self.modules.get(id(before), before))
                    if now is not before:
                        found[path, at, name] = now
        return found


def put(table: dict[str, Any], name: str, value: object) -> None:
    if value is DELETED:
        table.pop(name, None)
    else:
        table[name] = value


def _tensors_inside(state: State, stops: Mapping[int, object]) -> list[Tensor]:
    return [t for t in inside(state, stops) if isinstance(t, Tensor) and id(t) not in stops]


def keep_changes(survey: Survey, tensors: dict[Key, Tensor], changes: dict[int, State]) -> None:
    """Store what some members changed: once or stacked if that is possible, or else for each."""
    storage, updates = survey.storage, []
    for key in {key: None for state in changes.values() for key in state}:
        table = all_tables(survey.modules[key[0]])[key[1]]
        usual = tensors[key] if key in tensors else [table.get(key[2], DELETED)] * len(storage.own)
        states = [own | changes.get(member, {}) for member, own in enumerate(storage.own)]
        values = [state[key] if key in state else usual[m] for m, state in enumerate(states)]
        updates.append((key, table, _for_all(survey, key, values)))
    for key, table, merged in updates:
        for member, own in enumerate(storage.own):
            if merged:
                own.pop(key, None)
            elif key in changes.get(member, ()):
                own[key] = changes[member][key]
        if merged:
            put(table, key[2], *merged)
            storage.shared_tensors.discard((key[0], key[2]))


def _for_all(survey: Survey, key: Key, values: list[Any]) -> list[object]:
    """One value that serves all the members, or none."""
    first, table = values[0], key[1]
    has_tensors = table == CHILDREN and isinstance(first, nn.Module) and first.state_dict()
    if table == PARAMETERS or has_tensors:
        raise ValueError(
            f"the call assigned {survey.label(key)}, and an Ensemble cannot take new parameters: "
            "build them before it, and change them only in place"
        )
    if not any(isinstance(value, Tensor) for value in values):
        if len(values) == 1 or are_alike(values):
            return [first]
    elif len({isinstance(v, Tensor) and (v.shape, v.dtype, v.device) for v in values}) == 1:
        return [torch.stack(values)]
    if table == BUFFERS:
        shapes = [tuple(v.shape) if isinstance(v, Tensor) else None for v in values]
        raise ValueError(
            f"expected the buffer {survey.label(key)} to have one shape in all members, got "
            f"{shapes}: keep it in a plain attribute"
        )
    return []
