"""Ensembles with other members."""

from collections.abc import Set

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from .._arguments.checks import check_count
from .._arguments.indices import IndexLike, positions
from .._layers.members import HasMembers, like
from .._torch.modules import hook_tables
from .axis import OneMember, count_members, member_tensors, resized
from .copies import Model
from .foreign import check_no_foreign_members


def chosen_members(name: str, members: IndexLike | Set[int], count: int) -> list[int]:
    members = sorted(members) if isinstance(members, Set) else members
    chosen = positions(name, members, count, torch.device("cpu"))
    if chosen.dim() > 1:
        raise IndexError(f"expected {name} to have one dimension, got shape {tuple(chosen.shape)}")
    return chosen.view(-1).tolist()


def select_members(model: Model, members: IndexLike) -> Model:
    """A copy of an ensemble with only these members, in this order.

    Each tensor of shape (M, ...) that has a row for each member becomes (len(members), ...).

    Example:
        >>> select_members(linstack.StackedLinearLayer(5, 8, 2), [4, 0, 2]).n_stacks
        3
    """
    count = count_members(model)
    chosen = chosen_members("members", members, count)
    if not chosen:
        raise ValueError(f"expected at least one member, got {members!r}")
    check_no_foreign_members(model, "select_members", count)
    return resized(model, len(chosen), lambda tensor: like(tensor, tensor.detach()[chosen]))


def add_members(model: Model, count: int) -> Model:
    """A copy of an ensemble with `count` new members after the old ones.

    Each tensor of shape (M, ...) that has a row for each member becomes (M + count, ...). The new
    rows start as the layers' constructors would start them. Where a layer took its bias from a
    trained one, they get the members' mean bias; of a user's own stacked tensor, member 0's value.

    Example:
        >>> add_members(linstack.BatchLinear(8, 2, num_estimators=3), 2).num_estimators
        5
    """
    old, count = count_members(model), check_count("count", count, 0)
    check_no_foreign_members(model, "add_members", old)
    rows = [*range(old), *[0] * count]
    grown = resized(model, len(rows), lambda tensor: like(tensor, tensor.detach()[rows]))
    before = {id(t): t.detach().clone() for _, _, t in member_tensors(grown)}
    with torch.no_grad():
        for layer in grown.modules():
            if isinstance(layer, HasMembers) and count:
                layer.reset_parameters()
        for layer, name, tensor in member_tensors(grown):
            tensor[:old] = before[id(tensor)][:old]
            if name == "bias" and getattr(layer, "inherited_bias", False):
                tensor[old:] = tensor[:old].mean(0)
    return grown


def member_view(model: Model, member: int) -> Model:
    """One member of an ensemble, as an ensemble of one that has the very same parameters.

    Its gradients go to `model`, and hooks on `model` run in it too. The other members get gradients
    of zero, but weight decay and momentum still move them: `freeze` them. Save `model` itself.
    Where `model` takes and returns (..., S, C), the view takes and returns (..., 1, C).

    Example:
        >>> layer = linstack.StackedLinearLayer(3, 8, 2)
        >>> member_view(layer, 1)(torch.randn(16, 1, 8)).sum().backward()
        >>> layer.bias.grad[:, 0]
        tensor([ 0., 16.,  0.])
    """
    count = count_members(model)
    chosen = chosen_members("member", member, count)
    if len(chosen) != 1:
        raise ValueError(f"expected one member, got {member!r}")
    check_no_foreign_members(model, "member_view", count)
    kept: list[object] = [*model.parameters(), *model.buffers()]
    for module in model.modules():
        kept += hook_tables(module)
        kept += [value for value in vars(module).values() if isinstance(value, Tensor)]
    view = resized(model, 1, lambda tensor: tensor, kept)
    for module, name, _ in list(member_tensors(view)):
        parametrize.register_parametrization(module, name, OneMember(chosen[0]), unsafe=True)
    return view
