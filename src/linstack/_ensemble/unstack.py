"""Ensembles as ordinary models."""

from typing import Any

from torch import nn

from .._checks import label
from .._layers.members import HasMembers, like
from .._layers.rank_one import RankOneLayer
from .._torch_internals import call_changers, remove_hooks
from .axis import PLAIN_SHAPES, copy_with, count_members, member_tensors
from .hooks import _feed_every_stack, _KeepBuffers
from .shards import check_not_sharded
from .wrapper import BatchEnsemble


def unstack(model: nn.Module) -> list[nn.Module]:
    """Each member of an ensemble as a model of torch's own layers, which needs no linstack.

    They are copies. r and s are folded into the weights, and a wrapper gives way to its core.
    Where stacked layers take (..., S, I) to (..., S, O), each model takes (..., I) to (..., O).

    Example:
        >>> unstack(linstack.BatchLinear(8, 2, num_estimators=3))[0]
        Linear(in_features=8, out_features=2, bias=True)
    """
    count = count_members(model)
    check_not_sharded(model)
    for name, module in model.named_modules():
        if isinstance(module, (HasMembers, BatchEnsemble)) and (obstacle := _obstacle(module)):
            raise ValueError(f"cannot unstack {label(name, module)}: {obstacle}")
    return [_member(model, member) for member in range(count)]


def _is_ours(hook: Any) -> bool:
    return hook is _feed_every_stack or isinstance(hook, _KeepBuffers)


def _obstacle(module: nn.Module) -> str | None:
    if not type(module).forward.__module__.startswith("linstack."):
        return "it has its own forward"
    if not all(map(_is_ours, call_changers(module))):
        return "it has hooks"
    if isinstance(module, RankOneLayer):
        child = module.child
        is_plain = type(child).forward is module.child_class.forward and child.bias is None
        if not (is_plain and all(map(_is_ours, call_changers(child)))):
            return f"its {module.child_name} has hooks, is pruned, or was replaced"
    return None


def _member(model: nn.Module, member: int) -> nn.Module:
    replacements: dict[int, Any] = {
        id(layer): layer.plain_member(member)
        for layer in model.modules()
        if isinstance(layer, HasMembers)
    }
    for module, name, tensor in member_tensors(model):
        if not isinstance(module, HasMembers):
            values = tensor.detach()[member].reshape(vars(module)[PLAIN_SHAPES][name]).clone()
            replacements.setdefault(id(tensor), like(tensor, values))
        elif hasattr(plain := replacements[id(module)], name):  # keeps ties
            setattr(plain, name, replacements.setdefault(id(tensor), getattr(plain, name)))

    holder = nn.ModuleList([copy_with(model, replacements)])
    for module in reversed(list(holder.modules())):
        vars(module).pop(PLAIN_SHAPES, None)
        remove_hooks(module, _is_ours)
        for name, child in module.named_children():
            if isinstance(child, BatchEnsemble):
                setattr(module, name, child.core_model)
    return holder[0]
