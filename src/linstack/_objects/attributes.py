"""Sorts a module's attributes: plain settings, objects, and links back into the model."""

import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._torch.hooks import hooks_by_table
from .._torch.modules import BOOKKEEPING
from .copies import leads_to
from .references import Named, inside, is_a

_Key = TypeVar("_Key")
# Nothing can change inside these, and they never lead to a model.
SETTINGS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type, types.BuiltinFunctionType}
    | {torch.dtype, torch.device, torch.Size}
)
# A model may hold these, as Stable-Baselines3's do, but they take no part in its calls.
TRAINERS = torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler


def objects_of(module: nn.Module) -> Iterator[Named]:
    """The attributes that are no plain settings, tensors or optimizers, nor torch's own tables."""
    state = vars(module)
    for name in state.keys() - BOOKKEEPING:
        value = state[name]
        if type(value) in SETTINGS or is_a(value, (Tensor, *TRAINERS)):
            continue
        if type(value) is not tuple or not SETTINGS.issuperset(map(type, value)):
            yield name, value


def links_of(
    module: nn.Module, owned: Collection[int], shared: Iterable[int] = ()
) -> dict[str, object]:
    """The attributes that lead to the `owned` modules or tensors, as a list of layers does.

    A replica needs copies of these, or it would run the model's layers and not its own.
    """
    found = {name: table for name, table in hooks_by_table(module) if leads_to(table, owned)}
    for name, value in objects_of(module):
        if any(id(part) in owned for part in inside(value, {*owned, *shared})):
            found[name] = value
    return found


def copied_lists(
    links: Mapping[_Key, Any], replicas: Mapping[int, object]
) -> dict[_Key, Any] | None:
    """The links with replicas in them, if all are mere lists of layers. This spares a deep copy."""
    for value in links.values():
        if type(value) not in (list, tuple) or not all(id(item) in replicas for item in value):
            return None
    copies = {id(v): type(v)([replicas[id(item)] for item in v]) for v in links.values()}
    return {key: copies[id(value)] for key, value in links.items()}
