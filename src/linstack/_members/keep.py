"""Drops members in place, from a model and from its optimizers."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim

from .._arguments.checks import label
from .._arguments.indices import IndexLike
from .._layers.members import HoldsModels, Retired, like
from .._torch.hooks import has_gradient_hooks
from .._torch.modules import tables
from .axis import counts_of, member_tensors, outer_modules
from .freeze import is_under_a_freeze, parameters_of
from .optimizer import MemberOptimizer
from .select import some_members
from .shards import check_not_sharded
from .undeclared import count_for_rebuilding

_ELEMENTWISE = (
    *(MemberOptimizer, optim.SGD, optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.Rprop, optim.ASGD),
)
_TENSOR_BY_TENSOR = optim.Adafactor, optim.Muon, optim.SparseAdam


class Replaced(Retired):
    message = "keep_members_ has replaced this parameter: pass it every optimizer of the model"


def keep_members_(
    model: nn.Module,
    optimizer: optim.Optimizer | Sequence[optim.Optimizer] | None,
    members: IndexLike,
) -> None:
    """Drop all other members in place, with their optimizer state, so that steps get cheaper.

    Member `members[i]` becomes member i, and trains on as if nothing had happened.

    Args:
        optimizer: That of the model, a list of them, or None.

    Example:
        >>> layer = linstack.StackedLinearLayer(5, 8, 2)
        >>> optimizer = linstack.optim.AdamW(layer, lr=[1, 2, 3, 4, 5])
        >>> keep_members_(layer, optimizer, [4, 0])
        >>> layer.n_stacks, optimizer.param_groups[0]["lr_factors"]
        (2, (1.0, 0.2))
    """
    count = count_for_rebuilding(model, "keep_members_")
    kept = some_members("members", members, count)
    if len(set(kept)) < len(kept):
        raise ValueError(f"expected each member at most once, got {kept}: use select_members")
    with_rows = {tensor: None for _, _, tensor in member_tensors(model)}
    _check_model(model, with_rows)
    optimizers = _checked_optimizers(optimizer, model, count, with_rows)

    # All new tensors are made first, since memory may run out.
    with torch.inference_mode(False):
        successors = {tensor: _successor(tensor, kept) for tensor in with_rows}
        states = [_states_of_successors(each, successors, kept) for each in optimizers]
    before = _positions(model)
    _change_model(model, kept, successors)
    after = _positions(model)
    for each, new_states in zip(optimizers, states, strict=True):
        for group in each.param_groups:
            _change_group(group, successors, before, after)
        for parameter in before.keys() - after.keys():
            each.state.pop(parameter, None)
        each.state.update(new_states)
        if isinstance(each, MemberOptimizer):
            each._keep(kept, successors)
    for tensor in with_rows:
        if type(tensor) is nn.Parameter:
            tensor.__class__ = Replaced


def _check_model(model: nn.Module, with_rows: dict[Tensor, None]) -> None:
    check_not_sharded(model)
    for path, module in model.named_modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise ValueError(
                f"keep_members_ cannot change the parameters of {label(path, module)}: call it on "
                "`.module`, and wrap that anew"
            )
    for name, parameter in model.named_parameters():
        if parameter in with_rows and has_gradient_hooks(parameter):
            raise ValueError(f"keep_members_ would lose the hook on {name}: remove it first")
    if is_under_a_freeze(model):
        raise ValueError("keep_members_ renumbers the members, so end the model's freeze first")


def _checked_optimizers(
    given: Any, model: nn.Module, count: int, with_rows: dict[Tensor, None]
) -> list[optim.Optimizer]:
    optimizers = given if isinstance(given, (list, tuple)) else [] if given is None else [given]
    own = set(model.parameters())
    for optimizer in optimizers:
        name = type(optimizer).__name__
        if not isinstance(optimizer, optim.Optimizer):
            raise TypeError(f"expected a torch optimizer, a list of them or None, got {name}")
        trained = parameters_of(optimizer)
        if trained and own.isdisjoint(trained):
            raise ValueError(f"this {name} trains none of the parameters of {type(model).__name__}")
        has_rows = not with_rows.keys().isdisjoint(trained)
        if not isinstance(optimizer, _ELEMENTWISE + (() if has_rows else _TENSOR_BY_TENSOR)):
            raise ValueError(
                f"keep_members_ cannot tell the members apart in the state of {name}: pass None, "
                "and make a new optimizer afterwards"
            )
        if isinstance(optimizer, MemberOptimizer) and not optimizer._spans.keys() <= own:
            raise ValueError(
                f"this {name} has members outside {type(model).__name__}: pass the model that it "
                "was made for"
            )
        if isinstance(optimizer, MemberOptimizer) and optimizer._members != count:
            raise ValueError(f"expected an optimizer of {count} members, got {optimizer._members}")
    return list(dict.fromkeys(optimizers))


def _successor(tensor: Tensor, kept: list[int]) -> Tensor:
    new = like(tensor, tensor.detach()[kept])
    vars(new).update(vars(tensor))
    if isinstance(tensor, nn.Parameter) and tensor.grad is not None:
        new.grad = tensor.grad.detach()[kept]
    return new


def _states_of_successors(
    optimizer: optim.Optimizer, successors: dict[Tensor, Tensor], kept: list[int]
) -> dict[Tensor, dict[str, Any]]:
    states: dict[Tensor, dict[str, Any]] = collections.defaultdict(dict)
    for old in successors.keys() & optimizer.state.keys():
        for name, value in optimizer.state[old].items():
            if isinstance(value, Tensor) and value.shape == old.shape:
                value = value[kept]
            elif not (value is None or isinstance(value, (int, float)) or _is_a_number(value)):
                raise ValueError(
                    f"keep_members_ cannot tell the members apart in {name} of the state of "
                    f"{type(optimizer).__name__}, which is {value!r:.80}"
                )
            states[successors[old]][name] = value
    return states


def _is_a_number(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() == 0


def _change_model(model: nn.Module, kept: list[int], successors: dict[Tensor, Tensor]) -> None:
    for module in outer_modules(model).values():
        if isinstance(module, HoldsModels):
            module._drop_others(kept)
        else:
            for name in counts_of(module):
                setattr(module, name, len(kept))
    for module in model.modules():
        for table in tables(module)[:2]:
            table.update({name: successors[t] for name, t in table.items() if t in successors})


def _positions(model: nn.Module) -> dict[Tensor, int]:
    return {parameter: position for position, parameter in enumerate(model.parameters())}


def _change_group(
    group: dict[str, Any],
    successors: dict[Tensor, Tensor],
    before: dict[Tensor, int],
    after: dict[Tensor, int],
) -> None:
    """It stays even if it is now empty, because a scheduler has an entry for each group."""
    old = group["params"]
    new = [successors.get(parameter, parameter) for parameter in old]
    staying = [
        at for at, parameter in enumerate(new) if parameter in after or old[at] not in before
    ]
    # A `state_dict` goes by position, and must fit a new optimizer of the smaller model.
    positions = [before[parameter] for parameter in old if parameter in before]
    if positions == sorted(positions):
        in_order = iter(
            sorted((at for at in staying if new[at] in after), key=lambda at: after[new[at]])
        )
        staying = [next(in_order) if new[at] in after else at for at in staying]
    group["params"] = [new[at] for at in staying]
    if "param_names" in group:
        group["param_names"] = [group["param_names"][at] for at in staying]
