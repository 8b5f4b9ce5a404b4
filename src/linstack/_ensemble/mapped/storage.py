"""What an `Ensemble` stores besides its stacked model. Pickles hold it as plain containers."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from ..._torch.modules import children_table, tables

PARAMETERS, BUFFERS, ATTRIBUTES, CHILDREN = range(4)
# A module's path in the stacked model, one of its four tables, and a name in that table.
Key: TypeAlias = tuple[str, int, str]
State: TypeAlias = dict[Key, Any]
DELETED = ...  # In a `State`, this stands for an attribute that a call has deleted.


class Storage(NamedTuple):
    """Every tensor that a module holds directly has a row for each member, unless it is shared."""

    shared: list[Any]  # The modules and other objects that all the models held in common.
    shared_tensors: set[tuple[str, str]]  # By path and name, for `to` may replace the objects.
    own: list[State]  # For each member, the attributes in which it differs from the stacked model.


def all_tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return *tables(module), children_table(module)


def own_modules(stacked: nn.Module, storage: Storage) -> dict[str, nn.Module]:
    """Those that the members do not share, by their paths."""
    shared = {
        m for thing in storage.shared if isinstance(thing, nn.Module) for m in thing.modules()
    }
    return dict(stacked.named_modules(memo=shared))


def stacked_tensors(
    modules: dict[str, nn.Module], storage: Storage
) -> Iterator[tuple[Key, nn.Module, Tensor]]:
    for path, module in modules.items():
        for at, table in enumerate(tables(module)):
            for name, value in table.items():
                if isinstance(value, Tensor) and (path, name) not in storage.shared_tensors:
                    yield (path, at, name), module, value
