"""Ensembles as ordinary models."""

from typing import Any

from torch import nn

from .._arguments.checks import label
from .._layers.batch_attention import _BatchMultiheadAttention
from .._layers.members import HasMembers, HoldsModels, WrapsModel, like
from .._layers.rank_one import RankOneLayer
from .._objects.bytecode import uses_of_weights
from .._objects.copies import copy_with
from .._other_packages.matching import UNACCELERATED
from .._stored import OLD_HOOKS, PLAIN_SHAPES
from .._torch.hooks import call_changers, remove_hooks
from .._torch.modules import first_inside
from .axis import OLD_SETTINGS, WAS_PLAIN, counts_of, member_tensors, outer_modules
from .frozen_buffers import _KeepBuffers
from .pretrained import drop_broken_ties
from .shards import check_not_sharded
from .stack_hooks import _copy_for_every_stack, _feed_every_stack
from .undeclared import count_for_rebuilding


def unstack(model: nn.Module) -> list[nn.Module]:
    """Each member of an ensemble as a model of torch's own layers, which needs no linstack.

    They are copies. r and s are folded into the weights, and a wrapper gives way to its core.
    Where stacked layers take (..., S, I) to (..., S, O), each model takes (..., I) to (..., O).

    Example:
        >>> unstack(linstack.BatchLinear(8, 2, num_estimators=3))[0]
        Linear(in_features=8, out_features=2, bias=True)
    """
    count = count_for_rebuilding(model, "unstack")
    check_not_sharded(model)
    for name, module in outer_modules(model).items():
        if isinstance(module, (HasMembers, WrapsModel)) and (obstacle := _obstacle(module)):
            raise ValueError(f"cannot unstack {label(name, module)}: {obstacle}")
    if used := _weights_used_outside(model):
        raise ValueError(
            f"the model uses the shared weight of {', '.join(used)} outside the layer. In an "
            "unstacked model that weight would include r and s: use member_view or select_members, "
            "or exclude the layer from conversion. If it does not, call it once in a BatchEnsemble"
        )
    if first_inside(model, HoldsModels) is not None:
        model = copy_with(model, {})  # The unstacked models share one copy of each shared module.
    return [_member(model, member) for member in range(count)]


def _weights_used_outside(model: nn.Module) -> list[str]:
    """The rank-1 layers of which a wrapper has seen that. Before any call, the code decides."""
    names = {m: name for name, m in outer_modules(model).items() if isinstance(m, RankOneLayer)}
    used = {layer for layer in names if layer.weight_is_used_outside}
    for module in model.modules():
        cls: Any = type(module)
        # Torch's own modules read a weight only to compute what its layer would.
        if cls.forward.__module__.startswith(("torch.", "linstack.")):
            continue
        paths = uses_of_weights(cls)
        inside = dict(module.named_modules(remove_duplicate=False))
        used |= {m for path, m in inside.items() if m in names and paths & {path, None}}
        if None in paths and not any(hasattr(m, "weight") for m in inside.values()):
            used |= set(names)  # the layer comes from elsewhere, perhaps as an argument
    return [
        label(name, layer)
        for layer, name in names.items()
        if layer in used and layer.weight_is_used_outside is not False
    ]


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


def _is_ours(hook: object) -> bool:
    functions = _feed_every_stack, _copy_for_every_stack, *OLD_HOOKS
    return any(hook is function for function in functions) or isinstance(hook, _KeepBuffers)


def _member(model: nn.Module, member: int) -> nn.Module:
    outer = set(outer_modules(model).values())
    plain_layers = {m: m.plain_member(member) for m in outer if isinstance(m, HasMembers)}
    replacements: dict[int, object] = {id(layer): plain for layer, plain in plain_layers.items()}
    for module, name, tensor in member_tensors(model):
        if module in plain_layers:
            if hasattr(plain := plain_layers[module], name):  # keeps ties
                setattr(plain, name, replacements.setdefault(id(tensor), getattr(plain, name)))
        elif module in outer:
            # The code of a module that declares a tensor expects it to have a member axis.
            shape = vars(module).get(PLAIN_SHAPES, {}).get(name, (1, *tensor.shape[1:]))
            values = tensor.detach()[member].reshape(shape).clone()
            replacements.setdefault(id(tensor), like(tensor, values))

    holder = nn.ModuleList([copy_with(model, replacements)])
    # The models of an `Ensemble` come back as they were given, whatever they are made of.
    as_given = {module for plain in plain_layers.values() for module in plain.modules()}
    for module in reversed([module for module in holder.modules() if module not in as_given]):
        for mark in (PLAIN_SHAPES, WAS_PLAIN):
            vars(module).pop(mark, None)
        vars(module).update(dict.fromkeys(counts_of(module), 1))
        vars(module).update(vars(module).pop(OLD_SETTINGS, {}))
        if isinstance(module, _BatchMultiheadAttention):
            module.become_plain()
        remove_hooks(module, _is_ours)
        module.__class__ = vars(type(module)).get(UNACCELERATED, type(module))
        for name, child in module.named_children():
            if isinstance(child, WrapsModel) and child not in as_given:
                setattr(module, name, child.core_model)
    for module in holder.modules():
        if module in as_given:
            remove_hooks(module, lambda hook: isinstance(hook, _KeepBuffers))
        else:
            drop_broken_ties(module)
    return holder[0]
