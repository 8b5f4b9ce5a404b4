"""Layers with members that are not linstack's. Their packages are never imported."""

import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from .._arguments.checks import label
from .._known.matching import match_of
from .._layers.members import HasMembers
from .._torch.modules import children_in_turn
from .axis import PLAIN_SHAPES, member_counts, only_count, outer_modules

_NAME_OF_A_COUNT = re.compile(
    r"_?(k|.*(stacks|estimators|members|models|ensembles?|ensemble_size))"
)
_HOLDERS = (nn.Module, nn.ParameterList, nn.ParameterDict)


class ForeignLayer(NamedTuple):
    label: str
    module: nn.Module
    members: int
    tensors: tuple[Tensor, ...] = ()  # those with a row for each member, where that is known
    is_rank_one: bool = False
    is_packed: bool = False  # A member then has an equal run of each tensor, and not one row.


def foreign_layers(model: nn.Module, count: int | None) -> Iterator[ForeignLayer]:
    """Other packages' layers with members, and modules that look as if they had `count` of them."""
    for path, module in outer_modules(model).items():
        if isinstance(module, HasMembers) or PLAIN_SHAPES in vars(module):
            continue
        if (match := match_of(module)) and (layout := match.layout):
            tensors = [getattr(module, name, None) for name in layout.per_member]
            least = 1 if layout.packed_by else 2
            found = tuple(t for t in tensors if isinstance(t, Tensor) and t.dim() >= least)
            if found:
                members = getattr(module, layout.packed_by) if layout.packed_by else len(found[0])
                kinds = layout.is_rank_one, layout.packed_by is not None
                # A sparse weight has its members along a diagonal.
                found = () if any(tensor.is_sparse for tensor in found) else found
                yield ForeignLayer(label(path, module), module, members, found, *kinds)
        elif members := _suspected_count(module, count):
            yield ForeignLayer(label(path, module), module, members)


def _suspected_count(module: nn.Module, count: int | None) -> int | None:
    """The number of members that a module of an unknown class seems to have."""
    if type(module).__module__.startswith("torch.") and type(module) not in _HOLDERS:
        return None
    numbers = {name: value for name, value in vars(module).items() if type(value) is int}
    stated = [n for name, n in numbers.items() if n > 1 and _NAME_OF_A_COUNT.fullmatch(name)]
    ours = (child for child in children_in_turn(module) if isinstance(child, HasMembers))
    tied = {parameter for child in ours for parameter in child.parameters()}
    shapes = [p.shape for p in module.parameters(recurse=False) if p not in tied]
    if stated and _is_packed(module):
        return stated[0]
    if any("expert" in name and value == count for name, value in numbers.items()):
        return None  # a mixture that happens to have as many experts as there are members
    torch_class = next(cls for cls in type(module).__mro__ if cls.__module__.startswith("torch."))
    # A vector of the same length is the bias of an ordinary layer with that many outputs.
    unstated = [count] if torch_class in _HOLDERS and count != 1 and (count,) not in shapes else []
    leading = {shape[0] for shape in shapes if len(shape) > 1}
    return next((size for size in (*stated, *unstated) if size in leading), None)


def _is_packed(module: nn.Module) -> bool:
    """Whether it is a known layer that lays its members end to end along the features."""
    return any(
        (cls.__module__.startswith("torch_uncertainty.layers.") and "Packed" in cls.__name__)
        or (cls.__module__, cls.__name__) == ("tabm", "BatchNorm1dEnsemble")
        for cls in type(module).__mro__
    )


def _listed(layers: list[ForeignLayer]) -> str:
    return ", ".join(f"{layer.label} with {layer.members}" for layer in layers)


def count_with_foreign(model: nn.Module, views: bool = False) -> int:
    """The number of members of linstack's layers or, without any, of the known foreign ones."""
    counts = member_counts(model, views)
    return only_count(
        model, counts or {layer.members for layer in foreign_layers(model, None) if layer.tensors}
    )


def known_layers(
    model: nn.Module, verb: str, count: int | None, any_count: bool = False
) -> list[ForeignLayer]:
    """The foreign layers whose members a training function can tell apart. It warns of the rest."""
    layers = list(foreign_layers(model, count))
    known = [layer for layer in layers if layer.tensors and (any_count or layer.members == count)]
    if rest := [layer for layer in layers if not any(layer is each for each in known)]:
        warnings.warn(
            f"{verb} takes for shared the tensors of modules that seem to have members which it "
            f"cannot match with the model's: {_listed(rest)}. If they have, build them from "
            "linstack's layers or with linstack.stack",
            stacklevel=3,
        )
    return known


def count_for_rebuilding(model: nn.Module, verb: str) -> int:
    """The number of members, for the functions that can rebuild only linstack's layers."""
    count = count_with_foreign(model)
    layers = list(foreign_layers(model, count))
    cure = "replace them by linstack's layers, or call it on the part of the model without them"
    if certain := [layer for layer in layers if layer.tensors and layer.members == count]:
        raise ValueError(f"{verb} cannot change the members of {_listed(certain)}: {cure}")
    if layers:
        warnings.warn(
            f"{verb} leaves as they are these modules, which seem to have members of their own: "
            f"{_listed(layers)}. If those are the model's members, {cure}",
            stacklevel=3,
        )
    return count
