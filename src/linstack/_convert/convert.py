"""Turns the layers of a model into rank-1 ensembles."""

import collections
import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._arguments.checks import check_count, check_module, label
from .._layers.auto_init import FOR_A_TIED_HEAD, automatic_init
from .._layers.batch_attention import _BatchMultiheadAttention
from .._layers.rank_one import Child, RankOneLayer
from .._layers.scale_init import check_init
from .._members.axis import OLD_SETTINGS, WAS_PLAIN, outer_modules
from .._members.foreign import foreign_layers
from .._members.pretrained import block_plain_loading, is_a_pretrained_model
from .._members.shards import check_not_sharded
from .._objects import references
from .._objects.copies import Model
from .._stored import _load_untied_biases
from .checks import check_no_old_references, warn_of_missed_weight
from .places import (
    Choice,
    Filter,
    Modules,
    Places,
    check_batch_first,
    choice_of,
    conversion_of,
    places_in,
    unread_biases,
)

Inits = dict[nn.Module, str | float]  # The layers to convert, each with its `init`.


def convert(
    model: Model,
    num_estimators: int,
    *,
    init: str | float = "auto",
    keep_weights: bool = True,
    include: Filter = None,
    exclude: Filter = None,
    all_layers: bool = True,
) -> Model:
    """Replace the layers inside `model` by rank-1 ensembles, in place, and return it.

    Each keeps its weight, the very Parameter, so ties hold. On an error nothing has changed. A
    layer that would not work as an ensemble stays shared, with a warning. The model's shapes do not
    change: its members share out the rows of an (N, ...) input in blocks.

    Args:
        init: As in `BatchLinear`. "auto" is "normal" for a fresh model. A trained one gets so
            little noise that it keeps what it learned: 0.1 up to four layers, and less for more.
        keep_weights: False draws new weights.
        include, exclude: fnmatch patterns on the names of modules, or classes. A match covers all
            that is inside it.
        all_layers: False leaves out `nn.MultiheadAttention` and transformers' `Conv1D`, and unless
            `include` names them, `nn.Conv1d` and `nn.ConvTranspose2d`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 2))
        >>> [type(layer).__name__ for layer in convert(model, 4, exclude="1")]
        ['BatchLinear', 'Linear']
    """
    modules = modules_to_convert(model)
    choice = choice_of(modules, include, exclude, all_layers)
    check_batch_first(modules, choice)
    _convert(modules, choice, num_estimators, init, keep_weights)
    return model


def convert_for_a_wrapper(
    model: nn.Module, members: int, init: str | float, keep_weights: bool
) -> None:
    """The wrapper keeps the members apart even where a sequence comes before the batch."""
    modules = modules_to_convert(model)
    _convert(modules, choice_of(modules, None, None, True), members, init, keep_weights)


def _convert(
    modules: Modules, choice: Choice, num_estimators: int, init: str | float, keep_weights: bool
) -> None:
    model, members = modules[""], check_count("num_estimators", num_estimators, 1)
    init = check_init(init, has_a_source=True)
    check_members_agree(model, members)
    places, skipped = places_in(modules, choice)
    if not places:
        reasons = f": it cannot convert {', '.join(skipped)}" if skipped else ""
        unreached = (m for name, m in modules.items() if conversion_of(m) and not choice.reaches(m))
        cure = ". Leave all_layers at True" if next(unreached, None) is not None else ""
        raise ValueError(f"found no layer to convert in {type(model).__name__}{reasons}{cure}")
    if skipped:
        warnings.warn(
            f"these layers stay shared by all members: {', '.join(skipped)}", stacklevel=3
        )
    if foreign := [layer for layer in foreign_layers(model) if layer.tensors]:
        warnings.warn(
            f"these layers of other packages have members already, which convert cannot match with "
            f"its own: {', '.join(layer.label for layer in foreign)}. Replace them by linstack's",
            stacklevel=3,
        )
    else:
        warn_of_missed_weight(modules, choice, places)
    inits = _inits_for(model, places, init, keep_weights)
    with converted(model, inits, members, keep_weights) as layers:
        check_no_old_references(model, layers, places)


def _inits_for(model: nn.Module, places: Places, init: str | float, keep_weights: bool) -> Inits:
    if init != "auto":
        return dict.fromkeys(places, init)
    init = automatic_init(places if keep_weights else (), model)
    inits: Inits = dict.fromkeys(places, init)
    if init == "normal":
        return inits
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    heads = [layer for layer in places if not tables.isdisjoint(layer.parameters())]
    return inits | dict.fromkeys(heads, FOR_A_TIED_HEAD)


def modules_to_convert(model: nn.Module) -> Modules:
    check_module(model)
    check_not_sharded(model)
    if isinstance(model, Child):
        raise ValueError(
            f"cannot replace {label('', model)} in place: put it in an nn.Sequential, or use a "
            "from_ method such as BatchLinear.from_linear"
        )
    return dict(model.named_modules(remove_duplicate=False))


@contextlib.contextmanager
def converted(
    model: nn.Module, inits: Inits, members: int, keep_weights: bool
) -> Iterator[dict[nn.Module, nn.Module]]:
    """Replace the layers for good, unless the block raises. It gets each with its replacement."""
    layers: dict[Any, Any] = {}
    for source, init in inits.items():
        if kind := conversion_of(source):
            layers[source] = kind.build(source, members, init, keep_weights)

    uses: collections.Counter[Tensor] = collections.Counter(
        p for m in model.modules() for p in m.parameters(recurse=False)
    )
    biases: dict[Tensor, Tensor] = {}
    redrawn = {}
    for source, layer in layers.items():
        if not isinstance(layer, RankOneLayer):
            layer.out_proj = layers.get(source.out_proj, source.out_proj)
            continue
        if not keep_weights and uses[source.weight] > 1:
            redrawn[source.weight] = layer.weight
        if keep_weights or uses[source.weight] > 1:
            layer.child.weight = source.weight
        layer.weight.requires_grad_(source.weight.requires_grad)
        if layer.bias is not None and source.bias is not None:
            layer.bias.requires_grad_(source.bias.requires_grad)
            layer.bias = biases.setdefault(source.bias, layer.bias)
        layer.train(source.training)

    holders, unread = references.inside(model), unread_biases(model, inits)
    with references.replace(holders, {id(old): new for old, new in layers.items()}) as undo:
        for parent, name in unread:
            undo.callback(setattr, parent, name, old := getattr(parent, name))
            setattr(parent, name, biases[old])
        yield layers
        undo.pop_all()
    for parent in dict.fromkeys(parent for parent, _ in unread):
        parent.register_load_state_dict_pre_hook(_load_untied_biases)
    block_plain_loading(model)
    for module in outer_modules(model).values():
        vars(module)[WAS_PLAIN] = True
    with torch.no_grad():
        for weight, values in redrawn.items():
            weight.copy_(values)
    for module in model.modules():
        for name, value in _settings_for(module).items():
            vars(module).setdefault(OLD_SETTINGS, {}).setdefault(name, getattr(module, name, None))
            setattr(module, name, value)


def _settings_for(module: nn.Module) -> dict[str, object]:
    if isinstance(module, nn.TransformerEncoder):
        # Its path for nested tensors reads the attention's weight.
        has_new_attention = any(isinstance(m, _BatchMultiheadAttention) for m in module.modules())
        return {"use_nested_tensor": False} if has_new_attention else {}
    # transformers would save under the names of an old checkpoint, unknown to `load_ensemble`.
    return {"_weight_conversions": []} if is_a_pretrained_model(module) else {}


def check_members_agree(model: nn.Module, members: int) -> None:
    for name, module in outer_modules(model).items():
        if isinstance(module, RankOneLayer) and module.num_estimators != members:
            raise ValueError(
                f"expected layers for {members} members, but {label(name, module)} "
                f"has {module.num_estimators}"
            )
