"""Finds the layers of other packages that have members."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from .._arguments.checks import label
from .._layers.members import HasMembers
from .._other_packages.matching import match_of
from .axis import declared_names, outer_modules


class ForeignLayer(NamedTuple):
    label: str
    module: nn.Module
    members: int
    tensors: tuple[Tensor, ...] = ()  # Those with a row for each member, where that is known.
    is_rank_one: bool = False
    is_packed: bool = False  # A member then has an equal run of each tensor, and not one row.


def foreign_layers(model: nn.Module) -> Iterator[ForeignLayer]:
    """The layers with members that are known by their classes. No package is ever imported."""
    for path, module in outer_modules(model).items():
        if isinstance(module, HasMembers) or declared_names(module) is not None:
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
        elif (
            is_packed_layer(module)
            and next(module.parameters(), next(module.buffers(), None)) is not None
        ):
            yield ForeignLayer(label(path, module), module, 0, is_packed=True)


def is_packed_layer(module: nn.Module) -> bool:
    """Whether it is a known layer that lays its members end to end along the features."""
    return any(
        (cls.__module__.startswith("torch_uncertainty.layers.") and "Packed" in cls.__name__)
        or (cls.__module__, cls.__name__) == ("tabm", "BatchNorm1dEnsemble")
        for cls in type(module).__mro__
    )
