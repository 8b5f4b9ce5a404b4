"""Decides which layers of a model `convert` gives members to."""

import collections
import warnings
from collections.abc import Callable, Container, Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeAlias

from torch import nn
from torch.nn.utils import parametrize

from .._arguments.checks import label
from .._layers.batch_attention import _BatchMultiheadAttention
from .._layers.batch_conv import BatchConv1d, BatchConv2d, BatchConvTranspose2d
from .._layers.batch_linear import BatchLinear
from .._layers.members import HoldsModels
from .._layers.rank_one import Child, RankOneLayer
from .._layers.transposed_linear import _TransposedBatchLinear, is_transposed_linear
from .._objects.bytecode import bypassed_children, may_read
from .._torch.hooks import call_changers

Filter: TypeAlias = str | type | Iterable[str | type] | None
Modules: TypeAlias = dict[str, nn.Module]
Places: TypeAlias = dict[nn.Module, list[str]]  # The layers to convert, each with all its names.

_BUILDERS: dict[type, Callable[..., nn.Module]] = {
    nn.Linear: BatchLinear._from,
    nn.Conv2d: BatchConv2d._from,
    nn.Conv1d: BatchConv1d._from,
    nn.ConvTranspose2d: BatchConvTranspose2d._from,
    nn.MultiheadAttention: _BatchMultiheadAttention._from,
}


class Conversion(NamedTuple):
    plain_class: Any
    build: Callable[..., nn.Module]  # It takes the layer, the members, `init` and `keep_weights`.


def conversion_of(module: nn.Module) -> Conversion | None:
    for cls in () if isinstance(module, _BatchMultiheadAttention) else type(module).__mro__:
        if cls in _BUILDERS or is_transposed_linear(cls):
            return Conversion(cls, _BUILDERS.get(cls, _TransposedBatchLinear))
    return None


class Choice(NamedTuple):
    """The user's arguments, as sets of names. A name covers all that is inside its module."""

    included: set[str] | None
    excluded: set[str]
    all_layers: bool

    def wants(self, names: Iterable[str]) -> bool:
        """Whether the user asked for what has these names, or would expect members there."""
        around = {outer for name in names for outer in lineage(name)}
        is_included = self.included is None or bool(around & self.included)
        return is_included and not around & self.excluded

    def reaches(self, module: nn.Module) -> bool:
        if self.all_layers:
            return conversion_of(module) is not None
        return isinstance(module, (nn.Linear, nn.Conv2d) if self.included is None else Child)


def choice_of(modules: Modules, include: Filter, exclude: Filter, all_layers: bool) -> Choice:
    if not isinstance(all_layers, bool):
        raise TypeError(f"expected all_layers to be True or False, got {all_layers!r}")
    reach = Choice(set(), set(), all_layers)
    around_layers = {o for name, m in modules.items() if reach.reaches(m) for o in lineage(name)}
    included = None if include is None else _matching(modules, "include", include, around_layers)
    excluded = _matching(modules, "exclude", exclude, set(modules))
    excluded |= _instances(modules, RankOneLayer) | _instances(modules, HoldsModels)
    return Choice(included, excluded, all_layers)


def lineage(name: str) -> list[str]:
    """The names of the model, and of each module from there down to this one."""
    parts = name.split(".") if name else []
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]


def _instances(modules: Modules, kind: type) -> set[str]:
    return {name for name, module in modules.items() if isinstance(module, kind)}


def _matching(modules: Modules, argument: str, filters: Filter, useful: set[str]) -> set[str]:
    names = set()
    for wanted in [filters] if isinstance(filters, (str, type)) else filters or ():
        if isinstance(wanted, type):
            found = _instances(modules, wanted)
        elif isinstance(wanted, str):
            found = {name for name in modules if fnmatchcase(name, wanted)}
        else:
            raise TypeError(f"expected {argument} to hold patterns or classes, got {wanted!r}")
        if not found and isinstance(wanted, str):
            warnings.warn(f"no module has a name like {wanted!r} in {argument}", stacklevel=4)
        elif found and not found & useful:
            first = label(min(found), modules[min(found)])
            warnings.warn(
                f"{wanted!r} in include has no effect: it matches {first}, and convert gives "
                "members only to Linear, Conv2d, Conv1d, ConvTranspose2d, and unless all_layers is "
                "False to MultiheadAttention and transformers' Conv1D",
                stacklevel=4,
            )
        names |= found
    return names


def places_in(modules: Modules, choice: Choice) -> tuple[Places, list[str]]:
    """The layers to convert, and those that have to stay shared, each with the reason."""
    names = collections.defaultdict(list)
    for name, module in modules.items():
        if choice.reaches(module):
            names[module].append(name)

    places: Places = {}
    skipped = []
    for module, own_names in names.items():
        if not choice.wants(own_names):
            continue
        if obstacle := _obstacle(modules, own_names, places):
            skipped.append(f"{own_names[0]} ({obstacle})")
        else:
            places[module] = own_names
    return places, skipped


def check_batch_first(modules: Modules, choice: Choice) -> None:
    names = [name for name, m in modules.items() if choice.reaches(m) and choice.wants([name])]
    for outer in sorted({outer for name in names for outer in lineage(name)}):
        attention = getattr(modules[outer], "self_attn", None)
        if getattr(attention, "batch_first", True) is False:
            raise ValueError(
                f"{label(outer, modules[outer])} has batch_first=False, and its members would "
                "share out the positions of a sequence. If the model takes the batch first, "
                "convert it with BatchEnsemble(..., convert_layers=True)"
            )


def _obstacle(modules: Modules, names: list[str], places: Places) -> str | None:
    module: Any = modules[names[0]]
    if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
        raise ValueError(
            f"expected {label(names[0], module)} to have its weights: call it once first"
        )
    if (kind := conversion_of(module)) and type(module).forward is not kind.plain_class.forward:
        return "it has its own forward"
    if parametrize.is_parametrized(module) or call_changers(module):
        return "it has hooks, or is pruned or parametrized"
    if not names[0]:
        return "the model itself cannot be replaced: put it in an nn.Sequential"
    if isinstance(module, nn.MultiheadAttention):
        own = {p for name, p in module.named_parameters(recurse=False) if "proj" in name}
        others = (other for other in modules.values() if other is not module)
        if any(p in own for other in others for p in other.parameters(recurse=False)):
            return "its projections are tied to another module's"
    for name in names:
        parent = modules[name.rpartition(".")[0]]
        if parent in places or isinstance(parent, _BatchMultiheadAttention):
            continue  # Converted attention calls its `out_proj`.
        for outer in lineage(name)[:-1]:
            cls: type = type(modules[outer])
            if name.removeprefix(outer).lstrip(".") in bypassed_children(cls):
                return f"{cls.__name__} reads its weight without calling it"
    return None


def unread_biases(model: nn.Module, layers: Container[nn.Module]) -> list[tuple[nn.Module, str]]:
    """Each parent that holds a layer's bias only to tie it, as BERT's head does, and the name.

    Left as it is, such a parameter would never get a gradient again.
    """
    found = []
    for path, layer in model.named_modules():
        if layer not in layers:
            continue
        *outers, parent_path, _ = lineage(path)
        parent = model.get_submodule(parent_path)
        for name, tensor in parent.named_parameters(recurse=False, remove_duplicate=False):
            if tensor is not getattr(layer, "bias", None):
                continue
            whole = (*parent_path.split("."), name) if parent_path else (name,)
            classes: list[type] = [type(model.get_submodule(o)) for o in (*outers, parent_path)]
            if not any(may_read(cls, whole[depth:]) for depth, cls in enumerate(classes)):
                found.append((parent, name))
    return found
