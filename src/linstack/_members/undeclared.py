"""Refuses a model that may have members where linstack cannot see or change them."""

from collections.abc import Iterator

from torch import Tensor, nn

from .._arguments.checks import label
from .._layers.members import HasMembers, own_tensors
from .._other_packages.matching import match_of
from .._stored import PLAIN_SHAPES
from .._torch.calls import hidden_from_jit_trace
from .._torch.modules import BOOKKEEPING
from .axis import (
    DECLARED,
    WAS_PLAIN,
    declared_names,
    member_counts,
    member_tensors,
    only_count,
    outer_modules,
)
from .foreign import ForeignLayer, foreign_layers, is_packed_layer
from .stack_hooks import is_made_by_stack

_HOLDERS = nn.Module, nn.ModuleList, nn.ParameterList, nn.ParameterDict
# The modules of these packages know nothing of members, whatever their sizes.
_PLAIN_PACKAGES = "torch", "linstack", "transformers", "torchvision", "timm", "rtdl_num_embeddings"


def _undeclared(model: nn.Module, count: int, with_counts: bool) -> Iterator[str]:
    """Whatever has the members' size in a module of the user's own that does not say what it is."""
    modules = outer_modules(model)
    of_layers = {p for m in modules.values() if isinstance(m, HasMembers) for p in m.parameters()}
    stacks = filter(is_made_by_stack, modules.values())
    of_stacks = {inner for root in stacks for inner in root.modules()}
    for path, module in modules.items():
        if PLAIN_SHAPES in vars(module):
            continue
        if module in of_stacks or not _is_the_users(module) or declared_names(module) is not None:
            continue
        # In a model that was written for one member, a vector or a number of that size is chance.
        was_plain = WAS_PLAIN in vars(module)
        values: dict[str, object] = {k: v for k, v in vars(module).items() if k not in BOOKKEEPING}
        for name, value in (values | own_tensors(module)).items():
            if not isinstance(value, Tensor):
                is_suspect = with_counts and not was_plain and type(value) is int and value == count
            elif value in of_layers or nn.parameter.is_lazy(value):
                is_suspect = False
            else:
                is_a_matrix = isinstance(value, nn.Parameter) and value.dim() > 1
                size = next((size for size in value.shape if size != 1), 0)
                is_suspect = size == count and (is_a_matrix or not was_plain)
            if is_suspect:
                yield f"{name} of {label(path, module)}"
        if not was_plain and _has_a_part_for_each(module, count):
            yield f"the items of {label(path, module)}"


def _is_the_users(module: nn.Module) -> bool:
    if type(module).__module__.partition(".")[0] in _PLAIN_PACKAGES:
        return type(module) in _HOLDERS
    return not (isinstance(module, HasMembers) or match_of(module) or is_packed_layer(module))


def _has_a_part_for_each(module: nn.Module, count: int) -> bool:
    if type(module) is not nn.ModuleList or len(module) != count or len(set(map(repr, module))) > 1:
        return False
    has_members = any(isinstance(inner, HasMembers) for inner in module.modules())
    has_members = has_members or any(foreign_layers(module))
    return not has_members and next(module.parameters(), None) is not None


def check_nothing_undeclared(model: nn.Module, count: int, caller: str, with_counts: bool) -> None:
    if count > 1 and (found := [*_undeclared(model, count, with_counts)]):
        raise ValueError(
            f"{caller} cannot tell whether these belong to the {count} members: "
            f"{', '.join(found)}. "
            f"Give each such module an attribute {DECLARED}: a tuple with the names of its tensors "
            "that have the members along dim 0 and of its numbers that count them, or () if it has "
            "none. For a list with a module for each member, use linstack.Ensemble"
        )


def _listed(layers: list[ForeignLayer]) -> str:
    return ", ".join(
        layer.label + f" with {layer.members}" * bool(layer.members) for layer in layers
    )


def count_with_foreign(model: nn.Module, views: bool = False) -> int:
    """The number of members of linstack's layers or, without any, of the known foreign ones."""
    counts = member_counts(model, views)
    return only_count(
        model, counts or {layer.members for layer in foreign_layers(model) if layer.tensors}
    )


def known_layers(model: nn.Module, caller: str, count: int) -> list[ForeignLayer]:
    """The foreign layers, after a check that a training function can tell all the members apart."""
    layers = list(foreign_layers(model))
    if rest := [layer for layer in layers if not layer.tensors or layer.members != count]:
        raise ValueError(
            f"{caller} cannot match the model's {count} members with those of {_listed(rest)}: use "
            f"linstack's layers, or set {DECLARED} = () on a module that all the members share"
        )
    check_nothing_undeclared(model, count, caller, with_counts=False)
    return layers


@hidden_from_jit_trace
def check_declared(model: nn.Module, count: int, caller: str) -> None:
    """For the functions that take members out of a model, which only linstack's layers allow."""
    if layers := list(foreign_layers(model)):
        raise ValueError(
            f"{caller} cannot change the members of {_listed(layers)}: replace them by linstack's "
            "layers, or call it on the part of the model without them"
        )
    check_nothing_undeclared(model, count, caller, with_counts=True)


def count_for_rebuilding(model: nn.Module, caller: str) -> int:
    check_declared(model, count := count_with_foreign(model), caller)
    return count


def tensors_with_rows(model: nn.Module, caller: str, count: int) -> set[Tensor]:
    """Those that have a row for each member, in linstack's layers and in the known foreign ones."""
    layers = known_layers(model, caller, count)
    if packed := [layer.label for layer in layers if layer.is_packed]:
        raise ValueError(
            f"{caller} cannot tell apart the members of {', '.join(packed)}, which are packed end "
            "to end: build the members as separate models, and use linstack.Ensemble"
        )
    found = {tensor for _, _, tensor in member_tensors(model)}
    return found | {tensor for layer in layers for tensor in layer.tensors}
