"""Speeds up the layers inside other people's models."""

import itertools
import warnings
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from .._arguments.checks import label
from .._ensemble.module import Ensemble
from .._layers.members import HasMembers
from .._other_packages.matching import Match, match_of
from .._torch.modules import children_in_turn
from .._torch.notices import log
from .dropout import dropouts_among, set_fast_dropout
from .experts import obstacle_in
from .holders import modules_in
from .readers import is_known
from .sequences import flattened
from .subclass import accelerated_class, is_accelerated, way_of
from .torch_layers import faster_class

_Model = TypeVar("_Model")


def accelerate(model: _Model, *, fast_dropout: bool = False) -> _Model:
    """Fuse the runs of layers in `model`, and make other packages' layers in it run on linstack.

    It works in place, and returns `model`: an `nn.Module`, or any object that holds some. Results
    change by rounding only, also in a seeded run with dropout; parameters, hooks and state keys not
    at all. Each change goes to the `linstack` logger. It warns of a layer that it has to leave
    alone, and if it finds nothing to do.

    Args:
        fast_dropout: In fused runs, draw other masks than torch would. They are a little faster,
            need no memory, and repeat under `torch.manual_seed`.

    Example:
        >>> import tabm
        >>> model = accelerate(torch.nn.Sequential(tabm.LinearEnsemble(4, 5, k=3)))
        >>> model(torch.randn(8, 3, 4)).shape
        torch.Size([8, 3, 5])
    """
    check_fast_dropout(fast_dropout)
    modules = {module: label(path, module) for module, path in modules_in(model).items()}
    changes = changes_for(modules, fast_dropout, packages_with_layers(modules))
    texts = [f"linstack left {modules[m]} as it is: {why}" for m, why in changes.refused.items()]
    if not (texts or changes.classes or any(map(_is_fast_already, modules))):
        texts.append(_text_on_nothing(model, modules))
    for text in texts:
        warnings.warn(text, stacklevel=2)
    changes.make(fast_dropout)  # This comes last, because a warning may be set to raise.
    for module in changes.classes:
        log.info("accelerated %s", modules[module])
    return model


def check_fast_dropout(fast_dropout: object) -> None:
    if not isinstance(fast_dropout, bool):
        raise TypeError(f"expected fast_dropout to be True or False, got {fast_dropout!r}")


class Changes(NamedTuple):
    classes: dict[nn.Module, Any]
    containers: list[nn.Module]  # Those that were accelerated before are among them.
    refused: dict[nn.Module, str]

    def make(self, fast_dropout: bool) -> None:
        for module, cls in self.classes.items():
            module.__class__ = cls
        for module in self.containers:
            set_fast_dropout(children_in_turn(module), fast_dropout)


def changes_for(
    modules: Iterable[nn.Module], fast_dropout: bool, packages: Collection[str]
) -> Changes:
    """`packages` are those whose layers the model holds."""
    changes = Changes({}, [], {})
    for module in modules:
        if faster := faster_class(module):
            changes.classes[module] = faster
        match = match_of(module)
        if match is None or match.row.kind is None:
            continue
        if not is_accelerated(module):
            if match.row.kind == "sequential" and not has_a_run(module, fast_dropout):
                continue
            if obstacle := obstacle_for(module, match):
                if should_warn_of(match, packages):
                    changes.refused[module] = obstacle
                continue
            cls: type = type(module)
            changes.classes[module] = accelerated_class(cls, match)
        if way_of(match).is_a_container:
            changes.containers.append(module)
    return changes


def should_warn_of(match: Match, packages: Collection[str]) -> bool:
    return not match.row.is_a_helper or match.package in packages


def packages_with_layers(modules: Iterable[nn.Module]) -> set[str]:
    matches = filter(None, map(match_of, modules))
    return {match.package for match in matches if not match.row.is_a_helper}


def obstacle_for(module: nn.Module, match: Match) -> str | None:
    if match.obstacle:
        return match.obstacle
    if name := "forward" if "forward" in vars(module) else match.code.own_method_of(module):
        return f"it has its own {name}"
    # While `auto_accelerate` watches a module being built, it may have no configuration yet.
    if match.row.kind == "experts" and "config" in vars(module) and (reason := obstacle_in(module)):
        return reason
    if parametrize.is_parametrized(module):
        return "it is parametrized; call accelerate first"
    return None


def has_a_run(sequential: nn.Module, fast_dropout: bool) -> bool:
    """Whether a chain could form. Other containers are spared the cost of looking at each call."""
    modules = flattened(children_in_turn(sequential))
    known = [module is not None and can_join_a_run(module) for module in modules]
    has_dropout = fast_dropout and bool(dropouts_among(modules))
    return has_dropout or any(map(all, itertools.pairwise(known)))


def can_join_a_run(module: nn.Module) -> bool:
    """Whether it can, once it is accelerated."""
    if is_known(module):
        return True
    match = match_of(module)
    return match is not None and match.obstacle is None and way_of(match).reader is not None


def _is_fast_already(module: nn.Module) -> bool:
    return is_accelerated(module) or isinstance(module, Ensemble)


def _text_on_nothing(model: object, modules: Iterable[nn.Module]) -> str:
    has_ours = any(isinstance(module, HasMembers) for module in modules)
    return (
        f"linstack found nothing to accelerate in {type(model).__name__}: it has no layer of "
        "another package that linstack knows, no nn.Dropout, no large nn.Linear, and no "
        "nn.Sequential with a run of layers to fuse. "
        + "Its layers from linstack are fast without this call. "
        * has_ours
        + "Put layers that follow each other into an nn.Sequential. linstack.explain(model, x) "
        "gives the reason for each layer"
    )
