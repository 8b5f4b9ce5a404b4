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
from ..references import inside
from ..replicas import SETTINGS
from ..watch import Watch
from .comparison import are_alike
from .states import Copies, MemberState, tensors_inside
from .storage import BUFFERS, CHILDREN, DELETED, PARAMETERS, Key, State, all_tables
from .survey import Survey


class Replica:
    """`rows` has what stands in for each stacked tensor, by id."""

    def __init__(
        self,
        survey: Survey,
        tensors: dict[Key, Tensor],
        rows: Mapping[int, Tensor],
        state: MemberState | None = None,
    ) -> None:
        self._survey, self._tensors, self._rows = survey, tensors, rows
        self.modules = replicas_of(survey.modules.values())
        self.model: nn.Module = self.modules.get(id(survey.stacked), survey.stacked)
        self._given: State = {key: rows[id(tensor)] for key, tensor in tensors.items()}
        self._copies = [] if state is None else [state.copies]
        own_links = {} if state is None else state.own_links
        if survey.links or own_links:
            places = self.modules | {**rows}
            self._copies.append(Copies(survey.links, own_links, places, survey.shared))
            self._given |= self._copies[-1].values
        if state is not None:
            self._given |= state.values
        by_path = {path: all_tables(self.modules[id(m)]) for path, m in survey.modules.items()}
        for (path, table, name), value in self._given.items():
            put(by_path[path][table], name, value)
        self._tables = by_path
        self._watch = Watch([table for tables in by_path.values() for table in tables])

    def changes(self) -> State:
        """The new value of each attribute that has changed. It leads to the stacked model."""
        found = {key: value for copies in self._copies for key, value in copies.changes().items()}
        if self._watch.has_changed():
            found |= self._assignments()
        objects = {
            k: v for k, v in found.items() if not (isinstance(v, Tensor) or type(v) in SETTINGS)
        }
        if not objects:
            return found
        homes: dict[int, object] = {
            id(self.modules[id(m)]): m for m in self._survey.modules.values()
        }
        homes |= {id(self._rows[id(t)]): t for k, t in self._tensors.items() if k[1] == PARAMETERS}
        stops = homes | self._survey.shared
        if not any(id(part) in homes for part in inside(objects, stops)):
            return found
        kept = {id(tensor): tensor for tensor in tensors_inside(objects, stops)}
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


def keep_changes(survey: Survey, tensors: dict[Key, Tensor], changes: dict[int, State]) -> None:
    """Store what some members changed: once or stacked if that is possible, or else for each."""
    storage, updates = survey.storage, []
    states = [own | changes.get(member, {}) for member, own in enumerate(storage.own)]
    for key in {key: None for state in changes.values() for key in state}:
        table = all_tables(survey.modules[key[0]])[key[1]]
        usual = tensors[key] if key in tensors else [table.get(key[2], DELETED)] * len(storage.own)
        values = [state[key] if key in state else usual[m] for m, state in enumerate(states)]
        updates.append((key, table, _for_all(survey, key, values)))
    survey.forget_states(member for member, state in changes.items() if state)
    for key, table, merged in updates:
        for member, own in enumerate(storage.own):
            if merged:
                own.pop(key, None)
            elif key in changes.get(member, ()):
                own[key] = changes[member][key]
        if merged:
            survey.forget_states(range(len(storage.own)))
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
