"""Opens the `state_dict` of the other form or of a `stack`, and pickles of 0.1 and 0.2."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._layers.members import like
from ..._torch.modules import children_table, tables
from ..copies import copy_of_part
from ..replicas import TRAINERS
from .stacking import Place


def rename_keys_of_a_stack(
    state_dict: dict[str, Any], prefix: str, members: Sequence[nn.Module]
) -> None:
    """Give each member its row. A stack has a scalar as (S, 1), and a constant only once."""
    own = members[0].state_dict() if members else {}
    if not own or not all(prefix + name in state_dict for name in own):
        return
    if all(f"{prefix}0.{name}" in state_dict for name in own):
        return
    for name, tensor in own.items():
        stored = state_dict.pop(prefix + name)
        is_constant = (
            stored.shape == tensor.shape and len(members) * tensor.numel() != stored.numel()
        )
        if not is_constant:
            _check_count(prefix + name, len(stored), len(members))
        for position in range(len(members)):
            values = stored if is_constant else stored[position]
            is_flat = values.dim() < 2 and values.numel() == tensor.numel()
            state_dict[f"{prefix}{position}.{name}"] = values.view_as(tensor) if is_flat else values


def split_into_members(
    state_dict: dict[str, Any], prefix: str, members: Sequence[nn.Module], pool: list[nn.Module]
) -> None:
    """A stacked checkpoint has a row for each of the `pool`, of which a view shows only some."""
    start = f"{prefix}stacked."
    stored = {key.removeprefix(start): v for key, v in state_dict.items() if key.startswith(start)}
    for position, member in enumerate(members) if stored else ():
        row = position if members == pool or member not in pool else pool.index(member)
        for name, own in member.state_dict().items():
            if (value := stored.get(name)) is None:
                continue
            if isinstance(own, Tensor) and value.dim() == own.dim() + 1:
                _check_count(start + name, len(value), len(pool))
                value = value[row]
            state_dict[f"{prefix}{position}.{name}"] = value
            state_dict.pop(start + name, None)


def join_members(state_dict: dict[str, Any], prefix: str, stacked: nn.Module, count: int) -> None:
    for name, own in stacked.state_dict().items():
        all_keys = (f"{prefix}{member}.{name}" for member in itertools.count())
        if not (keys := list(itertools.takewhile(state_dict.__contains__, all_keys))):
            continue
        _check_count(keys[0], len(keys), count)
        values = [state_dict.pop(key) for key in keys]
        is_shared = values[0].dim() == own.dim()
        state_dict[f"{prefix}stacked.{name}"] = values[-1] if is_shared else torch.stack(values)


def _check_count(key: str, stored: int, own: int) -> None:
    if stored != own:
        raise RuntimeError(
            f"size mismatch for {key}: the checkpoint has {stored} members, and the model has {own}"
        )


def members_of_old_pickle(stacked: nn.Module, storage: Any) -> tuple[list[nn.Module], set[Place]]:
    """The members, and the places of the stacked tensors.

    `storage` has the shared objects, the places of the shared tensors, and each member's own
    attributes by (path, table, name). There `...` stands for one that was deleted.
    """
    shared, shared_places, own_states = storage
    common = {m for thing in shared if isinstance(thing, nn.Module) for m in thing.modules()}
    modules = dict(stacked.named_modules(memo=common))
    kept = {id(thing): thing for thing in shared}
    tensors, places = [], set()
    for path, module in modules.items():
        for table in tables(module):
            for name, value in table.items():
                if (path, name) in shared_places or isinstance(value, TRAINERS):
                    kept[id(value)] = value
                elif isinstance(value, Tensor):
                    tensors.append(value)
                    places.add((path, name))
    members = []
    for member, state in enumerate(own_states):
        rows = kept | {id(t): like(t, t.detach()[member].clone()) for t in tensors}
        owned = {*map(id, modules.values()), *rows}
        plain, copies, state = copy_of_part((stacked, modules, state), rows, owned)
        for (path, position, name), value in state.items():
            table = (*tables(copies[path]), children_table(copies[path]))[position]
            table[name] = value
            if value is ...:
                del table[name]
        members.append(plain)
    return members, places
