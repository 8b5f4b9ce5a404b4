"""Finds the tensors of a model that have a member axis. It is always dim 0."""

from collections.abc import Collection, Iterator

from torch import Tensor, nn

from .._arguments.checks import check_module, label
from .._layers.members import HasMembers, HoldsModels, own_tensors
from .._stored import PLAIN_SHAPES
from .._torch.modules import children_table
from .shards import check_not_flattened

# A user's module lists in this attribute the names of its tensors that have a row for each member,
# and of the numbers that count the members.
DECLARED = "per_member"
# `convert` leaves this attribute on each module of the model, which was written for one member.
WAS_PLAIN = "_linstack_was_plain"
# `convert` changes a few settings of other packages' modules. This attribute of such a module has
# their old values, which `unstack` puts back.
OLD_SETTINGS = "_linstack_old_settings"
# `member_view` leaves this attribute on each module with members.
IS_A_VIEW = "_linstack_is_a_view"
# In a view, the name of each tensor with members begins with this.
WHOLE = "whole_"


def outer_modules(model: nn.Module) -> dict[str, nn.Module]:
    """`named_modules`, less those inside an `Ensemble`, which answers for them."""
    check_module(model)
    found: dict[str, nn.Module] = {}
    seen: set[nn.Module] = set()
    for path, module in model.named_modules(seen):
        found[path] = module
        if isinstance(module, HoldsModels):
            seen.update(module.modules())
    return found


def declared_names(module: nn.Module) -> tuple[str, ...] | None:
    """None if the module says nothing of its members."""
    names = vars(module).get(DECLARED, getattr(type(module), DECLARED, None))
    if names is None:
        return None
    if not isinstance(names, (tuple, list)) or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"expected {DECLARED} of {type(module).__name__} to be a tuple of names, got {names!r}"
        )
    return tuple(names)


def counts_of(module: nn.Module) -> list[str]:
    """The names of its attributes that hold the number of members."""
    own = [module.count_attribute] if isinstance(module, HasMembers) else []
    return own + [n for n in declared_names(module) or () if type(getattr(module, n, None)) is int]


def names_with_members(path: str, module: nn.Module) -> Collection[str] | None:
    """Of the module's own tensors. None if it has no members."""
    state, is_a_layer = vars(module), isinstance(module, HasMembers)
    counts = counts_of(module)
    listed = [*state.get(PLAIN_SHAPES, ()), *(declared_names(module) or ())]
    listed = [name for name in listed if name not in counts]
    if not (is_a_layer or listed):
        return None
    for name in children_table(module).get("parametrizations", ()):
        if is_a_layer or name in listed:
            raise ValueError(
                f"cannot tell the members apart in {label(path, module)}: its {name} is "
                "parametrized"
            )
    own = own_tensors(module)
    if IS_A_VIEW in state:
        return [name for name in own if name.startswith(WHOLE)]
    for name in listed:
        value = getattr(module, name, "nothing")
        if value is not None and not (name in own and own[name].dim()):
            raise ValueError(
                f"expected {name}, in {DECLARED} of {label(path, module)}, to be an int, or a "
                f"parameter or buffer with a row for each member, got {value!r:.80}"
            )
    return [name for name in own if is_a_layer or name in listed]


def member_tensors(
    model: nn.Module, views: bool = False
) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Each with its module and name. With `views`, also what a `member_view` shows a part of."""
    for path, module in outer_modules(model).items():
        check_not_flattened(module)
        if (names := names_with_members(path, module)) is None:
            continue
        if IS_A_VIEW in vars(module) and not views:
            raise ValueError("expected a whole ensemble, got a member_view of one")
        yield from ((module, name, t) for name, t in own_tensors(module).items() if name in names)
        if isinstance(module, HoldsModels):
            yield from module._inner_tensors()


def owners(model: nn.Module) -> dict[Tensor, int]:
    """The tensors that belong to one member as a whole, as those of an `Ensemble`'s models do."""
    layers = (module for module in outer_modules(model).values() if isinstance(module, HoldsModels))
    return {tensor: member for layer in layers for tensor, member in layer._owners().items()}


def member_counts(model: nn.Module, views: bool = False) -> set[int]:
    """The numbers of members that linstack's layers in `model` have."""
    counts = {len(tensor) for _, _, tensor in member_tensors(model, views)}
    modules = () if views and counts else outer_modules(model).values()
    return counts | {getattr(module, name) for module in modules for name in counts_of(module)}


def only_count(model: nn.Module, counts: set[int]) -> int:
    if not counts:
        raise ValueError(
            f"expected an Ensemble, or a model with linstack's layers, got {type(model).__name__}"
        )
    if len(counts) > 1:
        raise ValueError(f"expected one number of members throughout, got {sorted(counts)}")
    return counts.pop()
