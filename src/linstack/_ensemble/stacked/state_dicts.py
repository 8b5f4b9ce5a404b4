"""Lets an `Ensemble`, stacked or not, load the `state_dict` of the other kind or of a `stack`."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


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
