"""Ensembles with other members."""

from collections.abc import Set

import torch
from torch import nn

from .._arguments.checks import check_count, label
from .._arguments.indices import IndexLike, positions
from .._layers.members import HasMembers, HoldsModels, like
from .._layers.rank_one import RankOneLayer
from .._objects.copies import Model, copy_with
from .axis import counts_of, member_tensors, outer_modules
from .shards import check_not_sharded
from .undeclared import count_for_rebuilding


def chosen_members(name: str, members: IndexLike | Set[int], count: int) -> list[int]:
    members = sorted(members) if isinstance(members, Set) else members
    if type(members) is list and all(type(m) is int and 0 <= m < count for m in members):
        return members.copy()  # The general way would be a fifth of the cost of a view.
    chosen = positions(name, members, count, torch.device("cpu"), "eager")
    if chosen.dim() > 1:
        raise IndexError(f"expected {name} to have one dimension, got shape {tuple(chosen.shape)}")
    return chosen.view(-1).tolist()


def some_members(name: str, members: IndexLike, count: int) -> list[int]:
    if chosen := chosen_members(name, members, count):
        return chosen
    raise ValueError(f"expected at least one member, got {members!r}")


def select_members(model: Model, members: IndexLike) -> Model:
    """A copy of an ensemble with only these members, in this order.

    Each tensor of shape (M, ...) that has a row for each member becomes (len(members), ...).

    Example:
        >>> select_members(linstack.StackedLinearLayer(5, 8, 2), [4, 0, 2]).n_stacks
        3
    """
    count = count_for_rebuilding(model, "select_members")
    return _with_rows(model, some_members("members", members, count))


def add_members(model: Model, count: int) -> Model:
    """A copy of an ensemble with `count` new members after the old ones.

    Each tensor of shape (M, ...) that has a row for each member becomes (M + count, ...). The new
    rows start as the layers' constructors would start them. Where a layer took its bias from a
    trained one, they get the members' mean bias; of a user's own tensor, member 0's value.
    It raises for an `Ensemble`, to which you append models, and for a frozen stacked layer.

    Example:
        >>> add_members(linstack.BatchLinear(8, 2, num_estimators=3), 2).num_estimators
        5
    """
    old, count = count_for_rebuilding(model, "add_members"), check_count("count", count, 0)
    _check_that_members_can_be_drawn(model)
    grown = _with_rows(model, [*range(old), *[0] * count])
    before = {id(t): t.detach().clone() for _, _, t in member_tensors(grown)}
    with torch.no_grad():
        for layer in outer_modules(grown).values():
            if isinstance(layer, HasMembers) and count:
                layer.reset_parameters()
        for layer, name, tensor in member_tensors(grown):
            tensor[:old] = before[id(tensor)][:old]
            if name == "bias" and getattr(layer, "inherited_bias", False):
                tensor[old:] = tensor[:old].mean(0)
    return grown


def _check_that_members_can_be_drawn(model: nn.Module) -> None:
    for name, module in outer_modules(model).items():
        if isinstance(module, HoldsModels):
            raise ValueError(
                f"add_members cannot know how the models of {label(name, module)} are to start: "
                "append models instead, or if it is stacked, make a new Ensemble of unstack(it) "
                "and those"
            )
        is_stacked = isinstance(module, HasMembers) and not isinstance(module, RankOneLayer)
        if is_stacked and not all(p.requires_grad for p in module.parameters(recurse=False)):
            raise ValueError(
                f"{label(name, module)} is frozen, so a new member would keep random values there: "
                "stack new models together with those of unstack(model)"
            )


def _with_rows(model: Model, rows: list[int]) -> Model:
    """A copy whose members are these."""
    check_not_sharded(model)
    outer = set(outer_modules(model).values())
    tensors = [tensor for module, _, tensor in member_tensors(model) if module in outer]
    result = copy_with(model, {id(t): like(t, t.detach()[rows]) for t in tensors})
    for module in outer_modules(result).values():
        if isinstance(module, HoldsModels):
            module._keep(rows)
            continue
        for name in counts_of(module):
            setattr(module, name, len(rows))
    return result
