"""Turns the layers of a model into rank-1 ensembles."""

import collections
import types
import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._arguments.checks import check_count, check_module, label
from .._layers.batch_conv import BatchConv1d, BatchConv2d, BatchConvTranspose2d
from .._layers.batch_linear import BatchLinear
from .._layers.rank_one import Child, RankOneLayer
from .._layers.scale_init import check_init
from .._torch.modules import call_changers
from . import references
from .bypass import bypassed_children, methods_of_forward
from .copies import Model
from .foreign import foreign_layers
from .shards import check_not_sharded

Filter = str | type | Iterable[str | type] | None
_KINDS: list[type[RankOneLayer]] = [BatchLinear, BatchConv2d, BatchConv1d, BatchConvTranspose2d]


def convert(
    model: Model,
    num_estimators: int,
    *,
    init: str | float = "normal",
    keep_weights: bool = True,
    include: Filter = None,
    exclude: Filter = None,
) -> Model:
    """Replace the layers inside `model` by rank-1 ensembles, in place, and return it.

    Each keeps its weight, the very Parameter, so ties hold. On an error nothing has changed. A
    layer that would not work as an ensemble stays shared, with a warning. The model's shapes do not
    change: its members share out the rows of an (N, ...) input in blocks.

    Args:
        init: As in `BatchLinear`. Only "ones" keeps the model's function.
        keep_weights: False draws new weights.
        include, exclude: fnmatch patterns on the names of modules, or classes. A match covers all
            that is inside it. By default every `nn.Linear` and `nn.Conv2d` is included; `include`
            also reaches `nn.Conv1d` and `nn.ConvTranspose2d`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 2))
        >>> [type(layer).__name__ for layer in convert(model, 4, exclude="1")]
        ['BatchLinear', 'Linear']
    """
    check_module(model)
    check_not_sharded(model)
    members, init = check_count("num_estimators", num_estimators, 1), check_init(init)
    check_members_agree(model, members)
    modules = dict(model.named_modules(remove_duplicate=False))
    places = _places(modules, include, exclude)
    if foreign := [layer for layer in foreign_layers(model, None) if layer.tensors]:
        warnings.warn(
            f"these layers of other packages have members already, which convert cannot match with "
            f"its own: {', '.join(layer.label for layer in foreign)}. Replace them by linstack's",
            stacklevel=2,
        )
    layers = {source: _kind(source)._from(source, members, init, keep_weights) for source in places}

    uses: collections.Counter[Tensor] = collections.Counter(
        p for m in model.modules() for p in m.parameters(recurse=False)
    )
    biases: dict[Tensor, Tensor] = {}
    redrawn = {}
    for source, layer in layers.items():
        if not keep_weights and uses[source.weight] > 1:
            redrawn[source.weight] = layer.weight
        if keep_weights or uses[source.weight] > 1:
            layer.child.weight = source.weight
        layer.weight.requires_grad_(source.weight.requires_grad)
        if layer.bias is not None and source.bias is not None:
            layer.bias.requires_grad_(source.bias.requires_grad)
            layer.bias = biases.setdefault(source.bias, layer.bias)
        layer.train(source.training)

    holders = [value for _, value in references.reachable([("", model)])]
    # A warning may be set to raise, and then nothing must have changed.
    with references.replace(holders, {id(old): new for old, new in layers.items()}) as undo:
        _warn_of_old_references(model, layers, places)
        undo.pop_all()
    with torch.no_grad():
        for weight, values in redrawn.items():
            weight.copy_(values)
    return model


def _warn_of_old_references(
    model: nn.Module, layers: dict[Child, RankOneLayer], places: dict[Child, list[str]]
) -> None:
    """Of each way in which the model can still reach a replaced layer, or a tensor that it had."""
    replaced = {}
    for source, layer in layers.items():
        name = places[source][0]
        replaced[id(source)] = f"the old {name}"
        if source.bias is not None:
            replaced[id(source.bias)] = f"the old bias of {name}"
        if source.weight is not layer.weight:
            replaced[id(source.weight)] = f"the old weight of {name}"

    def parts(path: str, value: Any) -> list[references.Named]:
        if id(value) in replaced:
            return []
        is_function = references.is_a(value, types.FunctionType) and "global" not in path
        return references.parts(path, value) + (
            references.global_data(value) if is_function else []
        )

    roots: list[references.Named] = [("", model)]
    classes: list[type] = list(dict.fromkeys(type(module) for module in model.modules()))
    for cls in (cls for cls in classes if not cls.__module__.startswith(("torch.", "linstack"))):
        data = [(n, v) for n, v in vars(cls).items() if not references.is_a(v, types.FunctionType)]
        roots += [(f"{cls.__name__}.{name}", value) for name, value in data]
        roots += [(f"a variable of {m.__qualname__}", m) for m in methods_of_forward(cls)]
    found = [
        f"{path} is {replaced[id(value)]}"
        for path, value in references.reachable(roots, parts)
        if id(value) in replaced
    ]
    if found:
        warnings.warn(
            f"{', '.join(found)}. A converted layer does not use what it replaced, so they are no "
            "longer tied and train apart, or not at all. Exclude the layer from conversion, or "
            "reach it only through the model",
            stacklevel=3,
        )


def check_members_agree(model: nn.Module, members: int) -> None:
    for name, module in model.named_modules():
        if isinstance(module, RankOneLayer) and module.num_estimators != members:
            raise ValueError(
                f"expected layers for {members} members, but {label(name, module)} "
                f"has {module.num_estimators}"
            )


def _kind(module: Child) -> type[RankOneLayer]:
    return next(kind for kind in _KINDS if isinstance(module, kind.child_class))


def _lineage(name: str) -> list[str]:
    """The names of the model, and of each module from there down to this one."""
    parts = name.split(".") if name else []
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]


def _instances(modules: dict[str, nn.Module], kinds: type | tuple[type, ...]) -> set[str]:
    return {name for name, module in modules.items() if isinstance(module, kinds)}


def _matching(modules: dict[str, nn.Module], argument: str, filters: Filter) -> set[str]:
    names = set()
    around_layers = {
        outer for name in modules if isinstance(modules[name], Child) for outer in _lineage(name)
    }
    for wanted in [filters] if isinstance(filters, (str, type)) else filters or ():
        if isinstance(wanted, type):
            found = _instances(modules, wanted)
        elif isinstance(wanted, str):
            found = {name for name in modules if fnmatchcase(name, wanted)}
        else:
            raise TypeError(f"expected {argument} to hold patterns or classes, got {wanted!r}")
        if not found and isinstance(wanted, str):
            warnings.warn(f"no module has a name like {wanted!r} in {argument}", stacklevel=4)
        elif found and argument == "include" and not found & around_layers:
            kinds = ", ".join(kind.child_class.__name__ for kind in _KINDS)
            first = label(min(found), modules[min(found)])
            warnings.warn(
                f"{wanted!r} in include has no effect: it matches {first}, and convert gives "
                f"members only to {kinds}",
                stacklevel=4,
            )
        names |= found
    return names


def _places(
    modules: dict[str, nn.Module], include: Filter, exclude: Filter
) -> dict[Child, list[str]]:
    """The layers to convert, each with all the names that it has."""
    if isinstance(model := modules[""], Child):
        raise ValueError(
            f"cannot replace {label('', model)} in place: put it in an nn.Sequential, or use "
            f"{_kind(model).__name__}'s from_ method"
        )
    if include is None:
        included = _instances(modules, (nn.Linear, nn.Conv2d))
    else:
        included = _matching(modules, "include", include)
    excluded = _matching(modules, "exclude", exclude) | _instances(modules, RankOneLayer)
    names = collections.defaultdict(list)
    for name, module in modules.items():
        if isinstance(module, Child):
            names[module].append(name)

    places, skipped = {}, []
    for module, own_names in names.items():
        around = {outer for name in own_names for outer in _lineage(name)}
        if around & excluded or not around & included:
            continue
        for outer in around:
            attention = getattr(modules[outer], "self_attn", None)
            if getattr(attention, "batch_first", True) is False:
                raise ValueError(
                    f"{label(outer, modules[outer])} has batch_first=False, and its members would "
                    "share out the positions of a sequence instead of the batch"
                )
        if obstacle := _obstacle(modules, module, own_names):
            skipped.append(f"{own_names[0]} ({obstacle})")
        else:
            places[module] = own_names
    if not places:
        reasons = f": it cannot convert {', '.join(skipped)}" if skipped else ""
        raise ValueError(f"found no layer to convert in {type(modules['']).__name__}{reasons}")
    if skipped:
        warnings.warn(
            f"these layers stay shared by all members: {', '.join(skipped)}", stacklevel=3
        )
    return places


def _obstacle(modules: dict[str, nn.Module], module: Child, names: list[str]) -> str | None:
    if nn.parameter.is_lazy(module.weight):
        raise ValueError(
            f"expected {label(names[0], module)} to have its weights: call it once first"
        )
    if type(module).forward is not _kind(module).child_class.forward:
        return "it has its own forward"
    if parametrize.is_parametrized(module) or call_changers(module):
        return "it has hooks, or is pruned or parametrized"
    for name in names:
        for outer in _lineage(name)[:-1]:
            cls: type = type(modules[outer])
            if name.removeprefix(outer).lstrip(".") in bypassed_children(cls):
                return f"{cls.__name__} reads its weight without calling it"
    return None
