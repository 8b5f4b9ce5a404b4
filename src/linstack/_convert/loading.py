"""Loads the checkpoint of a converted model into a plain one."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from .._arguments.checks import label
from .._layers.batch_attention import PROJECTIONS
from .._layers.members import HasMembers
from .._layers.rank_one import is_a_blocker
from .._objects.copies import Model
from .._objects.snapshot import same_random_numbers
from .._stored import _load_untied_biases
from .convert import Inits, check_members_agree, converted, modules_to_convert
from .places import Choice, Modules, Places, conversion_of, lineage, places_in

_OF_A_WRAPPER = "core_model."


def load_ensemble(model: Model, state_dict: Mapping[str, Tensor]) -> Model:
    """Convert `model` in place as the keys of a converted model's checkpoint say, and load that.

    A tensor that is tied to another may be missing, as it is after `save_pretrained`. The
    checkpoint of a `BatchEnsemble` loads into its core model. On an error nothing has changed.

    Example:
        >>> def plain():
        ...     return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 2))
        >>> checkpoint = convert(plain(), 4, exclude="1").state_dict()
        >>> [type(layer).__name__ for layer in load_ensemble(plain(), checkpoint)]
        ['BatchLinear', 'Linear']
    """
    modules = modules_to_convert(model)
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"expected a state_dict, got {state_dict!r:.80}: load the file first")
    stored = _without_blockers(state_dict)
    if "core_model" not in modules and all(key.startswith(_OF_A_WRAPPER) for key in stored):
        stored = {key.removeprefix(_OF_A_WRAPPER): value for key, value in stored.items()}
    scales = {k.removesuffix(".r_group"): r for k, r in stored.items() if k.endswith(".r_group")}
    if not scales:
        raise ValueError(
            f"expected the checkpoint of a converted model, but no key ends in r_group. Its first "
            f"are {[*stored][:3]}. "
            "For an Ensemble or a stack, build one and call its load_state_dict"
        )
    counts = {len(r) if r.dim() == 2 else 0 for r in scales.values()}
    if len(counts) > 1 or 0 in counts:
        raise ValueError(f"expected one number of members in the checkpoint, got {sorted(counts)}")
    members = counts.pop()
    check_members_agree(model, members)
    # The checkpoint does not say how the members began. New ones will spread as far as these do.
    spread = torch.cat([r.detach().float().cpu().flatten() for r in scales.values()]).std(
        correction=0
    )
    init = spread.nan_to_num(0.0, 0.0).item()
    inits: Inits = dict.fromkeys(_places_of(modules, set(scales)), init)
    with (
        same_random_numbers(model.parameters()),
        converted(model, inits, members, keep_weights=True),
    ):
        for path, module in modules.items():
            _load_untied_biases(module, stored, f"{path}." if path else "")
        stored = _completed(model, stored)
    model.load_state_dict(stored)
    return model


def _without_blockers(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: value for key, value in state_dict.items() if not is_a_blocker(key, state_dict)}


def _places_of(modules: Modules, paths: set[str]) -> Places:
    wanted = set()
    for path in sorted(paths):
        parent, _, name = path.rpartition(".")
        is_projection = name in PROJECTIONS and isinstance(
            modules.get(parent), nn.MultiheadAttention
        )
        module = modules.get(parent if is_projection and path not in modules else path)
        if module is None or not (conversion_of(module) or isinstance(module, HasMembers)):
            found = "no such layer" if module is None else label(path, module)
            raise ValueError(f"the checkpoint has members in {path}, and the model has {found}")
        wanted.add(module)
    names = {name for name, module in modules.items() if module in wanted}
    others = {n for n, m in modules.items() if m not in wanted and names & {*lineage(n)[:-1]}}
    places, skipped = places_in(modules, Choice(names, others, all_layers=True))
    if skipped:
        raise ValueError(
            f"the checkpoint has members in what cannot be converted: {', '.join(skipped)}"
        )
    return places


def _completed(model: nn.Module, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """With the keys of tied tensors, after a check that it will load whole."""
    own = _without_blockers(model.state_dict(keep_vars=True))
    tied = {id(own[key]): value for key, value in stored.items() if key in own}
    stored = {key: tied[id(tensor)] for key, tensor in own.items() if id(tensor) in tied} | stored
    problems = [f"{key} is missing" for key in own if key not in stored]
    problems += [f"the model has no {key}" for key in stored if key not in own]
    problems += [
        f"{key} has shape {tuple(stored[key].shape)}, and the model's {tuple(tensor.shape)}"
        for key, tensor in own.items()
        if isinstance(tensor, Tensor) and key in stored and stored[key].shape != tensor.shape
    ]
    if meta := [key for key, tensor in own.items() if getattr(tensor, "is_meta", False)]:
        problems.append(f"{meta[0]} is on the meta device: call to_empty first")
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise ValueError(
            f"the checkpoint does not fit {type(model).__name__}: {'; '.join(problems[:3])}{more}"
        )
    return stored
